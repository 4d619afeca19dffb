"""Writes what help() shows of an optimizer's class, from its declaration."""

import inspect
import textwrap
from collections.abc import Mapping

from nd.update.method import Method
from nd.update.modes import MODE

_SYMBOLS = "Here w is a weight, g its gradient, and t the number of the step, from 1."
_FIXED = "PyTorch's class has it in its groups. Leave it as it is."
_OTHERS = {
    "params": "The parameters, (name, parameter) pairs, or groups: dicts of params and options.",
    "schedule": "An nd.optim.Schedule, which sets the rate before each step.",
    "foreach": "Has no effect, as every step updates all parameters at once.",
    "fused": "Has no effect, as every step is fused.",
    "differentiable": "Leaves the step to PyTorch's own class, which autograd can follow.",
}


def with_formula(doc: str | None) -> str:
    """A declaration's docstring has a summary, a formula, and perhaps some remarks."""
    summary, _, rest = inspect.cleandoc(doc or "").partition("\n\n")
    formula, *remarks = rest.split("\n\n")
    formula = textwrap.indent(textwrap.dedent(formula), "    ")
    return "\n\n".join([summary, formula, _wrapped(" ".join([_SYMBOLS, *remarks]), "", "")])


def arguments(signature: inspect.Signature, method: Method) -> str:
    docs: Mapping[str, str] = _OTHERS | {name: each.doc for name, each in method.params.items()}
    lines = (f"{name}: {docs.get(name, _FIXED)}" for name in signature.parameters)
    return "\n".join(["Args:", *(_wrapped(line, "    ", "        ") for line in lines)])


def example(template: str, name: str, method: Method) -> str:
    """The template makes `weight`, its gradient and `optimizer`."""
    lines = template.format(name=name).splitlines()
    lines += ["optimizer.train()"] * (MODE in method.params)
    lines += ["optimizer.step()", "bool(weight[0, 0] < 1)"]
    return "\n    ".join(["Example:", *(f">>> {line}" for line in lines), "True"])


def _wrapped(text: str, first: str, later: str) -> str:
    return textwrap.fill(text, 96, initial_indent=first, subsequent_indent=later)
