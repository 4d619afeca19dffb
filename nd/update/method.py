"""An optimizer's options: how they are declared, bound and checked."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from nd.update.capturing import Counted, Skips, has_array_rate
from opreg.core.dtypes import as_dtype
from opreg.core.errors import OpregTypeError, OpregValueError, did_you_mean
from opreg.core.params import REQUIRED, Param
from opreg.core.parsers import Float, Int, parsed
from opreg.rules.recipes import Recipe
from opreg.rules.schema import params_of
from opreg.rules.update_rule import SEED


def _state_dtype(value: Any) -> str | None:
    text = str(value).removeprefix("torch.")
    if text == "None":
        return None
    name = as_dtype(value).name if isinstance(value, type) else text
    if name not in ("float32", "bfloat16", "int8"):
        raise OpregValueError(f"expected 'int8', 'bfloat16', 'float32' or None, got {value!r:.80}")
    return name


class Handling(NamedTuple):
    """The options that every optimizer has, because they are no part of its rule."""

    maximize: Annotated[bool, "Negates the gradient before all else."] = False
    max_grad_norm: Annotated[
        Annotated[float, Float(0, finite=True)] | None,
        "Scales gradients down, as if to limit the norm of all of them to this.",
    ] = None
    skip_nonfinite: Annotated[bool, "Skips a step whose gradients hold a NaN or inf."] = False
    stochastic_rounding: Annotated[
        bool, "Rounds 16-bit weights at random, instead of keeping float32 copies of them."
    ] = False
    state_dtype: Annotated[str | None, _state_dtype, '"bfloat16" or "int8" saves memory.'] = None
    seed: Annotated[int, Int(0), "Seeds the random rounding."] = 0
    capturable: Annotated[bool, "Lets a CUDA graph replay the step."] = False


_HANDLING = params_of(Handling)


class Setup(NamedTuple):
    """What a group's options ask for, in one step."""

    recipe: Recipe
    handling: Handling
    measured: bool = False
    """Some group needs the norm of all gradients."""
    skips: bool = False
    counted: Counted | None = None
    """If kernels count the steps, as they do for a capturable group."""

    @property
    def handled(self) -> bool:
        return self.measured or self.handling.maximize

    def outline(self) -> object:
        """Is equal for two that give each parameter the same states and op."""
        handling = self.handling
        return (
            self.recipe.outline,
            handling.stochastic_rounding,
            handling.state_dtype,
            self.handled,
            self.counted and self.counted.outline(),
        )

    def keywords(self, step: int, noise: int | None) -> dict[str, object]:
        """noise is None for an op without a seed. Each other value draws noise of its own."""
        handling = self.handling
        if self.counted:  # The kernels add the step to the seed.
            keywords, step = dict(self.counted.keywords), 0
        else:
            keywords = self.recipe.keywords(step)
        if noise is not None:
            keywords[SEED] = (handling.seed * 0x9E3779B1 + noise * 0x85EBCA6B + step) % 2**32
        if self.handled:
            limit = math.inf if handling.max_grad_norm is None else handling.max_grad_norm
            keywords.update(maximize=handling.maximize, skip_nonfinite=self.skips)
            keywords["max_grad_norm"] = limit if self.measured else None
        return keywords


class Method:
    """A function from options to a Recipe, and the schema of those options."""

    def __init__(
        self,
        name: str,
        recipe: Callable[..., Recipe],
        own: Sequence[Param],
        positional: Sequence[str],
    ) -> None:
        self.name = name
        """Stands in saved files, so it must not change."""
        self.recipe, self.own, self.positional = recipe, tuple(own), tuple(positional)
        self.params = {param.name: param for param in (*own, *_HANDLING)}
        self.defaults = {n: p.default for n, p in self.params.items() if p.default is not REQUIRED}

    @classmethod
    def of(cls, recipe: Callable[..., Recipe]) -> "Method":
        """Reads the schema from the function's signature."""
        return cls(recipe.__name__, recipe, params_of(recipe), inspect.getfullargspec(recipe).args)

    def signature(self, extras: Mapping[str, Any]) -> inspect.Signature:
        """The constructor's, where extras are the front's own keywords and their defaults."""
        argument, defaults = inspect.Parameter, {**self.defaults, **extras}
        listed = [argument("params", argument.POSITIONAL_OR_KEYWORD)]
        shared = [name for name in self.params if name not in extras]
        for name in dict.fromkeys([*self.positional, *shared, *extras]):
            by_place = name in self.positional
            kind = argument.POSITIONAL_OR_KEYWORD if by_place else argument.KEYWORD_ONLY
            listed.append(argument(name, kind, default=defaults.get(name, argument.empty)))
        return inspect.Signature(listed)

    def bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any], extras: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The defaults that a constructor's arguments give its groups."""
        if len(args) > len(self.positional):
            names = ", ".join(("params", *self.positional))
            raise OpregTypeError(f"only {names} can be given by position")
        given = dict(zip(self.positional, args, strict=False))
        if twice := given.keys() & keywords.keys():
            raise OpregTypeError(f"{min(twice)} is given twice")
        refuse_unknown(keywords, [*self.params, *extras])
        return {**self.defaults, **extras, **given, **keywords}

    def parse(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A group's options, each one checked and converted."""
        return _parsed(self.params.values(), group)

    def read(self, group: Mapping[str, Any], *, counted: bool = False) -> Setup:
        """What a group's options ask for now. With `counted`, kernels count as if capturable."""
        fed = has_array_rate(group)  # Reading it would wait, and the states do not depend on it.
        options = _parsed(self.own, {**group, "lr": 1.0} if fed else group)
        recipe, handling = self.recipe(**options), Handling(**_parsed(_HANDLING, group))
        if not (counted or handling.capturable):
            return Setup(recipe, handling)
        if recipe.carried:
            raise OpregValueError("it cannot be capturable, since its groups change at each step")
        return Setup(recipe, handling, counted=Counted.of(self.recipe, options, fed))


def _parsed(params: Iterable[Param], group: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for param in params:
        value = group.get(param.name, param.default)
        if value is REQUIRED:
            raise OpregTypeError(f"{param.name} must be given")
        known = value is param.default
        values[param.name] = value if known else parsed(param.name, param.parser, value)
    return values


def refuse_unknown(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise OpregTypeError(f"there is no option {name!r}{did_you_mean(name, known)}")


class HasMethod:
    """The base of both fronts' classes, which take their options from a Method."""

    _method: ClassVar[Method]
    _extras: ClassVar[Mapping[str, Any]] = {}
    """The front's own options with their defaults, and any others that its signatures end with."""
    _example: ClassVar[str]
    """How help() sets up its example."""
    __signature__: ClassVar[inspect.Signature | None]

    def __init_subclass__(cls, method: Method | None = None) -> None:
        super().__init_subclass__()
        if method is None:
            if "__init__" in vars(cls):
                cls.__signature__ = None
            return
        cls._method, cls.__signature__ = method, method.signature(cls._extras)

    @functools.cached_property
    def _skips(self) -> Skips:
        return Skips()

    @property
    def skipped_steps(self) -> int:
        """How many steps skip_nonfinite has left out."""
        known: int = vars(self).get("skipped_steps", 0)
        return known + self._skips.read()

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        vars(self)["skipped_steps"] = count - self._skips.read()

    def _bound(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        if not hasattr(self, "_method"):
            raise OpregTypeError("this is only the base class; use an optimizer, or from_rule")
        defaults = self._method.bind(args, keywords, self._extras)
        if self._method.params.keys() <= defaults.keys():  # Or groups must bring the rest.
            self._method.read(defaults)
        return defaults
