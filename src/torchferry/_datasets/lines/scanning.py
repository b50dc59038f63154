"""Find the records in a stream of UTF-8: each line that is not blank, with its place and its checksum."""

import io
import struct
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator

import numpy

#: Far above real records (a long book is 5 MB), yet reached within a second in a file that has no line ends.
MAX_LINE_BYTES = 128 * 2**20

#: A record's first byte, its line number, and its length and CRC-32 with the line end.
ENTRY = struct.Struct("<qQII")
_ENTRIES = numpy.dtype([("start", "<i8"), ("number", "<u8"), ("length", "<u4"), ("checksum", "<u4")])


def scan(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """Yield runs of packed entries. Memory is bounded by a chunk and a line."""
    start, number = 0, 1
    unfinished = bytearray()
    for chunk in chunks:
        lines = io.BytesIO(chunk).readlines()
        if not lines:
            continue
        # A chunk is far shorter than the limit, so only a line that spans chunks can pass it.
        unfinished += lines[0]
        if len(unfinished) > MAX_LINE_BYTES:
            raise _too_long(unfinished, name, number)
        if not unfinished.endswith(b"\n"):
            continue
        lines[0] = bytes(unfinished)
        unfinished = bytearray(b"" if chunk.endswith(b"\n") else lines.pop())
        entries, start = _entries(lines, start, number)
        number += len(lines)
        yield entries
    if unfinished:
        yield _entries([bytes(unfinished)], start, number)[0]


def _entries(lines: list[bytes], start: int, number: int) -> tuple[bytes, int]:
    """Return the lines' entries and where the next line starts. No bytecode runs for a line: `map` stays in C."""
    count = len(lines)
    lengths = numpy.fromiter(map(len, lines), numpy.int64, count)
    ends = start + lengths.cumsum()
    entries = numpy.empty(count, _ENTRIES)
    entries["start"] = ends - lengths
    entries["number"] = numpy.arange(number, number + count)
    entries["length"] = lengths
    entries["checksum"] = numpy.fromiter(map(zlib.crc32, lines), numpy.uint32, count)
    # Files that were joined with `cat` have byte order marks in the middle, too.
    unmarked = map(bytes.removeprefix, lines, [BOM_UTF8] * count)
    filled = numpy.fromiter(map(bool, map(bytes.lstrip, unmarked)), bool, count)
    return (entries if filled.all() else entries[filled]).tobytes(), int(ends[-1])


def _too_long(line: bytearray, name: str, number: int) -> ValueError:
    if number == 1 and line[:1024].removeprefix(BOM_UTF8).lstrip().startswith(b"["):
        guess = "The file looks like one JSON array"
    else:
        guess = "The file may not be text, or may have lost its line ends"
    return ValueError(
        f"{name}:{number}: the line is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB. "
        f"{guess}; LineDataset needs one record on each line."
    )
