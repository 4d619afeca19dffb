"""The Optimizer base class: step counts, rates and decays per weight, and the registry."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from nd.ndarray import NDArray, storage_of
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

Index = Hashable
C = TypeVar("C", bound="type[Optimizer]")


class _ScheduledError(OpregRuntimeError, UserWarning):
    """MXNet raises a UserWarning here."""


class Optimizer:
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
        learning_rate: The rate, by default 0.01. It replaces a scheduler's `base_lr` with a
            warning, so give both the same.
        lr_scheduler: A function from the number of updates to the rate, such as one of
            `mx.lr_scheduler`.
        sym: A symbol whose variables' `lr_mult` and `wd_mult` apply.
        begin_num_update: The count of updates to start from.
        multi_precision: Whether a 16-bit weight is updated through a float32 master copy.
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
    _decayed: ClassVar[tuple[str, ...]] = ("_weight", "_gamma")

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
        multi_precision: bool = False,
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
        self.lr, self.lr_scheduler = 0.01 if learning_rate is None else learning_rate, lr_scheduler
        self.num_update = self.begin_num_update = parsed(
            "begin_num_update", Int(0), begin_num_update
        )
        self.multi_precision = multi_precision
        self.idx2name, self.param_dict = dict(param_idx2name or {}), param_dict or {}
        self.sym_info = () if sym is None else (sym.attr_dict(), sym.list_arguments())
        self._index_update_count: dict[Index, int] = {}
        self._unmatched: set[tuple[str, str]] = set()
        self.set_lr_mult({})
        self.set_wd_mult({})
        base = getattr(lr_scheduler, "base_lr", learning_rate)
        if learning_rate is not None and base != learning_rate:
            lr_scheduler.base_lr = learning_rate
            warn(
                f"learning_rate={learning_rate} replaces the scheduler's base_lr={base}, but "
                "warm-up, PolyScheduler and CosineScheduler keep the old one; make them equal"
            )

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
        """As create_state, or (master weight, its state) if multi_precision applies."""
        if self._has_master(weight):
            master = weight.astype(FLOAT32)
            return master, self.create_state(index, master)
        if _is_narrow(weight):
            warn("updates in 16 bits lose small steps; pass multi_precision=True to the optimizer")
        return self.create_state(index, weight)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """As update, for a state from create_state_multi_precision."""
        if isinstance(weight, NDArray) and self._has_master(weight):
            master, own = state
            self.update(index, master, grad.astype(FLOAT32), own)
            master.copyto(weight)
        else:
            self.update(index, weight, grad, state)

    def _has_master(self, weight: NDArray) -> bool:
        return self.multi_precision and _is_narrow(weight)

    @property
    def learning_rate(self) -> float:
        """The present rate, before any weight's multiplier."""
        return self.lr if self.lr_scheduler is None else self.lr_scheduler(self.num_update)

    def set_learning_rate(self, lr: float) -> None:
        """Sets the rate of an optimizer that has no scheduler."""
        if self.lr_scheduler is not None:
            raise _ScheduledError("the learning rate comes from lr_scheduler, so it cannot be set")
        self.lr = parsed("lr", Float(finite=True), lr)

    def set_lr_mult(self, args_lr_mult: Mapping[Any, float]) -> None:
        """Sets the rate's multipliers by index or name, over the symbol's __lr_mult__."""
        self.lr_mult = self._multipliers("lr_mult", args_lr_mult)

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        """Sets the decay's multipliers by index or name, over the symbol's __wd_mult__.

        The default is 0 for a name in param_idx2name that ends in neither _weight nor _gamma.
        """
        spared = (n for n in self.idx2name.values() if not n.endswith(self._decayed))
        self.wd_mult = dict.fromkeys(spared, 0.0) | self._multipliers("wd_mult", args_wd_mult)

    def _multipliers(self, kind: str, given: Mapping[Any, float]) -> dict[Any, float]:
        attributes, arguments = self.sym_info or ({}, ())
        key = f"__{kind}__"
        declared = {n: attributes[n][key] for n in arguments if key in attributes.get(n, ())}
        found = {
            name: parsed(f"{kind} of {name!r}", Float(finite=True), value)
            for name, value in {**declared, **given}.items()
        }
        self._unmatched = {entry for entry in self._unmatched if entry[0] != kind}
        # A symbol also has arguments that are not trained, and so are not in idx2name.
        names = given if self.idx2name else found
        self._unmatched |= {(kind, name) for name in names if isinstance(name, str)}
        if self.idx2name:
            self._report_unmatched()
        return found

    def _report_unmatched(self) -> None:
        indices = [*self.idx2name, *self.idx2name.values(), *self._index_update_count]
        known = {name for name in indices if isinstance(name, str)}
        entries, self._unmatched = sorted(self._unmatched), set()
        for kind, name in entries:
            if name not in known:
                hint = did_you_mean(name, known) if known else "; pass param_idx2name"
                warn(f"{kind} names {name!r}, which matches no parameter{hint}")

    def _update_count(self, index: Any) -> None:
        refuse_capture("its count is on the host; use nd.optim, with capturable=True")
        counts = self._index_update_count
        for each in index if isinstance(index, list | tuple) else [index]:
            if self._unmatched and each in counts:  # A second round begins: all names are known.
                self._report_unmatched()
            counts[each] = counts.get(each, self.begin_num_update) + 1
            self.num_update = max(self.num_update, counts[each])

    def _multiplier(self, kind: str, index: Index) -> float:
        if index in self.param_dict:
            return float(getattr(self.param_dict[index], kind))
        table: Mapping[Any, float] = getattr(self, kind)
        return table[index] if index in table else table.get(self.idx2name.get(index), 1.0)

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

    def _updated_at_once(
        self,
        indices: Sequence[Index],
        weights: Sequence[Any],
        grads: Sequence[Any],
        states: Sequence[Any],
    ) -> bool:
        """Whether it has updated all of these in one call. If not, nothing has changed."""
        return False


def _is_narrow(weight: NDArray) -> bool:
    dtype = storage_of(weight).spec.dtype
    return bool(widened(dtype) != dtype)


register, create = Optimizer.register, Optimizer.create_optimizer
