"""LibSVM's format: lines such as `label[:weight] [qid:n] index:value ... [# comment]`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nd.io.lines import Format
from nd.io.numbers import table_of
from opreg.core.dtypes import INT64, DType
from opreg.core.errors import OpregValueError
from opreg.storage import Csr, Dense, Storage


class LibSvm(Format):
    """Gives the features, and then the labels."""

    def __init__(self, width: int, dtype: DType) -> None:
        self._width, self._dtype = width, dtype

    def rows(self, lines: Iterator[str]) -> tuple[None, Iterator[tuple[int, str]]]:
        numbered = enumerate(map(str.strip, lines, itertools.repeat(", \t\n")), 1)
        return None, (
            (number, text.partition("#")[0]) for number, text in numbered if text[:1] != "#"
        )

    def parse(self, runs: Sequence[tuple[object, list[str]]]) -> list[Storage]:
        rows = [row for _, own in runs for row in own]
        labels, values, columns, indptr = self._parts(rows)
        if (outside := columns[(columns < 0) | (columns >= self._width)]).size:
            raise OpregValueError(
                f"index {outside[0]} needs a larger shape than ({self._width},); "
                "indices count from 0"
            )
        matrix = Csr.from_parts(values, columns, indptr, (len(rows), self._width))
        return [matrix, Dense.adopt(labels)]

    def _parts(self, rows: Sequence[str]) -> tuple[NDArray[Any], ...]:
        labels, pairs, indptr = [], [], [0]
        for row in rows:
            label, *features = row.split() or [row]
            labels.append(label.partition(":")[0] or label)
            pairs += features[1:] if features and features[0].startswith("qid:") else features
            indptr.append(len(pairs))
        classes = _column(labels, self._dtype, "a number as the label")
        cells = _column(pairs, [("index", INT64), ("value", self._dtype)], "index:value")
        return classes, cells["value"], cells["index"], np.array(indptr)


def _column(words: Sequence[str], dtype: DTypeLike, form: str) -> NDArray[Any]:
    table = table_of(words, dtype, ":")
    if table is None:
        bad = next((word for word in words if table_of([word], dtype, ":") is None), words[0])
        raise OpregValueError(f"expected {form}, got {bad!r:.80}")
    return table.reshape(-1)
