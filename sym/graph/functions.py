"""Offers ops as functions on symbols."""

import functools
from collections.abc import Sequence
from typing import Any

from opreg.core.record import Op
from opreg.tools.reference import Function, Namespace, dress, signature_of
from sym.symbol import Symbol, compose


@functools.cache
def function_of(op: Op, spelling: str = "") -> Function:
    """The op as a function on symbols. Inputs that are left out become variables."""

    def function(*args: Any, **keywords: Any) -> Symbol:
        return compose(op, spelling or op.name, args, keywords)

    signature = signature_of(op, ("name", "attr", "out"), inputs_required=False)
    return dress(function, op, "sym.op", signature)


class SymbolNamespace(Namespace):
    def __init__(self, module: str, prefixes: Sequence[str] = ("",)) -> None:
        super().__init__(module, function_of, prefixes)

    def function(self, op: Op, spelling: str) -> Function:
        """As in MXNet, contrib.quadratic makes quadratic0, but random.normal _random_normal0."""
        prefix = self.prefixes[0]
        return function_of(op, spelling if prefix == "_random_" else spelling.removeprefix(prefix))
