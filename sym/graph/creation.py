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
    """An input of a graph.

    Args:
        name: Its name. Two variables with one name are one argument.
        attr: Attributes of your own, as a dict of strings.
        shape, dtype, stype: Its shape, element type and storage type, as far as they are known.
            Inference starts from them.
        lr_mult, wd_mult: Factors on its learning rate and weight decay, for `mx.optimizer`.
        init: The initializer that `Module` uses for it.
        **more: Further attributes, whose names look like `__key__`.

    Example:
        >>> (sym.var("x", shape=(2, 3)) + sym.var("y")).infer_shape()[0]
        [(2, 3), (2, 3)]
    """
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
    """One symbol with the outputs of several.

    Args:
        symbols: The symbols.

    Example:
        >>> x = sym.var("x")
        >>> sym.Group([sym.sin(x, name="s"), sym.cos(x, name="c")]).list_outputs()
        ['s_output', 'c_output']
    """
    members = list(symbols)
    if not members or not all(isinstance(member, Symbol) for member in members):
        raise OpregTypeError("Group takes a list of one or more symbols")
    return Symbol(head for member in members for head in member._heads)


def load(fname: PathLike) -> Symbol:
    """The symbol in a JSON file, in any of MXNet's dialects.

    Args:
        fname: The file's path.

    Example:
        >>> sym.relu(sym.var("x"), name="top").save("net-symbol.json")
        >>> sym.load("net-symbol.json")
        <Symbol top>
    """
    with reading(fname) as file:
        return load_json(file.read())


def zeros(shape: Any, dtype: Any = None, **keywords: Any) -> Symbol:
    """A symbol for an array of zeros.

    Args:
        shape: Its shape. A size of 0 is inferred from the rest of the graph.
        dtype: The element type, by default float32.
        **keywords: The node's `name` and `attr`.

    Example:
        >>> (sym.zeros((0, 5)) + sym.var("x")).infer_shape(x=(2, 5))[1]
        [(2, 5)]
    """
    return _call("_zeros", shape=shape, dtype=dtype, **keywords)


def ones(shape: Any, dtype: Any = None, **keywords: Any) -> Symbol:
    """A symbol for an array of ones.

    Args:
        shape: Its shape. A size of 0 is inferred from the rest of the graph.
        dtype: The element type, by default float32.
        **keywords: The node's `name` and `attr`.

    Example:
        >>> sym.ones(2).eval()[0]
        [1. 1.]
        <NDArray 2 float32 @cpu(0)>
    """
    return _call("_ones", shape=shape, dtype=dtype, **keywords)


def full(shape: Any, val: float, dtype: Any = None, **keywords: Any) -> Symbol:
    """A symbol for an array with one value in every element.

    Args:
        shape: Its shape. A size of 0 is inferred from the rest of the graph.
        val: The value.
        dtype: The element type, by default float32.
        **keywords: The node's `name` and `attr`.

    Example:
        >>> sym.full(2, 0.5).eval()[0]
        [0.5 0.5]
        <NDArray 2 float32 @cpu(0)>
    """
    return _call("_full", shape=shape, value=val, dtype=dtype, **keywords)


def arange(
    start: float, stop: float | None = None, step: float = 1.0, repeat: int = 1, **keywords: Any
) -> Symbol:
    """A symbol for a vector of values a fixed step apart.

    Args:
        start, stop, step, repeat: As for `nd.arange`.
        **keywords: The `dtype`, and the node's `name` and `attr`.

    Example:
        >>> sym.arange(3).eval()[0]
        [0. 1. 2.]
        <NDArray 3 float32 @cpu(0)>
    """
    return _call("_arange", start=start, stop=stop, step=step, repeat=repeat, **keywords)


def linspace(start: float, stop: float, num: int, endpoint: bool = True, **keywords: Any) -> Symbol:
    """A symbol for a vector of so many evenly spaced values.

    Args:
        start, stop, num, endpoint: As for `nd.linspace`.
        **keywords: The `dtype`, and the node's `name` and `attr`.

    Example:
        >>> sym.linspace(0, 1, 3).eval()[0]
        [0.  0.5 1. ]
        <NDArray 3 float32 @cpu(0)>
    """
    return _call("_linspace", start=start, stop=stop, num=num, endpoint=endpoint, **keywords)


def eye(N: int, M: int = 0, k: int = 0, **keywords: Any) -> Symbol:
    """A symbol for a matrix with ones on one diagonal.

    Args:
        N, M, k: As for `nd.eye`.
        **keywords: The `dtype`, and the node's `name` and `attr`.

    Example:
        >>> sym.eye(2).eval()[0]
        [[1. 0.]
         [0. 1.]]
        <NDArray 2x2 float32 @cpu(0)>
    """
    return _call("_eye", N=N, M=M, k=k, **keywords)


def _after(state: Symbol, update: Symbol) -> Symbol:
    """The value of state once update, which mutates it, has run. It stays in the same array."""
    return _call("_after", state, update, out=state)


def _call(op_name: str, *args: Symbol, **keywords: Any) -> Symbol:
    return compose(get_op(op_name), op_name, args, keywords)
