"""LearningRate, with the signature under which Caffe2 exported it to PyTorch."""

from typing import Any

import torch

from nd.torch_ops.library import define_composite, registered
from operators.schedules.policies import ARGUMENTS
from opreg.core.errors import OpregValueError, listed
from opreg.core.parsers import parsed
from opreg.core.registry import get_op

# These defaults are the export's own. Some differ from those of the policies.
_SCHEMA = """(
    Tensor iterations, float base_lr, str policy, float? power=1., float? gamma=1., int? stepsize=1,
    float? max_lr=0.005, bool? active_first=True, int? active_period=-1, int? inactive_period=-1,
    int? max_iter=-1, int? num_iter=0, float? start_multiplier=0., float? end_multiplier=0.,
    float? multiplier=0.5, float? multiplier_1=1., float? multiplier_2=1.,
    int[]? sub_policy_num_iters=None, float? m1=0.5, float? n1=0., float? m2=0.5, float? n2=0.,
    float? m3=0.5, float? start_warmup_multiplier=0.1, int? constant_warmup_num_iter=10000000,
    int? linear_warmup_num_iter=10000000, float? cyclical_max_lr=0.05,
    int? cyclical_step_size=1000000, float? cyclical_decay=0.999, float? cosine_min_lr=0.01,
    float? cosine_max_lr=0.05, int? cosine_period=50, float? cosine_t_mult=1.,
    float? cosine_lr_shrink=0.99, float? decay=1.
) -> Tensor"""


def _rate(iterations: torch.Tensor, base_lr: float, policy: str, *rest: Any) -> Any:
    """An argument that the policy does not use must have its default."""
    values = _DEFAULTS | {k: v for k, v in zip(_DEFAULTS, rest, strict=False) if v is not None}
    used = {
        p.name: parsed(p.name, p.parser, values[p.name])
        for p in ARGUMENTS.get(policy, ())
        if p.name in values
    }
    unused = [name for name in values if name not in used and values[name] != _DEFAULTS[name]]
    if unused and policy in ARGUMENTS:
        raise OpregValueError(
            f"LearningRate: the policy {policy!r} does not use {listed(unused)}; leave that out"
        )
    rate = registered(get_op("learning_rate")).function(iterations, base_lr, policy, **used)
    return rate.reshape(())


_library = define_composite("LearningRate", " ".join(_SCHEMA.split()), _rate)
LearningRate = torch.ops.opreg.LearningRate
_DEFAULTS = {each.name: each.default_value for each in LearningRate.default._schema.arguments[3:]}
