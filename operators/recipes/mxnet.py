"""The optimizers of mx.optimizer.

Each function takes its own options by name. The rest, such as lr, wd, rescale_grad, clip_gradient
and lazy_update, go to the op as they are.
"""

from typing import Any

from operators.recipes.recipe import Recipe
from operators.updates import adam as adams
from operators.updates import adaptive, leaders, signs
from operators.updates.formulas import bias_correction, filled_share
from operators.updates.lamb import lamb_update
from operators.updates.sgd import nag_mom_update, sgd_mom_update, sgd_update
from opreg.core.errors import OpregValueError


def _steady(rule: Any, **options: Any) -> Recipe:
    """An optimizer whose scalars do not depend on the step."""
    return Recipe(rule, lambda step: options)


def sgd(*, momentum: float, **rest: Any) -> Recipe:
    if not momentum:
        return _steady(sgd_update, **rest)
    return _steady(sgd_mom_update, momentum=momentum, **rest)


def nag(*, momentum: float, **rest: Any) -> Recipe:
    if not momentum:
        return _steady(sgd_update, **rest)
    return _steady(nag_mom_update, momentum=momentum, **rest)


def signum(*, momentum: float, wd: float, wd_lh: float, **rest: Any) -> Recipe:
    if not momentum:  # Both decays then act on the weight directly.
        return _steady(signs.signsgd_update, wd=wd + wd_lh, **rest)
    return _steady(signs.signum_update, momentum=momentum, wd=wd, wd_lh=wd_lh, **rest)


def lion(**options: Any) -> Recipe:
    return _steady(signs.lion_update, **options)


def adagrad(*, float_stable_eps: float, **rest: Any) -> Recipe:
    return _steady(adaptive.adagrad_update, epsilon=float_stable_eps, **rest)


def group_adagrad(*, float_stable_eps: float, wd: float, **rest: Any) -> Recipe:
    if wd:
        raise OpregValueError(f"GroupAdaGrad has no weight decay, so wd must be 0, not {wd}")
    return _steady(adaptive.group_adagrad_update, epsilon=float_stable_eps, **rest)


def rmsprop(*, centered: bool, gamma2: float, clip_weights: float | None, **rest: Any) -> Recipe:
    rest["clip_weights"] = clip_weights or -1.0
    if centered:
        return _steady(adaptive.rmspropalex_update, gamma2=gamma2, **rest)
    return _steady(adaptive.rmsprop_update, **rest)


def adadelta(*, lr: float, **rest: Any) -> Recipe:
    """The method has no learning rate."""
    return _steady(adaptive.adadelta_update, **rest)


def ftrl(**options: Any) -> Recipe:
    return _steady(leaders.ftrl_update, **options)


def ftml(*, clip_gradient: float, **rest: Any) -> Recipe:
    return Recipe(leaders.ftml_update, lambda step: {**rest, "clip_grad": clip_gradient, "t": step})


def lamb(
    *, lower_bound: float | None, upper_bound: float | None, lazy_update: bool, **rest: Any
) -> Recipe:
    """Its norms span the whole weight, so it is never lazy."""
    rest |= {"lower_bound": lower_bound or -1.0, "upper_bound": upper_bound or -1.0}
    return Recipe(lamb_update, lambda step: {**rest, "t": step})


def adam(*, lr: float, **rest: Any) -> Recipe:
    betas = rest["beta1"], rest["beta2"]
    return Recipe(
        adams.adam_update, lambda step: {**rest, "lr": lr * bias_correction(*betas, step)}
    )


def adamw(*, lr: float, **rest: Any) -> Recipe:
    """The learning rate goes in as eta, so that it scales the decay too."""
    betas = rest["beta1"], rest["beta2"]
    return Recipe(
        adams.adamw_update, lambda step: {**rest, "eta": lr, "lr": bias_correction(*betas, step)}
    )


def adamax(*, lr: float, **rest: Any) -> Recipe:
    beta1 = rest["beta1"]
    return Recipe(adams.adamax_update, lambda step: {**rest, "lr": lr / filled_share(beta1, step)})


def nadam(*, schedule_decay: float, begin_num_update: int, **rest: Any) -> Recipe:
    """Each weight follows the momentum schedule by its own step count."""

    def momentum(step: int) -> float:
        return float(rest["beta1"] * (1 - 0.5 * 0.96 ** (step * schedule_decay)))

    def scalars(step: int) -> dict[str, Any]:
        product = 1.0
        for earlier in range(begin_num_update + 1, step + 1):
            product *= momentum(earlier)
            if 1 - product == 1:  # It can no longer matter, which takes some fifty steps.
                break
        now, later = momentum(step), momentum(step + 1)
        shares = {
            "grad_share": (1 - now) / (1 - product),
            "mean_share": later / (1 - product * later),
        }
        return {**rest, **shares, "t": step}

    return Recipe(adams.nadam_update, scalars)
