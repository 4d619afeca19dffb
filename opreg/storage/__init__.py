"""What arrays are made of: dense, row_sparse and csr storage, on any device."""

from opreg.storage.base import Dense, Outline, Spec, Storage, spec_of
from opreg.storage.convert import accumulate, assign, converted, empty, zeros
from opreg.storage.csr import Csr
from opreg.storage.indices import RowGroups, checked_indices, group_rows, refuse_rounded
from opreg.storage.keyed import KeyedRows
from opreg.storage.overlap import overlapping, shares_memory
from opreg.storage.row_sparse import ORDERED_SLICES, SUMMED_SLICES, RowSlices, RowSparse
from opreg.storage.rows import Column, Rows

STYPES = ("default", "row_sparse", "csr")

__all__ = [
    "ORDERED_SLICES",
    "STYPES",
    "SUMMED_SLICES",
    "Column",
    "Csr",
    "Dense",
    "KeyedRows",
    "Outline",
    "RowGroups",
    "RowSlices",
    "RowSparse",
    "Rows",
    "Spec",
    "Storage",
    "accumulate",
    "assign",
    "checked_indices",
    "converted",
    "empty",
    "group_rows",
    "overlapping",
    "refuse_rounded",
    "shares_memory",
    "spec_of",
    "zeros",
]
