"""Cuts a kernel with tile maxima into passes over a strip of tiles.

From a load, through a maximum, to a store is too long a chain for a processor to overlap one
tile's with the next's. Each pass has short chains, and leaves its results on the stack.
"""

from typing import NamedTuple

from opreg.kernel.expression import Expression, Level, ordered
from opreg.kernel.program import TILE, Kernel

STRIP = 4 * TILE  # Any longer, and memory would lie idle during the later passes.
Stores = list[tuple[int, Expression]]


class Pass(NamedTuple):
    takes: list[Expression]
    """What earlier passes computed."""
    nodes: list[Expression]
    stores: Stores


def passes_of(kernel: Kernel, stores: Stores) -> list[Pass]:
    """All that comes before the maxima; the maxima; and all that rests on them."""
    maxima = kernel.tile_maxima
    early = [store for store in stores if set(maxima).isdisjoint(ordered([store[1]]))]
    late = [store for store in stores if store not in early]
    terms = [node.arguments[0] for node in maxima]  # These hold every load that `late` rests on.
    done, passes = set[Expression](), []
    for roots, written in ((terms, early), (maxima, []), ([], late)):
        nodes = ordered(roots + [node for _, node in written], Level.ELEMENT, known=done)
        passes.append(Pass([node for node in nodes if node in done], nodes, written))
        done |= {node for node in nodes if node.level is Level.ELEMENT}
    return passes
