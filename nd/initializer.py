"""First values for a network's parameters, as MXNet's `mx.init` has them."""

import inspect
import json
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from nd.files import load
from nd.ndarray import NDArray
from opreg.core.errors import (
    OpregAssertionError,
    OpregError,
    OpregTypeError,
    OpregValueError,
    did_you_mean,
    placed,
)
from opreg.core.files import PathLike
from opreg.core.parsers import Choice, Float
from opreg.device.context import CPU
from opreg.device.randomness import generator

__all__ = [
    "Bilinear",
    "Constant",
    "InitDesc",
    "Initializer",
    "Load",
    "MSRAPrelu",
    "Mixed",
    "Normal",
    "One",
    "Orthogonal",
    "Uniform",
    "Xavier",
    "Zero",
    "create",
    "register",
]

_Class = TypeVar("_Class", bound="type[Initializer]")

_BY_SUFFIX = {
    "weight": "_init_weight",
    "bias": "_init_bias",
    "beta": "_init_beta",
    "gamma": "_init_gamma",
    "_mean": "_init_zero",
    "_var": "_init_one",
}
_SCALE = Float(0, finite=True)
_classes: dict[str, "type[Initializer]"] = {}


class InitDesc(str):
    """A parameter's name, as a string that also has the attributes of its variable.

    Args:
        name: The name.
        attrs: The attributes. One named `__init__` holds the variable's own initializer.

    Example:
        >>> gate = nd.empty(2)
        >>> mx.init.Zero()(mx.init.InitDesc("gate", {"__init__": mx.init.One().dumps()}), gate)
        >>> gate
        [1. 1.]
        <NDArray 2 float32 @cpu(0)>
    """

    attrs: Mapping[str, str]

    def __new__(cls, name: str, attrs: Mapping[str, str] | None = None) -> Self:
        self = super().__new__(cls, name)
        self.attrs = attrs or {}
        return self


class Initializer:
    """The base of initializers. `initializer(name, array)` fills a parameter.

    A variable's own `init` comes first. Otherwise the end of the name decides. One that ends in
    `weight` is up to the subclass's `_init_weight(name, array)`. Those that end in `bias`, `beta`
    or `_mean` get 0, and those that end in `gamma` or `_var` get 1. As in MXNet, a subclass
    may define `_init_bias`, `_init_beta`, `_init_gamma`, and `_init_default` for all other names.

    Args:
        **options: The subclass's arguments, which `dumps` records.

    Example:
        >>> class Identity(mx.init.Initializer):
        ...     def _init_weight(self, name, array):
        ...         array[:] = nd.eye(*array.shape)
        >>> weight = nd.empty((2, 3))
        >>> Identity()("fc_weight", weight)
        >>> weight
        [[1. 0. 0.]
         [0. 1. 0.]]
        <NDArray 2x3 float32 @cpu(0)>
    """

    def __init__(self, **options: Any) -> None:
        """options are what dumps() records."""
        self._options = options

    def __call__(self, desc: str, arr: NDArray) -> None:
        try:
            if own := getattr(desc, "attrs", {}).get("__init__"):
                create(own)._init_weight(desc, arr)
            else:
                getattr(self, _BY_SUFFIX.get(_suffix_of(desc), "_init_default"))(desc, arr)
        except OpregError as error:
            raise error.within(desc) from None

    def _init_weight(self, name: str, arr: NDArray) -> None:
        raise NotImplementedError

    def _init_zero(self, name: str, arr: NDArray) -> None:
        arr[...] = 0

    def _init_one(self, name: str, arr: NDArray) -> None:
        arr[...] = 1

    _init_bias, _init_beta, _init_gamma = _init_zero, _init_zero, _init_one

    def _init_default(self, name: str, arr: NDArray) -> None:
        raise OpregValueError(
            "its name does not tell how to initialize it; use Variable(..., init=...)"
        )

    def dumps(self) -> str:
        """The JSON that create() reads, and that a variable's `init` is stored as."""
        options = getattr(self, "_options", vars(self))
        return json.dumps([type(self).__name__.lower(), options], default=_listed)


def _suffix_of(name: str) -> str:
    return next((suffix for suffix in _BY_SUFFIX if name.endswith(suffix)), "")


def _listed(value: Any) -> Any:
    return (value.asnumpy() if isinstance(value, NDArray) else np.asarray(value)).tolist()


def register(cls: _Class) -> _Class:
    """A class decorator that lets `create`, and a variable's `init`, find an initializer by name.

    Args:
        cls: A subclass of `Initializer`.

    Example:
        >>> @mx.init.register
        ... class Half(mx.init.Initializer):
        ...     def _init_weight(self, name, array):
        ...         array[:] = 0.5
        >>> initializer = mx.init.create("half")
    """
    _classes[cls.__name__.lower()] = cls
    return cls


