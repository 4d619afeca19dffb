"""The classes of mx.optimizer, as a table.

A class's options go to its rule by name, beside lr, wd, rescale_grad, clip_gradient and
lazy_update. Where that is not all, a function from them to a Recipe stands in the rule's place.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from operators.optimizers.lion import lion_update
from operators.optimizers.signsgd import signsgd_update
from operators.optimizers.signum import signum_update
from operators.updates import adam, adaptive, lamb, leaders, sgd
from operators.updates import sgd_variants as variants
from operators.updates.formulas import bias_correction, filled_share
from opreg.core.errors import OpregAssertionError
from opreg.core.parsers import Choice, Float, Int, parsed
from opreg.rules.recipes import Keywords, Recipe
from opreg.rules.update_rule import Function


class Case(NamedTuple):
    """What decides in MXNet whether a row_sparse gradient moves only the rows that it lists."""

    momentum: float
    sparse_weight: bool
    mixed: bool
    """The weight has 16 bits, and multi_precision was asked for."""


def _always(case: Case) -> bool:
    return True


def _if_asked(case: Case) -> bool:
    return False


def _unless_mixed(case: Case) -> bool:
    return not case.mixed  # MXNet's mp_ ops take only dense gradients.


class Row(NamedTuple):
    doc: str
    rule: Callable[..., Any]
    options: Mapping[str, object]
    """The constructor's own arguments in order, with their defaults."""
    lazy: Callable[[Case], bool] | None = _if_asked
    """The default of lazy_update, which is what MXNet does. None if the rule is never lazy."""
    master_last: bool = False
    """Under multi_precision its state is (state, master weight), and not the other way round."""
    on_master: Function | None = None
    """Its rule under multi_precision, where that is not simply the rule on the master weight."""
    shares_rate: bool = True
    """Its default rate is also that of a scheduler that has none."""
    reads: tuple[str, ...] = ()
    """Further attributes of Optimizer that it is given."""
    tuple_state: bool = False
    """Its state is a tuple even if it is one array."""
    attributes: Mapping[str, str] = {}
    """The arguments that are kept, and passed on, under another name."""
    singly: bool = False
    """It takes one weight a call, as a rule with optional states must."""
    lags: bool = False
    """It asks the scheduler before it counts a step."""

    def recipe(self, **options: object) -> Recipe:
        return Recipe(self.rule, options) if hasattr(self.rule, "op") else self.rule(**options)


def _with_momentum(rule: Function) -> Callable[..., Recipe]:
    def recipe(*, momentum: float, **rest: Any) -> Recipe:
        return (
            Recipe(rule, {"momentum": momentum, **rest})
            if momentum
            else Recipe(sgd.sgd_update, rest)
        )

    return recipe


def _signum(*, momentum: float, wd: float, wd_lh: float, **rest: Any) -> Recipe:
    if not momentum:  # Both decays then act on the weight directly.
        return Recipe(signsgd_update, {"wd": wd + wd_lh, **rest})
    return Recipe(signum_update, {"momentum": momentum, "wd": wd, "wd_lh": wd_lh, **rest})


def _adagrad(*, float_stable_eps: float, **rest: Any) -> Recipe:
    return Recipe(adaptive.adagrad_update, {"epsilon": float_stable_eps, **rest})


def _group_adagrad(*, float_stable_eps: float, wd: float, **rest: Any) -> Recipe:
    if wd:
        raise OpregAssertionError(f"GroupAdaGrad has no weight decay, so wd must be 0, not {wd}")
    return Recipe(adaptive.group_adagrad_update, {"epsilon": float_stable_eps, **rest})


def _rmsprop(*, centered: bool, gamma2: float, clip_weights: float | None, **rest: Any) -> Recipe:
    rest["clip_weights"] = clip_weights or -1.0
    if centered:
        return Recipe(adaptive.rmspropalex_update, {"gamma2": gamma2, **rest})
    return Recipe(adaptive.rmsprop_update, rest)


def _adadelta(*, lr: float, **rest: Any) -> Recipe:
    return Recipe(adaptive.adadelta_update, rest)


def _ftml(*, clip_gradient: float, **rest: Any) -> Recipe:
    return Recipe(leaders.ftml_update, {"clip_grad": clip_gradient, **rest})


