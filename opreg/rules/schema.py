"""Reads an op's schema from a function's signature."""

import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from opreg.core import parsers
from opreg.core.annotations import STATIC
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError
from opreg.core.params import REQUIRED, Param
from opreg.core.record import COUNT, Input

_PLAIN: dict[Any, parsers.Parser] = {
    float: parsers.Float(),
    int: parsers.Int(),
    bool: parsers.Bool(),
    str: parsers.Text(),
    np.dtype: parsers.DataType(),
}


@dataclass(frozen=True)
class FixedTuple(parsers.Tuple):
    """Parses the likes of tuple[float, int], which has one item for each parser."""

    items: tuple[parsers.Parser, ...] = ()

    def __str__(self) -> str:
        return f"tuple of ({', '.join(map(str, self.items))})"

    def __call__(self, value: Any) -> tuple[Any, ...]:
        given = parsers.Tuple(lambda item: item)(value)
        if len(given) != len(self.items):
            raise OpregValueError(f"expected {len(self.items)} items, got {value!r:.80}")
        return tuple(parser(item) for parser, item in zip(self.items, given, strict=True))


class Schema(NamedTuple):
    """Positional arguments are inputs, and keyword-only ones parameters."""

    inputs: tuple[Input, ...]
    hints: tuple[tuple[Any, list[Any]], ...]
    """For each input, and then the result: its bare type, and its other annotations."""
    params: tuple[Param, ...]
    doc: str


def schema_of(function: Callable[..., Any], *, skip: int = 0, own: tuple[str, ...] = ()) -> Schema:
    """Leaves out the first `skip` arguments and the keywords in `own`, which the family passes."""
    hints = _hints(function)
    inputs, own_hints, params = [], [], []
    for argument in list(inspect.signature(function).parameters.values())[skip:]:
        name, hint = argument.name, hints.get(argument.name)
        if name in own or argument.kind is argument.VAR_KEYWORD:
            continue
        try:
            if argument.kind is argument.KEYWORD_ONLY:
                params.append(_param(argument, hint))
                continue
            base, doc, extras = _unwrap(hint)
            if base in _PLAIN:
                raise OpregTypeError("parameters are keyword-only: put a * before the first")
        except OpregError as error:
            raise error.within(f"{function.__name__}: {name}") from None
        item = next((extra for extra in extras if isinstance(extra, Input)), Input())
        variadic = argument.kind is argument.VAR_POSITIONAL
        inputs.append(replace(item, name=name, doc=doc or item.doc, variadic=variadic))
        own_hints.append((base, extras))
    if any(item.variadic for item in inputs) and all(param.name != COUNT for param in params):
        params.append(Param(COUNT, parsers.Int(1), doc="The number of inputs."))
    own_hints.append(_unwrap(hints.get("return"))[::2])
    return Schema(tuple(inputs), tuple(own_hints), tuple(params), inspect.getdoc(function) or "")


def params_of(function: Callable[..., Any]) -> tuple[Param, ...]:
    """The schema of a function that takes no arrays: all of its arguments are parameters."""
    hints, arguments = _hints(function), inspect.signature(function).parameters
    return tuple(_param(argument, hints.get(name)) for name, argument in arguments.items())


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except NameError as error:
        raise OpregTypeError(f"{function.__name__}: in its annotations, {error}") from None


def _unwrap(hint: Any) -> tuple[Any, str, list[Any]]:
    """The bare type, its documentation and its other annotations. The last of each kind wins."""
    if typing.get_origin(hint) is not Annotated:
        return hint, "", []
    base, *extras = typing.get_args(hint)
    texts = [extra for extra in extras if isinstance(extra, str)]
    return base, texts[-1] if texts else "", [e for e in extras[::-1] if not isinstance(e, str)]


def without_none(hint: Any) -> tuple[Any, str, list[Any]] | None:
    """X of the hint `X | None`, unwrapped."""
    others = [each for each in typing.get_args(hint) if each is not type(None)]
    either = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return _unwrap(others[0]) if either and len(others) == 1 else None


def _param(argument: inspect.Parameter, hint: Any) -> Param:
    default = argument.default
    parser, doc = _parser(type(default) if hint is None else hint)
    default = REQUIRED if default is argument.empty else parser(default)
    return Param(argument.name, parser, default, doc)


def _parser(hint: Any) -> tuple[parsers.Parser, str]:
    base, doc, extras = _unwrap(hint)
    if STATIC in extras:
        others = [extra for extra in reversed(extras) if extra is not STATIC]
        return _static(_parser(Annotated[base, doc, *others])[0]), doc
    origin, arguments = typing.get_origin(base), typing.get_args(base)
    if given := [extra for extra in extras if callable(extra)]:
        return given[0], doc
    if (
        origin in (typing.Union, types.UnionType)
        and len(arguments) == 2
        and type(None) in arguments
    ):
        inner, inner_doc = _parser(next(each for each in arguments if each is not type(None)))
        return parsers.Optional(inner), doc or inner_doc
    if origin is Literal:
        return parsers.Choice(*arguments), doc
    if origin is tuple:
        items = tuple(_parser(each)[0] for each in arguments if each is not Ellipsis)
        return parsers.Tuple(items[0]) if Ellipsis in arguments else FixedTuple(items=items), doc
    if (origin or base) in _PLAIN:
        return _PLAIN[origin or base], doc
    raise OpregTypeError("annotate it as float, int, bool, str, a Literal, a tuple or the like")


def _static(parser: parsers.Parser) -> parsers.Parser:
    if isinstance(parser, parsers.Optional):
        return parsers.Optional(_static(parser.parser))
    if isinstance(parser, FixedTuple):
        return FixedTuple(items=tuple(map(_static, parser.items)))
    if isinstance(parser, parsers.Tuple):
        return parsers.Tuple(_static(parser.item))
    numeric = isinstance(parser, parsers.Float | parsers.Int)
    return replace(parser, static=True) if numeric else parser  # type: ignore[type-var]


def _required(parser: parsers.Parser) -> parsers.Parser:
    return parser.parser if isinstance(parser, parsers.Optional) else parser


def is_number(param: Param) -> bool:
    """Whether it is one number that is not static."""
    parser = _required(param.parser)
    return isinstance(parser, parsers.Float | parsers.Int) and not parser.static


def is_runtime(param: Param) -> bool:
    """Whether a traced rule gets the parameter at run time. Others specialise its kernel.

    Tuples of floats, such as betas, follow schedules. Tuples of integers are shapes and counts.
    """
    parser = _required(param.parser)
    if not isinstance(parser, parsers.Tuple):
        return is_number(param)
    return all(isinstance(item, parsers.Float) and not item.static for item in items_of(parser))


def items_of(parser: parsers.Tuple) -> tuple[parsers.Parser, ...]:
    return parser.items if isinstance(parser, FixedTuple) else (parser.item,)
