"""MXNet's optimizers, and Lion. Each also takes the options of Optimizer, and lazy_update."""

from typing import Any

from nd.optimizer.base import register
from nd.optimizer.fused import Fused
from operators.recipes import mxnet


@register
class SGD(Fused):
    """Gradient descent, by sgd_update or, with momentum, sgd_mom_update."""

    _cook = mxnet.sgd

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **common: Any) -> None:
        self._setup(common, momentum=momentum, lazy_update=lazy_update)


@register
class NAG(Fused):
    """Gradient descent with Nesterov's momentum, by nag_mom_update."""

    _cook = mxnet.nag

    def __init__(self, momentum: float = 0.0, **common: Any) -> None:
        self._setup(common, momentum=momentum)


@register
class Signum(Fused):
    """Follows the sign of the momentum, by signum_update, or with none, by signsgd_update."""

    _cook = mxnet.signum

    def __init__(
        self,
        learning_rate: float | None = 0.01,
        momentum: float = 0.9,
        wd_lh: float = 0.0,
        **common: Any,
    ) -> None:
        self._setup({"learning_rate": learning_rate, **common}, momentum=momentum, wd_lh=wd_lh)


@register
class Lion(Fused):
    """Follows the sign of a blend of momentum and gradient, by lion_update."""

    _cook = mxnet.lion

    def __init__(
        self,
        learning_rate: float | None = 1e-4,
        beta1: float = 0.9,
        beta2: float = 0.99,
        **common: Any,
    ) -> None:
        self._setup({"learning_rate": learning_rate, **common}, beta1=beta1, beta2=beta2)


@register
class Adam(Fused):
    """adam_update with bias correction, which here leaves epsilon unscaled."""

    _cook = mxnet.adam

    def __init__(
        self,
        learning_rate: float | None = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy_update: bool = True,
        **common: Any,
    ) -> None:
        self._setup(
            {"learning_rate": learning_rate, **common},
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            lazy_update=lazy_update,
        )


@register
class AdamW(Fused):
    """Adam whose decay, learning_rate*wd*weight, bypasses the averages. By adamw_update."""

    _cook = mxnet.adamw

    def __init__(
        self,
        learning_rate: float | None = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **common: Any,
    ) -> None:
        self._setup(
            {"learning_rate": learning_rate, **common}, beta1=beta1, beta2=beta2, epsilon=epsilon
        )


@register
class Adamax(Fused):
    """Adam on the maximum norm, by adamax_update."""

    _cook = mxnet.adamax

    def __init__(
        self,
        learning_rate: float | None = 0.002,
        beta1: float = 0.9,
        beta2: float = 0.999,
        **common: Any,
    ) -> None:
        self._setup({"learning_rate": learning_rate, **common}, beta1=beta1, beta2=beta2)


@register
class Nadam(Fused):
    """Adam with Nesterov's momentum, which rises from beta1/2 to beta1. By nadam_update."""

    _cook = mxnet.nadam

    def __init__(
        self,
        learning_rate: float | None = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        schedule_decay: float = 0.004,
        **common: Any,
    ) -> None:
        self._setup(
            {"learning_rate": learning_rate, **common},
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            schedule_decay=schedule_decay,
            begin_num_update=common.get("begin_num_update", 0),
        )


@register
class LAMB(Fused):
    """Adam's direction, scaled to the norm of each weight, by lamb_update. It is never lazy."""

    _cook = mxnet.lamb

    def __init__(
        self,
        learning_rate: float | None = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        bias_correction: bool = True,
        **common: Any,
    ) -> None:
        self._setup(
            {"learning_rate": learning_rate, **common},
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            lower_bound=lower_bound,
            upper_bound=upper_bound,
            bias_correction=bias_correction,
        )


@register
class AdaGrad(Fused):
    """Divides by the root of the summed squared gradients, by adagrad_update."""

    _cook = mxnet.adagrad

    def __init__(self, eps: float = 1e-7, **common: Any) -> None:
        self._setup(common, float_stable_eps=eps)


@register
class GroupAdaGrad(Fused):
    """AdaGrad with one rate for each row, by group_adagrad_update. It has no decay."""

    _cook = mxnet.group_adagrad

    def __init__(self, eps: float = 1e-5, **common: Any) -> None:
        self._setup(common, float_stable_eps=eps)


@register
class AdaDelta(Fused):
    """adadelta_update, which has no use for a learning rate."""

    _cook = mxnet.adadelta

    def __init__(self, rho: float = 0.9, epsilon: float = 1e-5, **common: Any) -> None:
        self._setup(common, rho=rho, epsilon=epsilon)


@register
class RMSProp(Fused):
    """rmsprop_update or, if centered, rmspropalex_update, which alone reads gamma2."""

    _cook = mxnet.rmsprop
    _state_is_tuple = True

    def __init__(
        self,
        learning_rate: float | None = 0.001,
        gamma1: float = 0.9,
        gamma2: float = 0.9,
        epsilon: float = 1e-8,
        centered: bool = False,
        clip_weights: float | None = None,
        **common: Any,
    ) -> None:
        self._setup(
            {"learning_rate": learning_rate, **common},
            gamma1=gamma1,
            gamma2=gamma2,
            epsilon=epsilon,
            centered=centered,
            clip_weights=clip_weights,
        )


@register
class Ftrl(Fused):
    """Follow the regularised leader, by ftrl_update. The default learning rate is 0.1."""

    _cook = mxnet.ftrl

    def __init__(
        self,
        lamda1: float = 0.01,
        learning_rate: float | None = None,
        beta: float = 1,
        **common: Any,
    ) -> None:
        if learning_rate is None and common.get("lr_scheduler") is None:
            learning_rate = 0.1
        self._setup({"learning_rate": learning_rate, **common}, lamda1=lamda1, beta=beta)


@register
class FTML(Fused):
    """Follow the moving leader, by ftml_update."""

    _cook = mxnet.ftml

    def __init__(
        self, beta1: float = 0.6, beta2: float = 0.999, epsilon: float = 1e-8, **common: Any
    ) -> None:
        self._setup(common, beta1=beta1, beta2=beta2, epsilon=epsilon)
