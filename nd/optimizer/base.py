"""The Optimizer base class: step counts, the rate, master weights, and the registry."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from nd import op, sparse
from nd.lr_scheduler import lacks_rate, settle_rate
from nd.ndarray import NDArray, storage_of
from nd.optimizer.multipliers import Index, Multipliers
from nd.sparse import RowSparseNDArray
from opreg.core.dtypes import FLOAT32, widened
from opreg.core.errors import (
    OpregAssertionError,
    OpregRuntimeError,
    OpregTypeError,
    OpregValueError,
    did_you_mean,
    warn,
)
from opreg.core.parsers import Float, Int, Optional, parsed
from opreg.device.gpus import refuse_capture

C = TypeVar("C", bound="type[Optimizer]")


class _ScheduledError(OpregRuntimeError, UserWarning):
    """MXNet raises a UserWarning here."""


class Optimizer(Multipliers):
    """The base of MXNet's optimizers, which update weights that are known by a number or a name.

    A subclass defines `create_state` and `update`. As in MXNet, its `update` calls
    `_update_count(index)`, and then reads `_get_lr(index)` and `_get_wd(index)`. See
    docs/mxnet-optimizers.md.

    Args:
        rescale_grad: Multiplies the gradient before all else.
        param_idx2name: A name for each index. With it, only names that end in `_weight` or `_gamma`
            decay.
        wd: The weight decay.
        clip_gradient: Limits each element of the gradient to this size. None or 0 means no limit.
        learning_rate: The rate, by default 0.01. With a scheduler, give either this or its
            `base_lr`.
        lr_scheduler: A function from the number of updates to the rate, such as one of
            `mx.lr_scheduler`.
        sym: A symbol whose variables' `lr_mult` and `wd_mult` apply.
        begin_num_update: The count of updates to start from.
        multi_precision: Whether a 16-bit weight is updated through a float32 master copy. By
            default it is.
        param_dict: For some indices, an object whose `lr_mult` and `wd_mult` apply.

    Example:
        >>> class Descent(mx.optimizer.Optimizer):
        ...     def update(self, index, weight, grad, state):
        ...         self._update_count(index)
        ...         weight -= self._get_lr(index) * grad
        >>> weight = nd.ones(2)
        >>> mx.optimizer.get_updater(Descent(learning_rate=0.5))(0, nd.array([1, 2]), weight)
        >>> weight
        [0.5 0. ]
        <NDArray 2 float32 @cpu(0)>
    """

    opt_registry: ClassVar[dict[str, type["Optimizer"]]] = {}
    aggregate_num = 0
    """If positive, an Updater hands update lists of up to so many weights."""
    _default_rate: ClassVar[float | None] = None
    _shares_rate: ClassVar[bool] = True
    _master_last: ClassVar[bool] = False
    _progress: ClassVar[tuple[str, ...]] = ("num_update", "begin_num_update")
    """The attributes that are saved with the states, since a resumed run needs them."""

    def __init__(
        self,
        rescale_grad: float = 1.0,
        param_idx2name: Mapping[Any, str] | None = None,
        wd: float = 0.0,
        clip_gradient: float | None = None,
        learning_rate: float | None = None,
        lr_scheduler: Any = None,
        sym: Any = None,
        begin_num_update: int = 0,
        multi_precision: bool | None = None,
        param_dict: Mapping[Any, Any] | None = None,
    ) -> None:
        if not isinstance(param_idx2name, Mapping | None):
            raise OpregAssertionError("param_idx2name must be a dict from indices to names")
        if not (lr_scheduler is None or callable(lr_scheduler)):
            raise OpregTypeError("lr_scheduler must be callable with the number of updates")
        learning_rate = parsed("learning_rate", Optional(Float(finite=True)), learning_rate)
        self.rescale_grad = rescale_grad
        self.wd: float = parsed("wd", Float(finite=True), wd)
        self.clip_gradient = parsed("clip_gradient", Optional(Float()), clip_gradient)
        rate = (self._default_rate or 0.01) if learning_rate is None else learning_rate
        vars(self).update(lr=rate, lr_scheduler=lr_scheduler)
        self._has_own_rate = learning_rate is not None
        self.num_update = self.begin_num_update = parsed(
            "begin_num_update", Int(0), begin_num_update
        )
        vars(self)["multi_precision"] = multi_precision
        self._index_update_count: dict[Index, int] = {}
        Multipliers.__init__(self, param_idx2name, param_dict, sym)
        if lr_scheduler is not None:
            default = self._default_rate if self._shares_rate else None
            settle_rate(lr_scheduler, learning_rate, default)

    @property
    def lr(self) -> Any:
        """The rate that was given. With a scheduler, `learning_rate` is the present one."""
        return vars(self)["lr"]

    @lr.setter
    def lr(self, rate: float) -> None:
        if (scheduler := vars(self).get("lr_scheduler")) is not None:
            settle_rate(scheduler, rate, None)
        vars(self).update(lr=rate, _has_own_rate=True)

    @property
    def lr_scheduler(self) -> Any:
        """A function from the number of updates to the rate, or None."""
        return vars(self)["lr_scheduler"]

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        if lacks_rate(scheduler) and vars(self).get("_has_own_rate"):
            settle_rate(scheduler, self.lr, None)
        vars(self)["lr_scheduler"] = scheduler

    @property
    def multi_precision(self) -> bool:
        """Whether a 16-bit weight is updated through a float32 master copy."""
        asked = vars(self).get("multi_precision")
        return asked is None or bool(asked)

    @multi_precision.setter
    def multi_precision(self, asked: bool | None) -> None:
        vars(self)["multi_precision"] = asked

    @staticmethod
    def register(klass: C) -> C:
        """A class decorator that lets `create` find an optimizer by its name, in any case.

        Args:
            klass: A subclass of `Optimizer`.

        Example:
            >>> @mx.optimizer.register
            ... class Plain(mx.optimizer.SGD):
            ...     pass
            >>> optimizer = mx.optimizer.create("plain")
        """
        if not (isinstance(klass, type) and issubclass(klass, Optimizer)):
            raise OpregAssertionError(f"register takes a subclass of Optimizer, not {klass!r}")
        name = klass.__name__.lower()
        if name in Optimizer.opt_registry:
            warn(f"{klass.__module__}.{klass.__name__} replaces the optimizer named {name!r}")
        Optimizer.opt_registry[name] = klass
        return klass

    @staticmethod
    def create_optimizer(name: str, **options: Any) -> "Optimizer":
        """Makes an optimizer from its name.

        Args:
            name: The name of its class, in any case.
            **options: The class's arguments.

        Example:
            >>> mx.optimizer.create("adam", learning_rate=0.1).learning_rate
            0.1
        """
        known = Optimizer.opt_registry
        if not isinstance(name, str) or name.lower() not in known:
            raise OpregValueError(f"there is no optimizer {name!r}{did_you_mean(name, known)}")
        return known[name.lower()](**options)

    def create_state(self, index: Any, weight: NDArray) -> Any:
        """What update keeps for one weight: None, an array or a tuple of them."""

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Updates a weight and its state in place."""
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def create_state_multi_precision(self, index: Any, weight: NDArray) -> Any:
        """As create_state, or a pair of that and a master weight if multi_precision applies."""
        if not self._has_master(weight):
            return self.create_state(index, weight)
        master = weight.detach().astype(FLOAT32)
        return self._paired(master, self.create_state(index, master))

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """As update, for a state from create_state_multi_precision."""
        listed = isinstance(index, list | tuple)
        weights, grads, states = (list(x) if listed else [x] for x in (weight, grad, state))
        masters = []
        for at, each in enumerate(weights):
            if self._has_master(each):
                weights[at], states[at] = self._paired(*states[at])
                grads[at] = grads[at].astype(FLOAT32)
                _follow(weights[at], each)
                masters.append((weights[at], each))
        self.update(index, *(x if listed else x[0] for x in (weights, grads, states)))
        for master, each in masters:
            master.copyto(each)

    def _paired(self, first: Any, second: Any) -> tuple[Any, Any]:
        """Turns (master, state) into this class's order, and that back."""
        return (second, first) if self._master_last else (first, second)

    def _has_master(self, weight: NDArray) -> bool:
        return is_narrow(weight) and self.multi_precision

    @property
    def learning_rate(self) -> float:
        """The present rate, before any weight's multiplier."""
        scheduler = self.lr_scheduler
        rate: float = self.lr if scheduler is None else scheduler(self.num_update)
        return rate

    def set_learning_rate(self, lr: float) -> None:
        """Sets the rate of an optimizer that has no scheduler."""
        if self.lr_scheduler is not None:
            raise _ScheduledError("the learning rate comes from lr_scheduler, so it cannot be set")
        self.lr = parsed("lr", Float(finite=True), lr)

    def _serve(self, symbol: Any, names: Sequence[str]) -> dict[str, Index]:
        """Takes up a Module's parameters, whose states start afresh. Returns each one's index."""
        indices = self._take_up(symbol, names)
        counts = self._index_update_count
        if stale := counts.keys() & indices.values():
            records = [counts, *(getattr(self, name) for name in self._progress)]
            for record, index in itertools.product(records, stale):
                if isinstance(record, dict):
                    record.pop(index, None)
            self.num_update = max(counts.values(), default=self.begin_num_update)
        return indices

    def _update_count(self, index: Any) -> None:
        refuse_capture("its count is on the host; use nd.optim, with capturable=True")
        counts = self._index_update_count
        for each in index if isinstance(index, list | tuple) else [index]:
            if self._unmatched:
                self._check_multipliers(each, counts)
            counts[each] = counts.get(each, self.begin_num_update) + 1
            self.num_update = max(self.num_update, counts[each])

    def _get_lr(self, index: Index) -> float:
        return self.learning_rate * self._multiplier("lr_mult", index)

    def _get_wd(self, index: Index) -> float:
        return self.wd * self._multiplier("wd_mult", index)

    def _get_lrs(self, indices: Sequence[Index]) -> list[float]:
        return self._scaled(self.learning_rate, "lr_mult", indices)

    def _get_wds(self, indices: Sequence[Index]) -> list[float]:
        return self._scaled(self.wd, "wd_mult", indices)

    def _scaled(self, base: float, kind: str, indices: Sequence[Index]) -> list[float]:
        """What _get_lr or _get_wd gives for each index, sooner unless a subclass has its own."""
        name = f"_get_{kind[:2]}"
        if self.param_dict or getattr(type(self), name) is not getattr(Optimizer, name):
            return list(map(getattr(self, name), indices))
        table: Mapping[Any, float] = getattr(self, kind)
        if not table:
            return [base] * len(indices)
        by_name = map(table.get, map(self.idx2name.get, indices), itertools.repeat(1.0))
        return [base * factor for factor in map(table.get, indices, by_name)]

    @property
    def _is_plain(self) -> bool:
        """Whether its step is a built-in class's own, which never writes to a gradient."""
        return False

    def _check_pair(self, index: Any, weight: Any, grad: Any) -> None:
        """Checks a weight and its gradient. A list's pairs are all checked before any write."""
        if not (isinstance(grad, NDArray) and isinstance(weight, NDArray)):
            raise OpregAssertionError(
                f"index {index!r}: the gradient and the weight must be NDArrays"
            )
        if grad.shape != weight.shape:
            raise OpregValueError(
                f"index {index!r}: grad has shape {grad.shape}, but weight has {weight.shape}"
            )

    def _check_options(self) -> None:
        """Refuses attributes that no step could use."""

    def _updated_at_once(
        self,
        indices: Sequence[Index],
        weights: Sequence[Any],
        grads: Sequence[Any],
        states: Sequence[Any],
    ) -> bool:
        """Whether it has updated all of these in one call. If not, nothing has changed."""
        return False


def _follow(master: NDArray, weight: NDArray) -> None:
    """Copies into the master each element of the weight that something else has written."""
    weight = weight.detach()
    if isinstance(weight, RowSparseNDArray):
        kept = sparse.retain(master, weight.indices).data
        _follow(kept, weight.data)
        sparse.row_sparse_array((kept, weight.indices), weight.shape, weight.context).copyto(master)
    else:
        op.where(master.astype(weight.dtype) == weight, master, weight.astype(FLOAT32), out=master)


def is_narrow(weight: NDArray) -> bool:
    dtype = storage_of(weight).spec.dtype
    return bool(widened(dtype) != dtype)


register, create = Optimizer.register, Optimizer.create_optimizer
