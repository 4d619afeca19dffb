"""Tables of numbers, as programs and spreadsheets save them."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nd.io.lines import Block, Format
from nd.io.numbers import scanned, table_of
from opreg.core.dtypes import FLOAT64, DType
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.storage import Dense, Storage

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", None: "spaces"}
_PADDING = ",;| \t\n"  # Spreadsheets leave separators after the last cell, and in empty rows.

_CELL = re.compile(r'"[^"]*"|[^,;\t|]+')
_WORD = re.compile(r"(?<![\w.])[^\W\d_]")
_VALUE = re.compile(
    r"[+-]?([\d.,]+(e[+-]?\d+)?|nan|inf(inity)?)|#?n/?a|null|none|true|false|#\S*[!?]", re.I
)
"""A number, or what programs write in the place of one."""
_DECIMAL_COMMA = re.compile(r"\d,(\d\d?|\d{4,})(?!\d)|(?<!\d)(0|\d{4,}),\d")
"""A comma that cannot be one between thousands."""
_PLAIN_DIGITS = {0x2212: "-"} | {0xFEE0 + ord(each): each for each in "0123456789+-."}
_SWAP_MARKS = str.maketrans(",.", ".,")


class Layout(NamedTuple):
    separator: str | None = ","
    decimal_comma: bool = False

    def table(self, rows: Sequence[str], dtype: DType) -> NDArray[Any] | None:
        if not all(map(str.isascii, rows)):  # as in text that was typeset, or typed full-width
            rows = [row.translate(_PLAIN_DIGITS) for row in rows]
        separator = self.separator
        if self.decimal_comma:
            # A point, which may stand between thousands here, becomes a comma and so an error.
            separator = separator and separator.translate(_SWAP_MARKS)
            rows = [row.translate(_SWAP_MARKS) for row in rows]
        table = _plain_table(rows, dtype, separator or " ")
        return table_of(rows, dtype, separator) if table is None else table


def _plain_table(rows: Sequence[str], dtype: DType, separator: str) -> NDArray[Any] | None:
    found = scanned(rows, dtype)
    if found is None or separator == "." or len(found.marks) % len(rows):
        return None
    width = len(found.marks) // len(rows)
    if found.marks.tobytes() != (separator * (width - 1) + "\n").encode() * len(rows):
        return None
    numbers = found.at(slice(None), dtype)
    return None if numbers is None else numbers.reshape(len(rows), width)


class Csv(Format):
    """Each line holds the elements of one item."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self._shape, self._width, self._dtype = shape, math.prod(shape), dtype
        self._header: list[str] = []

    def trimmed(self, lines: list[str]) -> list[str]:
        return [*map(str.rstrip, lines, itertools.repeat(_PADDING))]

    def examine(self, sample: list[str]) -> tuple[Layout, int]:
        start = self._count_headings(sample)
        return self._layout([*filter(None, sample[start:])]), start

    def _count_headings(self, sample: Sequence[str]) -> int:
        """How many lines it takes to get past the title and the header."""
        filled = [(number, text) for number, text in enumerate(sample, 1) if text]
        by_spaces = bool(filled) and len(_cells(filled[-1][1])) == 1 < self._width
        count, header = 0, list[str]()
        for number, text in filled:
            cells = text.split() if by_spaces else _cells(text)
            if not (text.startswith("# ") or self._is_heading(cells)):
                self._check_header(header)
                return count
            count, header = number, cells
        return 0  # There is nothing but words, so the first line is reported as a bad item.

    def _is_heading(self, cells: Sequence[str]) -> bool:
        """A line that has an item's width, and any value in it, is a damaged item instead."""
        values = [bool(_VALUE.fullmatch(cell)) for cell in cells]
        if not any(map(_WORD.search, cells)) or values[0]:
            return False
        return len(cells) != self._width or not any(values)

    def _check_header(self, header: list[str]) -> None:
        """Columns go by position, so the files of a folder must have them in one order."""
        if header != self._header and sorted(header) == sorted(self._header):
            raise OpregValueError(f"its columns are not in the order {self._header!r:.200}")
        self._header = self._header or header

    def _layout(self, sample: Sequence[str]) -> Layout:
        """The first one in which the first item has the right width."""
        first = sample[0] if sample else ""
        present = [mark for mark in _SEPARATORS if (mark or " ") in first]
        for separator in present:
            within_cells = sample
            if separator == ",":
                within_cells = [cell for row in sample for cell in re.findall('"([^"]*)"', row)]
            layout = Layout(separator, any(map(_DECIMAL_COMMA.search, within_cells)))
            table = layout.table([first], FLOAT64)
            if table is not None and table.shape[1] == self._width:
                return layout
        # The first item is bad, or has one cell. This only words the error.
        return Layout(next((mark for mark in present if mark in (";", "\t")), ","))

    def parse(self, blocks: Sequence[Block]) -> list[Storage]:
        tables = [self._table(block.layout, block.texts) for block in blocks]
        table = tables[0] if len(tables) == 1 else np.concatenate(tables)
        return [Dense.adopt(table.reshape(len(table), *self._shape))]

    def _table(self, layout: Layout, rows: Sequence[str]) -> NDArray[Any]:
        table = layout.table(rows, self._dtype)
        if table is None:
            raise OpregValueError(
                f"expected {self._width} numbers of type {self._dtype}, got {rows[0]!r:.80}; "
                f"the file has {_SEPARATORS[layout.separator]} between cells and a decimal "
                f"{'comma' if layout.decimal_comma else 'point'}, and cells must be bare numbers"
            )
        if table.shape[1] != self._width:
            raise OpregValueError(
                f"expected {self._width} numbers, for the shape {self._shape or (1,)}, "
                f"got {table.shape[1]} in {rows[0]!r:.80}"
            )
        return table


def _cells(text: str) -> list[str]:
    """Those that are not empty, whichever mark separates them."""
    return [*filter(None, (cell.strip('" ') for cell in _CELL.findall(text)))]
