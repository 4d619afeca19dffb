"""Text that comes from users' files: parses it within limits, and shows it safely."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.core.errors import OpregValueError, printable

MAX_NESTING = 64
_TABLE_WIDTH = 240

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


def table(titles: Sequence[str], rows: Sequence[Sequence[str | int]]) -> str:
    """Aligned columns under their titles. Numbers go to the right, and long cells are wrapped."""
    # Only the command line draws tables, so nobody else waits for these imports.
    from rich.console import Console
    from rich.rule import Rule
    from rich.table import Table
    from rich.text import Text

    layout = Table(box=None, padding=(0, 2, 0, 0))
    for at, title in enumerate(titles):
        numeric = any(isinstance(row[at], int) for row in rows)
        layout.add_column(title, justify="right" if numeric else "left", overflow="fold")
    layout.add_row(*[Rule(characters="-") for _ in titles])
    for row in rows:
        layout.add_row(*[Text(f"{c:,}" if isinstance(c, int) else printable(c)) for c in row])
    lines = Console(width=_TABLE_WIDTH).render_lines(layout)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)