def _lamb(*, lower_bound: float | None, upper_bound: float | None, **rest: Any) -> Recipe:
    bounds = {"lower_bound": lower_bound or -1.0, "upper_bound": upper_bound or -1.0}
    return Recipe(lamb.lamb_update, rest | bounds)


def _adam(*, lr: float, **rest: Any) -> Recipe:
    betas = rest["beta1"], rest["beta2"]
    return Recipe(adam.adam_update, lambda step: {**rest, "lr": lr * bias_correction(*betas, step)})


def _adamw(*, lr: float, **rest: Any) -> Recipe:
    """The learning rate goes in as eta, so that it scales the decay too."""
    betas, rest["eta"] = (rest["beta1"], rest["beta2"]), lr
    return Recipe(adam.adamw_update, lambda step: {**rest, "lr": bias_correction(*betas, step)})


def _adamax(*, lr: float, **rest: Any) -> Recipe:
    beta1 = rest["beta1"]
    return Recipe(adam.adamax_update, lambda step: {**rest, "lr": lr / filled_share(beta1, step)})


def _nadam(*, schedule_decay: float, begin_num_update: int, **rest: Any) -> Recipe:
    """Each weight follows the momentum schedule by its own step count."""

    def momentum(step: int) -> float:
        return float(rest["beta1"] * (1 - 0.5 * 0.96 ** (step * schedule_decay)))

    def numbers(step: int) -> Keywords:
        product = 1.0
        for earlier in range(begin_num_update + 1, step + 1):
            product *= momentum(earlier)
            if 1 - product == 1:  # It can no longer matter, which takes some fifty steps.
                break
        now, later = momentum(step), momentum(step + 1)
        grad_share, mean_share = (1 - now) / (1 - product), later / (1 - product * later)
        return {**rest, "grad_share": grad_share, "mean_share": mean_share}

    return Recipe(adam.nadam_update, numbers)


def _lars(
    *, momentum: float, momentum_correction: bool, change: float = 1.0, **rest: Any
) -> Recipe:
    """The momentum holds the old rate, so it is corrected by the rate's `change`."""
    rest["momentum"] = parsed("momentum", Float(0, 1), momentum) * (
        change if momentum_correction else 1
    )
    return Recipe(variants.lars_update, rest, optional=["mom"] if momentum else [])


_WARMUPS = {"linear": 1, "power2": 2, "sqrt": 0.5}  # the power of the share that has passed


def _lbsgd(
    *,
    warmup_strategy: str,
    warmup_epochs: float,
    updates_per_epoch: int,
    begin_epoch: int,
    num_epochs: int,
    begin_num_update: int,
    **rest: Any,
) -> Recipe:
    """The rate rises to batch_scale times its own. num_epochs has no effect, as in MXNet."""
    adapts = parsed("warmup_strategy", Choice(*_WARMUPS, "lars"), warmup_strategy) == "lars"
    scale = parsed("batch_scale", Int(1), rest["batch_scale"])
    length = warmup_epochs * updates_per_epoch
    rest["adapts"] = adapts

    def numbers(step: int) -> Keywords:
        count = max(step - begin_num_update, 1) + begin_epoch * updates_per_epoch
        share = 0 if adapts else (count / max(length, count)) ** _WARMUPS[warmup_strategy]
        return {**rest, "lr": rest["lr"] * (1 + (scale - 1) * share), "due": count % scale == 0}

    states = ["mom"] if rest["momentum"] else []
    if scale > 1:
        states.append("total")
    return Recipe(variants.lbsgd_update, numbers, optional=states)


def _dcasgd(**rest: Any) -> Recipe:
    return Recipe(variants.dcasgd_update, rest, optional=["mom"] if rest["momentum"] else [])


def _sgld(**rest: Any) -> Recipe:
    return Recipe(variants.sgld_update, rest)


