"""Cut a stream of chunks at its line ends, and give each record an entry."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator

from torchferry._datasets.lines.entries import line_checksum, pack

#: Far above real records (a long book is 5 MB), yet reached within a second in a file that has no line ends.
MAX_LINE_BYTES = 128 * 2**20


def scan(chunks: Iterable[bytes], name: str) -> Iterator[bytearray]:
    """Yield runs of packed entries. Memory is bounded by a chunk and a line."""
    start, number = 0, 1
    unfinished: list[bytes | memoryview] = []
    for chunk in chunks:
        # No chunk is as long as the limit, so only a line that spans several can pass it.
        if sum(map(len, unfinished)) + (chunk.find(b"\n") + 1 or len(chunk)) > MAX_LINE_BYTES:
            raise _too_long(b"".join(piece[:1024] for piece in unfinished), name, number)
        if end := chunk.rfind(b"\n") + 1:
            text = b"".join([*unfinished, memoryview(chunk)[:end]])
            entries, number = pack(text, start, number, line_checksum)
            yield entries
            start, unfinished = start + len(text), []
        unfinished.append(chunk[end:])
    yield pack(b"".join(unfinished), start, number, line_checksum)[0]


def _too_long(head: bytes, name: str, number: int) -> ValueError:
    if number == 1 and head.removeprefix(BOM_UTF8).lstrip().startswith(b"["):
        guess = "The file looks like one JSON array"
    else:
        guess = "The file may not be text, or may have lost its line ends"
    return ValueError(
        f"{name}:{number}: the line is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB. "
        f"{guess}; LineDataset needs one record on each line."
    )
