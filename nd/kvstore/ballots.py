"""Signum under a majority vote, where each rank votes with a momentum of its own."""

from collections.abc import Callable, Mapping
from typing import Any

from nd.arrays.creation import array
from nd.ndarray import NDArray, storage_of, wrap
from nd.optim import Optimizer
from nd.runtime.invoke import function_of
from nd.sparse import RowSparseNDArray
from opreg.core.annotations import Array
from opreg.core.dtypes import widened
from opreg.core.errors import OpregRuntimeError
from opreg.rules.variants import handling_gradients, with_wide_states
from opreg.storage import Spec, zeros


def steps_taken(optimizer: Optimizer, param: NDArray) -> int:
    return int(optimizer.state.get(param, {}).get("step", 0))


def momentum_spec(param: NDArray) -> Spec:
    spec = storage_of(param).spec
    return spec.but(dtype=widened(spec.dtype))


class LocalMomenta:
    """This rank's momenta. They differ between ranks, so the optimizer's state cannot hold them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._momenta: dict[NDArray, NDArray] = {}
        self._steps: dict[NDArray, int] = {}
        """The step that each momentum belongs to."""

    def momentum_of(self, param: NDArray) -> NDArray:
        """Refuses to go on from a state that has come without its momentum."""
        steps = steps_taken(self._optimizer, param)
        if steps == 0:
            return wrap(zeros(momentum_spec(param)))
        if steps != self._steps.get(param):
            raise OpregRuntimeError(
                f"the optimizer is at step {steps}, but this rank's momenta for the vote are at "
                f"step {self._steps.get(param, 0)}. Resume with mx.kv.load_checkpoint, which "
                "restores both, or start afresh with optimizer.state.clear()"
            )
        return self._momenta[param]

    def restore(self, momenta: Mapping[NDArray, Array]) -> None:
        """Takes the momenta that go with the optimizer's present state."""
        for param, values in momenta.items():
            self._keep(param, array(values, param.context, momentum_spec(param).dtype))

    def _keep(self, param: NDArray, momentum: NDArray) -> None:
        self._momenta[param], self._steps[param] = momentum, steps_taken(self._optimizer, param)

    def cast(self, param: NDArray, grad: NDArray, group: Mapping[str, Any]) -> Callable[[], None]:
        """Makes the gradient the signs of the next momentum.

        Returns a function that keeps that momentum, to be called once the step has been taken.
        """
        setup, momentum = self._optimizer._method.read(group), self.momentum_of(param)
        if not (vote := setup.recipe.vote):
            return lambda: self._keep(param, momentum)
        ballot = function_of(handling_gradients(with_wide_states(vote.ballot.op)))
        keywords = vote.ballot.keywords(1) | {"maximize": setup.handling.maximize}
        if not isinstance(grad, RowSparseNDArray):
            advanced = momentum.copy()
            ballot(param.detach(), grad, advanced, out=grad, **keywords)
            return lambda: self._keep(param, advanced)
        rows, values = grad.indices, grad.data
        listed = momentum[rows]
        ballot(param.detach()[rows], values, listed, out=values, **keywords)

        def keep_rows() -> None:
            momentum[rows] = listed
            self._keep(param, momentum)

        return keep_rows
