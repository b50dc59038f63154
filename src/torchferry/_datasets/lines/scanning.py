"""Find the records in a stream of UTF-8: each line that is not blank, with its place and its checksum."""

import io
import struct
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator

import numpy
import xxhash

#: Far above real records (a long book is 5 MB), yet reached within a second in a file that has no line ends.
MAX_LINE_BYTES = 128 * 2**20

#: On lines of a few hundred bytes, zlib's CRC would take longer than all the rest of the scan.
line_checksum = xxhash.xxh3_64_digest

#: A record's first byte, its line number, and its length and checksum with the line end.
ENTRY = struct.Struct("<qQI8s")
_ENTRIES = numpy.dtype([("start", "<i8"), ("number", "<u8"), ("length", "<u4"), ("checksum", "V8")])

# Files that were joined with `cat` have byte order marks in the middle, too.
_MAY_START_BLANK_LINE = numpy.array([bytes([byte]).isspace() or byte == BOM_UTF8[0] for byte in range(256)])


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
        entries, start = _entries(lines, start, number, chunk, chunk.index(b"\n") + 1)
        number += len(lines)
        yield entries
    if unfinished:
        yield _entries([bytes(unfinished)], start, number, b"", 0)[0]


def _entries(lines: list[bytes], start: int, number: int, chunk: bytes, second: int) -> tuple[bytes, int]:
    """Return the lines' entries and where the next line starts. All but the first lie in `chunk`, from `second` on.

    No bytecode runs for an ordinary line: `map` stays in C.
    """
    count = len(lines)
    lengths = numpy.fromiter(map(len, lines), numpy.int64, count)
    ends = lengths.cumsum()
    entries = numpy.empty(count, _ENTRIES)
    entries["start"] = ends - lengths + start
    entries["number"] = numpy.arange(number, number + count)
    entries["length"] = lengths
    entries["checksum"] = numpy.frombuffer(b"".join(map(line_checksum, lines)), "V8")
    first_bytes = numpy.frombuffer(chunk, numpy.uint8)[ends[:-1] + (second - lengths[0])]
    suspects = [0, *(_MAY_START_BLANK_LINE[first_bytes].nonzero()[0] + 1).tolist()]
    if blank := [at for at in suspects if not lines[at].removeprefix(BOM_UTF8).lstrip()]:
        entries = numpy.delete(entries, blank)
    return entries.tobytes(), start + int(ends[-1])


def _too_long(line: bytearray, name: str, number: int) -> ValueError:
    if number == 1 and line[:1024].removeprefix(BOM_UTF8).lstrip().startswith(b"["):
        guess = "The file looks like one JSON array"
    else:
        guess = "The file may not be text, or may have lost its line ends"
    return ValueError(
        f"{name}:{number}: the line is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB. "
        f"{guess}; LineDataset needs one record on each line."
    )
