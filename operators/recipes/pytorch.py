"""The optimizers with parameter groups. Those that PyTorch has keep its options and states' names.

A function's signature is its optimizer's, and its docstring is the optimizer's too.
"""

from typing import Annotated, Any

from operators.recipes.recipe import Recipe
from operators.updates import pytorch as rules
from operators.updates.formulas import bias_correction, filled_share
from operators.updates.sgd import sgd_update
from operators.updates.signs import lion_update, signsgd_update, signum_update
from opreg import Decay, Epsilon, Momentum
from opreg.core.errors import OpregValueError
from opreg.core.parsers import Float, Tuple


def _betas(value: Any) -> tuple[float, ...]:
    betas = Tuple(Float(0, 1))(value)
    if len(betas) != 2 or 1 in betas:
        raise OpregValueError(f"expected two floats in [0, 1), got {value!r:.80}")
    return betas


Size = Annotated[float, Float(0, finite=True)]
Betas = Annotated[tuple[float, float], _betas]


def sgd(
    lr: Size = 1e-3,
    momentum: Momentum = 0.0,
    dampening: Momentum = 0.0,
    weight_decay: Decay = 0.0,
    nesterov: bool = False,
    *,
    lazy_update: bool = False,
) -> Recipe:
    """Gradient descent. Momentum moves rows that a sparse gradient lacks, unless lazy_update."""
    if nesterov and (dampening or not momentum):
        raise OpregValueError("nesterov needs a momentum above 0 and a dampening of 0")
    if not momentum:
        return Recipe(sgd_update, lambda step: {"lr": lr, "wd": weight_decay})

    def scalars(step: int) -> dict[str, Any]:
        return {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening if step > 1 else 0.0,  # The buffer starts as the gradient.
            "nesterov": nesterov,
            "wd": weight_decay or None,
            "lazy_update": lazy_update,
        }

    return Recipe(rules._torch_sgd_mom_update, scalars, {"momentum_buffer": 0.0})


def adam(
    lr: Size = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Epsilon = 1e-8,
    weight_decay: Decay = 0.0,
    amsgrad: bool = False,
    *,
    decoupled_weight_decay: bool = False,
) -> Recipe:
    """Adam (Kingma and Ba, 2015). A sparse gradient updates the rows that it lists."""
    decay = {"shrinkage": lr * weight_decay} if decoupled_weight_decay else {"wd": weight_decay}

    def scalars(step: int) -> dict[str, Any]:
        return {
            "lr": lr * bias_correction(betas[0], betas[1], step),
            "beta1": betas[0],
            "beta2": betas[1],
            "epsilon": eps * filled_share(betas[1], step) ** 0.5,
            **(decay if weight_decay else {}),
        }

    states = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
    if amsgrad:
        return Recipe(rules._torch_amsgrad_update, scalars, {**states, "max_exp_avg_sq": 0.0})
    return Recipe(rules._torch_adam_update, scalars, states)


def adamw(
    lr: Size = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Epsilon = 1e-8,
    weight_decay: Decay = 1e-2,
    amsgrad: bool = False,
) -> Recipe:
    """Adam with weight decay that bypasses the moments (Loshchilov and Hutter, 2019)."""
    return adam(lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True)


def sparse_adam(
    lr: Size = 1e-3, betas: Betas = (0.9, 0.999), eps: Epsilon = 1e-8, *, weight_decay: Decay = 0.0
) -> Recipe:
    """Adam whose eps is added before bias correction. It takes dense gradients too."""
    plain = adam(lr, betas, eps, weight_decay)
    states = {slot.name: slot.initial for slot in plain.states}
    return Recipe(plain.op, lambda step: {**plain.scalars(step), "epsilon": eps}, states)


def rmsprop(
    lr: Size = 1e-2,
    alpha: Momentum = 0.99,
    eps: Epsilon = 1e-8,
    weight_decay: Decay = 0.0,
    momentum: Momentum = 0.0,
    centered: bool = False,
) -> Recipe:
    """RMSprop (Tieleman and Hinton, 2012), with eps outside the square root."""
    scalars = {"lr": lr, "alpha": alpha, "epsilon": eps, "wd": weight_decay or None}
    states = {"square_avg": 0.0}
    if centered:
        states["grad_avg"] = 0.0
    if momentum:
        states["momentum_buffer"], scalars["momentum"] = 0.0, momentum
    rule = {
        (False, False): rules._torch_rmsprop_update,
        (False, True): rules._torch_rmsprop_mom_update,
        (True, False): rules._torch_rmsprop_centered_update,
        (True, True): rules._torch_rmsprop_centered_mom_update,
    }[centered, momentum > 0]
    return Recipe(rule, lambda step: scalars, states)


def adadelta(
    lr: Size = 1.0, rho: Momentum = 0.9, eps: Epsilon = 1e-6, weight_decay: Decay = 0.0
) -> Recipe:
    """Adadelta (Zeiler, 2012)."""
    scalars = {"lr": lr, "rho": rho, "epsilon": eps, "wd": weight_decay or None}
    states = {"square_avg": 0.0, "acc_delta": 0.0}
    return Recipe(rules._torch_adadelta_update, lambda step: scalars, states)


def adagrad(
    lr: Size = 1e-2,
    lr_decay: Size = 0.0,
    weight_decay: Decay = 0.0,
    initial_accumulator_value: Size = 0.0,
    eps: Epsilon = 1e-10,
) -> Recipe:
    """Adagrad (Duchi et al., 2011). Each group may have its own initial_accumulator_value."""

    def scalars(step: int) -> dict[str, Any]:
        return {"lr": lr / (1 + (step - 1) * lr_decay), "epsilon": eps, "wd": weight_decay or None}

    return Recipe(rules._torch_adagrad_update, scalars, {"sum": initial_accumulator_value})


def rowwise_adagrad(
    lr: Size = 1e-2,
    lr_decay: Size = 0.0,
    weight_decay: Decay = 0.0,
    initial_accumulator_value: Size = 0.0,
    eps: Epsilon = 1e-10,
) -> Recipe:
    """Adagrad with one sum for each row, which grows by the row's mean squared gradient."""
    scalars = adagrad(lr, lr_decay, weight_decay, eps=eps).scalars
    return Recipe(rules._torch_rowwise_adagrad_update, scalars, {"sum": initial_accumulator_value})


def signsgd(lr: Size = 1e-2, weight_decay: Decay = 0.0) -> Recipe:
    """Moves each weight by lr against its gradient's sign. The decay is decoupled."""
    return Recipe(signsgd_update, lambda step: {"lr": lr, "wd": weight_decay})


def signum(
    lr: Size = 1e-2,
    momentum: Momentum = 0.9,
    weight_decay: Decay = 0.0,
    *,
    decoupled_weight_decay: bool = False,
) -> Recipe:
    """Moves each weight by lr along the sign of its momentum (Bernstein et al., 2018)."""
    decay = "wd_lh" if decoupled_weight_decay else "wd"
    scalars = {"lr": lr, "momentum": momentum, decay: weight_decay}
    return Recipe(signum_update, lambda step: scalars, {"momentum_buffer": 0.0})


def lion(lr: Size = 1e-4, betas: Betas = (0.9, 0.99), weight_decay: Decay = 0.0) -> Recipe:
    """Lion (Chen et al., 2023). The decay is decoupled."""
    scalars = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "wd": weight_decay}
    return Recipe(lion_update, lambda step: scalars, {"exp_avg": 0.0})
