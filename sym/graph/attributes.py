"""Users' attributes on nodes, and the ones that describe a variable."""

import contextvars
from collections.abc import Mapping
from typing import Any, Self

from opreg import parsers
from opreg.core.dtypes import DType, as_dtype
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.inference import MAX_RANK, PartialShape
from opreg.storage import STYPES

SHAPE, DTYPE, STYPE = "__shape__", "__dtype__", "__storage_type__"
SHORT_KEYS = ("lr_mult", "wd_mult", "ctx_group", "force_mirroring", "mirror_stage")
"""MXNet takes these bare, and stores them between double underscores."""

_DTYPE_FLAGS = {
    "0": "float32",
    "1": "float64",
    "2": "float16",
    "3": "uint8",
    "4": "int32",
    "5": "int8",
    "6": "int64",
    "7": "bool",
    "8": "int16",
    "12": "bfloat16",
}
_scopes = contextvars.ContextVar[tuple[Mapping[str, str], ...]]("attributes", default=({},))


class AttrScope:
    """Gives its attributes to every symbol made inside its `with` block."""

    def __init__(self, **attributes: str) -> None:
        self._attributes = _checked(attributes)

    def __enter__(self) -> Self:
        _scopes.set((*_scopes.get(), scoped(self._attributes)))
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[:-1])


def stored_key(key: str) -> str:
    return f"__{key}__" if key in SHORT_KEYS else key


def is_users(key: str) -> bool:
    """Whether key is a user's attribute rather than an op's parameter."""
    return key in SHORT_KEYS or (key.startswith("__") and key.endswith("__"))


def scoped(attributes: Mapping[str, str] | None) -> dict[str, str]:
    """The attributes of the open scopes, overridden by these."""
    return {**_scopes.get()[-1], **_checked(attributes or {})}


def _checked(attributes: Mapping[str, str]) -> dict[str, str]:
    for key, value in attributes.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise OpregTypeError(f"attributes are strings, but got {key!r}: {value!r}")
    return {stored_key(key): value for key, value in attributes.items()}


def partial_shape(given: Any) -> PartialShape | None:
    """Reads MXNet's spelling, in which 0 or -1 is an unknown size and () an unknown shape."""
    sizes = parsers.Optional(parsers.Tuple(parsers.Optional(parsers.Int(-1))))(given)
    if sizes and len(sizes) > MAX_RANK:
        raise OpregValueError(f"a shape has up to {MAX_RANK} sizes, not {len(sizes)}")
    return tuple(size if size and size > 0 else None for size in sizes) if sizes else None


def mxnet_shape(shape: PartialShape | None) -> tuple[int, ...]:
    return tuple(size or 0 for size in shape or ())


def dtype_flag(dtype: Any) -> str:
    return next(flag for flag, name in _DTYPE_FLAGS.items() if name == as_dtype(dtype).name)


def checked_stype(stype: Any) -> str:
    return parsers.Choice(*STYPES)(stype)


def declared_shape(attributes: Mapping[str, str]) -> PartialShape | None:
    return partial_shape(attributes.get(SHAPE))


def declared_dtype(attributes: Mapping[str, str]) -> DType | None:
    flag = attributes.get(DTYPE, "-1")
    return None if flag == "-1" else as_dtype(_DTYPE_FLAGS.get(flag, flag))


def declared_stype(attributes: Mapping[str, str]) -> str:
    flag = parsers.Int(-1, len(STYPES) - 1)(attributes.get(STYPE, "0"))
    return STYPES[max(flag, 0)]