def create(initializer: "str | Initializer", **options: Any) -> Initializer:
    """Makes an initializer from its name.

    Args:
        initializer: The name of its class, in any case, or the text that `dumps` has given.
        **options: The class's arguments.

    Example:
        >>> mx.init.create("normal", sigma=0.1)
        Normal(sigma=0.1)
    """
    if isinstance(initializer, Initializer) and not options:
        return initializer
    if not isinstance(initializer, str):
        raise OpregTypeError(f"expected an initializer or its name, not {initializer!r:.80}")
    try:
        name, stored = json.loads(initializer) if initializer[:1] == "[" else (initializer, options)
        name, options = name.lower(), {**stored, **options}
        if name in _classes:
            inspect.signature(_classes[name]).bind(**options)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise OpregValueError(f"the initializer {initializer!r:.80} is invalid: {error}") from None
    if name not in _classes:
        raise OpregValueError(f"there is no initializer {name!r:.80}{did_you_mean(name, _classes)}")
    return _classes[name](**options)


@register
@dataclass
class Constant(Initializer):
    """Fills weights with a given value.

    Args:
        value: A number, or an array that broadcasts to the weight.

    Example:
        >>> weight = nd.empty(2)
        >>> mx.init.Constant(0.5)("fc_weight", weight)
        >>> weight
        [0.5 0.5]
        <NDArray 2 float32 @cpu(0)>
    """

    value: Any

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[...] = self.value


@register
@dataclass
class Zero(Initializer):
    """Fills weights with zeros.

    Example:
        >>> weight = nd.empty(2)
        >>> mx.init.Zero()("fc_weight", weight)
        >>> weight
        [0. 0.]
        <NDArray 2 float32 @cpu(0)>
    """

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[...] = 0


@register
@dataclass
class One(Initializer):
    """Fills weights with ones.

    Example:
        >>> weight = nd.empty(2)
        >>> mx.init.One()("fc_weight", weight)
        >>> weight
        [1. 1.]
        <NDArray 2 float32 @cpu(0)>
    """

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[...] = 1


_classes.update(zeros=Zero, ones=One)  # Gluon's names for them


@register
@dataclass
class Uniform(Initializer):
    """Draws weights evenly from [-scale, scale).

    Args:
        scale: The bound.

    Example:
        >>> weight = nd.empty((2, 3))
        >>> mx.init.Uniform(0.1)("fc_weight", weight)
    """

    scale: float = 0.07

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[...] = (2 * generator(CPU).random(arr.shape, "float32") - 1) * _SCALE(self.scale)


@register
@dataclass
class Normal(Initializer):
    """Draws weights from a normal distribution with mean 0.

    Args:
        sigma: The standard deviation.

    Example:
        >>> weight = nd.empty((2, 3))
        >>> mx.init.Normal(0.1)("fc_weight", weight)
    """

    sigma: float = 0.01

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[...] = generator(CPU).standard_normal(arr.shape, "float32") * _SCALE(self.sigma)


def _matrix_shape(arr: NDArray) -> tuple[int, int]:
    if arr.ndim < 2:
        raise OpregValueError(f"this initializer needs two axes or more, not shape {arr.shape}")
    return arr.shape[0], math.prod(arr.shape[1:])


@register
@dataclass
class Xavier(Initializer):
    """Draws weights at the scale `sqrt(magnitude / fan)`, which follows the layer's size.

    Args:
        rnd_type: "uniform", where the scale is the bound, or "gaussian", where it is the standard
            deviation.
        factor_type: What the fan counts: a unit's inputs ("in"), its outputs ("out"), or the mean
            of both ("avg").
        magnitude: The numerator of the scale.

    Example:
        >>> weight = nd.empty((2, 3))
        >>> mx.init.Xavier("gaussian", "in", magnitude=2)("fc_weight", weight)
    """

    rnd_type: str = "uniform"
    factor_type: str = "avg"
    magnitude: float = 3

    def _init_weight(self, name: str, arr: NDArray) -> None:
        filters, fan_in = _matrix_shape(arr)
        fan_out = filters * math.prod(arr.shape[2:])
        fans = {"avg": (fan_in + fan_out) / 2, "in": fan_in, "out": fan_out}
        fan = fans[Choice(*fans)(self.factor_type)] or 1
        kinds = {"uniform": Uniform, "gaussian": Normal}
        kind = kinds[Choice(*kinds)(self.rnd_type)]
        kind(math.sqrt(_SCALE(self.magnitude) / fan))._init_weight(name, arr)


@register
@dataclass
class MSRAPrelu(Initializer):
    """He's initialization, for rectifiers: a gaussian `Xavier` of magnitude `2 / (1 + slope**2)`.

    Args:
        factor_type: As for `Xavier`.
        slope: The rectifier's slope below zero.

    Example:
        >>> weight = nd.empty((2, 3))
        >>> mx.init.MSRAPrelu(slope=0)("fc_weight", weight)
    """

    factor_type: str = "avg"
    slope: float = 0.25

    def _init_weight(self, name: str, arr: NDArray) -> None:
        magnitude = 2 / (1 + Float()(self.slope) ** 2)
        Xavier("gaussian", self.factor_type, magnitude)._init_weight(name, arr)


