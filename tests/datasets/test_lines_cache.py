"""LineDataset's index cache, files that change, and use from many threads and processes."""

import errno
import gzip
import os
import pickle
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import PYTHON, in_child, program, succeed

from torchferry import LineDataset, TorchferryWarning
from torchferry._datasets.lines import index, reader
from torchferry._datasets.lines.entries import ENTRY

NUMBERS = list(range(1000, 1200))
TEXT = "".join(f"{number}\n" for number in NUMBERS).encode()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "torchferry" / "lines"


@pytest.fixture(params=["plain", "gzip"])
def encode(request):
    """Texts of one length give files of one size."""
    return bytes if request.param == "plain" else lambda text: gzip.compress(text, compresslevel=0)


@pytest.fixture
def path(tmp_path, encode):
    path = tmp_path / "data" / "numbers.jsonl"
    path.parent.mkdir()
    path.write_bytes(encode(TEXT))
    return path


@pytest.fixture
def builds(monkeypatch):
    """The names of the files that were indexed."""
    names, scan = [], index.scan
    monkeypatch.setattr(index, "scan", lambda chunks, name: names.append(name) or scan(chunks, name))
    return names


def rewrite_unnoticeably(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_the_index_is_built_once_and_not_beside_the_data(path, builds):
    path.chmod(0o444)
    path.parent.chmod(0o555)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: list(LineDataset(path)), range(4))) == [NUMBERS] * 4
    assert builds == [str(path)]
    assert os.listdir(path.parent) == [path.name]


def test_builders_without_locks_do_no_harm(path, cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "this file system has no locks")

    monkeypatch.setattr("msvcrt.locking" if os.name == "nt" else "fcntl.flock", refuse)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: list(LineDataset(path)), range(4))) == [NUMBERS] * 4
    assert not list(cache.glob("*.partial"))


