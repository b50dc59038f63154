"""Reads one file's records by number. A record that has changed since the file was opened raises an error.

The index is mapped, and lines are read by position: threads and forked children share no file offset, private memory
does not grow with what was read, and a data file cut short is an error where a mapping would give SIGBUS.
Descriptors are opened on demand, are never pickled, and are bounded for the whole process.
"""

import collections
import contextlib
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable

from torchferry._datasets.lines.entries import ENTRY, MAX_LINE_BYTES, line_checksum
from torchferry._datasets.lines.index import Index, get_index, stamp_of
from torchferry._platform import descriptor_limit

# An open file costs three descriptors. Staying below 1,024 keeps the program's own ones usable with select().
_MOST_OPEN_FILES = 256
_DESCRIPTORS_ALLOWED_A_FILE = 12
# Checksums guard each line that is read. A stat notices changes to other lines, but costs half of a read.
_CHECK_SECONDS = 1e-4
# A rename takes milliseconds. After this long, a refusal has another cause and is raised.
_RENAME_SECONDS = 5
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)

_seek_lock = threading.Lock()
_opened: collections.deque[weakref.ref["LineFile"]] = collections.deque()


def _seek_and_read(descriptor: int, length: int, start: int) -> bytes:
    """Stands in for pread on Windows, where no process forks."""
    with _seek_lock:
        os.lseek(descriptor, start, os.SEEK_SET)
        return os.read(descriptor, length)


_read_at = getattr(os, "pread", _seek_and_read)


class _IndexReplaced(Exception):
    """The cache no longer holds the index that a file was opened with."""


class _OpenFile:
    """A data file and its index, open until the last thread lets go of them."""

    def __init__(self, source: str, index: Index) -> None:
        self._index = index
        self._next_check = 0.0
        self._first_entry = index.copy_bytes
        self._text_bytes = index.copy_bytes or index.stamp[0]
        self._descriptors: list[int] = []
        self._data = self._open(source)
        cached = self._open_index()
        if os.fstat(cached).st_size < index.file_bytes:
            raise _IndexReplaced
        self._entries = mmap.mmap(cached, index.file_bytes, access=mmap.ACCESS_READ)
        if not index.is_stored_in(self._entries):
            raise _IndexReplaced
        self._text = cached if index.copy_bytes else self._data

    def _open(self, path: str) -> int:
        self._descriptors.append(os.open(path, _READ_BYTES))
        return self._descriptors[-1]

    def _open_index(self) -> int:
        """Windows refuses to open a file while another builder is renaming its own index to that name."""
        deadline = time.monotonic() + _RENAME_SECONDS
        while os.name == "nt" and time.monotonic() < deadline:
            with contextlib.suppress(PermissionError):
                return self._open(self._index.path)
            time.sleep(0.05)
        return self._open(self._index.path)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone at exit.
        for descriptor in self._descriptors:
            close(descriptor)

    def read(self, record: int) -> tuple[bytes, int] | None:
        """Return a line and its number, or None if either file is no longer what it was."""
        if (now := time.perf_counter()) > self._next_check:
            if stamp_of(self._data) != self._index.stamp:
                return None
            self._next_check = now + _CHECK_SECONDS
        start, length, number, checksum = ENTRY.unpack_from(self._entries, self._first_entry + record * ENTRY.size)
        if length > MAX_LINE_BYTES or not 0 <= start < self._text_bytes:
            return None
        line = _read_at(self._text, length, start)
        return (line, number) if line_checksum(line) ^ number == checksum else None


class LineFile:
    def __init__(self, name: str) -> None:
        self.name = name
        self._source = os.path.realpath(name)
        self._index = get_index(self._source, name)
        self._open_file: _OpenFile | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_open_file": None}

    def __len__(self) -> int:
        return self._index.records

    @property
    def fingerprint(self) -> int:
        """A checksum of the decoded text, whatever the file's name, times and compression."""
        return self._index.fingerprint

    def read(self, record: int) -> tuple[bytes, int]:
        """Return a record's line, with its line end, and its line number."""
        try:
            found = (self._open_file or self._open()).read(record)
        except (FileNotFoundError, _IndexReplaced):
            found = None
        return found or self._recover(record)

    def _open(self) -> _OpenFile:
        allowed = min(descriptor_limit() // _DESCRIPTORS_ALLOWED_A_FILE, _MOST_OPEN_FILES)
        while len(_opened) >= allowed:
            if (oldest := _opened.popleft()()) is not None:
                oldest._open_file = None
        open_file = self._open_file = _OpenFile(self._source, self._index)
        _opened.append(weakref.ref(self))
        return open_file

    def _recover(self, record: int) -> tuple[bytes, int]:
        """Go on if the records are the same: a `touch`, a `chmod` or a cleared cache must not end a long run."""
        for rebuild in (False, True):
            self._open_file = None  # Windows cannot replace an index that is open.
            index = get_index(self._source, self.name, rebuild=rebuild)
            if (index.records, index.fingerprint) != (len(self), self.fingerprint):
                break
            self._index = index
            with contextlib.suppress(_IndexReplaced):
                if found := self._open().read(record):
                    return found
        raise RuntimeError(
            f"{self.name} has changed since the LineDataset was made, so its indices no longer mean the same records. "
            "Make a new LineDataset, and keep the file as it is while that is in use."
        )
