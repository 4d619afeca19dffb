"""The Optimizer base class: step counts, rates and decays per weight, and the registry."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from nd import op, sparse
from nd.lr_scheduler import settle_rate
from nd.ndarray import NDArray, storage_of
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
    _decayed: ClassVar[tuple[str, ...]] = ("_weight", "_gamma")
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
        self.lr = (self._default_rate or 0.01) if learning_rate is None else learning_rate
        self.lr_scheduler = lr_scheduler
        self.num_update = self.begin_num_update = parsed(
            "begin_num_update", Int(0), begin_num_update
        )
        vars(self)["multi_precision"] = multi_precision
        self.idx2name, self.param_dict = dict(param_idx2name or {}), param_dict or {}
        self.sym_info = () if sym is None else (sym.attr_dict(), sym.list_arguments())
        self._index_update_count: dict[Index, int] = {}
        self._unmatched: dict[str, set[str]] = {}
        """For each kind of multiplier, the names that no weight is yet known to have."""
        self._given_multipliers: dict[str, dict[Any, float]] = {}
        self.set_lr_mult({})
        self.set_wd_mult({})
        if lr_scheduler is not None:
            default = self._default_rate if self._shares_rate else None
            settle_rate(lr_scheduler, learning_rate, default)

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

    def _declared(self, kind: str) -> dict[str, str]:
        """The multipliers that the symbol's variables have."""
        attributes, arguments = self.sym_info or ({}, ())
        key = f"__{kind}__"
        return {n: attributes[n][key] for n in arguments if key in attributes.get(n, ())}

    def _multipliers(self, kind: str, given: Mapping[Any, float]) -> dict[Any, float]:
        found = {
            name: parsed(f"{kind} of {name!r}", Float(finite=True), value)
            for name, value in {**self._declared(kind), **given}.items()
        }
        # A symbol also has arguments that are not trained, and so are not in idx2name.
        names = {name for name in (given if self.idx2name else found) if isinstance(name, str)}
        if self.idx2name:
            _refuse_unknown(kind, names, {*self.idx2name, *self.idx2name.values()})
        self._unmatched.pop(kind, None)
        if names and not self.idx2name:
            self._unmatched[kind] = names
        self._given_multipliers[kind] = dict(given)
        return found

    def _serve(self, symbol: Any, names: Sequence[str]) -> dict[str, Index]:
        """Takes up a Module's parameters, whose states start afresh. Returns each one's index."""
        indices = {name: index for index, name in self.idx2name.items()}
        free = (index for index in itertools.count() if index not in self.idx2name)
        indices |= {name: next(free) for name in names if name not in indices}
        arguments = symbol.list_arguments()
        for kind, unmatched in self._unmatched.items():
            _refuse_unknown(kind, unmatched, [*indices, *arguments])
        self.idx2name |= {indices[name]: name for name in names}
        self._unmatched = {}
        if not self.sym_info:
            self.sym_info = symbol.attr_dict(), arguments
            for kind in ("lr_mult", "wd_mult"):
                given = self._given_multipliers.get(kind, ())
                for name, value in self._declared(kind).items():
                    if name not in given:
                        getattr(self, kind)[name] = parsed(kind, Float(finite=True), value)
        counts = self._index_update_count
        if stale := counts.keys() & map(indices.get, names):
            records = [counts, *(getattr(self, name) for name in self._progress)]
            for record, index in itertools.product(records, stale):
                if isinstance(record, dict):
                    record.pop(index, None)
            self.num_update = max(counts.values(), default=self.begin_num_update)
        return {name: indices[name] for name in names}

    def _check_multipliers(self, index: Index) -> None:
        """Without param_idx2name, a multiplier's name can match only an index that is a name."""
        counts = self._index_update_count
        known = [*self.idx2name.values(), *(each for each in counts if isinstance(each, str))]
        if not (known or isinstance(index, str)):
            kind, names = min(self._unmatched.items())
            raise OpregValueError(
                f"{kind} names {min(names)!r}, but the weights go by numbers; pass param_idx2name"
            )
        if index in counts:  # A second round begins. A weight may yet come, so this is no error.
            unmatched, self._unmatched = self._unmatched, {}
            for kind, names in unmatched.items():
                for name in sorted(names.difference(known)):
                    warn(
                        f"{kind} names {name!r}, which has had no update{did_you_mean(name, known)}"
                    )

    def _update_count(self, index: Any) -> None:
        refuse_capture("its count is on the host; use nd.optim, with capturable=True")
        counts = self._index_update_count
        for each in index if isinstance(index, list | tuple) else [index]:
            if self._unmatched:
                self._check_multipliers(each)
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

    @property
    def _is_plain(self) -> bool:
        """Whether its step is a built-in class's own, which never writes to a gradient."""
        return False

    def _check_pair(self, index: Any, weight: Any, grad: Any) -> None:
        """Is called for a whole list before any of its weights is written."""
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


def _refuse_unknown(kind: str, names: Collection[str], known: Collection[Any]) -> None:
    if unknown := set(names).difference(known):
        hint = did_you_mean(min(unknown), [name for name in known if isinstance(name, str)])
        raise OpregValueError(f"{kind} names {min(unknown)!r}, which matches no parameter{hint}")


def _follow(master: NDArray, weight: NDArray) -> None:
    """The master gives way wherever something else has written to the weight."""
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
