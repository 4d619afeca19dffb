"""Users' attributes on nodes, and the ones that describe a variable."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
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
_numpy_shapes = contextvars.ContextVar("np_shape", default=False)
_scopes = contextvars.ContextVar[tuple[Mapping[str, str], ...]]("attributes", default=({},))


class AttrScope:
    """Gives its attributes to every symbol made inside its `with` block.

    Args:
        **attributes: The attributes, whose values are strings.

    Example:
        >>> with mx.AttrScope(lr_mult="0.1"):
        ...     weight = sym.var("weight")
        >>> weight.attr("lr_mult")
        '0.1'
    """

    def __init__(self, **attributes: str) -> None:
        self._attributes = _checked(attributes)

    def __enter__(self) -> Self:
        _scopes.set((*_scopes.get(), scoped(self._attributes)))
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[:-1])


def stored_key(key: str) -> str:
    return f"__{key}__" if key in SHORT_KEYS else key


def shown(attributes: Mapping[str, str]) -> dict[str, str]:
    """As in MXNet, the short keys are listed both ways."""
    short = {
        key: attributes[stored_key(key)] for key in SHORT_KEYS if stored_key(key) in attributes
    }
    return {**attributes, **short}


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


def is_np_shape() -> bool:
    """Whether symbols spell shapes as they do inside `with np_shape():`.

    Example:
        >>> with mx.np_shape():
        ...     mx.is_np_shape()
        True
    """
    return _numpy_shapes.get()


def set_np_shape(active: bool) -> bool:
    """Switches np_shape() on or off for the running thread, and returns what it was.

    Args:
        active: Whether to turn it on.

    Example:
        >>> before = mx.set_np_shape(True)
        >>> mx.set_np_shape(before)
        True
    """
    before = is_np_shape()
    _numpy_shapes.set(bool(active))
    return before


@contextlib.contextmanager
def np_shape(active: bool = True) -> Iterator[None]:
    """Inside the block, symbols take and give -1 for an unknown size, and None for a shape.

    Elsewhere those are 0 and (), so that neither an empty array nor a scalar can be spelt.

    Args:
        active: False turns that off for the block instead.

    Example:
        >>> with mx.np_shape():
        ...     sym.var("x", shape=(-1, 5)).infer_shape_partial()[1]
        [(-1, 5)]
    """
    before = set_np_shape(active)
    try:
        yield
    finally:
        set_np_shape(before)


def partial_shape(given: Any) -> PartialShape | None:
    """Reads MXNet's spelling, which np_shape() explains. -1 is always an unknown size."""
    sizes = parsers.Optional(parsers.Tuple(parsers.Optional(parsers.Int(-1))))(given)
    if sizes and len(sizes) > MAX_RANK:
        raise OpregValueError(f"a shape has up to {MAX_RANK} sizes, not {len(sizes)}")
    if sizes is None or not (sizes or is_np_shape()):
        return None
    unknown = (-1,) if is_np_shape() else (-1, 0)
    return tuple(None if size in unknown else size for size in sizes)


def mxnet_shape(shape: PartialShape | None) -> tuple[int, ...] | None:
    if shape is None:
        return None if is_np_shape() else ()
    return tuple(-is_np_shape() if size is None else size for size in shape)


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
