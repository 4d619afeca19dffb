"""What the engine needs to know about a library's arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

from opreg.core.dtypes import DType
from opreg.core.inference import Shape
from opreg.storage import Dense, Storage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from nd.update.method import Method, Setup
    from nd.update.parameters import Groups, ParameterSet
    from nd.update.sharding import Shard
    from nd.update.states import StatesOf

A = TypeVar("A")
"""The library's type of array."""

IRREGULAR = ()
"""The layout of a gradient that has to be looked at anew in every step, such as a sparse one."""


class GradientInfo(NamedTuple, Generic[A]):
    """The gradients of some parameters. Each list has an entry for every parameter."""

    gradients: list[A | None]
    layouts: list[object]
    """None for no gradient, IRREGULAR, or a value that tells all about it but its address."""
    addresses: list[int]


class Hooks(Protocol[A]):
    """Lets parameters take part in their own steps, as embedding tables do.

    A step holds them as a context, within which it calls ready, plan, begin and, if it is taken,
    end. Only end may change anything that users see.
    """

    def attach(self, groups: Groups, states: StatesOf[A]) -> None:
        """Called whenever the optimizer may have other groups or another dict of states."""

    def is_attached(self, params: Sequence[A], states: StatesOf[A]) -> bool:
        """Whether the last call of attach still holds for these."""

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def ready(self) -> None:
        """Called before the gradients are read."""

    def plan(
        self, parameters: ParameterSet[A], setups: Sequence[Setup], info: GradientInfo[A]
    ) -> list[int]:
        """May admit members and set their flags. Returns the places of those that it changed."""

    def begin(self, gradients: dict[int, Storage]) -> None:
        """Called just before the kernels run, with the sparse gradients, which it may replace."""

    def end(self) -> None:
        """Called once the step has been taken and counted."""


class Front(Protocol[A]):
    """The functions that gradient_reader, watcher and write_noter make run at every step."""

    mixes_dtypes: bool
    """Whether a gradient's dtype may be any float, rather than its parameter's."""

    def hooks(self, method: Method) -> Hooks[A]:
        """Those of one optimizer."""

    def storage(self, array: A) -> Dense:
        """The memory of a parameter or a state, to read or write in any way."""

    def memory(self, array: A) -> Dense:
        """The same, for a step's kernels alone. Its rows are current only once the hooks begin."""

    def shard(self, param: A) -> Shard | None:
        """How it is split among processes, if it can be. storage() gives this process's part."""

    def check_real(self, param: A) -> None:
        """Refuses a complex parameter, for which storage() gives pairs along a last axis."""

    def state_for(self, param: A | None, state: object) -> A:
        """A state that users have put in, or its values in an array that storage() takes."""

    def gradients(self, params: Sequence[A]) -> list[A | None]:
        """Each one's gradient, if it has one."""

    def gradient(self, array: A | None, param: A) -> Storage:
        """The values of a parameter's gradient, in its own memory if that can be."""

    def zeros(self, param: A, shape: Shape, dtype: DType) -> A:
        """A state for param, on its device."""

    def counter(self, old: object, count: int) -> tuple[object, NDArray[np.generic]]:
        """What users see of a count, which is the old one if that will do, and its memory."""

    def gradient_reader(self, params: Sequence[A]) -> Callable[[list[A | None]], GradientInfo[A]]:
        """A function that looks at their gradients, and keeps none."""

    def watcher(
        self, params: Sequence[A], states: Sequence[A], counts: Sequence[object]
    ) -> Callable[[], bool]:
        """A function that tells whether all of these still lie where and as they did."""

    def write_noter(self, arrays: Sequence[A]) -> Callable[[], None] | None:
        """A function that tells the library's autograd of a write to all of these, unless ours."""
