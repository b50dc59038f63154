"""From a line to a record: exactly what `json.loads` gives, mostly at orjson's speed."""

import json
from typing import Any

import orjson

# orjson refuses what it reads differently from json (NaN, lone surrogates), but for one thing: it rounds an integer
# beyond 64 bits to a float. The shortest such has 19 digits. Translating finds them far faster than a regex would.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19
# Of every sixth byte, three in a row lie in such a number. That alone clears most lines of text.
_SAMPLE_STEP, _SAMPLED_NUMBER = 6, b"000"


def parse_json(line: str | bytes) -> Any:
    data = line.encode("utf-8", "surrogatepass") if isinstance(line, str) else line
    if (  # `in` is slower than `find`: it first tries for an integer.
        data[::_SAMPLE_STEP].translate(_DIGITS_TO_ZERO).find(_SAMPLED_NUMBER) < 0
        or data.translate(_DIGITS_TO_ZERO).find(_LONG_NUMBER) < 0
    ):
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass
    return json.loads(data.decode("utf-8", "surrogatepass"))


def is_unfinished_json(line: bytes) -> bool:
    """Whether a line is the valid start of a JSON value that does not end on it."""
    try:
        json.loads(line.decode("utf-8", "replace"))
    except json.JSONDecodeError as error:
        return error.pos >= len(error.doc.rstrip())
    except (ValueError, RecursionError):  # Reading the record will report it.
        pass
    return False


def describe_failure(error: Exception, line: bytes, *, as_json: bool) -> str:
    shown = f"The line begins: {line[:80].decode('utf-8', 'replace')!r}"
    if isinstance(error, UnicodeDecodeError):
        return (
            f"byte {error.start + 1} of the line is not UTF-8. Save the file as UTF-8, "
            f"for example with `iconv -f WINDOWS-1252 -t UTF-8`. {shown}"
        )
    if as_json and isinstance(error, json.JSONDecodeError):
        hint = "" if line.lstrip().startswith((b"{", b"[")) else " For lines of text, pass parse=str."
        return f"not valid JSON ({error.msg}: column {error.pos + 1}).{hint} {shown}"
    return f"the line could not be parsed ({type(error).__name__}: {error}). {shown}"
