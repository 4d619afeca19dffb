"""The base of the built-in optimizers, which allocate what a recipe lists and call its op."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from nd.ndarray import NDArray, storage_of, wrap
from nd.optimizer.base import Index, Optimizer
from nd.runtime.invoke import function_of
from operators.recipes import Recipe
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, did_you_mean
from opreg.core.parsers import Float, parsed
from opreg.core.record import Op
from opreg.rules import variant_of
from opreg.storage import zeros

_COMMON = (*inspect.signature(Optimizer).parameters, "lazy_update")


class Fused(Optimizer):
    """With lazy_update, a row_sparse gradient updates only the rows that it lists."""

    _cook: ClassVar[Callable[..., Recipe]]
    """Makes the recipe from the attributes that _options names and the step's rate and decay."""
    _state_is_tuple = False

    def _setup(self, common: dict[str, Any], **options: Any) -> None:
        """Makes the class's own options attributes, which may be changed between updates."""
        try:
            for name in sorted(common.keys() - _COMMON):
                hint = did_you_mean(name, [*_COMMON, *options])
                raise OpregTypeError(f"there is no option {name!r}{hint}")
            options.setdefault("lazy_update", common.pop("lazy_update", True))
            Optimizer.__init__(self, **common)
            vars(self).update(options)
            self._options = tuple(options)
            for name in sorted(options.keys() & {"beta1", "beta2"}):
                # The bias correction uses them before the op can check them.
                if parsed(name, Float(0, 1), options[name]) == 1:
                    raise OpregValueError(f"{name} must be below 1")
            recipe = self._recipe(self.lr, self.wd)
            recipe.op.parse(recipe.scalars(self.begin_num_update + 1))
        except OpregError as error:
            raise error.within(type(self).__name__) from None

    def _recipe(self, lr: float, wd: float) -> Recipe:
        return type(self)._cook(
            lr=lr,
            wd=wd,
            rescale_grad=self.rescale_grad,
            clip_gradient=self.clip_gradient or -1.0,
            **{name: getattr(self, name) for name in self._options},
        )

    def create_state(self, index: Any, weight: NDArray) -> Any:
        spec = storage_of(weight).spec
        states = tuple(
            wrap(zeros(spec.but(shape=(*spec.shape[:1], 1)) if slot.per_row else spec))
            for slot in self._recipe(self.lr, self.wd).states
        )
        if len(states) > 1 or self._state_is_tuple:
            return states
        return states[0] if states else None

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._step(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        # One kernel can update the master and round it, unless a subclass has its own update.
        if type(self).update is Fused.update and self._has_master(weight):
            self._step(index, weight, grad, state[1], state[0])
        else:
            super().update_multi_precision(index, weight, grad, state)

    def _step(self, index: Index, weight: Any, grad: Any, state: Any, *master: NDArray) -> None:
        states = () if state is None else state if isinstance(state, tuple | list) else (state,)
        latest = self.num_update
        self._update_count(index)
        try:
            recipe = self._recipe(self._get_lr(index), self._get_wd(index))
            update = function_of(_with_master(recipe.op) if master else recipe.op)
            scalars = recipe.scalars(self._index_update_count[index])
            update(weight, grad, *states, *master, out=weight, **scalars)
        except Exception:  # A refused step does not count.
            self._index_update_count[index] -= 1
            self.num_update = latest
            raise


@functools.cache
def _with_master(op: Op) -> Op:
    return variant_of(op, op.name, master=True)
