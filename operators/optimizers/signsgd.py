"""signSGD (Bernstein et al., 2018)."""

from typing import Annotated

from operators.optimizers.common import LearningRate, WeightDecay
from operators.updates.formulas import stepped
from opreg import Bound, Decay, Rate, Rescale, Tensor, update_op
from opreg.kernel import sign
from opreg.rules.idle import Idle
from opreg.rules.recipes import Recipe, optimizer

_IGNORED = "Scaling and clipping keep the sign, so as in MXNet this is never read."


@update_op(lazy_rows=True)
def signsgd_update(
    weight: Tensor,
    grad: Tensor,
    *,
    lr: Rate,
    wd: Decay = 0.0,
    rescale_grad: Annotated[Rescale, _IGNORED] = 1.0,
    clip_gradient: Annotated[Bound, _IGNORED] = -1.0,
) -> Tensor:
    """Moves each weight by lr against the sign of its gradient. The sign of NaN is 0.

    weight = (1 - lr*wd)*weight - lr*sign(grad)
    """
    return stepped(weight, lr * sign(grad), lr * wd)


@optimizer("SignSGD")
def signsgd(lr: LearningRate = 1e-2, weight_decay: WeightDecay = 0.0) -> Recipe:
    """Steps by the sign of the gradient (Bernstein et al., 2018).

    w = (1 - r·λ)·w - r·sign(g)
    """
    numbers = {"lr": lr, "wd": weight_decay}
    return Recipe(signsgd_update, numbers, idle=lambda lr, wd: Idle(decay=lr * wd))
