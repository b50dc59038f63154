"""Read one file's records by number: each as it was when the file was opened, or not at all.

Entries and lines are read by position, so threads and forked children share no file offset, a process's memory does
not grow with what it has read, and a file cut short is an error where a mapping would give SIGBUS. Descriptors are
opened on demand, never travel, and are bounded for the whole process.
"""

import collections
import os
import sys
import threading
import weakref
import zlib
from typing import Any

from torchferry._datasets.lines.index import Index, get_index, read_trailer, stamp_of
from torchferry._datasets.lines.scanning import ENTRY, MAX_LINE_BYTES

# Each open file costs two descriptors. Staying well below 1,024 keeps the program's own ones usable with select().
_MOST_OPEN_FILES = 256
_DESCRIPTORS_ALLOWED_A_FILE = 8

_seek_lock = threading.Lock()
_opened: collections.deque[weakref.ref["LineFile"]] = collections.deque()


def _seek_and_read(descriptor: int, length: int, start: int) -> bytes:
    """Stands in for pread on Windows, where no process forks."""
    with _seek_lock:
        os.lseek(descriptor, start, os.SEEK_SET)
        return os.read(descriptor, length)


_read_at = getattr(os, "pread", _seek_and_read)


def _open_files_allowed() -> int:
    limit = os.sysconf("SC_OPEN_MAX") if sys.platform != "win32" else -1
    return _MOST_OPEN_FILES if limit < 0 else min(limit // _DESCRIPTORS_ALLOWED_A_FILE, _MOST_OPEN_FILES)


class _Descriptors:
    """A data file and its index, open until the last thread lets go of them."""

    def __init__(self, source: str, index: Index) -> None:
        self.index = index
        with open(source, "rb", buffering=0) as data, open(index.path, "rb", buffering=0) as entries:
            found = read_trailer(entries, index.path)
            self.usable = found is not None and found.has_records_of(index) and found.copy_bytes == index.copy_bytes
            self.data, self.entries = self._keep(data.fileno()), self._keep(entries.fileno())
        self.text = self.entries if index.copy_bytes else self.data

    def _keep(self, descriptor: int) -> int:
        kept = os.dup(descriptor)
        weakref.finalize(self, os.close, kept).atexit = False
        return kept

    def read(self, record: int) -> tuple[bytes, int] | None:
        """Return a line and its number, or None if either file is no longer what it was."""
        index = self.index
        entry = _read_at(self.entries, ENTRY.size, index.copy_bytes + record * ENTRY.size)
        if not self.usable or len(entry) != ENTRY.size:
            return None
        start, number, length, checksum = ENTRY.unpack(entry)
        if not (0 < length <= MAX_LINE_BYTES and 0 <= start < (index.copy_bytes or index.stamp[0])):
            return None
        line = _read_at(self.text, length, start)
        return (line, number) if zlib.crc32(line) == checksum and stamp_of(self.data) == index.stamp else None


class LineFile:
    def __init__(self, name: str) -> None:
        self.name = name
        self._source = os.path.realpath(name)
        self._index = get_index(self._source, name)
        self._descriptors: _Descriptors | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptors": None}

    def __len__(self) -> int:
        return self._index.records

    def read(self, record: int) -> tuple[bytes, int]:
        """Return a record's line, as stored, and its line number."""
        try:
            found = (self._descriptors or self._open()).read(record)
        except FileNotFoundError:
            found = None
        return found or self._recover(record)

    def _open(self) -> _Descriptors:
        allowed = _open_files_allowed()
        while len(_opened) >= allowed:
            if (oldest := _opened.popleft()()) is not None:
                oldest._descriptors = None
        descriptors = self._descriptors = _Descriptors(self._source, self._index)
        _opened.append(weakref.ref(self))
        return descriptors

    def _recover(self, record: int) -> tuple[bytes, int]:
        """Go on if the records are the same: a `touch`, a `chmod` or a cleared cache must not end a long run."""
        for rebuild in (False, True):
            index = get_index(self._source, self.name, rebuild=rebuild)
            if not index.has_records_of(self._index):
                break
            self._index = index
            if found := self._open().read(record):
                return found
        raise RuntimeError(
            f"{self.name} has changed since the LineDataset was made, so its indices no longer mean the same records. "
            "Make a new LineDataset, and keep the file as it is while that is in use."
        )
