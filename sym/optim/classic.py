"""The optimizers that are one rule and little else. docs/caffe2.md has their formulas.

Each passes its unknown keywords to build_lr.
"""

from typing import Any

from operators.dialects.caffe2 import recipe
from opreg.core.errors import OpregValueError
from opreg.device.context import current_context
from sym.nets.net import GradientSlice, Net
from sym.optim.base import ParameterInfo
from sym.optim.builder import AlphaBuilder, Builder, require_slice


class SgdOptimizer(Builder):
    """Stochastic gradient descent, with optional momentum and LARS.

    Args:
        base_learning_rate: The base rate. With 0, the parameter is frozen.
        policy: The name of a learning-rate policy, from docs/schedules.md.
        momentum: The share of the old momentum that each step keeps.
        nesterov: Whether the momentum is Nesterov's.
        sparse_dedup_aggregator: "sum" or "mean", to merge the repeated rows of a slice first. By
            default a row is updated once for each repeat, in order.
        lars: If given, the rate is divided by `norm(grad) / norm(weight) + lars`. Slices ignore it.
        **kwargs: The policy's arguments, and `iter_val`, at which the counter starts.

    Example:
        >>> net, init, ws = sym.Net(), sym.Net(), sym.Workspace()
        >>> sym.optim.SgdOptimizer(0.5)(net, init, "w", "g")
        >>> ws["w"], ws["g"] = nd.zeros(2), nd.array([1, -2])
        >>> ws.run(init)
        >>> ws.run(net)
        >>> ws["w"].asnumpy().round(3)
        array([-0.5,  1. ], dtype=float32)
    """

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        lars: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, kwargs, sparse_dedup_aggregator)
        self.base_learning_rate, self.lars = base_learning_rate, lars
        self.momentum, self.nesterov = momentum, nesterov

    def _run(self, net: Net, init: Net, info: ParameterInfo) -> None:
        if self.base_learning_rate < 0:
            raise OpregValueError(f"base_learning_rate is negative: {self.base_learning_rate}")
        if self.base_learning_rate == 0:
            return
        lr, _ = self._rate(net, init, info, self.base_learning_rate, self.lars)
        # No op of ours reads this constant. Caffe2 lists it, so its checkpoints have it.
        ctx = current_context()
        one = f"ONE_{int(ctx.device_type == 'gpu')}_{ctx.device_id}"
        self._aux_params.shared.append(init._ensure("_full", [], one, shape=(1,), value=1.0))
        moving = recipe("momentum", momentum=self.momentum, nesterov=self.nesterov)
        self._apply(net, init, info, recipe("sgd") if self.momentum == 0 else moving, lr)

    def scale_learning_rate(self, scale: float) -> None:
        self.base_learning_rate *= scale


class SignumOptimizer(AlphaBuilder):
    """Steps of one size along the sign of the momentum. With momentum=0 it is signSGD.

    Args:
        alpha: The base learning rate. With 0 or less, the parameter is frozen.
        momentum: The share of the old momentum that each step keeps.
        weight_decay: The share of the weight that is added to the gradient.
        wd_lh: Weight decay that bypasses the momentum.
        policy: The name of a learning-rate policy, from docs/schedules.md.
        sparse_dedup_aggregator: "sum" or "mean", to merge the repeated rows of a slice first. By
            default a row is updated once for each repeat, in order.
        engine: Is stored, and has no effect.
        **kwargs: The policy's arguments, and `iter_val`, at which the counter starts.

    Example:
        >>> net, init, ws = sym.Net(), sym.Net(), sym.Workspace()
        >>> sym.optim.SignumOptimizer(alpha=0.5)(net, init, "w", "g")
        >>> ws["w"], ws["g"] = nd.zeros(2), nd.array([1, -2])
        >>> ws.run(init)
        >>> ws.run(net)
        >>> ws["w"].asnumpy().round(3)
        array([-0.5,  0.5], dtype=float32)
    """

    def __init__(
        self,
        alpha: float = 0.01,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        wd_lh: float = 0.0,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, engine, policy, kwargs, sparse_dedup_aggregator)
        self.momentum, self.weight_decay, self.wd_lh = momentum, weight_decay, wd_lh

    def _run(self, net: Net, init: Net, info: ParameterInfo) -> None:
        if self.alpha <= 0:
            return
        lr, _ = self._rate(net, init, info, self.alpha)
        signum = recipe("signum", momentum=self.momentum, wd=self.weight_decay, wd_lh=self.wd_lh)
        self._apply(net, init, info, signum, lr)


