"""sym.grad."""

from collections.abc import Sequence
from typing import overload

from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.graph import Entry, walk
from sym.graph.inference import check_names, key_of
from sym.symbol import Symbol, only_output


@overload
def grad(loss: Symbol, wrt: Symbol | str) -> Symbol: ...  # type: ignore[overload-overlap]
@overload
def grad(loss: Symbol, wrt: Sequence[Symbol | str]) -> list[Symbol]: ...
def grad(loss: Symbol, wrt: Symbol | str | Sequence[Symbol | str]) -> Symbol | list[Symbol]:
    """Gives gradients as symbols, so that one graph can compute them and update the weights.

    Args:
        loss: The symbol to differentiate. All elements of its outputs are summed.
        wrt: A variable, its name, or an inner value of the graph. A list of these gives a list.

    Example:
        >>> x = sym.var("x")
        >>> sym.grad(x * x, x).eval(x=nd.array([1, 3]))[0]
        [2. 6.]
        <NDArray 2 float32 @cpu(0)>
    """
    if not isinstance(loss, Symbol):
        raise OpregTypeError(f"grad: loss must be a Symbol, not {type(loss).__name__}")
    single = isinstance(wrt, str) or (isinstance(wrt, Symbol) and len(wrt) == 1)
    items: list[Symbol | str] = [wrt] if single else list(wrt)  # type: ignore[list-item]
    nodes = set(walk(loss._heads))
    variables = {node.name: Entry(node) for node in nodes if node.is_variable}
    keys = [item if isinstance(item, str) else key_of(only_output(item, "wrt")) for item in items]
    check_names((key for key in keys if isinstance(key, str)), variables)
    wanted = [variables[key] if isinstance(key, str) else key for key in keys]
    for node, _ in wanted:
        if node not in nodes:
            raise OpregValueError(f"grad: the loss does not depend on {node.name!r}")
    found = [Symbol([entry]) for entry in loss._gradients([None] * len(loss), wanted)]
    return found[0] if single else found
