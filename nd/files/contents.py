"""What a file of arrays holds, whatever its format. A sparse array is held as its parts."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nd.files.binary import Block
from opreg.core.dtypes import INT64, as_dtype
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, moved
from opreg.storage import Csr, Dense, RowSparse, Spec, Storage, spec_of
from opreg.storage.csr import columns_ascend

PARTS = {
    "default": ("data",),
    "row_sparse": ("data", "indices"),
    "csr": ("data", "indptr", "indices"),
}
"""The plain arrays behind each storage type. Both orders are those of .params."""


class Stored(NamedTuple):
    """One array, whose values have not been read."""

    spec: Spec
    parts: Sequence[Block]

    @classmethod
    def checked(cls, stype: str, shape: Shape, parts: Sequence[Block]) -> "Stored":
        """Makes sure that the parts have the sizes and types of an array of this shape."""
        spec = spec_of(shape, as_dtype(parts[0].dtype), stype, CPU)
        if any(part.dtype.kind not in "iu" for part in parts[1:]):
            raise OpregValueError(f"the indices of a {stype} array must be integers")
        found = [part.shape for part in parts]
        count = found[0][0] if found[0] else 0
        if stype == "row_sparse":
            fitting = [(count, *shape[1:]), (count,)]
        elif stype == "csr":
            # A matrix that MXNet never filled has no indptr either.
            fitting = [(count,), (shape[0] + 1 if count or found[1] != (0,) else 0,), (count,)]
        else:
            fitting = [shape]
        if found != fitting:
            sizes = ", ".join(map("{} {}".format, PARTS[stype], found))
            raise OpregValueError(f"{sizes} do not make a {stype} array of shape {shape}")
        return cls(spec, parts)

    def read(self) -> Storage:
        """Parts that are already in order, as MXNet's are, are checked without a copy."""
        if self.spec.stype == "default":
            return Dense.adopt(self.parts[0].read())
        shape, (values, *indices) = self.spec.shape, [part.read() for part in self.parts]
        indices = [part.astype(INT64, copy=False) for part in indices]
        if self.spec.stype == "row_sparse":
            (rows,) = indices
            if _within(rows, shape[0]) and (rows[1:] > rows[:-1]).all():
                return RowSparse(Dense.adopt(values), Dense.adopt(rows), shape)
            return RowSparse.from_parts(values, rows, shape)
        indptr, columns = indices
        if not len(indptr):
            # The file holds nothing per row, so neither should its claim cost memory.
            return Csr(values, columns, np.broadcast_to(np.int64(0), shape[0] + 1), shape)
        if _within(columns, shape[1]) and _rows_ascend(indptr, columns):
            return Csr(values, columns, indptr, shape)
        return Csr.from_parts(values, columns, indptr, shape)


def _within(indices: Any, limit: int) -> bool:
    return not len(indices) or bool(indices.min() >= 0 and indices.max() < limit)


def _rows_ascend(indptr: Any, columns: Any) -> bool:
    if indptr[0] != 0 or indptr[-1] != len(columns) or (indptr[1:] < indptr[:-1]).any():
        return False
    return columns_ascend(columns, indptr)


def stored(storage: Storage) -> Stored:
    """Storage as a writer takes it. A part comes to the host only when it is read."""
    if isinstance(storage, RowSparse):
        parts = [storage.values.array, storage.rows.array]
    elif isinstance(storage, Csr):
        never_filled = storage.indptr.strides == (0,)
        parts = [storage.values, storage.indptr[: 0 if never_filled else None], storage.columns]
    else:
        parts = [storage.to_dense()]
    return Stored(storage.spec, [*map(_block_of, parts)])


def _block_of(part: Any) -> Block:
    return Block(part.shape, as_dtype(part.dtype), functools.partial(moved, part, CPU))


@dataclass(frozen=True)
class Contents:
    """The arrays of one file."""

    arrays: Sequence[Stored | None]
    """None where MXNet saved an array that had not been given a shape."""
    names: Sequence[str] | None
    """None for a list."""
    metadata: dict[str, str] = field(default_factory=dict)

    def place(self, position: int) -> str:
        """How a message refers to one of the arrays."""
        return f"array {position if self.names is None else self.names[position]!r:.80}"
