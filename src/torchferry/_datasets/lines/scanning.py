"""Find the records in a stream of UTF-8: each line that is not blank, with its place and a checksum.

Neighbouring lines form a group with one checksum, as a call for each line would double the time of a scan. A group is
the lines that start in one window of the text; a line longer than a window is a group of its own. So the entries
depend on the text alone, and not on where its chunks end.
"""

import struct
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator

import numpy
import xxhash
from numpy.typing import NDArray

#: Far above real records (a long book is 5 MB), yet reached within a second in a file that has no line ends.
MAX_LINE_BYTES = 128 * 2**20

#: On a few kilobytes, zlib's CRC would take longer than all the rest of a read.
group_checksum = xxhash.xxh3_64_intdigest

#: The start and the length of a record's group, the record's place, and the group's checksum XOR that place.
ENTRY = struct.Struct("<qIQQ")
_ENTRIES = numpy.dtype([("start", "<i8"), ("length", "<u4"), ("place", "<u8"), ("checksum", "<u8")])

#: A place is the line number times this, plus the line's offset in its group. A page costs little more than a line.
WINDOW = 4096

# Files that were joined with `cat` have byte order marks in the middle, too.
_MAY_START_BLANK_LINE = numpy.array([bytes([byte]).isspace() or byte == BOM_UTF8[0] for byte in range(256)])

_Offsets = NDArray[numpy.int64]


def scan(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """Yield runs of packed entries. Memory is bounded by a chunk and a line."""
    start, number = 0, 1
    waiting: list[bytes] = []
    for chunk in chunks:
        waiting.append(chunk)
        if b"\n" not in chunk and sum(map(len, waiting)) <= MAX_LINE_BYTES + WINDOW:
            continue
        text = b"".join(waiting)
        bounds = _line_bounds(text, name, number)
        # The last line is unfinished, so the group in its window may still grow.
        settled = int(bounds.searchsorted((start + bounds[-2]) // WINDOW * WINDOW - start))
        if settled:
            yield _entries(text, bounds[: settled + 1], start, number)
        waiting = [text[bounds[settled] :]]
        start, number = start + int(bounds[settled]), number + settled
    if text := b"".join(waiting):
        bounds = _line_bounds(text, name, number)
        yield _entries(text, bounds[:-1] if text.endswith(b"\n") else bounds, start, number)


def _line_bounds(text: bytes, name: str, number: int) -> _Offsets:
    """Return where each line starts, and then the text's length. The last line has no line end, and may be empty."""
    starts_line = numpy.empty(len(text) // 8 * 8 + 8, numpy.bool_)
    starts_line[-8:], starts_line[0] = False, True
    numpy.equal(numpy.frombuffer(text, numpy.uint8), ord("\n"), out=starts_line[1 : len(text) + 1])
    # Line ends are sparse, and skipping eight bytes at a time finds them twice as fast as one `nonzero`.
    words = starts_line.view(numpy.uint64)
    hits = (words != 0).nonzero()[0]
    within = words[hits].view(numpy.bool_).nonzero()[0]
    bounds: _Offsets = numpy.concatenate((hits[within >> 3] * 8 + (within & 7), [len(text)]))
    if len(text) > MAX_LINE_BYTES and (too_long := numpy.diff(bounds) > MAX_LINE_BYTES).any():
        raise _too_long(text, name, number + int(too_long.argmax()))
    return bounds


def _entries(text: bytes, bounds: _Offsets, start: int, number: int) -> bytes:
    """Return the entries of whole groups. No bytecode runs for an ordinary line or group: `map` stays in C."""
    starts = bounds[:-1]
    windows = (starts + start) // WINDOW
    opens_group = bounds[1:] - starts > WINDOW
    opens_group[0] = True
    opens_group[1:] |= windows[1:] != windows[:-1]
    groups = opens_group.cumsum() - 1
    edges = [*starts[opens_group].tolist(), int(bounds[-1])]
    pieces = map(memoryview(text).__getitem__, map(slice, edges, edges[1:]))
    checksums = numpy.fromiter(map(group_checksum, pieces), numpy.uint64, len(edges) - 1)

    group_bounds = numpy.array(edges, numpy.int64)
    group_starts = group_bounds[groups]
    places = numpy.arange(number, number + len(starts), dtype=numpy.int64) * WINDOW + starts - group_starts
    entries = numpy.empty(len(starts), _ENTRIES)
    entries["start"] = group_starts + start
    entries["length"] = group_bounds[1:][groups] - group_starts
    entries["place"] = places
    entries["checksum"] = checksums[groups] ^ places.view(numpy.uint64)

    suspects = _MAY_START_BLANK_LINE[numpy.frombuffer(text, numpy.uint8)[starts]].nonzero()[0].tolist()
    if blank := [at for at in suspects if not text[bounds[at] : bounds[at + 1]].removeprefix(BOM_UTF8).lstrip()]:
        entries = numpy.delete(entries, blank)
    return entries.tobytes()


def _too_long(text: bytes, name: str, number: int) -> ValueError:
    if number == 1 and text[:1024].removeprefix(BOM_UTF8).lstrip().startswith(b"["):
        guess = "The file looks like one JSON array"
    else:
        guess = "The file may not be text, or may have lost its line ends"
    return ValueError(
        f"{name}:{number}: the line is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB. "
        f"{guess}; LineDataset needs one record on each line."
    )
