"""Caffe2's Adagrad, with all of its options."""

from collections.abc import Mapping
from typing import Any

from operators.dialects import caffe2
from opreg.core.errors import OpregValueError
from sym.nets.net import Blob, GradientSlice, Net, as_blob
from sym.optim.base import ParameterInfo
from sym.optim.builder import AlphaBuilder, require_slice
from sym.optim.options import EMA_KEYS, SWA_KEYS, attributes_of, options_of
from sym.optim.pruning import Pruning

_SCALING = ("stepsize", "upper_bound_iter", "scale")
_EMA_NUMBERS = [key for key in EMA_KEYS if key != "ema_teacher_module_name"]


class AdagradOptimizer(AlphaBuilder):
    """Adagrad, with all of Caffe2's options. docs/caffe2.md#adagrads-options explains them.

    Args:
        alpha: The base learning rate. With 0 or less, the parameter is frozen.
        epsilon: Keeps the denominator away from zero.
        decay: The share of the old sum of squares that each step keeps. Slices need 1.
        weight_decay: The share of the weight that is added to the gradient, unless it has one axis.
        policy: The name of a learning-rate policy, from docs/schedules.md.
        sparse_dedup_aggregator: "sum" or "mean", to merge the repeated rows of a slice first. By
            default a row is updated once for each repeat, in order.
        rowWise: Whether to keep one sum of squares for each row. That needs a `GradientSlice`.
        engine: Is stored, and has no effect.
        lars: As for `SgdOptimizer`.
        output_effective_lr: Whether to write each element's rate to `PARAM_effective_lr`.
        output_effective_lr_and_update: Whether to write that, and its step to `PARAM_update`.
        pruning_options: A dict that describes a mask, which keeps some weights at zero.
        swa_options, ema_options: Dicts that describe a plain and an exponential average of the
            weight.
        weight_scale: An object that says when to multiply the weight by a factor.
        counter_halflife: If positive, the half-life in iterations of a count of each row's updates.
        use_dedicated_lr_iteration_counter: Whether the schedule follows a counter of its own.
        **kwargs: The policy's arguments, and `iter_val`, at which the counter starts.

    Example:
        >>> net, init, ws = sym.Net(), sym.Net(), sym.Workspace()
        >>> sym.optim.AdagradOptimizer(alpha=0.5)(net, init, "w", "g")
        >>> ws["w"], ws["g"] = nd.zeros(2), nd.array([1, -2])
        >>> ws.run(init)
        >>> ws.run(net)
        >>> ws["w"].asnumpy().round(3)
        array([-0.5,  0.5], dtype=float32)
    """

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1,
        weight_decay: float = 0.0,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        lars: float | None = None,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        pruning_options: Mapping[str, Any] | None = None,
        swa_options: Mapping[str, Any] | None = None,
        ema_options: Mapping[str, Any] | None = None,
        weight_scale: Any = None,
        counter_halflife: int = -1,
        use_dedicated_lr_iteration_counter: bool = False,
        **kwargs: Any,
    ) -> None:
        self._pruning = Pruning.from_options(pruning_options)
        options_of("swa_options", swa_options, SWA_KEYS)
        ema = options_of("ema_options", ema_options, EMA_KEYS)
        self.swa_enabled, self.ema_enabled = bool(swa_options), "ema_alpha" in ema
        self.ema_teacher_enabled = "ema_teacher_alpha" in ema
        self.ema_teacher_module_name: str = ema.pop("ema_teacher_module_name", "ema_teacher_arch")
        if ema and not (self.ema_enabled or self.ema_teacher_enabled):
            raise OpregValueError("ema_options needs ema_alpha or ema_teacher_alpha")
        # As in Caffe2, each option is an attribute, which is read when a parameter is attached.
        given = {**(swa_options or {}), **(ema_options or {})}
        vars(self).update({key: given.get(key) for key in (*SWA_KEYS, *_EMA_NUMBERS)})
        super().__init__(alpha, engine, policy, kwargs, sparse_dedup_aggregator)
        self.epsilon, self.decay, self.weight_decay = epsilon, decay, weight_decay
        self.rowWise, self.lars = rowWise, lars
        self.output_effective_lr = output_effective_lr
        self.output_effective_lr_and_update = output_effective_lr_and_update
        self.weight_scale, self.counter_halflife = weight_scale, counter_halflife
        self.use_dedicated_lr_iteration_counter = use_dedicated_lr_iteration_counter
        self.param2ema_teacher_param: dict[str, str] = {}

    @property
    def swa_options(self) -> dict[str, Any]:
        """Those of the attributes swa_* that are set."""
        return options_of("swa_options", {key: getattr(self, key) for key in SWA_KEYS}, SWA_KEYS)

    @property
    def ema_options(self) -> dict[str, Any]:
        """Those of the attributes ema_* that hold a number."""
        return options_of(
            "ema_options", {key: getattr(self, key) for key in _EMA_NUMBERS}, EMA_KEYS
        )

    def set_mapping_for_param2ema_teacher_param(self, param_mapping: Mapping[str, str]) -> None:
        """Names the teacher of some parameters that are yet to be attached."""
        self.param2ema_teacher_param = {as_blob(p): as_blob(t) for p, t in param_mapping.items()}

    def _run(self, net: Net, init: Net, info: ParameterInfo) -> None:
        if self.alpha <= 0:
            return
        self._refuse_conflicts(info)
        lr, iteration = self._rate(net, init, info, self.alpha, self.lars)
        param, history = info.blob, self._step(net, init, info, lr, iteration)
        if self.swa_enabled and not (self._pruning or isinstance(info.grad, GradientSlice)):
            bounds = {key.removeprefix("swa_"): value for key, value in self.swa_options.items()}
            net._swa_update([param, self._state(init, param, "swa"), iteration], param, **bounds)
        self._follow(net, init, param, iteration)
        if self.weight_scale is not None:
            scaling = attributes_of("weight_scale", self.weight_scale, (*_SCALING, "to_aux"))
            for blob in (param, history) if scaling.pop("to_aux") else (param,):
                net._weight_scale([blob, iteration], blob, **scaling)

    def _refuse_conflicts(self, info: ParameterInfo) -> None:
        if self.rowWise:
            require_slice(info, "rowWise")
        sparse, pruning = isinstance(info.grad, GradientSlice), self._pruning
        opened = self.output_effective_lr or self.output_effective_lr_and_update
        conflicts = {
            "a decay other than 1 with a GradientSlice": sparse and self.decay != 1,
            "weight_decay with lars": self.weight_decay and self.lars is not None and not sparse,
            "weight_decay with pruning": self.weight_decay and pruning,
            "output_effective_lr with pruning": opened and pruning,
            "prune_delays with a GradientSlice": sparse and pruning and pruning.schedule,
        }
        for conflict, present in conflicts.items():
            if present:
                raise OpregValueError(f"cannot combine {conflict}")

    def _step(self, net: Net, init: Net, info: ParameterInfo, lr: Blob, iteration: Blob) -> Blob:
        """Appends the update with its pruning and counting, and returns the history's name."""
        param, grad, masked = info.blob, info.grad, self._pruning is not None
        shown = 2 if self.output_effective_lr_and_update else int(self.output_effective_lr)
        names = [f"{param}_effective_lr", f"{param}_update"]
        outputs = [] if isinstance(grad, GradientSlice) else names[:shown]
        by_rarity = self.rowWise and self.counter_halflife > 0 and self.weight_decay != 0
        if self.rowWise:
            kind = "rare_" if by_rarity else "masked_" if masked else ""
            recipe = caffe2.recipe(kind + "row_adagrad", epsilon=self.epsilon)
        else:
            kind = "masked_" if masked else "open_" if outputs else ""
            recipe = caffe2.recipe(kind + "adagrad", epsilon=self.epsilon, decay=self.decay)
        history, *decays = self._states(init, param, recipe)
        inputs, scalars = [param, self._gradient(net, info), history, *decays], {"lr": lr}
        if self._pruning:
            inputs.append(self._pruning.build_mask(init, param))
        if self.weight_decay != 0:
            # Whether it applies depends on the parameter's rank, which only a run can tell.
            name = f"{param}_weight_decay"
            scalars["wd"] = init._decay_for(param, name, weight_decay=self.weight_decay)
        if self.counter_halflife > 0:
            del self._aux_params.local[len(self._aux_params.local) - len(decays) :]  # only scratch
            rarity = [*decays, scalars.pop("wd")] if by_rarity else []
            self._count(net, init, info, iteration, *rarity)
        self._update(net, recipe, inputs, outputs, **scalars)
        if self._pruning and self._pruning.schedule:
            net._prune_update([param, inputs[-1], iteration], param, **self._pruning.schedule)
        return history

    def _count(
        self,
        net: Net,
        init: Net,
        info: ParameterInfo,
        iteration: Blob,
        decays: Blob | None = None,
        wd: Blob | None = None,
    ) -> None:
        """Counts each row's updates, having first set its decay from the count so far."""
        counts = self._state(init, info.blob, "update_counter", per_row=True, dtype="float64")
        previous = self._state(init, info.blob, "prev_update_iter", per_row=True, dtype="int64")
        self._aux_params.shared.append(iteration)
        if isinstance(info.grad, GradientSlice):
            ids, halflife = info.grad.indices, {"counter_halflife": self.counter_halflife}
            if decays:
                net._decay_by_rarity([decays, counts, ids, wd], decays, **halflife)
            merged = self.sparse_dedup_aggregator is not None
            net._count_rows([counts, previous, ids, iteration], counts, merged=merged, **halflife)

    def _follow(self, net: Net, init: Net, param: str, iteration: Blob) -> None:
        """Appends the moving averages."""
        bounds = self.ema_options
        own, taught = bounds.pop("ema_alpha", None), bounds.pop("ema_teacher_alpha", None)
        if self.ema_enabled:
            average = self._state(init, param, "ema")
            net._ema_update([param, average, iteration], param, ema_alpha=own, **bounds)
        if self.ema_teacher_enabled and (teacher := self.param2ema_teacher_param.get(param)):
            if not init.BlobIsDefined(teacher):
                self._aux_params.local.append(init._state_like(param, teacher))
            net._ema_update([param, teacher, iteration], param, ema_alpha=taught, **bounds)