class AdamOptimizer(AlphaBuilder):
    """Adam. Caffe2's options `enableRAdam` and `use_lr_adaption` are refused.

    Args:
        alpha: The base learning rate. With 0 or less, the parameter is frozen.
        beta1, beta2: The shares of the old mean and the old mean square that each step keeps.
        epsilon: Keeps the denominator away from zero.
        policy: The name of a learning-rate policy, from docs/schedules.md.
        sparse_dedup_aggregator: "sum" or "mean", to merge the repeated rows of a slice first. By
            default a row is updated once for each repeat, in order.
        rowWise: Whether to keep one mean square for each row. That needs a `GradientSlice`.
        engine: Is stored, and has no effect.
        **kwargs: The policy's arguments, and `iter_val`, at which the counter starts.

    Example:
        >>> net, init, ws = sym.Net(), sym.Net(), sym.Workspace()
        >>> sym.optim.AdamOptimizer(alpha=0.5)(net, init, "w", "g")
        >>> ws["w"], ws["g"] = nd.zeros(2), nd.array([1, -2])
        >>> ws.run(init)
        >>> ws.run(net)
        >>> ws["w"].asnumpy().round(3)
        array([-0.372,  0.372], dtype=float32)
    """

    # Caffe2 has options between policy and the rest that we lack, so the rest go by keyword.
    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = "fixed",
        *,
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        for option in ("enableRAdam", "use_lr_adaption"):
            if kwargs.pop(option, False):
                raise OpregValueError(f"AdamOptimizer does not offer {option}")
        super().__init__(alpha, engine, policy, kwargs, sparse_dedup_aggregator)
        self.beta1, self.beta2, self.epsilon, self.rowWise = beta1, beta2, epsilon, rowWise

    def _run(self, net: Net, init: Net, info: ParameterInfo) -> None:
        if self.alpha <= 0:
            return
        if self.rowWise:
            require_slice(info, "rowWise")
        lr, iteration = self._rate(net, init, info, self.alpha)
        self._aux_params.shared.append(iteration)
        name = self.make_unique_blob_name("corrected_lr")
        lr = net._ensure("_adam_rate", [lr, iteration], name, beta1=self.beta1, beta2=self.beta2)
        numbers = {"beta1": self.beta1, "beta2": self.beta2, "epsilon": self.epsilon}
        self._apply(net, init, info, recipe("row_adam" if self.rowWise else "adam", **numbers), lr)


class RmsPropOptimizer(AlphaBuilder):
    """RMSProp with momentum, for dense gradients.

    Args:
        alpha: The base learning rate, which must be positive.
        decay: The share of the old mean square that each step keeps.
        momentum: The share of the old momentum that each step keeps.
        epsilon: Keeps the denominator away from zero.
        policy: The name of a learning-rate policy, from docs/schedules.md.
        engine: Is stored, and has no effect.
        **kwargs: The policy's arguments, and `iter_val`, at which the counter starts.

    Example:
        >>> net, init, ws = sym.Net(), sym.Net(), sym.Workspace()
        >>> sym.optim.RmsPropOptimizer(alpha=0.1)(net, init, "w", "g")
        >>> ws["w"], ws["g"] = nd.zeros(2), nd.array([1, -2])
        >>> ws.run(init)
        >>> ws.run(net)
        >>> ws["w"].asnumpy().round(3)
        array([-0.316,  0.316], dtype=float32)
    """

    def __init__(
        self,
        alpha: float = 0.01,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-5,
        policy: str = "fixed",
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, engine, policy, kwargs)
        self.decay, self.momentum, self.epsilon = decay, momentum, epsilon

    def _run(self, net: Net, init: Net, info: ParameterInfo) -> None:
        if self.alpha <= 0:
            raise OpregValueError(f"alpha must be positive, not {self.alpha}")
        if isinstance(info.grad, GradientSlice):
            raise OpregValueError("the gradient must be dense, not a GradientSlice")
        lr, _ = self._rate(net, init, info, self.alpha)
        rmsprop = recipe("rmsprop", decay=self.decay, momentum=self.momentum, epsilon=self.epsilon)
        self._apply(net, init, info, rmsprop, lr)


class AdadeltaOptimizer(AlphaBuilder):
    """Adadelta, with a learning rate on top.

    Args:
        alpha: The base learning rate. With 0 or less, the parameter is frozen.
        epsilon: Is added to both mean squares under their roots.
        decay: The share of the old mean squares that each step keeps.
        policy: The name of a learning-rate policy, from docs/schedules.md.
        sparse_dedup_aggregator: "sum" or "mean", to merge the repeated rows of a slice first. By
            default a row is updated once for each repeat, in order.
        engine: Is stored, and has no effect.
        **kwargs: The policy's arguments, and `iter_val`, at which the counter starts.

    Example:
        >>> net, init, ws = sym.Net(), sym.Net(), sym.Workspace()
        >>> sym.optim.AdadeltaOptimizer(alpha=1.0)(net, init, "w", "g")
        >>> ws["w"], ws["g"] = nd.zeros(2), nd.array([1, -2])
        >>> ws.run(init)
        >>> ws.run(net)
        >>> ws["w"].asnumpy().round(3)
        array([-0.045,  0.045], dtype=float32)
    """

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 0.95,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, engine, policy, kwargs, sparse_dedup_aggregator)
        self.epsilon, self.decay = epsilon, decay

    def _run(self, net: Net, init: Net, info: ParameterInfo) -> None:
        if self.alpha <= 0:
            return
        lr, _ = self._rate(net, init, info, self.alpha)
        self._apply(net, init, info, recipe("adadelta", rho=self.decay, epsilon=self.epsilon), lr)
