"""The base of the built-in optimizers, which allocate what a recipe lists and call its op."""

import functools
import inspect
import itertools
import typing
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from nd.ndarray import NDArray, storage_of, wrap
from nd.optimizer.base import Index, Optimizer
from nd.optimizer.docstrings import docstring_of
from nd.runtime.invoke import function_of
from operators.dialects.mxnet import Row
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, did_you_mean, placed
from opreg.core.parsers import Float, parsed
from opreg.core.record import Op
from opreg.device.gpus import is_capturing
from opreg.kernel.expression import Axes
from opreg.rules.multi import multi_of
from opreg.rules.recipes import Recipe
from opreg.rules.variants import with_master
from opreg.storage import zeros

_COMMON = (*inspect.signature(Optimizer).parameters, "lazy_update")
_HOOKS = ("update", "update_multi_precision", "_update_count", "_get_lr", "_get_wd")


class Fused(Optimizer):
    """With lazy_update, a row_sparse gradient updates only the rows that it lists.

    The class's own options are attributes, which may be changed between updates.
    """

    _row: ClassVar[Row]

    def __init__(self, **given: Any) -> None:
        row = self._row
        with placed(type(self).__name__):
            for name in sorted(given.keys() - {*_COMMON, *row.options}):
                hint = did_you_mean(name, [*_COMMON, *row.options])
                raise OpregTypeError(f"there is no option {name!r}{hint}")
            given = {"lazy_update": True, **row.options, **given}
            if given.get("learning_rate") is None and given.get("lr_scheduler") is None:
                given["learning_rate"] = row.rate
            Optimizer.__init__(self, **{n: given.pop(n) for n in _COMMON[:-1] if n in given})
            options = {row.attributes.get(name, name): value for name, value in given.items()}
            vars(self).update(options, _options=(*options, *row.reads))
            for name in sorted(options.keys() & {"beta1", "beta2"}):
                # The bias correction uses them before the op can check them.
                if parsed(name, Float(0, 1), options[name]) == 1:
                    raise OpregValueError(f"{name} must be below 1")
            recipe = self._recipe(self.lr, self.wd)
            recipe.op.parse(recipe.keywords(self.begin_num_update + 1))

    def _recipe(self, lr: float, wd: float, **more: object) -> Recipe:
        return self._row.recipe(
            lr=lr,
            wd=wd,
            rescale_grad=self.rescale_grad,
            clip_gradient=self.clip_gradient or -1.0,
            **{name: getattr(self, name) for name in vars(self)["_options"]},
            **more,
        )

    def _recipe_for(self, index: Index, lr: float, weight: NDArray, grad: NDArray) -> Recipe:
        return self._recipe(lr, self._get_wd(index))

    def create_state(self, index: Any, weight: NDArray) -> Any:
        spec = storage_of(weight).spec
        states = tuple(
            weight.detach().copy()
            if each.initial == "weight"
            else wrap(
                zeros(spec.but(shape=(*spec.shape[:1], 1)) if each.axes is Axes.ROW else spec)
            )
            for each in self._recipe(self.lr, self.wd).states(spec.shape)
        )
        if len(states) > 1 or self._row.tuple_state:
            return states
        return states[0] if states else None

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        if not isinstance(index, list | tuple):
            self._step(index, weight, grad, state)
        elif not self._stepped_all(index, weight, grad, state, mastered=False):
            for each in zip(index, weight, grad, state, strict=True):
                self._step(*each)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        if type(self).update is not Fused.update:
            super().update_multi_precision(index, weight, grad, state)
        elif isinstance(index, list | tuple):
            if not self._updated_at_once(index, weight, grad, state):
                for each in zip(index, weight, grad, state, strict=True):
                    Fused.update_multi_precision(self, *each)
        elif self._has_master(weight):  # One kernel updates the master and rounds it.
            self._step(index, weight, grad, state[1], state[0])
        else:
            self._step(index, weight, grad, state)

    def _op_of(self, recipe: Recipe, mastered: bool) -> Op:
        return with_master(recipe.op, None, self._row.on_master) if mastered else recipe.op

    def _step(self, index: Index, weight: Any, grad: Any, state: Any, *master: NDArray) -> None:
        latest, early = self.num_update, self._get_lr(index) if self._row.lags else None
        self._update_count(index)
        try:
            lr = self._get_lr(index) if early is None else early
            recipe = self._recipe_for(index, lr, weight, grad)
            update = function_of(self._op_of(recipe, bool(master)))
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
        if any(getattr(type(self), name) is not getattr(Fused, name) for name in _HOOKS):
            return False
        mastered = set(map(self._has_master, weights)) if self.multi_precision else {False}
        if mastered == {True}:
            states = [(*_arrays_in(own), master) for master, own in states]
        return len(mastered) == 1 and self._stepped_all(indices, weights, grads, states, *mastered)

    def _stepped_all(
        self,
        indices: Sequence[Index],
        weights: Sequence[Any],
        grads: Sequence[Any],
        states: Sequence[Any],
        mastered: bool,
    ) -> bool:
        """False leaves all as it was, and the weights must then be taken one by one."""
        known, first = self._index_update_count, itertools.repeat(self.begin_num_update)
        counts = typing.cast(list[int], list(map(known.get, indices, first)))
        if (
            self._row.singly
            or is_capturing()
            or {*map(type, weights), *map(type, grads)} != {NDArray}
            or self._unmatched
            or len(set(indices)) < len(indices)
            or max(counts) > max(counts[0], self.num_update - 1)  # The schedule would move midway.
        ):
            return False
        latest, self.num_update = self.num_update, max(self.num_update, counts[0] + 1)
        try:
            rates, decays, calls = self._get_lrs(indices), self._get_wds(indices), {}
            kinds = _kinds(rates, decays, counts)
            for kind, at in dict(zip(kinds, itertools.count())).items():
                recipe = self._recipe(rates[at], decays[at])
                calls[kind] = recipe.keywords(counts[at] + 1)
            keywords, op = _merged(calls, kinds), self._op_of(recipe, mastered)
            own = tuple(name for name, value in keywords.items() if type(value) is tuple)
            rows = states if type(states[0]) is tuple else map(_arrays_in, states)
            arrays = _interleaved(weights, grads, *zip(*rows, strict=True))
            function_of(_on_many(op, own))(*arrays, out=list(weights), **keywords)
        except (OpregError, TypeError, ValueError):
            self.num_update = latest
            return False
        known.update(zip(indices, [count + 1 for count in counts], strict=True))
        return True


