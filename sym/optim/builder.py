"""The steps from which the built-in optimizers are put together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.core.errors import OpregValueError
from opreg.core.parsers import Float, parsed
from opreg.kernel.expression import Axes
from opreg.rules.recipes import Recipe
from opreg.rules.variants import with_wide_states
from sym.nets.net import Blob, GradientSlice, Net
from sym.optim.base import Optimizer, ParameterInfo
from sym.optim.slices import for_update

_NO_LIMIT = float(np.finfo(np.float32).max)


def require_slice(info: ParameterInfo, option: str) -> None:
    if not isinstance(info.grad, GradientSlice):
        raise OpregValueError(f"{option} needs a GradientSlice, and the gradient is dense")


class Builder(Optimizer):
    """An optimizer that applies a recipe at a scheduled rate."""

    def __init__(
        self, policy: str, init_kwargs: dict[str, Any], sparse_dedup_aggregator: str | None = None
    ) -> None:
        super().__init__()
        self.policy, self.init_kwargs = policy, init_kwargs
        self.sparse_dedup_aggregator = sparse_dedup_aggregator

    def _rate(
        self, net: Net, init: Net, info: ParameterInfo, base: float, lars: float | None = None
    ) -> tuple[Blob, Blob]:
        """The positive rate that update ops take, and the counter for all but the schedule."""
        lr, iteration = self.build_lr(net, init, base, policy=self.policy, **self.init_kwargs)
        if self.use_dedicated_lr_iteration_counter:
            iteration = self.build_non_lr_iter(net, init)
        lr = net._ensure("negative", [lr], self.make_unique_blob_name("positive_lr"))
        if lars is not None and not isinstance(info.grad, GradientSlice):
            inputs = [info.blob, info.grad, *self.create_lars_inputs(init, 0.0, 1.0, _NO_LIMIT)]
            name = self.make_unique_blob_name(f"{info.blob}_lars")
            factor = net._lars_factor(
                inputs, name, offset=parsed("lars", Float(0, finite=True), lars)
            )
            lr = net._scale_rate([lr, factor], self.make_unique_blob_name(f"{info.blob}_lr"))
        return lr, iteration

    def _state(self, init: Net, param: str, suffix: str, **options: Any) -> Blob:
        """Creates and lists a state of param."""
        name = init._ensure("_state_like", [param], f"{param}_{suffix}", **options)
        self._aux_params.local.append(name)
        return name

    def _states(self, init: Net, param: str, recipe: Recipe) -> list[Blob]:
        return [
            self._state(init, param, each.name, value=each.initial, per_row=each.axes is Axes.ROW)
            for each in recipe.states(())
            if each.input.mutated
        ]

    def _gradient(self, net: Net, info: ParameterInfo) -> str:
        if isinstance(info.grad, GradientSlice):
            return for_update(net, self.sparse_dedup_aggregator, info.grad, info.blob)
        return info.grad

    def _update(
        self,
        net: Net,
        recipe: Recipe,
        inputs: Sequence[str],
        more_outputs: Sequence[str] = (),
        **scalars: Blob,
    ) -> None:
        """Appends the recipe's op, in place on its first input."""
        # Squares underflow in 16 bits, so such a weight has float32 states.
        op, outputs = with_wide_states(recipe.op), [inputs[0], *more_outputs]
        net._append(op, inputs, outputs, **recipe.keywords(1), **scalars)

    def _apply(self, net: Net, init: Net, info: ParameterInfo, recipe: Recipe, lr: Blob) -> None:
        """Creates the recipe's states, and appends its step."""
        inputs = [info.blob, self._gradient(net, info), *self._states(init, info.blob, recipe)]
        self._update(net, recipe, inputs, lr=lr)


class AlphaBuilder(Builder):
    """One whose base rate is called alpha. The engine, a hint to Caffe2, is only kept."""

    def __init__(self, alpha: float, engine: str, *common: Any) -> None:
        super().__init__(*common)
        self.alpha, self.engine = alpha, engine

    def scale_learning_rate(self, scale: float) -> None:
        self.alpha *= scale
