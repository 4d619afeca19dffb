"""Prints the public API, of which public_api.txt is the pinned copy."""

import importlib
import inspect

import opreg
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

PINNED = {
    line.partition("(")[0]
    for line in (ROOT / "tests" / "public_api.txt").read_text("utf-8").splitlines()
}


def listing():
    # Ops with an underscore count too, since stored graphs name them.
    lines = [_op_line(opreg.get_op(name)) for name in opreg.list_ops()]
    seen = {}
    for package, modules in MODULES.items():
        for place in [package, *(f"{package}.{module}" for module in modules)]:
            module = importlib.import_module(place)
            for name in sorted({*module.__all__} - NEW_IN_PYTORCH):
                lines += _lines(f"{place}.{name}", getattr(module, name), seen)
    return lines


def _op_line(op):
    inputs = [item.name + "!" * item.mutated for item in op.inputs]
    params = [p.name + ("" if p.default is REQUIRED else f"={p.default!r}") for p in op.params]
    return f"op {' '.join([op.name, *op.aliases])}({', '.join(inputs)}; {', '.join(params)})"


def _lines(name, value, seen):
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return [name]
    if seen.setdefault(value, name) != name:
        return [f"{name} = {seen[value]}"]
    lines = [name + _signature(value)]
    for owner in value.__mro__ if inspect.isclass(value) else ():
        if owner.__module__.partition(".")[0] in (*MODULES, "operators"):
            for key in sorted(key for key in vars(owner) if not key.startswith("_")):
                # A member is listed once, and stays listed wherever it has been.
                if seen.setdefault((owner, key), name) == name or f"{name}.{key}" in PINNED:
                    lines.append(f"{name}.{key}{_signature(getattr(value, key))}")
    return lines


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
