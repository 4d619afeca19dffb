"""An op's record as a schema of PyTorch's dispatcher, and the arguments of a call both ways."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opreg.core import parsers
from opreg.core.binding import Bound, bind
from opreg.core.dtypes import DType, as_dtype
from opreg.core.errors import OpregTypeError
from opreg.core.params import FROM_INPUT, REQUIRED, Param
from opreg.core.record import Input, Op
from opreg.rules.schema import items_of

AS_TENSOR = "_tensor"
"""A number that may come as an array has a twin argument, with this after its name."""

_TYPES: dict[type, str] = {
    parsers.Float: "float",
    parsers.Number: "Scalar",
    parsers.Int: "int",
    parsers.Bool: "bool",
    parsers.DataType: "ScalarType",
}


class _Argument(NamedTuple):
    name: str
    type: str
    default: str | None = None
    """As the schema spells it."""


class Signature:
    """The inputs, then the parameters in their declared order, then the twins."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.listed = next((i.name for i in op.inputs if i.variadic or op.list_inputs), None)
        """The input that takes a list of tensors, which is the last."""
        self.inputs = [item for item in op.inputs if not op.list_inputs or item.name == self.listed]
        self.twins = [p.name for p in op.params if p.accepts_array and p.default is REQUIRED]
        # Which of such a list an op writes is known only for a call.
        opaque = bool(op.list_inputs and not op.gradient)
        self.mutated = [item.name for item in self.inputs if item.mutated or opaque]
        self._arguments = [self._input(at, item) for at, item in enumerate(self.inputs)]
        for param in op.params:
            self._arguments.append(self._param(param))
        self._arguments += [_Argument(name + AS_TENSOR, "Tensor?", "None") for name in self.twins]
        self.names = [argument.name for argument in self._arguments]

    def _input(self, at: int, item: Input) -> _Argument:
        if item.name == self.listed:
            return _Argument(item.name, "Tensor[]")
        trailing = all(later.when for later in self.inputs[at:])
        return _Argument(item.name, "Tensor" + "?" * bool(item.when), "None" if trailing else None)

    def _param(self, param: Param) -> _Argument:
        """Where a schema cannot spell the default, or demands one, None stands for "not given"."""
        kind, default = _type_of(param.parser), _literal(param.default)
        if "[" in kind and not kind.startswith(("int[", "float[")):
            default = None
        implied = param.name in self.twins or self.listed or self.op.count_inputs
        follows = any(argument.default for argument in self._arguments)
        if default is None and (param.default is not REQUIRED or implied or follows):
            kind, default = kind.removesuffix("?") + "?", "None"
        return _Argument(param.name, kind, default)

    def schema(self, returns: str, *, mutating: bool) -> str:
        spelt = []
        for at, (name, kind, default) in enumerate(self._arguments):
            if mutating and name in self.mutated:
                kind = kind.replace("Tensor", f"Tensor(a{at}!)")
            spelt.append(f"{kind} {name}" + (f"={default}" if default else ""))
        return f"({', '.join(spelt)}) -> {returns}"

    def bind(self, args: Sequence[Any]) -> Bound:
        """The call that a kernel's arguments stand for. The dispatcher may leave out defaults."""
        values = dict(zip(self.names, args, strict=False))
        arrays = [values.pop(item.name, None) for item in self.inputs] if self.listed else []
        for name, _, default in self._arguments[len(self.inputs) :]:
            if default and name in values and _literal(values[name]) == default:
                del values[name]
        for name in self.twins:
            if (tensor := values.pop(name + AS_TENSOR, None)) is not None:
                if name in values:
                    raise OpregTypeError(f"{self.op.name}: give {name} or {name}{AS_TENSOR}")
                values[name] = tensor
        keywords = {k: dtype_of(v) if isinstance(v, torch.dtype) else v for k, v in values.items()}
        positional = [*arrays[:-1], *arrays[-1]] if arrays else []
        return bind(self.op, positional, keywords, lambda value: isinstance(value, torch.Tensor))

    def by_input(self, declared: Sequence[Input], values: Sequence[Any]) -> dict[str, Any]:
        """A value for each input of a call, under the names of the arguments."""
        twins = {name: name + AS_TENSOR for name in self.twins}
        found: dict[str, Any] = {self.listed: []} if self.listed else {}
        for item, value in zip(declared, values, strict=True):
            name = twins.get(item.name, item.name)
            if self.listed and (name == self.listed or name not in self.names):
                found[self.listed].append(value)
            else:
                found[name] = value
        return found

    def keywords(self, call: Bound) -> Mapping[str, Any]:
        """The arguments that stand for a call."""
        given = {
            name: _encoded(self.op.params_by_name[name].parser, call.params[name])
            for name in call.given
            if call.params[name] is not FROM_INPUT
        }
        return self.by_input(call.declared, call.inputs) | given


def dtype_of(dtype: torch.dtype) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _type_of(parser: parsers.Parser) -> str:
    """Every parser takes text, so that serves for those of users."""
    if isinstance(parser, parsers.Optional):
        return _type_of(parser.parser) + "?"
    if isinstance(parser, parsers.Tuple):
        item, *others = {_type_of(each) for each in items_of(parser)}
        if others:
            return "str"
        return item + ("[1]" if item == "int" else "[]")  # [1] admits a bare number too.
    return _TYPES.get(type(parser), "str")


def _literal(value: Any) -> str | None:
    if isinstance(value, tuple | list):
        items = [_literal(item) for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(value, str):
        return json.dumps(value) if value.isascii() else None
    plain = isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value))
    return repr(value) if plain else None


def _encoded(parser: parsers.Parser, value: Any) -> Any:
    if isinstance(value, np.dtype):
        return torch_dtype(value)
    return parsers.as_text(value) if value is not None and "str" in _type_of(parser) else value
