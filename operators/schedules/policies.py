"""Caffe2's learning-rate policies by name, and a schedule made from one and its arguments."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from operators.schedules import curves
from opreg.core import parsers
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, did_you_mean
from opreg.core.params import REQUIRED, Param
from opreg.rules.schema import schema_of

CURVES: dict[str, type[curves.Curve]] = {
    "fixed": curves.Fixed,
    "step": curves.Step,
    "exp": curves.Exp,
    "inv": curves.Inv,
    "poly": curves.Poly,
    "gate": curves.Gate,
    "alter": curves.Alter,
    "constantWarmup": curves.ConstantWarmup,
    "linearWarmup": curves.LinearWarmup,
    "pieceWarmup": curves.PieceWarmup,
    "hill": curves.Hill,
    "slope": curves.Slope,
    "cyclical": curves.Cyclical,
    "cyclic": curves.Cyclical,  # the name in Caffe2's documentation
    "cosine": curves.Cosine,
    "constantThenLinearWarmup": curves.ConstantThenLinearWarmup,
    "compositeCyclical": curves.CompositeCyclical,
    "compositeCosine": curves.CompositeCosine,
}
ARGUMENTS = {policy: schema_of(curve).params for policy, curve in CURVES.items()}
"""The parameters of every policy but composite."""

POLICY = Param("policy", parsers.Choice(*CURVES, "composite"), doc="The shape of the schedule.")
LENGTHS = Param(
    "sub_policy_num_iters", parsers.Tuple(parsers.Int(1)), doc="The lengths of the pieces."
)
PIECE = (
    Param("policy", parsers.Choice(*CURVES), doc="The shape of this piece."),
    Param("lr_scale", parsers.Float(finite=True), 1.0, "Multiplies this piece."),
)
"""What a piece of a composite takes besides its policy's arguments."""
NUMBERED = re.compile(r"sub_policy_(0|[1-9][0-9]{0,8})_(\w+)")


class Schedule:
    """A learning-rate schedule: a policy of the op `learning_rate`, with its arguments checked.

    `schedule(t, base_lr)` is the rate at iteration t, which counts from 0.

    Args:
        policy: The name of one of the policies in docs/schedules.md.
        **args: The policy's arguments. One that is None counts as absent.

    Example:
        >>> schedule = nd.optim.Schedule("step", stepsize=10, gamma=0.5)
        >>> [schedule(t, base_lr=0.1) for t in (0, 10, 25)]
        [0.1, 0.05, 0.025]
    """

    def __init__(self, policy: str, **args: Any) -> None:
        self.policy: str = parsers.parsed("policy", POLICY.parser, policy)
        self.args = {name: value for name, value in args.items() if value is not None}
        try:
            self._curve = _pieces(self.args) if policy == "composite" else _curve(policy, self.args)
        except OpregError as error:
            raise error.within(f"policy {policy}") from None

    def __repr__(self) -> str:
        args = "".join(f", {name}={value!r}" for name, value in self.args.items())
        return f"Schedule({self.policy!r}{args})"

    def __call__(self, t: int, base_lr: float = 1.0) -> float:
        if t < 0:
            raise OpregValueError(f"the iteration cannot be negative, and is {t}")
        self._curve.check_base(base_lr)
        try:
            rate = base_lr * self._curve(int(t), base_lr)
        except OverflowError:
            rate = math.inf
        if not math.isfinite(rate):
            raise OpregValueError(f"{self} has no finite rate at iteration {t} from {base_lr}")
        return rate


def _parse(params: tuple[Param, ...], args: Mapping[str, Any]) -> dict[str, Any]:
    known = [param.name for param in params]
    for name in args:
        if name not in known:
            hint = did_you_mean(name, known) or f"; it takes {', '.join(known) or 'none'}"
            raise OpregTypeError(f"it has no argument {name!r}{hint}")
    values = {}
    for param in params:
        if param.default is REQUIRED and param.name not in args:
            raise OpregTypeError(f"{param.name} must be given")
        given = args.get(param.name, param.default)
        values[param.name] = parsers.parsed(param.name, param.parser, given)
    return values


def _curve(policy: str, args: Mapping[str, Any]) -> curves.Curve:
    return CURVES[policy](**_parse(ARGUMENTS[policy], args))


def _pieces(args: Mapping[str, Any]) -> curves.Curve:
    numbered = {name: match for name in args if (match := NUMBERED.fullmatch(name))}
    plain = {name: value for name, value in args.items() if name not in numbered}
    lengths = _parse((LENGTHS,), plain)[LENGTHS.name]
    if not lengths:
        raise OpregValueError(f"{LENGTHS.name} cannot be empty")
    given: list[dict[str, Any]] = [{} for _ in lengths]
    for name, match in numbered.items():
        if int(match[1]) >= len(lengths):
            raise OpregTypeError(f"{name} is given, but the last piece is {len(lengths) - 1}")
        given[int(match[1])][match[2]] = args[name]
    scales, shapes = [], []
    for number, own in enumerate(given):
        try:
            piece = _parse(PIECE, {p.name: own.pop(p.name) for p in PIECE if p.name in own})
            shapes.append(_curve(piece["policy"], own))
        except OpregError as error:
            raise error.within(f"sub_policy_{number}") from None
        scales.append(piece["lr_scale"])
    ends = tuple(itertools.accumulate(lengths))
    return curves.Pieces(ends=ends, scales=tuple(scales), curves=tuple(shapes))
