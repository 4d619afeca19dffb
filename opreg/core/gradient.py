"""Reverse-mode differentiation, written once for the tape and the graph.

A gradient is a function (forward, *output_gradients) that returns one value or None for each
input. It computes with `forward.ops` and Python's operators, so it serves arrays and symbols.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeAlias

from opreg.core.errors import OpregValueError
from opreg.core.graph import Entry, Node, walk
from opreg.core.params import Params

Gradient: TypeAlias = Callable[..., Sequence[Any]]


class Front(Protocol):
    """What differentiation asks of a front."""

    @property
    def ops(self) -> Any:
        """Has the front's function for every op."""

    def value(self, entry: Entry[Any]) -> Any:
        """The array or symbol for a forward value."""

    def zeros(self, entry: Entry[Any]) -> Any:
        """A gradient of zeros for a forward value."""


class Forward:
    """The call being differentiated. Its inputs and parameters are attributes, by name."""

    def __init__(self, front: Front, node: Node, names: list[str], needed: list[bool]) -> None:
        self._front, self._node, self._names = front, node, names
        self.ops = front.ops
        self.params: Params = node.params
        self.needed = needed
        """For each input, whether anything wants its gradient."""

    @property
    def inputs(self) -> list[Any]:
        return [self._front.value(entry) for entry in self._node.inputs]

    @property
    def output(self) -> Any:
        return self.output_at(0)

    def output_at(self, position: int) -> Any:
        return self._front.value(Entry(self._node, position))

    def __getattr__(self, name: str) -> Any:
        if name in self._names:
            return self._front.value(self._node.inputs[self._names.index(name)])
        return getattr(self.params, name)


def per_input(*functions: Callable[..., Any] | None) -> Gradient:
    """Makes an op's gradient from one function for each input. Only those that are needed run.

    Args:
        *functions: Each takes the forward call and the gradient of each output, and gives its
            input's gradient. The call has the inputs, the parameters, `output` and `ops` as
            attributes. None, or a missing function, means a gradient of zero.

    Example:
        >>> slope = mx.per_input(lambda forward, grad: 3 * forward.x**2 * grad)
        >>> @mx.elementwise_op(gradient=slope)
        ... def cube(x: mx.Tensor):
        ...     return x * x * x
        >>> sym.grad(sym.cube(sym.var("x")), "x").eval(x=nd.array([2]))[0]
        [12.]
        <NDArray 1 float32 @cpu(0)>
    """

    def gradient(forward: Forward, *gradients: Any) -> list[Any]:
        padded = [*functions, *[None] * len(forward.needed)]
        return [
            function(forward, *gradients) if function and needed else None
            for function, needed in zip(padded, forward.needed, strict=False)
        ]

    return gradient


zero_gradient = per_input()
"""For ops whose output does not vary smoothly with any input, such as comparisons."""


class RunningSum:
    """Adds gradients as they come, in pairs of equal rank, as a binary counter carries.

    Of n terms it holds log n at most. Adding each to one total would hold fewer, but would stall
    in 16 bits, and would copy a growing row_sparse total n times.
    """

    __slots__ = ("_count", "_front", "_partial")

    def __init__(self, front: Front) -> None:
        self._front, self._count = front, 0
        self._partial: list[Any] = []

    def add(self, term: Any) -> None:
        carries = self._count
        while carries % 2:
            term = self._front.ops.add_n(self._partial.pop(), term)
            carries //= 2
        self._partial.append(term)
        self._count += 1

    def total(self) -> Any:
        """The sum of the one or more terms so far."""
        total = self._partial[-1]
        for earlier in self._partial[-2::-1]:
            total = self._front.ops.add_n(earlier, total)
        return total


def backpropagate(
    front: Front, seeds: Sequence[tuple[Entry[Any], Any]], wanted: Collection[Entry[Any]]
) -> dict[Entry[Any], Any]:
    """The gradients of the wanted entries, given those of some heads. Zero ones are left out."""
    order = walk(entry for entry, _ in seeds)
    wanted = set(wanted)
    leading: set[Node] = set()  # nodes with a wanted entry behind them

    def leads(entry: Entry[Any]) -> bool:
        return entry in wanted or entry.node in leading

    for node in order:
        if any(map(leads, node.inputs)):
            leading.add(node)

    sums: defaultdict[Node, dict[int, RunningSum]] = defaultdict(dict)

    def add(entry: Entry[Any], gradient: Any) -> None:
        own = sums[entry.node]
        if entry.position not in own:
            own[entry.position] = RunningSum(front)
        own[entry.position].add(gradient)

    for entry, seed in seeds:
        add(entry, seed)
    found: dict[Entry[Any], Any] = {}
    for node in reversed(order):
        totals = {position: each.total() for position, each in sums.pop(node, {}).items()}
        found.update((Entry(node, at), g) for at, g in totals.items() if Entry(node, at) in wanted)
        if totals and node in leading:
            gradients = _differentiate(front, node, totals, list(map(leads, node.inputs)))
            for entry, gradient in zip(node.inputs, gradients, strict=True):
                if gradient is not None and leads(entry):
                    add(entry, gradient)
    return found


def _differentiate(
    front: Front, node: Node, totals: dict[int, Any], needed: list[bool]
) -> Sequence[Any]:
    op = node.op
    if op is None or op.gradient is None:
        raise OpregValueError(f"{op.name if op else node} has no gradient")
    heads = [
        totals[at] if at in totals else front.zeros(Entry(node, at))
        for at in range(op.visible_count(node.params))
    ]
    names = [item.name for item in op.inputs_for(node.params)]
    return op.gradient(Forward(front, node, names, needed), *heads)
