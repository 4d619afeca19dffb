"""A class's options, as PyTorch treats them: only a constructor checks their ranges."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nd.optim.pytorch.fallback import ANY_WAY, TorchFallback
from nd.update.method import Method
from opreg.core.errors import OpregError, did_you_mean, warn
from opreg.core.params import Param
from opreg.core.parsers import Float
from opreg.rules import variants
from opreg.rules.recipes import Recipe

_SPANNING = {"max_grad_norm": None, "skip_nonfinite": False}
# PyTorch and its schedulers put these in groups.
_THEIRS = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "swa_lr"}
_THEIRS |= {"max_momentum", "base_momentum", "decoupled_weight_decay"}
_THEIRS |= {"d", "d_hat"}  # Prodigy shows these.


class Group(dict[str, Any]):
    """A parameter group, in which an option that is left unset can still be read."""

    unset: Mapping[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.unset[name]


class Options:
    def __init__(self, declared: Method, fallback: TorchFallback | None, *, lenient: bool) -> None:
        self._declared, self._fallback = declared, fallback
        self._is_only_theirs = functools.cache(self._only_fallback_takes)
        self.method = _lenient(declared, self._is_only_theirs) if lenient else declared
        """Reads the groups."""
        theirs = fallback.defaults if fallback else {}
        unknown = {k: v for k, v in theirs.items() if k not in (*declared.params, *ANY_WAY)}
        self.fixed = {k: v for k, v in unknown.items() if fallback and k not in fallback.keywords}
        """What the fallback has in its groups and never changes, as AdamW's kind of decay."""
        self._only_theirs = {"differentiable": False, **unknown}
        self._choices = [k for k in declared.params if isinstance(theirs.get(k, 0), str | None)]
        """The shared options that take a name. A later PyTorch may know more names than we do."""
        self.extras = {**dict.fromkeys(ANY_WAY), "capturable": False, **self._only_theirs}
        ours = {**declared.defaults, **self.extras} if fallback else {}
        self.only_ours = {name: value for name, value in ours.items() if name not in theirs}
        """Groups leave these out while they are unset, since checkpoints must match key by key."""

    def checked(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """A constructor's defaults. They are refused only if PyTorch would refuse them too."""
        # Some of PyTorch's classes take foreach, maximize and the like by position too.
        own = len(self.method.positional)
        names = self._fallback.positional[own:] if self._fallback else []
        further = dict(zip(names, args[own:], strict=False))
        if further and len(args) == own + len(further) and not further.keys() & keywords.keys():
            args, keywords = args[:own], {**keywords, **further}
        given = self.method.bind(args, keywords, self.extras)
        defaults = {k: _as_tuple(v, self.method.defaults.get(k)) for k, v in given.items()}
        try:
            if self.method.params.keys() <= defaults.keys():  # Or groups must bring the rest.
                self._declared.read(defaults)
        except OpregError as error:
            if not self._fallback:
                raise
            if refusal := self._fallback.refusal(defaults):
                raise type(error)(f"{error}. In PyTorch's words: {refusal}") from None
            self.method.read(defaults)
        return defaults

    def point_out_slips(self, group: Mapping[str, Any], optimizer: str) -> None:
        """Groups may carry keys of the user's own, so nothing is refused."""
        for name in group.keys() - self.method.params.keys() - self.extras.keys() - _THEIRS:
            if hint := did_you_mean(name, self.method.params):
                warn(f"{optimizer} ignores the group's key {name!r}{hint}")

    def group(self, entries: Mapping[str, Any]) -> Group:
        group = Group(entries)
        group.unset = self.only_ours
        self.trim(group, self.only_ours)
        return group

    def trim(self, group: dict[str, Any], names: Iterable[str]) -> None:
        """Removes those of these options, all only ours, that have their defaults."""
        for name in names:
            if name in group and _is_default(group[name], self.only_ours[name]):
                del group[name]

    def beyond_kernels(self, group: Mapping[str, Any]) -> str | None:
        """An option that only the fallback's step honours, if the group sets one."""
        for name in self._choices:
            if isinstance(value := group.get(name), str) and self._is_only_theirs(name, value):
                return f"{name}={value!r}"
        return _asked_for(group, self._only_theirs)

    def _only_fallback_takes(self, name: str, value: str) -> bool:
        if not self._fallback or name not in self._choices:
            return False
        try:
            self._declared.params[name].parser(value)
        except OpregError:
            return self._fallback.refusal({name: value}) is None
        return False

    def beyond_fallback(self, group: Mapping[str, Any]) -> str | None:
        """And one that only ours does."""
        ignored = (*self.extras, "seed")
        return _asked_for(group, {k: v for k, v in self.only_ours.items() if k not in ignored})

    def spanning(self, group: Mapping[str, Any]) -> str | None:
        """And one that needs the gradients of all groups."""
        return _asked_for(group, _SPANNING)


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _asked_for(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> str | None:
    for name, default in defaults.items():
        if (value := group.get(name)) is not None and not _is_default(value, default):
            return f"{name}={value!r}"
    return None


def _as_tuple(value: Any, default: object) -> Any:
    """Configuration libraries have sequences of their own, which no checkpoint should hold."""
    foreign = isinstance(value, Iterable) and not isinstance(value, tuple | list | str)
    with contextlib.suppress(TypeError):  # Arrays of rank 0 only seem to be iterable.
        return tuple(value) if foreign and isinstance(default, tuple) else value
    return value


def _lenient(method: Method, is_only_theirs: Callable[[str, str], bool]) -> Method:
    """The same optimizer, which takes what schedulers and users leave in PyTorch's groups."""

    def recipe(**options: Any) -> Recipe:
        if options.get("nesterov") and options.get("momentum") == 0:
            options["nesterov"] = False  # There is no difference.
        made = method.recipe(**options)
        made.op = variants.unbounded(made.op)
        return made

    params = [_unbounded(param, is_only_theirs) for param in method.own]
    return Method(method.name, recipe, params, method.positional)


def _unbounded(param: Param, is_only_theirs: Callable[[str, str], bool]) -> Param:
    def parse(value: Any) -> Any:
        try:
            return param.parser(_as_tuple(value, param.default))
        except OpregError:
            if isinstance(value, str) and is_only_theirs(param.name, value):
                return param.default  # No kernel will step the group.
            if isinstance(param.default, bool) and not isinstance(value, str):
                return bool(value)
            # A negative eps can only put a zero in a denominator.
            if not isinstance(param.default, float) or param.name == "eps":
                raise
        return Float(finite=True)(value)

    return dataclasses.replace(param, parser=parse)
