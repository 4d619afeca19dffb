"""Reads lines of CSV and LibSVM text, and turns a batch of them into arrays."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from opreg.core.dtypes import INT64, DType
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.files import PathLike, naming
from opreg.core.inference import Shape
from opreg.storage import Csr, Dense, Storage

Parser: TypeAlias = Callable[[Sequence[str]], Sequence[Storage]]
"""Gives arrays with one row for each line, and raises ValueError if any line is bad."""


class Line(NamedTuple):
    path: PathLike
    number: int
    text: str


def lines_of(path: PathLike, comments: bool) -> Iterator[Line]:
    """The lines that hold an item, from a file or from those of a folder in order of name."""
    with naming(path):
        visible = Path(path).glob("[!.]*")
        files = sorted(filter(os.path.isfile, visible)) if os.path.isdir(path) else [Path(path)]
    for each in files:
        # A byte that is no text spoils its line, which is then reported like any bad one.
        with naming(each), open(each, encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                text = line.partition("#")[0] if comments else line
                # Spreadsheets leave commas after the last cell, and in empty rows.
                if text := text.rstrip(", \t\n").lstrip():
                    yield Line(each, number, text)


def parsed_lines(parser: Parser, lines: Sequence[Line]) -> Sequence[Storage]:
    """Parses all lines at once, and only after a failure each alone, to name the first bad one."""
    try:
        return parser([line.text for line in lines])
    except ValueError:
        for path, number, text in lines:
            try:
                parser([text])
            except OpregError as error:
                raise error.within(f"{os.fspath(path)}: line {number}") from None
        raise


def _table(rows: Sequence[str], dtype: DTypeLike, delimiter: str, form: str) -> NDArray[np.generic]:
    """NumPy's reader. Its errors count within rows, so ours quote the text instead."""

    def read(some: Sequence[str]) -> NDArray[np.generic]:
        return np.loadtxt(some, dtype, None, delimiter, ndmin=2, quotechar='"')

    try:
        table = read(rows) if rows else np.empty((0, 1), dtype)
        if len(table) == len(rows):  # An open quote joins rows.
            return table
    except ValueError:
        pass
    if len(rows) == 1:
        raise OpregValueError(f"expected {form}, got {rows[0]!r:.80}")
    for row in rows:
        _table([row], dtype, delimiter, form)
    raise OpregValueError(f"expected {form} throughout")


def parse_csv(shape: Shape, dtype: DType, lines: Sequence[str]) -> list[Storage]:
    """Each line holds the elements of one item."""
    width = math.prod(shape)
    form = f"{width} numbers of type {dtype} with commas between them"
    table = _table(lines, dtype, ",", form)
    if table.shape[1] != width or any(line.count('"') % 2 for line in lines):
        raise OpregValueError(f"expected {form}, got {table.shape[1]} in {lines[0]!r:.80}")
    return [Dense.adopt(table.reshape(len(lines), *shape))]


def parse_libsvm(width: int, dtype: DType, lines: Sequence[str]) -> list[Storage]:
    """The features and the labels of lines such as `label[:weight] [qid:n] index:value ...`."""
    labels, pairs, indptr = [], [], [0]
    for line in lines:
        label, *features = line.split()
        labels.append(label.partition(":")[0] or label)
        pairs += features[1:] if features and features[0].startswith("qid:") else features
        indptr.append(len(pairs))
    classes = _table(labels, dtype, ":", "a number as the label")
    cells = _table(pairs, [("index", INT64), ("value", dtype)], ":", "index:value").reshape(-1)
    columns, values = cells["index"], cells["value"]  # type: ignore[call-overload]
    if (outside := columns[(columns < 0) | (columns >= width)]).size:
        raise OpregValueError(
            f"index {outside[0]} needs a larger shape than ({width},); indices count from 0"
        )
    matrix = Csr.from_parts(values, columns, np.array(indptr), (len(lines), width))
    return [matrix, Dense.adopt(classes.reshape(-1))]