def _kinds(*columns: Sequence[float]) -> Sequence[Hashable]:
    """For each weight, the numbers that can tell it from others. Just one kind if none can."""
    varying = [column for column in columns if column.count(column[0]) < len(column)]
    return varying[0] if len(varying) == 1 else list(zip(*varying, strict=True)) or [()]


def _interleaved(*columns: Sequence[NDArray]) -> list[NDArray]:
    """The first of each, then the second of each, and so on."""
    arrays = list(columns[0]) * len(columns)
    for at, column in enumerate(columns):
        arrays[at :: len(columns)] = column
    return arrays


def _arrays_in(state: Any) -> Sequence[NDArray]:
    return () if state is None else state if isinstance(state, tuple | list) else (state,)


def _merged(calls: dict[Any, dict[str, object]], order: Sequence[Hashable]) -> dict[str, object]:
    """The keywords of many calls, with a tuple in that order for each one that they differ in."""
    first, *others = calls.values()
    own = {name for each in others for name in each if each[name] != first[name]}
    columns = {name: {key: each[name] for key, each in calls.items()} for name in own}
    return first | {name: tuple(map(column.get, order)) for name, column in columns.items()}


@functools.cache
def _on_many(op: Op, own: tuple[str, ...]) -> Op:
    return multi_of(op, op.name, {name: name for name in own})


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
    return type(name, (base or Fused,), {**fields, "__doc__": docstring_of(name, row)})