@register
@dataclass
class Orthogonal(Initializer):
    """Draws a matrix with orthonormal rows or columns, and scales it.

    Args:
        scale: The factor.
        rand_type: "uniform" or "normal": the values from which the matrix is made.

    Example:
        >>> weight = nd.empty((2, 3))
        >>> mx.init.Orthogonal(scale=1)("fc_weight", weight)
        >>> np.allclose(nd.dot(weight, weight.T), np.eye(2), atol=1e-5)
        True
    """

    scale: float = 1.414
    rand_type: str = "uniform"

    def _init_weight(self, name: str, arr: NDArray) -> None:
        shape, random = _matrix_shape(arr), generator(CPU)
        uniform = Choice("uniform", "normal")(self.rand_type) == "uniform"
        drawn = random.uniform(-1, 1, shape) if uniform else random.standard_normal(shape)
        left, _, right = np.linalg.svd(drawn, full_matrices=False)
        arr[...] = (Float()(self.scale) * left @ right).reshape(arr.shape)


@register
@dataclass
class Bilinear(Initializer):
    """The filters with which Deconvolution and UpSampling interpolate.

    Example:
        >>> weight = nd.empty((1, 1, 4, 4))
        >>> mx.init.Bilinear()("fc_weight", weight)
        >>> weight[0, 0, 1]
        [0.1875 0.5625 0.5625 0.1875]
        <NDArray 4 float32 @cpu(0)>
    """

    def _init_weight(self, name: str, arr: NDArray) -> None:
        if arr.ndim != 4:
            raise OpregValueError(f"bilinear filters have four axes, not shape {arr.shape}")
        half = math.ceil(arr.shape[3] / 2)
        centre = (2 * half - 1 - half % 2) / 2
        arr[...] = np.outer(*(1 - abs(np.arange(size) - centre) / half for size in arr.shape[2:]))


def _fills_only_weights(initializer: object) -> bool:
    return isinstance(initializer, Initializer) and type(initializer).__module__ == __name__


class Mixed:
    """Chooses an initializer for each parameter, by its name.

    Args:
        patterns: Regular expressions. The first that matches the start of the name wins.
        initializers: An initializer for each pattern. One whose pattern singles out a bias, a gamma
            or the like fills that as it would a weight.

    Example:
        >>> weight = nd.empty(2)
        >>> mx.init.Mixed(["fc_", ".*"], [mx.init.One(), mx.init.Xavier()])("fc_weight", weight)
        >>> weight
        [1. 1.]
        <NDArray 2 float32 @cpu(0)>
    """

    def __init__(self, patterns: Sequence[str], initializers: Sequence[Initializer]) -> None:
        if len(patterns) != len(initializers):
            raise OpregValueError(f"{len(patterns)} patterns for {len(initializers)} initializers")
        self._choices = list(zip(map(re.compile, patterns), initializers, strict=True))

    def __call__(self, name: str, arr: NDArray) -> None:
        for pattern, initializer in self._choices:
            if not pattern.match(name):
                continue
            suffix = _suffix_of(name)
            singled_out = suffix and not pattern.match(
                name.removesuffix(suffix.lstrip("_")) + "weight"
            )
            has_own = getattr(name, "attrs", {}).get("__init__")
            if singled_out and not has_own and _fills_only_weights(initializer):
                with placed(name):
                    return initializer._init_weight(name, arr)
            return initializer(name, arr)
        raise OpregValueError(f"no pattern matches {name!r}; end the list with '.*'")


class Load:
    """Takes parameters from a file or a dict, by name, as fine-tuning needs.

    Args:
        param: The path of a .params file, or a dict of arrays. The prefixes `arg:` and `aux:` are
            dropped.
        default_init: The initializer of the parameters that are not there.
        verbose: Whether to log where each parameter came from.

    Example:
        >>> weight = nd.empty(2)
        >>> mx.init.Load({"fc_weight": nd.ones(2)}, mx.init.Xavier())("fc_weight", weight)
        >>> weight
        [1. 1.]
        <NDArray 2 float32 @cpu(0)>
    """

    def __init__(
        self,
        param: PathLike | Mapping[str, NDArray],
        default_init: Callable[[str, NDArray], None] | None = None,
        verbose: bool = False,
    ) -> None:
        arrays = param if isinstance(param, Mapping) else load(param)
        if not isinstance(arrays, Mapping):
            raise OpregValueError(f"{param}: its arrays have no names")
        self.param = {re.sub("^(arg|aux):", "", name): array for name, array in arrays.items()}
        self.default_init, self.verbose = default_init, verbose

    def __call__(self, name: str, arr: NDArray) -> None:
        if (found := self.param.get(name)) is not None:
            if found.shape != arr.shape:
                raise OpregAssertionError(f"{name} has shape {arr.shape}, not {found.shape}")
            found.copyto(arr)
        elif self.default_init:
            self.default_init(name, arr)
        else:
            raise OpregAssertionError(f"there is no value for {name}, and no default_init")
        if self.verbose:
            logging.info("Initialized %s by %s", name, "default" if found is None else "loading")
