"""Makes symbols other than by calling an op on others."""

from collections.abc import Iterable, Mapping
from typing import Any

from opreg.core.errors import OpregError, OpregTypeError
from opreg.core.files import PathLike, reading
from opreg.core.graph import Entry
from opreg.core.parsers import as_text
from opreg.core.registry import get_op
from opreg.storage import STYPES
from sym.graph import attributes
from sym.graph.composition import checked_name
from sym.graph.node import SymbolNode
from sym.symbol import Symbol, compose, load_json


def Variable(
    name: str,
    attr: Mapping[str, str] | None = None,
    shape: Any = None,
    lr_mult: float | None = None,
    wd_mult: float | None = None,
    dtype: Any = None,
    init: Any = None,
    stype: str | None = None,
    **more: Any,
) -> Symbol:
    """An input of a graph. What is given here seeds inference, initialisation and optimizers."""
    checked_name(name)
    try:
        for key in more:
            if not attributes.is_users(key):
                raise OpregTypeError(f"there is no keyword {key!r}; attributes look like __key__")
        known = attributes.partial_shape(shape)
        described = {
            attributes.SHAPE: known and attributes.mxnet_shape(known),
            attributes.DTYPE: None if dtype is None else attributes.dtype_flag(dtype),
            attributes.STYPE: stype and STYPES.index(attributes.checked_stype(stype)),
            "__init__": init.dumps() if hasattr(init, "dumps") else init,
            "lr_mult": lr_mult,
            "wd_mult": wd_mult,
            **more,
        }
        own = {key: as_text(value) for key, value in described.items() if value is not None}
        return Symbol([Entry(SymbolNode(name, attributes.scoped({**(attr or {}), **own})))])
    except OpregError as error:
        raise error.within(f"variable {name!r}") from None


def Group(symbols: Iterable[Symbol]) -> Symbol:
    """One symbol with the outputs of all."""
    members = list(symbols)
    if not members or not all(isinstance(member, Symbol) for member in members):
        raise OpregTypeError("Group takes a list of one or more symbols")
    return Symbol(head for member in members for head in member._heads)


def load(fname: PathLike) -> Symbol:
    """The symbol in a JSON file, in any of MXNet's dialects."""
    with reading(fname) as file:
        return load_json(file.read())


def zeros(shape: Any, dtype: Any = None, **keywords: Any) -> Symbol:
    """An array of zeros."""
    return _call("_zeros", shape=shape, dtype=dtype, **keywords)


def ones(shape: Any, dtype: Any = None, **keywords: Any) -> Symbol:
    """An array of ones."""
    return _call("_ones", shape=shape, dtype=dtype, **keywords)


def full(shape: Any, val: float, dtype: Any = None, **keywords: Any) -> Symbol:
    """An array filled with val."""
    return _call("_full", shape=shape, value=val, dtype=dtype, **keywords)


def arange(
    start: float, stop: float | None = None, step: float = 1.0, repeat: int = 1, **keywords: Any
) -> Symbol:
    """Evenly spaced values from start up to stop, each repeated; from 0, given one bound."""
    return _call("_arange", start=start, stop=stop, step=step, repeat=repeat, **keywords)


def linspace(start: float, stop: float, num: int, endpoint: bool = True, **keywords: Any) -> Symbol:
    """num evenly spaced values from start to stop."""
    return _call("_linspace", start=start, stop=stop, num=num, endpoint=endpoint, **keywords)


def eye(N: int, M: int = 0, k: int = 0, **keywords: Any) -> Symbol:
    """N rows and M (or N) columns, with ones on diagonal k."""
    return _call("_eye", N=N, M=M, k=k, **keywords)


def _after(state: Symbol, update: Symbol) -> Symbol:
    """The value of state once update, which mutates it, has run. It stays in the same array."""
    return _call("_after", state, update, out=state)


def _call(op_name: str, *args: Symbol, **keywords: Any) -> Symbol:
    return compose(get_op(op_name), op_name, args, keywords)
