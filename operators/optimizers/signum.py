"""Signum: signSGD with momentum (Bernstein et al., 2018), alone or by majority vote (2019)."""

from typing import Annotated

from operators.optimizers.common import Decoupled, Kept, LearningRate, WeightDecay
from operators.updates.formulas import moving_average, stepped
from opreg import Bound, Decay, Momentum, Rate, Rescale, State, Tensor, update_op
from opreg.kernel import clip, sign
from opreg.rules.recipes import Recipe, Vote, optimizer
from opreg.rules.update import update_rule


@update_op(lazy_rows=True)
def signum_update(
    weight: Tensor,
    grad: Tensor,
    mom: Annotated[State, "The running average of the negated gradient."],
    *,
    lr: Rate,
    momentum: Momentum = 0.0,
    wd: Decay = 0.0,
    rescale_grad: Rescale = 1.0,
    clip_gradient: Bound = -1.0,
    wd_lh: Annotated[Decay, "Weight decay that bypasses the momentum."] = 0.0,
) -> Tensor:
    """Moves each weight by lr along the sign of its momentum. Clipping precedes the decay.

    g = clip(rescale_grad*grad) + wd*weight
    mom = momentum*mom - (1 - momentum)*g
    weight = (1 - lr*wd_lh)*weight + lr*sign(mom)
    """
    grad = clip(rescale_grad * grad, clip_gradient) + wd * weight
    # MXNet averages the negated gradient, and saved states rely on it.
    mom[...] = moving_average(mom, -grad, momentum)
    return stepped(weight, -lr * sign(mom), lr * wd_lh)


@update_rule()
def _ballot(weight: Tensor, grad: Tensor, mom: State, *, momentum: Momentum, wd: Decay) -> Tensor:
    """One worker's vote: the sign of its own momentum, as a gradient."""
    mom[...] = moving_average(mom, -(grad + wd * weight), momentum)
    return sign(-mom)


@optimizer("Signum")
def signum(
    lr: LearningRate = 1e-2,
    momentum: Kept = 0.9,
    weight_decay: WeightDecay = 0.0,
    *,
    decoupled_weight_decay: Decoupled = False,
) -> Recipe:
    """Steps by the sign of the gradient's average (Bernstein et al., 2018).

    g = g + λ·w
    m = μ·m - (1 - μ)·g
    w = w + r·sign(m)
    """
    wd, wd_lh = (0.0, weight_decay) if decoupled_weight_decay else (weight_decay, 0.0)
    before, after = {"momentum": momentum, "wd": wd}, {"lr": lr, "wd_lh": wd_lh}
    names = {"mom": "momentum_buffer"}
    vote = Vote(Recipe(_ballot, before), Recipe(signum_update, after, names=names))
    return Recipe(signum_update, before | after, names=names, vote=vote)
