"""Reverse-mode differentiation, written once for the tape and the graph.

A gradient is a function (forward, *output_gradients) that returns one value or None for each
input. It computes with `forward.ops` and Python's operators, so it serves arrays and symbols.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeAlias

from opreg.core.errors import OpregValueError
from opreg.core.graph import Entry, Node, walk
from opreg.core.params import FROM_INPUT, Params

Gradient: TypeAlias = Callable[..., Sequence[Any]]


class Front(Protocol):
    """What differentiation asks of a front."""

    @property
    def ops(self) -> Any:
        """A namespace with the front's function for every op."""

    def value(self, entry: Entry[Any]) -> Any:
        """The array or symbol for a forward value."""

    def zeros(self, entry: Entry[Any]) -> Any:
        """A gradient of zeros for a forward value."""

    def takes_rows(self, entry: Entry[Any]) -> bool:
        """Whether a dense value's gradient may be row_sparse, as it is only summed and stored."""


class Forward:
    """The call being differentiated. Its inputs and parameters are attributes, by name."""

    def __init__(self, front: Front, node: Node, needed: list[bool]) -> None:
        if node.op and node.op.has_fixed_inputs:  # __getattr__ would take far longer.
            vars(self).update(vars(node.params))
        self._front, self._node = front, node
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

    def takes_rows(self, position: int) -> bool:
        """Whether an input's gradient may be given as row_sparse, whatever the input is."""
        return self._front.takes_rows(self._node.inputs[position])

    def __getattr__(self, name: str) -> Any:
        node = self._node
        if node.op and self.params.get(name, FROM_INPUT) is FROM_INPUT:
            for item, entry in zip(node.op.inputs_for(self.params), node.inputs, strict=True):
                if item.name == name:
                    return self._front.value(entry)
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

    __slots__ = ("_count", "_partial")

    def __init__(self) -> None:
        self._count = 0
        self._partial: list[Any] = []

    def add(self, front: Front, term: Any) -> None:
        carries = self._count
        while carries % 2:
            term = front.ops.add_n(self._partial.pop(), term)
            carries //= 2
        self._partial.append(term)
        self._count += 1

    def total(self, front: Front) -> Any:
        """The sum of the one or more terms so far."""
        total = self._partial[-1]
        for earlier in self._partial[-2::-1]:
            total = front.ops.add_n(earlier, total)
        return total


def backpropagate(
    front: Front,
    seeds: Sequence[tuple[Entry[Any], Any]],
    wanted: Collection[Entry[Any]],
    order: Sequence[Node] | None = None,
) -> dict[Entry[Any], Any]:
    """The gradients of the wanted entries, given those of some heads. Zero ones are left out.

    order is the walk from the heads, if the caller has it.
    """
    listed, wanted = wanted, set(wanted)
    leading: dict[Node, list[bool]] = {}  # for each input: whether it leads to a wanted entry
    for node in order or walk(entry for entry, _ in seeds):
        if node.inputs:
            needed = [entry in wanted or entry.node in leading for entry in node.inputs]
            if True in needed:
                leading[node] = needed

    sums: defaultdict[tuple[Node, int], RunningSum] = defaultdict(RunningSum)
    for entry, seed in seeds:
        sums[entry].add(front, seed)
    found: dict[Entry[Any], Any] = {}
    reached = {entry.node for entry, _ in seeds}
    for node, needed in reversed(leading.items()):
        if node not in reached:
            continue
        op = node.op
        if op is None or op.gradient is None:
            raise OpregValueError(f"{op.name if op else node} has no gradient")
        heads = []
        for at in range(op.visible_count(node.params)):
            own = sums.pop((node, at), None)
            heads.append(own.total(front) if own else front.zeros(Entry(node, at)))
            if own and (node, at) in wanted:
                found[Entry(node, at)] = heads[-1]
        gradients = op.gradient(Forward(front, node, needed), *heads)
        for entry, gradient, leads in zip(node.inputs, gradients, needed, strict=True):
            if leads and gradient is not None:
                sums[entry].add(front, gradient)
                reached.add(entry.node)
    found.update((entry, sums[entry].total(front)) for entry in listed if entry in sums)
    return found
