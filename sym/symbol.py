"""The Symbol class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from operators.syntax import Arithmetic
from opreg.core import registry
from opreg.core.binding import bind
from opreg.core.dtypes import as_dtype
from opreg.core.errors import (
    OpregIndexError,
    OpregTypeError,
    OpregValueError,
    did_you_mean,
    listed,
    printable,
    warn,
)
from opreg.core.files import PathLike, replacing
from opreg.core.graph import Entry, walk
from opreg.core.inference import SHAPE, TYPE, Aspect
from opreg.core.parsers import as_text
from opreg.core.record import Op
from opreg.core.registry import get_op
from opreg.device.context import Context
from sym import serialization
from sym.execution.binding import bound_executor, simple_executor
from sym.execution.executor import Executor
from sym.graph import attributes
from sym.graph.composition import call_node, substituted
from sym.graph.differentiation import BackwardGraph, backward_graph, gradients
from sym.graph.inference import Knowledge, check_names, key_of, storage_types
from sym.graph.node import Output, runnable, split_variables, variables_of

if TYPE_CHECKING:
    from nd import NDArray

Inferred = tuple[list[Any], list[Any], list[Any]] | tuple[None, None, None]
"""For the arguments, the outputs and the auxiliary states."""


class Symbol(Arithmetic):
    """Some outputs of a graph. `sym.var` makes the first symbols, and calling ops makes more.

    A symbol never changes. It takes Python's operators, which do not broadcast. `symbol[key]` picks
    outputs by position or name, and `symbol(name=other)` is a copy with a variable replaced. See
    docs/graphs.md.

    Example:
        >>> net = sym.FullyConnected(sym.var("data"), num_hidden=3, name="fc")
        >>> net.list_arguments()
        ['data', 'fc_weight', 'fc_bias']
        >>> net.simple_bind(data=(8, 5)).forward()[0].shape
        (8, 3)
    """

    __slots__ = ("_backward", "_heads")
    _broadcasts = False

    def __init__(self, heads: Iterable[Output]) -> None:
        self._heads = tuple(heads)
        self._backward: tuple[int, BackwardGraph] | None = None

    def _apply(self, op_name: str, *args: Any, **params: Any) -> Symbol:
        return compose(get_op(op_name), op_name, (self, *args), params)

    def _gradients(self, seeds: Sequence[Output | None], wanted: Sequence[Output]) -> list[Output]:
        return gradients(_Symbols(), self._heads, seeds, wanted)

    def _backward_graph(self, names: tuple[str, ...]) -> BackwardGraph:
        """The gradients' graph, which later bindings reuse until an op is replaced."""
        kept, edition = self._backward, registry.edition()
        if kept is None or kept[0] != edition or kept[1].names != names:
            kept = self._backward = edition, backward_graph(_Symbols(), self._heads, names)
        return kept[1]

    def __repr__(self) -> str:
        if self.name is not None:
            return f"<Symbol {printable(self.name)}>"
        return f"<Symbol group [{listed([node.name for node, _ in self._heads])}]>"

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        raise OpregTypeError("a symbol has no value to test; use sym.where, or `is None`")

    def __reduce__(self) -> tuple[Any, ...]:
        return load_json, (self.tojson(),)  # Pickle would recurse down the graph.

    def __len__(self) -> int:
        return len(self._heads)

    def __iter__(self) -> Iterator[Symbol]:
        return (Symbol([head]) for head in self._heads)

    def __getitem__(self, key: int | str | slice) -> Symbol:
        """Outputs by position, or one by its name in list_outputs()."""
        if isinstance(key, slice):
            return Symbol(self._heads[key])
        if isinstance(key, str):
            names = self.list_outputs()
            found = [head for name, head in zip(names, self._heads, strict=True) if name == key]
            if len(set(map(key_of, found))) != 1:
                count = "several outputs" if found else "no output"
                hint = "" if found else did_you_mean(key, names)
                raise OpregValueError(f"the symbol has {count} named {key!r}{hint}")
            return Symbol(found[:1])
        if not hasattr(key, "__index__"):
            raise OpregTypeError(f"a symbol's outputs go by position or name, not by {key!r}")
        if not -len(self) <= key < len(self):
            raise OpregIndexError(f"there is no output {key} among {len(self)}")
        return Symbol([self._heads[key]])

    def __call__(self, *args: Symbol, name: str | None = None, **named: Symbol) -> Symbol:
        """A copy with variables replaced, by name or in the order of list_arguments()."""
        given = self._by_name(args, named)
        check_names(given, self.list_inputs())
        replacements = {key: only_output(value, key) for key, value in given.items()}
        return Symbol(substituted(self._heads, replacements, name))

    @property
    def name(self) -> str | None:
        """The name of the node that gives the outputs; None for a group."""
        nodes = {node for node, _ in self._heads}
        return nodes.pop().name if len(nodes) == 1 else None

    def list_arguments(self) -> list[str]:
        """The names of the variables that the graph only reads: its data and its weights."""
        return split_variables(walk(self._heads))[0]

    def list_auxiliary_states(self) -> list[str]:
        """The variables that ops mutate, such as an update's momentum."""
        return split_variables(walk(self._heads))[1]

    def list_inputs(self) -> list[str]:
        """Arguments and auxiliary states together."""
        return list(variables_of(walk(self._heads)))

    def list_outputs(self) -> list[str]:
        """The name of each output."""
        return [node.output_name(position) for node, position in self._heads]

    def get_internals(self) -> Symbol:
        """A group of every variable and every op's outputs."""
        return Symbol(Entry(node, at) for node in walk(self._heads) for at in range(node.visible))

    def get_children(self) -> Symbol | None:
        """A group of the direct inputs; None for a variable."""
        nodes = dict.fromkeys(node for node, _ in self._heads)
        children = [entry for node in nodes for entry in node.inputs]
        return Symbol(children) if children else None

    def attr(self, key: str) -> str | None:
        """A parameter or attribute of the symbol's own node, as text, or None."""
        return self.list_attr().get(attributes.stored_key(key))

    def list_attr(self) -> dict[str, str]:
        """The parameters and attributes of the symbol's own node, as text."""
        return {} if self.name is None else attributes.shown(self._heads[0].node.attrs)

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """list_attr() of each node in the graph that has any, by its name."""
        table: dict[str, dict[str, str]] = {}
        for node in walk(self._heads):
            if node.attrs:
                table.setdefault(node.name, {}).update(attributes.shown(node.attrs))
        return table

    def infer_shape(self, *args: Any, **shapes: Any) -> Inferred:
        """Infers every shape from some of them, both forwards and backwards.

        Args:
            *args, **shapes: The known shapes, in the order of `list_arguments()` or by name. A size
                of 0 is unknown.

        Returns:
            Three lists of shapes: of the arguments, the outputs and the auxiliary states. If any
            shape stays unknown, there is a warning, and three Nones.

        Example:
            >>> net = sym.FullyConnected(sym.var("data"), num_hidden=3, name="fc")
            >>> net.infer_shape(data=(8, 5))
            ([(8, 5), (3, 5), (3,)], [(8, 3)], [])
        """
        return self._infer(SHAPE, self._by_name(args, shapes), partial=False)

    def infer_shape_partial(self, *args: Any, **shapes: Any) -> Inferred:
        """What can be known of all shapes, with 0 for an unknown size and () for a shape."""
        return self._infer(SHAPE, self._by_name(args, shapes), partial=True)

    def infer_type(self, *args: Any, **types: Any) -> Inferred:
        """As `infer_shape`, for dtypes."""
        return self._infer(TYPE, self._by_name(args, types), partial=False)

    def infer_type_partial(self, *args: Any, **types: Any) -> Inferred:
        """What can be known of all dtypes, with None for the unknown."""
        return self._infer(TYPE, self._by_name(args, types), partial=True)

    def infer_storage_type(self, *args: str | None, **stypes: str) -> Inferred:
        """All storage types. Variables that neither the call nor they describe are dense."""
        given = {
            k: v and attributes.checked_stype(v) for k, v in self._by_name(args, stypes).items()
        }
        return self._report(storage_types(runnable(self._heads), given), str)

    def _by_name(self, args: Sequence[Any], named: Mapping[str, Any]) -> Mapping[str, Any]:
        if not args:
            return named
        names = self.list_arguments()
        if named or len(args) > len(names):
            raise OpregTypeError(f"give these by name, or else in order: {listed(names)}")
        return dict(zip(names, args, strict=False))

    def _infer(self, aspect: Aspect, given: Mapping[str, Any], *, partial: bool) -> Inferred:
        read, show = _SPELLINGS[aspect]
        given = {name: None if value is None else read(value) for name, value in given.items()}
        known = Knowledge(aspect, runnable(self._heads), given)
        unknown = known.unknown() or [
            node.output_name(at)
            for node, at in self._heads
            if not aspect.is_known(known[Entry(node, at)])
        ]
        if unknown and not partial:
            warn(f"cannot infer the {aspect.noun} of {listed(unknown)}")
            return None, None, None
        return self._report(known.values, show)

    def _report(self, values: Mapping[Any, Any], show: Callable[[Any], Any]) -> Inferred:
        arguments, states = split_variables(walk(self._heads))
        groups: list[Iterable[Any]] = [arguments, map(key_of, self._heads), states]
        first, second, third = ([show(values.get(key)) for key in keys] for keys in groups)
        return first, second, third

    def bind(
        self,
        ctx: Context | None,
        args: Mapping[str, NDArray] | Sequence[NDArray],
        args_grad: Mapping[str, NDArray] | Sequence[NDArray | None] | None = None,
        grad_req: str | Mapping[str, str] | Sequence[str] = "write",
        aux_states: Mapping[str, NDArray] | Sequence[NDArray] | None = None,
        *,
        optimize: bool = True,
    ) -> Executor:
        """An executor that works in the given arrays.

        Args:
            ctx: The device.
            args: An array for each argument, by name or in the order of `list_arguments()`. A dict
                may hold the auxiliary states too.
            args_grad: Arrays for the gradients that you want, in the same way.
            grad_req: Whether a backward pass replaces a gradient ("write"), adds to it ("add") or
                skips it ("null"). Give one for all arguments, or a dict or a list.
            aux_states: An array for each auxiliary state, by name or in order.
            optimize: Whether to merge, fuse and reuse buffers, as docs/graphs.md describes.

        Example:
            >>> x = nd.array([1, 2])
            >>> (sym.var("x") * 3).bind(mx.cpu(), {"x": x}).forward()[0]
            [3. 6.]
            <NDArray 2 float32 @cpu(0)>
        """
        return bound_executor(self, ctx, args, args_grad, grad_req, aux_states, optimize)

    def simple_bind(
        self,
        ctx: Context | None = None,
        grad_req: str | Mapping[str, str] | Sequence[str] = "write",
        type_dict: Mapping[str, Any] | None = None,
        stype_dict: Mapping[str, str] | None = None,
        *,
        optimize: bool = True,
        **shapes: Any,
    ) -> Executor:
        """An executor with new arrays of zeros, whose shapes are inferred from those given.

        Args:
            ctx: The device, by default the current one.
            grad_req: Whether a backward pass replaces a gradient ("write"), adds to it ("add") or
                skips it ("null"). Give one for all arguments, or a dict or a list.
            type_dict, stype_dict: The dtypes and the storage types of variables, by name.
            optimize: Whether to merge, fuse and reuse buffers, as docs/graphs.md describes.
            **shapes: The shapes of variables, by name.
        """
        types, stypes = type_dict or {}, stype_dict or {}
        return simple_executor(self, ctx, grad_req, shapes, types, stypes, optimize)

    def eval(self, ctx: Context | None = None, **arrays: NDArray) -> list[NDArray]:
        """Binds the arrays that are given by name, runs once, and returns the list of outputs."""
        return self.bind(ctx, arrays).forward()

    def tojson(self) -> str:
        """The graph in MXNet's JSON format."""
        return serialization.to_json(self._heads)

    def save(self, fname: PathLike) -> None:
        """Writes tojson() to a file, whole or not at all."""
        text = self.tojson()
        with replacing(fname) as file:
            file.write(text.encode())


