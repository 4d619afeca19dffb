"""Writes the stubs that show editors and type checkers each op's function."""

import keyword
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from opreg.core import parsers
from opreg.core.files import replacing
from opreg.core.packages import import_own
from opreg.core.params import REQUIRED, Param
from opreg.core.record import Op
from opreg.core.registry import get_op, list_ops
from opreg.tools.reference import offered_params

_HEADER = """\
# Generated from the registry by `python -m opreg.tools.stubs`. Do not edit.
# fmt: off
# ruff: noqa
from collections.abc import Sequence
from typing import Any

{imports}

def __getattr__(name: str) -> Any: ...
"""
_TYPES = {
    parsers.Float: "float",
    parsers.Number: "float",
    parsers.Int: "int",
    parsers.Bool: "bool",
    parsers.Text: "str",
    parsers.Choice: "str",
}


class _Front(NamedTuple):
    imports: str
    """Defines _In, the type of an input, and _Out."""
    extras: str
    inputs_required: bool


_FRONTS = {
    "nd": _Front(
        "import numpy\nfrom nd.ndarray import NDArray as _Out\n\n"
        "_In = _Out | numpy.ndarray[Any, Any]",
        "out: _In | Sequence[_In] | None = ..., req: str = ..., ctx: Any = ...",
        inputs_required=True,
    ),
    "sym": _Front(
        "from sym.symbol import Symbol as _Out\n\n_In = _Out",
        "name: str | None = ..., attr: Any = ..., out: _In | None = ..., **attributes: Any",
        inputs_required=False,
    ),
}


def stubs(names: list[str]) -> dict[Path, str]:
    """The text of each front's op.pyi, for the ops with these names and aliases."""
    public = [name for name in names if not name.startswith("_") and not keyword.iskeyword(name)]
    texts = {}
    for package, front in _FRONTS.items():
        module = import_own(package)
        # The package takes in the stub's names, apart from those that it defines itself.
        offered = [name for name in public if name not in module.__all__]
        lines = [_HEADER.format(imports=front.imports), f"__all__ = {offered}", ""]
        first: dict[Op, str] = {}
        for name in public:
            op = get_op(name)
            spelt = first.setdefault(op, name)
            lines.append(_definition(name, op, front) if spelt == name else f"{name} = {spelt}")
        texts[Path(module.__path__[0], "op.pyi")] = "\n".join(lines) + "\n"
    return texts


def _definition(name: str, op: Op, front: _Front) -> str:
    arguments = [*_arguments(op, front), front.extras]
    if op.find_param and "**" not in front.extras:
        arguments.append("**more: Any")
    single = not (callable(op.outputs) or op.visible_outputs) and len(op.outputs) == 1
    result = "_Out" if single or not front.inputs_required else "Any"
    return f"def {name}({', '.join(arguments)}) -> {result}: ..."


def _arguments(op: Op, front: _Front) -> Iterator[str]:
    """Parameters may follow the inputs by position, for as long as Python can say so."""
    defaulted = starred = False
    for item in op.inputs:
        if item.variadic or op.list_inputs:
            yield f"*{item.name}: _In"
            starred = True
            break
        defaulted = defaulted or bool(item.when) or not front.inputs_required
        yield f"{item.name}: _In{' | None = ...' * defaulted}"
    for param in offered_params(op):
        required = param.default is REQUIRED
        if required and defaulted and not starred:
            yield "*"
            starred = True
        defaulted = defaulted or not required
        if not keyword.iskeyword(param.name):
            yield f"{param.name}: {_annotation(param)}{' = ...' * (not required)}"
    if not starred:
        yield "*"


def _annotation(param: Param) -> str:
    parser: Any = param.parser
    optional = isinstance(parser, parsers.Optional)
    name = _TYPES.get(type(parser.parser if optional else parser))
    return name + " | _In" * param.accepts_array + " | None" * optional if name else "Any"


if __name__ == "__main__":
    for path, text in stubs(list_ops(aliases=True)).items():
        with replacing(path) as file:
            file.write(text.encode())
