"""The base of the built-in optimizers, which allocate what a recipe lists and call its op."""

import inspect
import itertools
import operator
import typing
from collections.abc import Sequence
from typing import Any, ClassVar

from nd.ndarray import NDArray, storage_of, wrap
from nd.optimizer.base import Optimizer, is_narrow
from nd.optimizer.docstrings import docstring_of
from nd.optimizer.lists import ListUpdate, ListUpdates, leaders_of, setup_of
from nd.optimizer.multipliers import Index
from nd.runtime.invoke import function_of
from nd.sparse import RowSparseNDArray
from nd.update.precision import MASTER, state_specs
from operators.dialects.mxnet import Case, Row
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, did_you_mean, placed
from opreg.core.interrupts import uninterrupted
from opreg.core.parsers import Float, parsed
from opreg.core.record import Op
from opreg.device.gpus import is_capturing
from opreg.kernel.expression import Axes
from opreg.rules.recipes import Recipe
from opreg.rules.variants import with_master
from opreg.storage import zeros

_COMMON = (*inspect.signature(Optimizer).parameters, "lazy_update")
_hooks_of = operator.attrgetter(
    "update", "update_multi_precision", "_update_count", "_get_lr", "_get_wd"
)


class Fused(Optimizer):
    """With lazy_update, a row_sparse gradient updates only the rows that it lists.

    The class's own options are attributes, which may be changed between updates.
    """

    _row: ClassVar[Row]

    def __init__(self, **given: Any) -> None:
        row, self._lists = self._row, ListUpdates()
        with placed(type(self).__name__):
            for name in sorted(given.keys() - {*_COMMON, *row.options}):
                hint = did_you_mean(name, [*_COMMON, *row.options])
                raise OpregTypeError(f"there is no option {name!r}{hint}")
            given = {**row.options, "learning_rate": None, **given}
            self.lazy_update = given.pop("lazy_update", None)
            Optimizer.__init__(self, **{n: given.pop(n) for n in _COMMON if n in given})
            options = {row.attributes.get(name, name): value for name, value in given.items()}
            vars(self).update(options, _options=(*options, *row.reads))
            self._check_options()

    def _check_options(self) -> None:
        for name in sorted({"beta1", "beta2"}.intersection(vars(self)["_options"])):
            # The bias correction uses them before the op can check them.
            if parsed(name, Float(0, 1), getattr(self, name)) == 1:
                raise OpregValueError(f"{name} must be below 1")
        recipe = self._recipe(self.lr, self.wd)
        recipe.op.parse(recipe.keywords(self.begin_num_update + 1))

    @property
    def _is_plain(self) -> bool:
        return _hooks_of(type(self)) == _hooks_of(Fused)

    def _check_pair(self, index: Any, weight: Any, grad: Any) -> None:
        if type(weight) is type(grad) is NDArray and weight._storage.spec is grad._storage.spec:
            return
        super()._check_pair(index, weight, grad)
        held, given = storage_of(weight).spec, storage_of(grad).spec
        if type(self).update is Fused.update and (held.dtype, held.ctx) != (given.dtype, given.ctx):
            raise OpregValueError(f"index {index!r}: grad is {given}, but weight is {held}")

    @property
    def lazy_update(self) -> bool:
        """Whether a row_sparse gradient moves only the rows that it lists, of a dense weight."""
        return self._is_lazy(None)

    @lazy_update.setter
    def lazy_update(self, asked: bool | None) -> None:
        if asked and self._row.lazy is None:
            raise OpregValueError("its step moves every row, so lazy_update cannot be True")
        vars(self)["lazy_update"] = asked

    def _is_lazy(self, weight: NDArray | None) -> bool:
        asked, default = vars(self)["lazy_update"], self._row.lazy
        if asked is not None or default is None:
            return bool(asked)
        momentum = getattr(self, "momentum", 0.0)
        if weight is None:
            return default(Case(momentum, sparse_weight=False, mixed=False))
        mixed = bool(vars(self)["multi_precision"]) and is_narrow(weight)
        return default(Case(momentum, weight.stype == "row_sparse", mixed))

    def _recipe(
        self, lr: float, wd: float, weight: NDArray | None = None, **more: object
    ) -> Recipe:
        if self._row.lazy:
            more["lazy_update"] = self._is_lazy(weight)
        return self._row.recipe(
            lr=lr,
            wd=wd,
            rescale_grad=self.rescale_grad,
            clip_gradient=self.clip_gradient or -1.0,
            **{name: getattr(self, name) for name in vars(self)["_options"]},
            **more,
        )

    def _read_options(self) -> list[object]:
        """All that a recipe depends on, but for its weight, rate and decay."""
        fields = vars(self)
        common = self.rescale_grad, self.clip_gradient, fields["lazy_update"]
        own = (getattr(self, name) for name in fields["_options"])
        return [*common, fields["multi_precision"], *own]

    def _recipe_for(self, index: Index, lr: float, weight: NDArray, grad: NDArray) -> Recipe:
        return self._recipe(lr, self._get_wd(index), weight)

    def create_state(self, index: Any, weight: NDArray) -> Any:
        own, states = storage_of(weight).spec, []
        for layout, spec in state_specs(setup_of(self._recipe(self.lr, self.wd)), own):
            if layout.name == MASTER:
                continue
            shape = (*spec.shape, 1) if layout.axes is Axes.ROW else spec.shape  # as in MXNet
            if layout.initial == "weight":
                states.append(weight.detach().copy())
            else:
                states.append(wrap(zeros(own.but(shape=shape))))
        if len(states) > 1 or self._row.tuple_state:
            return tuple(states)
        return states[0] if states else None

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        if not isinstance(index, list | tuple):
            self._step(index, weight, grad, state)
        elif not self._stepped_all(index, weight, grad, state, masters=False):
            with uninterrupted:
                for each in zip(index, weight, grad, state, strict=True):
                    self._step(*each)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        if type(self).update is not Fused.update:
            super().update_multi_precision(index, weight, grad, state)
        elif isinstance(index, list | tuple):
            if not self._updated_at_once(index, weight, grad, state):
                with uninterrupted:
                    for each in zip(index, weight, grad, state, strict=True):
                        Fused.update_multi_precision(self, *each)
        elif self._has_master(weight):  # One kernel updates the master and rounds it.
            master, own = self._paired(*state)
            self._step(index, weight, grad, own, master)
        else:
            self._step(index, weight, grad, state)

    def _op_of(self, recipe: Recipe, weight: NDArray, mastered: bool) -> Op:
        if not mastered:
            return recipe.op
        return with_master(recipe.op, storage_of(weight).spec.dtype, self._row.on_master)

    def _step(self, index: Index, weight: Any, grad: Any, state: Any, *master: NDArray) -> None:
        with uninterrupted:
            latest, early = self.num_update, self._get_lr(index) if self._row.lags else None
            self._update_count(index)
            try:
                lr = self._get_lr(index) if early is None else early
                recipe = self._recipe_for(index, lr, weight, grad)
                update = function_of(self._op_of(recipe, weight, bool(master)))
                keywords = recipe.keywords(self._index_update_count[index])
                if self._row.singly:
                    keywords |= recipe.flags(())
                update(weight, grad, *_arrays_in(state), *master, out=weight, **keywords)
            except Exception:  # A refused step does not count.
                self._index_update_count[index] -= 1
                self.num_update = latest
                raise

    def _updated_at_once(
        self,
        indices: Sequence[Index],
        weights: Sequence[Any],
        grads: Sequence[Any],
        states: Sequence[Any],
    ) -> bool:
        """Does the work of update_multi_precision on each in one call, if that is the same."""
        if not self._is_plain:
            return False
        return self._stepped_all(indices, weights, grads, states, masters=self.multi_precision)

    def _stepped_all(
        self,
        indices: Sequence[Index],
        weights: Sequence[Any],
        grads: Sequence[Any],
        states: Sequence[Any],
        masters: bool,
    ) -> bool:
        """False leaves all as it was, and the weights must then be taken one by one."""
        known, first = self._index_update_count, itertools.repeat(self.begin_num_update)
        counts = typing.cast(list[int], list(map(known.get, indices, first)))
        moves_midway = max(counts) > max(counts[0], self.num_update - 1)  # The schedule would.
        if self._row.singly or moves_midway or self._unmatched or is_capturing():
            return False
        if not {NDArray, RowSparseNDArray}.issuperset(map(type, grads)):
            return False
        with uninterrupted:
            latest, self.num_update = self.num_update, max(self.num_update, counts[0] + 1)
            try:
                rates, decays = self._get_lrs(indices), self._get_wds(indices)
                leaders = leaders_of(rates, decays)
                if update := self._list_update(indices, weights, states, counts, leaders, masters):
                    counts = update.step(self._recipe, self._read_options(), rates, decays, grads)
                    known.update(zip(indices, counts, strict=True))
                    return True
            except (OpregError, TypeError, ValueError):
                # Nothing is written yet. Taken alone, the weight at fault is named by its index.
                self._lists.keep(tuple(indices), None)
            except BaseException:
                self.num_update = latest
                raise
            self.num_update = latest
            return False

    def _list_update(
        self,
        indices: Sequence[Index],
        weights: Sequence[NDArray],
        states: Sequence[Any],
        counts: list[int],
        leaders: list[int],
        masters: bool,
    ) -> ListUpdate | None:
        """Preparing costs more than single updates do, so it waits until a list comes again."""
        key = tuple(indices)
        if (update := self._lists.get(key)) and update.holds(weights, states, counts, leaders):
            return update
        if {*map(type, weights)} != {NDArray}:
            return None
        seen, narrow = self._lists.has_seen(key), list(map(is_narrow, weights))
        self._lists.keep(key, None)
        if not seen or len(set(key)) < len(key) or list in map(type, states):
            return None
        # The engine gives a 16-bit weight a plain master, and a group has one lazy_update.
        if any(narrow) and (self._row.on_master or not masters or self._lazy_varies(weights)):
            return None
        arrays = []
        for state, has_master in zip(states, narrow, strict=True):
            master, own = self._paired(*state) if has_master else (None, state)
            arrays.append([*_arrays_in(own), *_arrays_in(master)])
        update = ListUpdate(weights, states, counts, leaders)
        if not update.adopt(self._recipe(self.lr, self.wd), arrays):
            return None
        self._lists.keep(key, update)
        return update

    def _lazy_varies(self, weights: Sequence[NDArray]) -> bool:
        return len(set(map(self._is_lazy, weights))) > 1


def _arrays_in(state: Any) -> Sequence[NDArray]:
    return () if state is None else state if isinstance(state, tuple | list) else (state,)


def class_of(name: str, row: Row, base: type[Fused] | None = None) -> type[Fused]:
    """The class for a row of the table. Its own options may be given by position."""
    kinds = inspect.Parameter
    own = [
        kinds(key, kinds.POSITIONAL_OR_KEYWORD, default=each) for key, each in row.options.items()
    ]

    def initialize(self: Fused, *args: Any, **keywords: Any) -> None:
        given = inspect.Signature(own).bind(*args).arguments
        Fused.__init__(self, **given, **keywords)

    listed = [kinds("self", kinds.POSITIONAL_OR_KEYWORD), *own, kinds("common", kinds.VAR_KEYWORD)]
    initialize.__signature__ = inspect.Signature(listed)  # type: ignore[attr-defined]
    fields = {"__init__": initialize, "__module__": "nd.optimizer", "_row": row}
    fields["_default_rate"] = row.options.get("learning_rate")
    fields |= {"_shares_rate": row.shares_rate, "_master_last": row.master_last}
    return type(name, (base or Fused,), {**fields, "__doc__": docstring_of(name, row)})