_STABLE = {"eps": "float_stable_eps"}
_ADAM = {"learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}

CLASSES = {
    "SGD": Row(
        "Gradient descent, by sgd_update or, with momentum, sgd_mom_update.",
        _with_momentum(sgd.sgd_mom_update), {"momentum": 0.0, "lazy_update": None},
        lazy=_unless_mixed, master_last=True,
    ),
    "NAG": Row(
        "Gradient descent with Nesterov's momentum, by nag_mom_update.",
        _with_momentum(sgd.nag_mom_update), {"momentum": 0.0},
        lazy=lambda case: not (case.momentum or case.mixed), master_last=True,
    ),
    "LARS": Row(
        "SGD whose step has a length in proportion to the weight's norm, except for names that end "
        "in gamma, beta or bias.",
        _lars,
        {"momentum": 0.0, "lazy_update": None, "eta": 0.001, "eps": 0, "momentum_correction": True},
        lazy=_unless_mixed, master_last=True, singly=True,
    ),
    "LBSGD": Row(
        "SGD on the mean of several gradients, at a rate that warms up to so many times its own.",
        _lbsgd,
        {"momentum": 0.0, "multi_precision": None, "warmup_strategy": "linear", "warmup_epochs": 5}
        | {"batch_scale": 1, "updates_per_epoch": 32, "begin_epoch": 0, "num_epochs": 60},
        lazy=_always, reads=("begin_num_update",), singly=True, lags=True,
    ),
    "DCASGD": Row(
        "SGD for stale gradients, to which it adds `lamda * grad**2` times the weight's last "
        "change. It is never lazy.",
        _dcasgd, {"momentum": 0.0, "lamda": 0.04}, lazy=None, singly=True,
    ),
    "SGLD": Row(
        "Langevin sampling: half a step of SGD, and noise whose variance is the rate. Never lazy.",
        _sgld, {}, lazy=None, singly=True,
    ),
    "Signum": Row(
        "Follows the sign of the momentum, by signum_update, or with none, by signsgd_update.",
        _signum, {"learning_rate": 0.01, "momentum": 0.9, "wd_lh": 0.0}, lazy=_always,
    ),
    "Lion": Row(
        "Follows the sign of a blend of momentum and gradient, by lion_update.",
        lion_update, {"learning_rate": 1e-4, "beta1": 0.9, "beta2": 0.99}, lazy=_always,
    ),
    "Adam": Row(
        "Adam, by adam_update. Its bias correction scales the rate, and leaves epsilon as it is.",
        _adam, {**_ADAM, "lazy_update": None}, lazy=_always,
    ),
    "AdamW": Row(
        "Adam whose decay, `learning_rate*wd*weight`, bypasses the averages, by adamw_update.",
        _adamw, _ADAM,
    ),
    "Adamax": Row(
        "Adam on the maximum norm, by adamax_update.",
        _adamax, {"learning_rate": 0.002, "beta1": 0.9, "beta2": 0.999},
    ),
    "Nadam": Row(
        "Adam with Nesterov's momentum, which rises from beta1/2 to beta1. By nadam_update.",
        _nadam, {**_ADAM, "schedule_decay": 0.004}, reads=("begin_num_update",),
    ),
    "LAMB": Row(
        "Adam's direction, scaled to the norm of each weight, by lamb_update. It is never lazy.",
        _lamb,
        {**_ADAM, "epsilon": 1e-6}
        | {"lower_bound": None, "upper_bound": None, "bias_correction": True},
        lazy=None, on_master=lamb.lamb_on_master,
    ),
    "AdaGrad": Row(
        "Divides by the root of the summed squared gradients, by adagrad_update.",
        _adagrad, {"eps": 1e-7}, lazy=_always, attributes=_STABLE,
    ),
    "GroupAdaGrad": Row(
        "AdaGrad with one rate for each row, by group_adagrad_update. It has no decay.",
        _group_adagrad, {"eps": 1e-5}, lazy=_always, attributes=_STABLE,
    ),
    "AdaDelta": Row(
        "Scales each step by the size of recent ones, by adadelta_update. It has no learning rate.",
        _adadelta, {"rho": 0.9, "epsilon": 1e-5},
    ),
    "RMSProp": Row(
        "Divides by the gradient's recent size, by rmsprop_update or rmspropalex_update.",
        _rmsprop,
        {"learning_rate": 0.001, "gamma1": 0.9, "gamma2": 0.9, "epsilon": 1e-8}
        | {"centered": False, "clip_weights": None},
        tuple_state=True,
    ),
    "Ftrl": Row(
        "Follow the regularised leader, by ftrl_update.",
        leaders.ftrl_update, {"lamda1": 0.01, "learning_rate": 0.1, "beta": 1},
        lazy=lambda case: case.sparse_weight, shares_rate=False,
    ),
    "FTML": Row(
        "Follow the moving leader, by ftml_update.",
        _ftml, {"beta1": 0.6, "beta2": 0.999, "epsilon": 1e-8},
    ),
}  # fmt: skip
