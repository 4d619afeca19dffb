"""LibSVM's format: lines such as `label[:weight] [qid:n] index:value ... [# comment]`."""

import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nd.io.lines import Block, Format
from nd.io.numbers import scanned, table_of
from opreg.core.dtypes import INT64, DType
from opreg.core.errors import OpregValueError
from opreg.storage import Csr, Dense, Storage

_QUERY = re.compile(r"^(\S+) qid:\S*(?= [^q]|$)")


class LibSvm(Format):
    """Gives the features, and then the labels."""

    def __init__(self, width: int, dtype: DType) -> None:
        self._width, self._dtype = width, dtype

    def trimmed(self, lines: list[str]) -> list[str]:
        if any(map(operator.contains, lines, itertools.repeat("#"))):
            lines = [line.partition("#")[0] for line in lines]
        return [*map(str.strip, lines, itertools.repeat(", \t\n"))]

    def parse(self, blocks: Sequence[Block]) -> list[Storage]:
        rows = [*itertools.chain.from_iterable(block.texts for block in blocks)]
        labels, values, columns, indptr = self._plain_parts(rows) or self._parts(rows)
        if columns.size and not 0 <= columns.min() <= columns.max() < self._width:
            outside = columns[(columns < 0) | (columns >= self._width)]
            raise OpregValueError(
                f"index {outside[0]} needs a larger shape than ({self._width},); "
                "indices count from 0"
            )
        matrix = Csr.from_parts(values, columns, indptr, (len(rows), self._width))
        return [matrix, Dense.adopt(labels)]

    def _plain_parts(self, rows: Sequence[str]) -> tuple[Any, ...] | None:
        """As _parts, for rows that have a label and then only `index:value`, or else None."""
        if " qid:" in rows[0]:
            rows = [_QUERY.sub(r"\1", row) for row in rows]
        # Where indices could be large, they must not be as rough as a float32 may be.
        if self._width > 2**53 or (found := scanned(rows, self._dtype)) is None:
            return None
        is_index = found.marks == ord(":")
        indices, ends = np.flatnonzero(is_index), np.flatnonzero(found.marks == ord("\n"))
        starts = np.concatenate([[0], ends[:-1] + 1])
        spaces = np.count_nonzero(found.marks == ord(" "))
        if (
            len(is_index) != 2 * len(indices) + len(rows)
            or spaces != len(indices)
            or is_index[starts].any()
            or (is_index[1:] & is_index[:-1]).any()
        ):
            return None
        labels, values = (found.at(each, self._dtype) for each in (starts, indices + 1))
        columns = found.at(indices, INT64)
        if labels is None or values is None or columns is None:
            return None
        return labels, values, columns, indices.searchsorted(np.append(starts, len(is_index)))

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
