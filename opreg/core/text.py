"""Text that comes from users' files: parses it within limits, and shows it safely."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.core.errors import OpregValueError

MAX_NESTING = 64

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def parse_json(source: str | bytes, **options: Any) -> Any:
    """JSON in UTF-8, UTF-16 or UTF-32, with or without a BOM. The options are json.loads'."""
    try:
        text = source if isinstance(source, str) else source.decode(json.detect_encoding(source))
    except UnicodeDecodeError as error:
        raise OpregValueError(f"byte {error.start} is not {error.encoding} text") from None
    text = text.lstrip("\ufeff")
    if _nesting(text) > MAX_NESTING:
        raise OpregValueError(f"JSON may nest {MAX_NESTING} levels deep at most")
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        fault = "is truncated" if cut else f"is invalid ({error.msg.removesuffix(' at')})"
        raise OpregValueError(f"line {error.lineno}, column {error.colno}: JSON {fault}") from None
    except OpregValueError:
        raise
    except ValueError:
        raise OpregValueError("JSON holds an integer with too many digits") from None


def _nesting(text: str) -> int:
    """Measured before parsing, because the parser recurses on the C stack."""
    outside_strings = "".join(_ESCAPE.sub("", text).split('"')[::2]).encode("ascii", "ignore")
    changes = _DEPTH_CHANGE[np.frombuffer(outside_strings, np.uint8)]
    return int(changes[changes != 0].cumsum(dtype=np.int32).max(initial=0))


def encoded(text: str) -> bytes:
    """The UTF-8 of text, which a lone surrogate does not have."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise OpregValueError(f"{text!r:.80} is not valid Unicode") from None


def printable(text: str) -> str:
    """The text on one line, with whatever could steer a terminal written as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(titles: Sequence[str], rows: Sequence[Sequence[str | int]]) -> str:
    """Aligned columns under their titles. Numbers go to the right."""
    numeric = {i for row in rows for i, cell in enumerate(row) if isinstance(cell, int)}
    cells = [[f"{c:,}" if isinstance(c, int) else printable(c) for c in row] for row in rows]
    # One very long cell overflows its column, and so does not pad every other row.
    widths = [min(max(map(_width, column)), 60) for column in zip(titles, *cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        gaps = [" " * (width - _width(cell)) for width, cell in zip(widths, row, strict=True)]
        padded = [gaps[i] + c if i in numeric else c + gaps[i] for i, c in enumerate(row)]
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, [titles, ["-" * width for width in widths], *cells]))


def _width(text: str) -> int:
    """In terminal cells, of which an East Asian character takes two."""
    if text.isascii():
        return len(text)
    spacing = [c for c in text if not unicodedata.combining(c)]
    return len(spacing) + sum(unicodedata.east_asian_width(c) in "WF" for c in spacing)
