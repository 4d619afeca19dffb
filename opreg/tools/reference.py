"""An op's signature and documentation, and the namespaces in which the fronts offer ops."""

import inspect
import keyword
import sys
from collections.abc import Callable, Sequence
from typing import Any

from opreg.core.errors import OpregAttributeError
from opreg.core.params import MODE, REQUIRED, Param
from opreg.core.parsers import as_text
from opreg.core.record import COUNT, Op
from opreg.core.registry import find_op, hint_about, list_ops, watchers

Function = Callable[..., Any]


def offered_params(op: Op) -> list[Param]:
    """The parameters that callers set; the fronts fill in the others."""
    return [param for param in op.params if param.name not in (COUNT, MODE)]


def signature_of(op: Op, extras: Sequence[str], *, inputs_required: bool) -> inspect.Signature:
    """The signature of op's function in a front that adds some keywords of its own."""
    kinds, found = inspect.Parameter, []
    for item in op.inputs:
        if item.variadic or op.list_inputs:
            found.append(kinds(item.name, kinds.VAR_POSITIONAL))
            break
        optional = not inputs_required or item.when or (found and found[-1].default is None)
        default = None if optional else kinds.empty
        found.append(kinds(item.name, kinds.POSITIONAL_OR_KEYWORD, default=default))
    for param in offered_params(op):
        if not keyword.iskeyword(param.name):
            default = kinds.empty if param.default is REQUIRED else param.default
            found.append(kinds(param.name, kinds.KEYWORD_ONLY, default=default))
    found += [kinds(name, kinds.KEYWORD_ONLY, default=None) for name in extras]
    if op.find_param:
        found.append(kinds("more", kinds.VAR_KEYWORD))
    return inspect.Signature(found)


def documentation_of(op: Op) -> str:
    """The op's own text, then its inputs and parameters."""
    inputs = [
        _entry(
            item.name,
            "updated in place" if item.mutated else "optional" * bool(item.when),
            item.doc,
        )
        for item in op.inputs
    ]
    params = [_entry(param.name, _terms(param), param.doc) for param in offered_params(op)]
    sections = [op.doc]
    for title, entries in (("Inputs", inputs), ("Parameters", params)):
        if entries:
            sections.append("\n".join([f"{title}:", *entries]))
    if op.aliases:
        sections.append("Also known as: " + ", ".join(op.aliases))
    return "\n\n".join(sections)


def _terms(param: Param) -> str:
    default = "required" if param.default is REQUIRED else f"default {as_text(param.default)}"
    return f"{param.parser}{' or a one-element array' * param.accepts_array}, {default}"


def _entry(name: str, terms: str, doc: str) -> str:
    return f"  {name}{f' ({terms})' if terms else ''}{f': {doc}' if doc else ''}"


class Namespace:
    """Serves a module's __getattr__ and __dir__ from the registry, so new ops appear at once."""

    def __init__(
        self, module: str, function_of: Callable[[Op], Function], prefixes: Sequence[str] = ("",)
    ) -> None:
        """A name is tried behind each of prefixes in turn, as in MXNet's `_contrib_`."""
        self.module, self.function_of, self.prefixes = module, function_of, prefixes

    def find(self, name: str) -> Function:
        if not name.startswith("__"):
            for prefix in self.prefixes:
                if op := find_op(prefix + name):
                    return self.function(op, prefix + name)
        hint = "" if name.startswith("__") else hint_about(name, self.names(), self.prefixes[0])
        raise OpregAttributeError(f"{self.module} has no op or attribute {name!r}{hint}")

    def function(self, op: Op, spelling: str) -> Function:
        return self.function_of(op)

    def names(self) -> list[str]:
        known = list_ops(aliases=True)
        found = {n.removeprefix(p) for p in self.prefixes for n in known if n.startswith(p)}
        return sorted(name for name in found if not name.startswith("_"))


class KeptNamespace(Namespace):
    """Also leaves each function in the module, since a __getattr__ costs as much as a small op.

    Ops are named like built-ins, so this suits only modules that have no code of their own.
    """

    def __init__(self, module: str, function_of: Callable[[Op], Function]) -> None:
        super().__init__(module, function_of)
        self._globals = vars(sys.modules[module])
        self._kept: dict[str, Function] = {}
        watchers.append(self._forget)

    def find(self, name: str) -> Function:
        function = self._globals[name] = self._kept[name] = super().find(name)
        return function

    def names(self) -> list[str]:
        return sorted({*super().names(), *self._globals.get("__all__", ())})

    def _forget(self) -> None:
        while self._kept:
            name, function = self._kept.popitem()
            if self._globals.get(name) is function:
                del self._globals[name]


def dress(function: Function, op: Op, module: str, signature: inspect.Signature) -> Function:
    """Gives a front's function the name, documentation and signature of its op."""
    function.__name__ = function.__qualname__ = op.name
    function.__module__, function.__doc__ = module, documentation_of(op)
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function
