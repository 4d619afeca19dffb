"""The Updater, which keeps an optimizer's states by index."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from nd.ndarray import NDArray
from nd.optimizer.base import Optimizer
from nd.optimizer.saving import Saved, decode, encode, mapped
from opreg.core.errors import OpregAssertionError, OpregTypeError, OpregValueError

_PLAIN = (bool, int, float, type(None))
_KINDS: dict[str, tuple[type, ...]] = {"lr_scheduler": (type(None),), "begin_num_update": (int,)}
_KINDS |= dict.fromkeys(("lr", "wd", "rescale_grad"), (int, float))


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
        self._loaded: set[Any] = set()  # These states are still on the CPU.

    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        if not isinstance(index, list | tuple):
            index, grad, weight = [index], [grad], [weight]
        elif not all(isinstance(x, list | tuple) and len(x) == len(index) for x in (grad, weight)):
            raise OpregValueError(
                f"{len(index)} indices need lists of as many gradients and weights"
            )
        if self._updated_at_once(index, weight, grad):
            return
        for key, each_grad, each in zip(index, grad, weight, strict=True):
            _check_pair(key, each_grad, each)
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
            self._loaded.remove(index)
            self.states[index] = mapped(
                self.states[index], lambda x: x.as_in_context(weight.context)
            )
        return self.states[index]

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        """The states and step counts, and if asked the optimizer's numeric options, as bytes."""
        optimizer = self.optimizer
        options = _options_of(optimizer) if dump_optimizer else {}
        counts = optimizer._index_update_count
        return encode(Saved(type(optimizer).__name__, self.states, counts, options))

    def set_states(self, states: bytes) -> None:
        """Takes over what get_states gave for an optimizer of the same class."""
        optimizer, saved = self.optimizer, decode(states)
        if saved.kind != type(optimizer).__name__:
            raise OpregValueError(
                f"these are states of {saved.kind}, not {type(optimizer).__name__}"
            )
        for name in sorted(saved.options.keys() - _options_of(optimizer).keys()):
            raise OpregValueError(f"the states set {name!r}, which is no option of {saved.kind}")
        for name, value in saved.options.items():
            if not isinstance(value, _KINDS.get(name, _PLAIN)):
                raise OpregValueError(f"the states cannot set {name} to {value!r:.80}")
        vars(optimizer).update(saved.options)
        optimizer._index_update_count = saved.counts
        optimizer.num_update = max(saved.counts.values(), default=optimizer.begin_num_update)
        self.states, self._loaded = saved.states, set(saved.states)


def _options_of(optimizer: Optimizer) -> dict[str, Any]:
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, _PLAIN)}


def _check_pair(index: Any, grad: Any, weight: Any) -> None:
    """Done for a whole list before any of its weights is written."""
    if not (isinstance(grad, NDArray) and isinstance(weight, NDArray)):
        raise OpregAssertionError(f"index {index!r}: the gradient and the weight must be NDArrays")
    if grad.shape != weight.shape:
        raise OpregValueError(
            f"index {index!r}: grad has shape {grad.shape}, but weight has {weight.shape}"
        )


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
