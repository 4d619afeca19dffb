"""Schedule-free AdamW (Defazio et al., 2024), with the options of the package schedulefree."""

from typing import Annotated

from operators.optimizers.common import Betas, Eps, LearningRate, Precise, Size, WeightDecay
from operators.updates.formulas import denominator, moving_average, unbiased
from opreg import Initial, Rate, State, Tensor
from opreg.core.errors import OpregRuntimeError, OpregValueError
from opreg.core.parsers import Int
from opreg.rules.layouts import Layout, Width
from opreg.rules.recipes import Keywords, Recipe, optimizer
from opreg.rules.update import update_rule

_Count = Annotated[int, Int(0)]
_OWN = "Each group keeps this up to date itself."


@update_rule()
def schedule_free_rule(
    weight: Tensor,
    grad: Tensor,
    z: Annotated[Precise, Initial("weight")],
    exp_avg_sq: State,
    *,
    lr: Rate,
    t: int,
    c: float,
    beta1: float,
    beta2: float,
    eps: float,
    wd: float,
) -> Tensor:
    """The weight is a blend of z and x, so x need not be stored."""
    exp_avg_sq[...] = moving_average(exp_avg_sq, grad * grad, beta2)
    step = grad / denominator(unbiased(exp_avg_sq, beta2, t), outer=eps) + wd * weight
    weight = _towards(weight, z, share=c) - lr * (1 - beta1 * (1 - c)) * step
    z -= lr * step
    return weight


@update_rule()
def _towards(
    weight: Tensor, z: Annotated[Tensor, Layout(dtype=Width.ANY)], *, share: float
) -> Tensor:
    return weight + share * (z - weight)


@optimizer("AdamWScheduleFree")
def adamw_schedule_free(
    lr: Annotated[LearningRate, "The learning rate after the warm-up."] = 0.0025,
    betas: Annotated[Betas, "The share of x in w, and that of v's old value: β₁ and β₂."] = (
        0.9,
        0.999,
    ),
    eps: Eps = 1e-8,
    weight_decay: WeightDecay = 0.0,
    warmup_steps: Annotated[Size, "The steps over which the rate rises from 0 to lr."] = 0,
    r: Annotated[float, "A power that favours later steps in the average: p."] = 0.0,
    weight_lr_power: Annotated[Size, "One that favours steps with a high rate: q."] = 2.0,
    *,
    train_mode: Annotated[bool, "Is set by train() and eval()."] = False,
    k: Annotated[_Count, f"The steps taken. {_OWN}"] = 0,
    lr_max: Annotated[float, f"The highest rate so far. {_OWN}"] = -1.0,
    weight_sum: Annotated[Size, f"The sum of a. {_OWN}"] = 0.0,
    scheduled_lr: Annotated[float, f"The last step's rate. {_OWN}"] = 0.0,
) -> Recipe:
    """AdamW that averages its path, and so needs no schedule (Defazio et al., 2024).

        r = lr·min(t/warmup_steps, 1)
        v = β₂·v + (1 - β₂)·g²
        z = z - r·(g/(√(v/(1 - β₂ᵗ)) + ε) + λ·w)
        x = (1 - c)·x + c·z, where c = a/(the sum of a so far) and a = tᵖ·(the highest r)^q
        w = β₁·x + (1 - β₁)·z

    z and x start as w. eval() puts x in the weights, and train() puts w back.
    """
    t, beta1 = k + 1, betas[0]
    rate = lr * (t / max(warmup_steps, t))
    share = t**r * (lr_max := max(rate, lr_max)) ** weight_lr_power
    carried = {"k": t, "lr_max": lr_max, "weight_sum": weight_sum + share, "scheduled_lr": rate}

    def numbers(_: int) -> Keywords:
        if not train_mode:
            raise OpregRuntimeError("the weights are set for evaluation; call train() first")
        own = {"lr": rate, "t": t, "c": share and share / (weight_sum + share), "wd": weight_decay}
        return {**own, "beta1": beta1, "beta2": betas[1], "eps": eps}

    def turn() -> Recipe:
        if train_mode and not beta1:
            raise OpregValueError("with betas[0] = 0 the weights hold nothing of their average")
        return Recipe(_towards, {"share": 1 - 1 / beta1 if train_mode else 1 - beta1})

    return Recipe(schedule_free_rule, numbers, carried=carried, turn=turn)
