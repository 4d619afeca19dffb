"""Prodigy (Mishchenko and Defazio, 2024), with the options of the package prodigyopt."""

import math
from typing import Annotated

from operators.optimizers.common import (
    Betas,
    Decoupled,
    Eps,
    LearningRate,
    Size,
    WeightDecay,
    decayed,
)
from operators.updates.formulas import denominator, moving_average
from opreg import GlobalState, Initial, Momentum, Rate, State, Static, Tensor
from opreg.core.errors import OpregValueError
from opreg.core.parsers import Float, Int
from opreg.kernel import global_sum, maximum, minimum, sqrt, tensor_sum, where
from opreg.kernel.sampling import every
from opreg.rules.recipes import Recipe, optimizer
from opreg.rules.update import update_rule


@update_rule()
def prodigy_rule(
    weight: Tensor,
    grad: Tensor,
    exp_avg: State | None,
    exp_avg_sq: State,
    s: State,
    p0: Annotated[Tensor, Initial("weight")],
    d: GlobalState,
    d_max: GlobalState,
    d_numerator: GlobalState,
    k: GlobalState,
    d_hat: GlobalState,
    *,
    lr: Rate,
    beta1: float,
    beta2: float,
    beta3: float,
    eps: float,
    wd: float | None,
    decouple: bool,
    corrected: bool,
    safeguard: bool,
    d0: float,
    d_coef: float,
    growth_rate: float,
    period: Static[int],
) -> Tensor:
    rate = d * lr * (sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1)) if corrected else 1)
    shrunk, grad = decayed(weight, grad, rate, wd, decouple)
    live, push = lr > 0, d * grad  # A rate of 0 freezes a group's states too.
    exp_avg_sq[...] = moving_average(exp_avg_sq, push * push, where(live, beta2, 1))
    if exp_avg is not None:
        exp_avg[...] = moving_average(exp_avg, push, where(live, beta1, 1))
    sample = grad if period == 1 else where(every(period), grad, 0)
    s[...] = where(live, beta3, 1) * s + d / d0 * (live * d if safeguard else rate) * sample

    progress = beta3 * d_numerator + global_sum(d / d0 * rate * tensor_sum(sample * (p0 - weight)))
    total = global_sum(live * tensor_sum(abs(s)))
    moves, estimate = total != 0, d_coef * progress / total
    d_numerator[...] = where(moves, progress, d_numerator)
    d_max[...] = where(moves, maximum(d_max, estimate), d_max)
    d[...] = where(moves, minimum(d_max, where(d == d0, d_max, d) * growth_rate), d)
    k += moves
    d_hat[...] = where(moves, estimate, d_hat)
    push = d * grad if exp_avg is None else exp_avg
    return where(moves, shrunk - rate * push / denominator(exp_avg_sq, outer=d * eps), weight)


@optimizer("Prodigy")
def prodigy(
    lr: Annotated[LearningRate, "Multiplies the estimated rate: r. It can stay at 1."] = 1.0,
    betas: Betas = (0.9, 0.999),
    beta3: Annotated[Momentum | None, "The same for n and s: β₃. None means √β₂."] = None,
    eps: Eps = 1e-8,
    weight_decay: WeightDecay = 0.0,
    decouple: Annotated[Decoupled, "If false, λ·w is added to the gradient instead."] = True,
    use_bias_correction: Annotated[bool, "Multiplies a by √(1 - β₂ᵗ)/(1 - β₁ᵗ)."] = False,
    safeguard_warmup: Annotated[bool, "Puts d for a in s, so a warm-up cannot inflate d."] = False,
    d0: Annotated[float, Float(math.ulp(0), finite=True), "The first d."] = 1e-6,
    d_coef: Annotated[Size, "Multiplies each estimate of d."] = 1.0,
    growth_rate: Annotated[float, Float(1), "The most that a step multiplies d by."] = math.inf,
    fsdp_in_use: Annotated[bool, "Must be false."] = False,
    slice_p: Annotated[
        int, Int(1, 2**24), "The sums take every nth element. It saves no memory."
    ] = 1,
) -> Recipe:
    """Adam that finds its rate from d, the distance to a solution (Mishchenko and Defazio, 2024).

        a = d·r
        m = β₁·m + (1 - β₁)·d·g
        v = β₂·v + (1 - β₂)·d²·g²
        s = β₃·s + a·(d/d0)·g
        n = β₃·n + a·(d/d0)·Σ g·(w₀ - w), where w₀ is the first weight
        d = max(d, d_coef·n/Σ|s|)
        w = (1 - a·λ)·w - a·m/(√v + d·ε)

    The sums span all parameters. Each group shows the estimate as `d`, and the last step's own as
    `d_hat`: floats or, after a step on a GPU, arrays of one element.
    """
    if fsdp_in_use:
        raise OpregValueError("fsdp_in_use=True is not supported: flat shards cannot be summed")
    beta3 = math.sqrt(betas[1]) if beta3 is None else beta3
    numbers = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "beta3": beta3, "eps": eps}
    numbers |= {"d0": d0, "d_coef": d_coef, "growth_rate": growth_rate, "period": slice_p}
    flags = {"decouple": decouple, "corrected": use_bias_correction, "safeguard": safeguard_warmup}
    return Recipe(
        prodigy_rule,
        {**numbers, **flags, "wd": weight_decay or None},
        initial={"d": d0, "d_max": d0},
        optional=["exp_avg"] if betas[0] > 0 else [],
        shown=["d", "d_hat"],
    )
