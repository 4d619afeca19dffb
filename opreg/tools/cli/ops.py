"""The commands that show the registry."""

import contextlib
from collections.abc import Sequence
from typing import Any

from opreg.core.dtypes import FLOAT32
from opreg.core.errors import OpregError, OpregValueError
from opreg.core.params import REQUIRED, Param
from opreg.core.parsers import as_text
from opreg.core.record import COUNT, Op
from opreg.core.registry import get_op, list_ops
from opreg.core.text import table
from opreg.kernel.backends import backend as backend_module
from opreg.kernel.program import Reach
from opreg.rules.elementwise_runners import ElementwiseRule
from opreg.rules.update_rule import UpdateRule
from opreg.tools.reference import documentation_of, offered_params

_PREAMBLE = """\
# Operators

Generated from the registry by `opreg ops --markdown > docs/operators.md`.

Each op is a function in both fronts, `nd.NAME` and `sym.NAME`. Inputs come before the semicolon and
parameters after it. An input marked `!` is updated in place, and one marked `?` is optional.
`opreg ops NAME` and `help(nd.NAME)` describe every input and parameter.

| Operator | What it does |
|---|---|"""


def describe(name: str | None, markdown: bool) -> str:
    """List the operators, or document one."""
    if name is not None:
        op = get_op(name)
        return f"{op.name}{_signature(op)}\n\n{documentation_of(op)}"
    offered = _offered()
    if markdown:
        return "\n".join([_PREAMBLE, *(_markdown_row(op, names) for op, names in offered)])
    return table(["Operator", "What it does"], [[names[0], _summary(op)] for op, names in offered])


def _offered() -> list[tuple[Op, list[str]]]:
    """Each op that users call, with the names that they call it by."""
    found = []
    for op in map(get_op, list_ops()):
        spellings = dict.fromkeys(map(_as_called, (op.name, *op.aliases)))
        if names := [name for name in spellings if not name.startswith("_")]:
            found.append((op, names))
    return sorted(found, key=lambda pair: (pair[1][0].lower(), pair[1][0]))


def _as_called(name: str) -> str:
    for namespace in ("contrib", "random", "sparse"):
        if name.startswith(f"_{namespace}_"):
            return name[1:].replace("_", ".", 1)
    return name


def _summary(op: Op) -> str:
    return " ".join(op.doc.partition("\n\n")[0].split())


def _signature(op: Op) -> str:
    inputs = [
        "*" * item.variadic + item.name + "!" * item.mutated + "?" * bool(item.when)
        for item in op.inputs
    ]
    params = [
        param.name if param.default is REQUIRED else f"{param.name}={as_text(param.default)}"
        for param in offered_params(op)
    ]
    return f"({', '.join(inputs)}{'; ' * bool(params)}{', '.join(params)})"


def _markdown_row(op: Op, names: Sequence[str]) -> str:
    others = f" Also {', '.join(f'`{name}`' for name in names[1:])}." if names[1:] else ""
    cells = (f"**{names[0]}**`{_signature(op)}`", _summary(op) + others)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def kernel_source(name: str, settings: Sequence[tuple[str, str]], backend: str, rows: bool) -> str:
    """Print an op's float32 kernel."""
    op = get_op(name)
    if not isinstance(op.rule, UpdateRule | ElementwiseRule):
        raise OpregValueError(
            f"{op.name} has no traced kernel: it runs on NumPy or CuPy. "
            "Update ops and elementwise ops have one"
        )
    required = {p.name: _placeholder(p) for p in op.params if p.default is REQUIRED}
    params = op.parse({k: v for k, v in required.items() if v is not REQUIRED} | dict(settings))
    count = len(op.inputs_for(params))
    if rows and op.infer_storage(params, _with_sparse_gradient(op, count)) is None:
        raise OpregValueError(f"{op.name} has no kernel for a row_sparse gradient")
    if isinstance(op.rule, UpdateRule):
        kernel = op.rule.kernel(op.name, params, [FLOAT32] * count, Reach.DIRECT if rows else None)
    else:
        kernel = op.rule.kernel(op.name, params, count, FLOAT32)
    source: str = backend_module(backend).source_of(kernel)
    return source.rstrip("\n")


def _with_sparse_gradient(op: Op, count: int) -> list[str]:
    if not isinstance(op.rule, UpdateRule):
        raise OpregValueError(f"--rows is for update ops, and {op.name} is elementwise")
    return ["default", "row_sparse", *["default"] * count][:count]


def _placeholder(param: Param) -> Any:
    """Any value that is accepted. Most are numbers, which reach the kernel only when it runs."""
    for value in (*getattr(param.parser, "options", ()), 2 if param.name == COUNT else 0.5, 1, 0):
        with contextlib.suppress(OpregError):
            return param.parser(value)
    return REQUIRED
