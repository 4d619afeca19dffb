"""Prints the signatures that the manual shows, of which public_api.txt is the pinned copy."""

import importlib
import inspect
import re

import opreg
from docs.write_reference import members
from opreg.core.params import REQUIRED
from tests.paths import ROOT

MODULES = {
    "opreg": ["base", "kernel", "parsers", "testing"],
    "nd": [
        *(
            "autograd",
            "files",
            "initializer",
            "io",
            "kvstore",
            "kvstore.ddp",
            "lr_scheduler",
            "metric",
        ),
        *(
            "operator",
            "optim",
            "optim.pytorch",
            "optimizer",
            "random",
            "sparse",
            "tables.pytorch",
            "torch_ops",
        ),
    ],
    "sym": ["callback", "model", "module", "name", "optim", "test_utils", "visualization"],
}

NEW_IN_PYTORCH = {"swap_in_optimizer_params_and_state"}  # Older versions lack it.


def listing():
    words = _words_of_the_manual()
    ops = map(opreg.get_op, opreg.list_ops())
    lines = [line for op in ops for line in _op_lines(op, words)]
    seen = {}
    for package, modules in MODULES.items():
        for place in [package, *(f"{package}.{module}" for module in modules)]:
            module = importlib.import_module(place)
            for name in sorted(({*module.__all__} & words) - NEW_IN_PYTORCH):
                lines += _lines(f"{place}.{name}", getattr(module, name), seen)
    return lines


def _words_of_the_manual():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    return {word for page in pages for word in re.findall(r"\w+", page.read_text("utf-8"))}


def _op_lines(op, words):
    """The manual writes _contrib_NAME as contrib.NAME, and so on."""
    spelt = {
        name: re.sub("^_(contrib|linalg|random|sparse)_", "", name)
        for name in (op.name, *op.aliases)
    }
    names = [name for name, word in spelt.items() if word in words]
    inputs = [item.name + "!" * item.mutated for item in op.inputs]
    params = [p.name + ("" if p.default is REQUIRED else f"={p.default!r}") for p in op.params]
    return [f"op {' '.join(names)}({', '.join(inputs)}; {', '.join(params)})"] if names else []


def _lines(name, value, seen):
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return [name]
    if seen.setdefault(value, name) != name:
        return [f"{name} = {seen[value]}"]
    shown = (f"{name}.{key}{_signature(getattr(value, key))}" for key in sorted(members(value)))
    return [name + _signature(value), *shown]


def _signature(value):
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return ""
    bare = [
        p.replace(annotation=p.empty, default=_shown(p.default))
        for p in signature.parameters.values()
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def _shown(default):
    """Other defaults print with an address, or differ between versions of their library."""
    plain = isinstance(default, bool | int | float | str | tuple | None)
    return default if plain or default is inspect.Parameter.empty else ...


if __name__ == "__main__":
    print(*listing(), sep="\n")