class _Ops:
    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        return lambda *args, **keywords: compose(get_op(name), name, args, keywords)


class _Symbols:
    """What differentiation asks of this front."""

    ops = _Ops()

    def value(self, entry: Output) -> Symbol:
        return Symbol([entry])

    def zeros(self, entry: Output) -> Symbol:
        return self.ops.zeros_like(self.value(entry))

    def takes_rows(self, entry: Output) -> bool:
        return False


_SPELLINGS: dict[Aspect, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    SHAPE: (attributes.partial_shape, attributes.mxnet_shape),
    TYPE: (as_dtype, lambda dtype: None if dtype is None else dtype.type),
}


def load_json(json_str: str | bytes) -> Symbol:
    """The symbol that some JSON describes, in any of MXNet's dialects.

    Args:
        json_str: The JSON, as text or bytes.

    Example:
        >>> sym.load_json(sym.relu(sym.var("x"), name="top").tojson())
        <Symbol top>
    """
    return Symbol(serialization.from_json(json_str))


def only_output(symbol: Any, role: str) -> Output:
    if not isinstance(symbol, Symbol):
        raise OpregTypeError(f"{role} must be a Symbol, not {type(symbol).__name__}")
    if len(symbol) != 1:
        raise OpregValueError(f"{role} has {len(symbol)} outputs; pick one, as in symbol[0]")
    return symbol._heads[0]


def compose(op: Op, spelling: str, args: Sequence[Any], keywords: dict[str, Any]) -> Symbol:
    """The symbol for a call of op. An unnamed node is named after the spelling that was used."""
    name, out = keywords.pop("name", None), keywords.pop("out", None)
    if not op.inputs:  # MXNet takes it too, and places the op where the graph is bound.
        keywords.pop("ctx", None)
    own = {key: as_text(keywords.pop(key)) for key in list(keywords) if attributes.is_users(key)}
    attrs = attributes.scoped({**(keywords.pop("attr", None) or {}), **own})
    bound = bind(op, args, keywords, lambda value: isinstance(value, Symbol))
    bound.inputs[:] = [
        None if symbol is None else only_output(symbol, f"{op.name}: {item.name}")
        for item, symbol in zip(bound.declared, bound.inputs, strict=True)
    ]
    target = None if out is None else only_output(out, f"{op.name}: out")
    node = call_node(op, spelling, bound, name, attrs, target)
    return Symbol(Entry(node, position) for position in range(node.visible))
