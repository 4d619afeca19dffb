"""The Updater, which keeps an optimizer's states by index."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from nd.ndarray import NDArray
from nd.optimizer.base import Optimizer
from nd.optimizer.resuming import attributes_from, fitted, in_todays_order, options_of, renumbered
from nd.optimizer.saving import Saved, decode, encode
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.core.interrupts import Guard


class Updater:
    """Applies an optimizer, and keeps the state of each weight by its index.

    Call it as `updater(index, grad, weight)`, or with a list of each.

    Args:
        optimizer: One of `mx.optimizer`.

    Example:
        >>> updater = mx.optimizer.Updater(mx.optimizer.Adam())
        >>> updater(0, nd.ones(2), nd.zeros(2))
        >>> resumed = mx.optimizer.Updater(mx.optimizer.Adam())
        >>> resumed.set_states(updater.get_states())
        >>> resumed.optimizer.num_update
        1
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise OpregTypeError(f"an Updater needs an Optimizer, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        self.states: dict[Any, Any] = {}
        self._loaded: set[Any] = set()  # These states have not met their weights yet.
        self._guard = Guard()

    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        if not isinstance(index, list | tuple):
            index, grad, weight = [index], [grad], [weight]
        elif not all(isinstance(x, list | tuple) and len(x) == len(index) for x in (grad, weight)):
            raise OpregValueError(
                f"{len(index)} indices need lists of as many gradients and weights"
            )
        with self._guard:
            if not self._updated_at_once(index, weight, grad):
                self._update_in_turn(index, weight, grad)

    def _update_in_turn(
        self, index: Sequence[Any], weight: Sequence[Any], grad: Sequence[Any]
    ) -> None:
        for key, each_grad, each in zip(index, grad, weight, strict=True):
            self.optimizer._check_pair(key, each, each_grad)
        states = [self._state_of(key, each) for key, each in zip(index, weight, strict=True)]
        size, columns = self.optimizer.aggregate_num, (index, weight, grad, states)
        for at in range(0, len(index), size or 1):
            arguments = [list(column[at : at + size]) if size else column[at] for column in columns]
            self.optimizer.update_multi_precision(*arguments)

    def _updated_at_once(
        self, indices: Sequence[Any], weights: Sequence[Any], grads: Sequence[Any]
    ) -> bool:
        """Whether one call has updated several weights. If not, nothing has changed."""
        if len(indices) < 2 or self._loaded:
            return False
        with self._guard:
            try:
                states = operator.itemgetter(*indices)(self.states)
            except KeyError:
                return False
            return self.optimizer._updated_at_once(indices, weights, grads, states)

    def _steps_of(self, indices: Iterable[Any]) -> dict[Any, int]:
        """How many steps each index has taken, if the optimizer has counted any."""
        counts, first = self.optimizer._index_update_count, self.optimizer.begin_num_update
        return {index: counts[index] - first for index in indices if index in counts}

    def _state_of(self, index: Any, weight: NDArray) -> Any:
        if index not in self.states:
            self.states[index] = self.optimizer.create_state_multi_precision(index, weight)
        elif index in self._loaded:
            self.states[index] = fitted(self.optimizer, index, weight, self.states[index])
            self._loaded.remove(index)
        return self.states[index]

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        """The states and step counts, as bytes.

        Args:
            dump_optimizer: Whether to add the optimizer's options, multipliers and schedule.
        """
        with self._guard:
            return encode(self._saved(dump_optimizer))

    def _saved(self, dump_optimizer: bool) -> Saved:
        optimizer = self.optimizer
        kind, counts = type(optimizer).__name__, optimizer._index_update_count
        options = options_of(optimizer, whole=dump_optimizer)
        return Saved(kind, self.states, counts, options, optimizer.idx2name)

    def set_states(self, states: bytes) -> None:
        """Takes over what get_states gave for an optimizer of the same class.

        Where both have `param_idx2name`, states go by name. If anything does not fit, nothing
        changes.
        """
        self._restore(decode(states))

    def _restore(self, saved: Saved) -> None:
        optimizer = self.optimizer
        if saved.kind != type(optimizer).__name__:
            raise OpregValueError(
                f"these are states of {saved.kind}, not {type(optimizer).__name__}"
            )
        with self._guard:
            saved = renumbered(saved, optimizer.idx2name)
            attributes = attributes_from(saved, optimizer)
            self.states, self._loaded = in_todays_order(saved, optimizer), set(saved.states)
            vars(optimizer).update(attributes)


def get_updater(optimizer: Optimizer) -> Updater:
    """Makes an `Updater`.

    Args:
        optimizer: One of `mx.optimizer`.

    Example:
        >>> weight = nd.ones(2)
        >>> mx.optimizer.get_updater(mx.optimizer.SGD(learning_rate=0.5))(0, nd.ones(2), weight)
        >>> weight
        [0.5 0.5]
        <NDArray 2 float32 @cpu(0)>
    """
    return Updater(optimizer)
