"""A record's entry in the index: where its line lies, its number and its checksum.

Loader checkpoints hold a checksum of these entries, so a later layout must still be able to give that same number.
"""

import io
import struct
from codecs import BOM_UTF8
from collections.abc import Callable

import numpy
import xxhash

#: zlib's CRC would double the time of a scan.
line_checksum = xxhash.xxh3_64_intdigest

#: The start and the length of a line with its line end, its number, and its checksum XOR that number.
ENTRY = struct.Struct("<qIQQ")
_ENTRIES = numpy.dtype([("start", "<i8"), ("length", "<u4"), ("number", "<u8"), ("checksum", "<u8")])

# Files that were joined with `cat` have byte order marks in the middle, too.
_MAY_START_BLANK_LINE = numpy.array([bytes([byte]).isspace() or byte == BOM_UTF8[0] for byte in range(256)])


def pack_in_python(text: bytes, start: int, number: int, checksum: Callable[[bytes], int], /) -> tuple[bytearray, int]:
    """Return the entries of the lines that are not blank, and the next line's number.

    The text lies at `start` in its file and begins with line `number`.
    """
    lines = io.BytesIO(text).readlines()
    lengths = numpy.fromiter(map(len, lines), numpy.int64, len(lines))
    offsets = lengths.cumsum() - lengths
    numbers = numpy.arange(number, number + len(lines), dtype=numpy.uint64)
    entries = numpy.empty(len(lines), _ENTRIES)
    entries["start"], entries["length"], entries["number"] = offsets + start, lengths, numbers
    entries["checksum"] = numpy.fromiter(map(checksum, lines), numpy.uint64, len(lines)) ^ numbers
    suspects = _MAY_START_BLANK_LINE[numpy.frombuffer(text, numpy.uint8)[offsets]].nonzero()[0].tolist()
    if blank := [at for at in suspects if not lines[at].removeprefix(BOM_UTF8).lstrip()]:
        entries = numpy.delete(entries, blank)
    return bytearray(entries.tobytes()), number + len(lines)


try:
    from torchferry._datasets.lines._entries import pack
except ImportError:  # There was no compiler.
    pack = pack_in_python

IS_BUILT = pack is not pack_in_python

__all__ = ["ENTRY", "IS_BUILT", "line_checksum", "pack"]