@pytest.mark.windows
def test_an_index_that_windows_holds_for_a_rename_is_waited_for(path, cache, monkeypatch):
    import _winapi

    copy = pickle.loads(pickle.dumps(LineDataset(path)))
    [stored] = cache.glob("*.v3")
    unshared = _winapi.CreateFile(str(stored), _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    with monkeypatch.context() as patched, pytest.raises(PermissionError, match=stored.name):
        patched.setattr(reader, "_RENAME_SECONDS", 0.1)
        copy[0]
    threading.Timer(0.3, _winapi.CloseHandle, [unshared]).start()
    assert list(copy) == NUMBERS


@pytest.mark.posix
def test_a_rewrite_with_the_same_size_and_time_is_noticed(path, encode, cache):
    assert len(LineDataset(path)) == 200
    rewrite_unnoticeably(path, encode(b"7\n" * 500))
    assert list(LineDataset(path)) == [7] * 500
    assert len(list(cache.glob("*.v3"))) == 1


@pytest.mark.parametrize(
    "change", ["append", "truncate", *(pytest.param(name, marks=pytest.mark.posix) for name in ("rewrite", "replace"))]
)
def test_a_change_while_open_is_an_error(path, encode, change):
    dataset = LineDataset(path)
    assert dataset[0] == 1000
    if change == "rewrite":
        rewrite_unnoticeably(path, encode(TEXT.replace(b"1199", b"9999")))
    elif change == "replace":
        path.with_name("new").write_bytes(encode(b"1\n"))
        path.with_name("new").replace(path)
    else:
        path.write_bytes(encode(TEXT + b"1\n" if change == "append" else TEXT[:50]))
    time.sleep(0.001)
    for copy in (dataset, dataset, pickle.loads(pickle.dumps(dataset))):
        with pytest.raises(RuntimeError, match=r"numbers\.jsonl has changed"):
            copy[0]


def test_a_changed_line_is_never_returned_even_if_the_stamp_stays(tmp_path, monkeypatch):
    for module in (index, reader):
        monkeypatch.setattr(module, "stamp_of", lambda _: (4, 1, 1, 1))
    path = tmp_path / "a.jsonl"
    path.write_text("1\n2\n")
    dataset = LineDataset(path)
    path.write_text("1\n3\n")
    with pytest.raises(RuntimeError, match="has changed"):
        dataset[1]
    assert list(LineDataset(path)) == [1, 3]


def test_a_change_during_indexing_is_an_error(path, encode, cache, monkeypatch):
    def scan_then_change(chunks, name, scan=index.scan):
        yield from scan(chunks, name)
        path.write_bytes(encode(b"1\n"))

    monkeypatch.setattr(index, "scan", scan_then_change)
    with pytest.raises(RuntimeError, match="changed while it was being indexed"):
        LineDataset(path)
    assert [file.suffix for file in cache.iterdir()] == [".lock"]


@pytest.mark.posix
def test_a_deleted_file_is_named(path):
    dataset = LineDataset(path)
    path.unlink()
    time.sleep(0.001)
    with pytest.raises(FileNotFoundError, match=r"numbers\.jsonl"):
        dataset[0]


@pytest.mark.posix
def test_touching_the_file_ends_nothing_and_keeps_the_index_file(path, cache, builds):
    dataset = LineDataset(path)
    [stored] = cache.glob("*.v3")
    inode = stored.stat().st_ino
    path.touch()
    path.chmod(0o400)
    time.sleep(0.001)
    assert list(dataset) == list(LineDataset(path)) == NUMBERS
    assert (len(builds), stored.stat().st_ino) == (2, inode)


@pytest.mark.parametrize("content", [None, b"", b"x" * 10_000], ids=["deleted", "emptied", "overwritten"])
def test_losing_the_cache_ends_nothing(path, cache, content):
    pickled = pickle.dumps(LineDataset(path))
    if content is None:
        shutil.rmtree(cache)
    else:
        next(cache.glob("*.v3")).write_bytes(content)
    assert list(pickle.loads(pickled)) == NUMBERS


@pytest.mark.parametrize("fill", [b"", b"\0", b"\xff", b"1"], ids=["cut", "zeros", "ones", "digits"])
@pytest.mark.parametrize("damaged", [slice(0, 60), slice(2000, 2100), slice(-9, None), slice(None)], ids=str)
def test_a_damaged_cache_is_rebuilt(path, cache, damaged, fill):
    LineDataset(path)
    [stored] = cache.glob("*.v3")
    whole = stored.read_bytes()
    content = bytearray(whole)
    content[damaged] = fill * len(content[damaged])
    stored.write_bytes(content)
    assert list(LineDataset(path)) == NUMBERS
    assert stored.read_bytes() == whole


def test_an_entry_that_points_at_a_neighbouring_line_is_noticed(tmp_path, cache):
    path = tmp_path / "a.jsonl"
    path.write_text("1\n2\n")
    LineDataset(path)
    [stored] = cache.glob("*.v3")
    start, length, number, checksum = ENTRY.unpack_from(whole := stored.read_bytes())
    stored.write_bytes(ENTRY.pack(start + 2, length, number, checksum) + whole[ENTRY.size :])
    assert list(LineDataset(path)) == [1, 2]


def test_an_unwritable_cache_folder_falls_back_with_a_warning(path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.warns(TorchferryWarning, match="cannot write to .* keeps its index in"):
        assert list(LineDataset(path)) == NUMBERS
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    with pytest.raises(PermissionError, match="Set XDG_CACHE_HOME"):
        LineDataset(path)


@pytest.mark.parametrize("read_at", [reader._read_at, reader._seek_and_read])
def test_threads_share_a_dataset_while_files_open_and_close(path, monkeypatch, read_at):
    monkeypatch.setattr(reader, "_read_at", read_at)
    monkeypatch.setattr(reader, "_MOST_OPEN_FILES", 2)
    dataset, together = LineDataset([path] * 5), threading.Barrier(4)
    order = [position * 203 % 1000 for position in range(400)]

    def read(_):
        together.wait()
        return [dataset[position] for position in order]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == [[NUMBERS[position % 200] for position in order]] * 4


@pytest.mark.fork
def test_forked_workers_read_a_dataset_that_is_already_open(path):
    dataset = LineDataset(path)
    assert dataset[5] == 1005
    loader = torch.utils.data.DataLoader(dataset, 7, num_workers=2, multiprocessing_context="fork")
    assert torch.cat(list(loader)).tolist() == NUMBERS


def test_a_pickle_is_small_and_needs_no_rebuild_or_working_directory(path, builds, monkeypatch):
    monkeypatch.chdir(path.parent)
    pickled = pickle.dumps(LineDataset(path.name)[10:])
    monkeypatch.chdir("/")
    assert list(pickle.loads(pickled)) == NUMBERS[10:]
    assert len(pickled) < 1000
    assert len(builds) == 1


def test_parse_may_be_a_lambda_in_a_spawned_process(path):
    assert in_child(list, LineDataset(path, parse=lambda line: -int(line))[:3]) == [-1000, -1001, -1002]


@pytest.mark.fork
def test_ranks_descriptor_limits_and_a_full_disk(tmp_path):
    script = program("lines_under_limits.py")
    output = succeed([*PYTHON, script], cwd=tmp_path).stdout
    assert "no room in" in output and "big.gz" in output and "XDG_CACHE_HOME" in output
    assert not list(tmp_path.glob("cache/**/*.partial"))
