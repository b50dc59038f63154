"""The cached index of one data file.

    [the decoded text, unless the data file can be read as it is] [one entry for each record] [trailer]

The trailer has a checksum, and each entry has its line's, so damage anywhere is noticed when it matters and opening
costs the same at any size. An index is used only for a data file with the stamp that it was built from.
"""

import contextlib
import os
import shutil
import struct
import tempfile
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from torchferry._datasets.lines import cache
from torchferry._datasets.lines.decoding import decode
from torchferry._datasets.lines.scanning import ENTRY, scan

# Raise it with any change to the layout or to what counts as a record. It is part of the file's name.
_VERSION = 1
_SUMMARY = struct.Struct("<qqqQ QQI")
_TRAILER_BYTES = _SUMMARY.size + 4

# Two writes within one tick of the file system's clock get the same times. Kernels tick every 10 ms or faster;
# file systems that keep whole seconds tick every 2 s or faster.
_FINE_TICK_NS = 20 * 10**6
_COARSE_TICK_NS = 2 * 10**9

Stamp = tuple[int, int, int, int]


def stamp_of(descriptor: int) -> Stamp:
    """What changes whenever a file does. A program can restore the modification time, but not the change time."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class Index(NamedTuple):
    path: str
    stamp: Stamp
    #: The size of the decoded text, which is where the entries begin. 0 if lines are read from the data file.
    copy_bytes: int
    records: int
    #: A checksum of all entries, and so of all lines.
    fingerprint: int

    def has_records_of(self, other: "Index") -> bool:
        return (self.records, self.fingerprint) == (other.records, other.fingerprint)

    def trailer(self) -> bytes:
        summary = _SUMMARY.pack(*self.stamp, self.copy_bytes, self.records, self.fingerprint)
        return summary + zlib.crc32(summary, _VERSION).to_bytes(4, "little")

    def is_stored_in(self, file: BinaryIO) -> bool:
        """Whether an index file has these records at these places, whatever its stamp."""
        stored = _read_trailer(file, self.path)
        return stored is not None and stored._replace(stamp=self.stamp) == self


def get_index(source: str, name: str, *, rebuild: bool = False) -> Index:
    """Return the index of a file as it is now, from the cache unless `rebuild` is set. Errors call the file `name`."""
    path = cache.cache_path(source, _VERSION)
    with open(source, "rb") as data:
        if not rebuild and (index := _cached(path, data)):
            return index
        with cache.turn_to_write(path) as locked:
            if not rebuild and (index := _cached(path, data)):  # Another rank built it while this one waited.
                return index
            with cache.draft(path, locked=locked, source=name) as output:
                index = _build(data, name, output, path)
                output.close()
                if rebuild or not _restamp(index):
                    os.replace(output.name, path)
                return index


def _read_trailer(file: BinaryIO, path: str) -> Index | None:
    """Return what an index file says of itself, or None if it is damaged."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _TRAILER_BYTES, 0))
    trailer = file.read(_TRAILER_BYTES)
    if len(trailer) != _TRAILER_BYTES:
        return None
    fields = _SUMMARY.unpack_from(trailer)
    index = Index(path, fields[:4], *fields[4:])
    whole = size == index.copy_bytes + index.records * ENTRY.size + _TRAILER_BYTES
    return index if whole and trailer == index.trailer() else None


def _restamp(index: Index) -> bool:
    """Keep the cached file if only its stamp is out of date: on NFS, replacing it would break other nodes' mappings."""
    with contextlib.suppress(OSError), open(index.path, "r+b") as file:
        if index.is_stored_in(file):
            file.seek(-_TRAILER_BYTES, os.SEEK_END)
            file.write(index.trailer())
            return True
    return False


def _cached(path: str, data: BinaryIO) -> Index | None:
    try:
        with open(path, "rb") as file:
            index = _read_trailer(file, path)
    except OSError:
        return None
    return index if index and index.stamp == stamp_of(data.fileno()) else None


def _build(data: BinaryIO, name: str, output: BinaryIO, path: str) -> Index:
    stamp = stamp_of(data.fileno())
    _outwait_tick(changed_ns=stamp[2])
    text = decode(data, name)
    fingerprint = 0
    with tempfile.TemporaryFile(dir=os.path.dirname(path)) as entries:
        for run in scan(text.chunks if text.verbatim else _copying(text.chunks, output), name):
            entries.write(run)
            fingerprint = zlib.crc32(run, fingerprint)
        if stamp_of(data.fileno()) != stamp:
            raise RuntimeError(f"{name} changed while it was being indexed. Open it once it is completely written.")
        index = Index(path, stamp, output.tell(), entries.tell() // ENTRY.size, fingerprint)
        entries.seek(0)
        shutil.copyfileobj(entries, output)
    output.write(index.trailer())
    return index


def _outwait_tick(changed_ns: int) -> None:
    """Wait until a further write to the file would be sure to change its stamp."""
    tick = _FINE_TICK_NS if changed_ns % 10**9 else _COARSE_TICK_NS
    age = time.time_ns() - changed_ns
    if 0 <= age < tick:
        time.sleep((tick - age) / 1e9)


def _copying(chunks: Iterator[bytes], output: BinaryIO) -> Iterator[bytes]:
    for chunk in chunks:
        output.write(chunk)
        yield chunk
