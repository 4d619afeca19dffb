"""What every graph-building optimizer has: blob names, the counter and the learning rate."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from opreg.core.errors import OpregError, OpregTypeError, OpregValueError
from opreg.core.parsers import Int, parsed
from opreg.device.context import CPU, current_context
from sym.nets.net import Blob, GradientSlice, Net, OpCall, as_blob
from sym.optim.slices import merge

ITERATION, LR_ITERATION = Blob("optimizer_iteration"), Blob("optimizer_iteration_lr")

_instances: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


class OpregNotImplementedError(OpregError, NotImplementedError):
    """A method that a subclass has to define."""


class ParameterInfo(NamedTuple):
    """A parameter with its gradient, as an optimizer's `_run` gets it.

    Args:
        blob: The parameter's name.
        grad: The gradient's name, or a `GradientSlice`.

    Example:
        >>> sym.optim.SgdOptimizer()(sym.Net(), sym.Net(), sym.optim.ParameterInfo("w", "g"))
    """

    blob: str
    grad: str | GradientSlice


class AuxOptimizerParams(NamedTuple):
    """The names of the blobs that hold an optimizer's state.

    Args:
        local: Those that belong to one parameter each.
        shared: Those that the parameters share, such as the counter.

    Example:
        >>> optimizer = sym.optim.AdamOptimizer()
        >>> optimizer(sym.Net(), sym.Net(), "w", "g")
        >>> optimizer.get_auxiliary_parameters().local
        ['w_first_moment', 'w_second_moment']
    """

    local: list[str]
    shared: list[str]


class Optimizer:
    """The base of Caffe2's optimizers, which append ops to two nets. See docs/caffe2.md.

    `optimizer(net, init, param, grad)` attaches a parameter: `init` then makes its state, and `net`
    takes one step. A subclass defines `_run(net, init, info)`, which gets a `ParameterInfo`.

    Example:
        >>> class Descent(sym.optim.Optimizer):
        ...     def _run(self, net, init, info):
        ...         lr, _ = self.build_lr(net, init, base_learning_rate=0.5)
        ...         step = net.broadcast_mul([info.grad, lr], "step")
        ...         net.elemwise_add([info.blob, step], info.blob)
        >>> net, init, ws = sym.Net(), sym.Net(), sym.Workspace()
        >>> Descent()(net, init, "w", "g")
        >>> ws["w"], ws["g"] = nd.zeros(2), nd.array([1, -2])
        >>> ws.run(init)
        >>> ws.run(net)
        >>> ws["w"].asnumpy().round(3)
        array([-0.5,  1. ], dtype=float32)
    """

    def __init__(self) -> None:
        self._instance_num = next(_instances[type(self).__name__])
        self._aux_params = AuxOptimizerParams([], [])
        self._lr_multiplier: Blob | None = None
        self._lr_multiplier_on_gpu = False
        self._use_dedicated_lr_iteration_counter = False

    def __call__(
        self, net: Net, param_init_net: Net, param: Any, grad: str | GradientSlice | None = None
    ) -> None:
        """Attaches a parameter, or a ParameterInfo. If that is refused, no net has changed."""
        if not (isinstance(net, Net) and isinstance(param_init_net, Net)):
            raise OpregTypeError("an optimizer takes two sym.Nets first: the step, then init")
        if grad is None:
            if not hasattr(param, "blob") or getattr(param, "grad", None) is None:
                raise OpregTypeError(
                    f"{param!r} needs a gradient, or to be a ParameterInfo with one"
                )
            info = param
        else:
            sparse = isinstance(grad, GradientSlice)
            grad = GradientSlice(*map(as_blob, grad)) if sparse else as_blob(grad)
            info = ParameterInfo(as_blob(param), grad)
        counts = [len(names) for names in self._aux_params]
        try:
            with net._all_or_nothing(), param_init_net._all_or_nothing():
                self._run(net, param_init_net, info)
        except BaseException as error:
            for names, count in zip(self._aux_params, counts, strict=True):
                del names[count:]
            if isinstance(error, OpregError):
                raise error.within(f"{type(self).__name__} for {info.blob}") from None
            raise

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        raise OpregNotImplementedError("a subclass of Optimizer must define _run")

    @property
    def attributes(self) -> dict[str, Any]:
        """A deep copy of the fields, without the instance's number."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k != "_instance_num"})

    @property
    def use_dedicated_lr_iteration_counter(self) -> bool:
        """Whether the rate follows a counter of its own, optimizer_iteration_lr."""
        return self._use_dedicated_lr_iteration_counter

    @use_dedicated_lr_iteration_counter.setter
    def use_dedicated_lr_iteration_counter(self, value: bool) -> None:
        self._use_dedicated_lr_iteration_counter = value

    def get_cpu_blob_name(self, base_str: str, node_name: str = "") -> str:
        """A name that belongs to this instance and the CPU."""
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_cpu"

    def get_gpu_blob_name(self, base_str: str, gpu_id: int, node_name: str = "") -> str:
        """A name that belongs to this instance and one GPU."""
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_gpu{gpu_id}"

    def make_unique_blob_name(self, base_str: str) -> str:
        """A name that belongs to this instance and the default device."""
        ctx = current_context()
        if ctx.device_type == "cpu":
            return self.get_cpu_blob_name(base_str)
        return self.get_gpu_blob_name(base_str, ctx.device_id, "")

    def build_lr(
        self,
        net: Net,
        param_init_net: Net,
        base_learning_rate: float,
        learning_rate_blob: str | None = None,
        policy: str = "fixed",
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[Blob, Blob]:
        """Appends the counter and the schedule, unless the nets have them already.

        Args:
            net, param_init_net: The net of a step, and the net that makes the state.
            base_learning_rate: The rate that the schedule scales.
            learning_rate_blob: The name of the rate, by default one that belongs to this instance.
            policy: The name of a learning-rate policy, from docs/schedules.md.
            iter_val: Where the counter starts.
            **kwargs: The policy's arguments.

        Returns:
            The names of the rate and of its counter. The rate is negated, so an update adds its
            product with the gradient, and it includes the multiplier.
        """
        counter = LR_ITERATION if self.use_dedicated_lr_iteration_counter else ITERATION
        name = (
            self.make_unique_blob_name("lr") if learning_rate_blob is None else learning_rate_blob
        )
        lr = as_blob(name)
        with net._all_or_nothing(), param_init_net._all_or_nothing():
            _build_counter(net, param_init_net, counter, iter_val)
            if not net.BlobIsDefined(lr):
                net.learning_rate(counter, lr, base_lr=-base_learning_rate, policy=policy, **kwargs)
        if self._lr_multiplier is not None:
            op = "_scale_rate" if self._lr_multiplier_on_gpu else "_scale_rate_from_cpu"
            lr = net._ensure(op, [lr, self._lr_multiplier], self.make_unique_blob_name("scaled_lr"))
        return lr, counter

    def build_non_lr_iter(self, net: Net, param_init_net: Net, iter_val: int = 0) -> Blob:
        """The name of the ordinary counter, where the rate has a dedicated one."""
        if not self.use_dedicated_lr_iteration_counter:
            raise OpregValueError("build_non_lr_iter needs use_dedicated_lr_iteration_counter")
        _build_counter(net, param_init_net, ITERATION, iter_val)
        return ITERATION

    def add_lr_multiplier(self, lr_multiplier: str, is_gpu_blob: bool = False) -> None:
        """Names a one-element blob that scales the rate of parameters attached from now on.

        The blob is on the CPU or, with is_gpu_blob, on the parameters' device.
        """
        self._lr_multiplier, self._lr_multiplier_on_gpu = as_blob(lr_multiplier), is_gpu_blob

    def scale_learning_rate(self, scale: float) -> None:
        """Multiplies the base rate. A rate blob that is already built does not change."""
        raise OpregNotImplementedError(f"{type(self).__name__} does not define scale_learning_rate")

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        """The names of the state. Each attachment adds to both lists, so shared names repeat."""
        return self._aux_params

    @staticmethod
    def dedup(net: Net, sparse_dedup_aggregator: str | None, grad: GradientSlice) -> GradientSlice:
        """The slice with each id once, and the "sum" or "mean" of its rows. None gives grad."""
        return merge(net, sparse_dedup_aggregator, grad)

    def create_lars_inputs(
        self, param_init_net: Net, weight_decay: float, trust: float, lr_max: float
    ) -> tuple[Blob, Blob, Blob]:
        """The names of three constant blobs with these values."""

        def build(role: str, value: float) -> Blob:
            name = self.make_unique_blob_name(f"{role}_{value}")
            return param_init_net._ensure("_full", [], name, shape=(1,), value=value)

        return build("weight_decay", weight_decay), build("trust", trust), build("lr_max", lr_max)


def _build_counter(net: Net, init: Net, name: Blob, iter_val: int) -> None:
    start = parsed("iter_val", Int(0, 2**53), iter_val)
    if not init.BlobIsDefined(name):
        with CPU:
            init._full([], name, shape=(1,), value=start, dtype="int64")
        net._increment(name, name)
        return
    made = init._writer(name)
    if start and not (isinstance(made, OpCall) and made.params.get("value") == start):
        raise OpregValueError(
            f"iter_val={start} cannot apply: {name} is shared, and already starts elsewhere. "
            "Give iter_val to the first optimizer that is attached"
        )
