"""What the engine needs to know about a library's arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from nd.tables.core import TableCore
from nd.update.sharding import Shard
from opreg.core.dtypes import DType
from opreg.core.inference import Shape
from opreg.storage import Dense, Storage

IRREGULAR = ()
"""The layout of a gradient that has to be looked at anew in every step, such as a sparse one."""


class GradientInfo(NamedTuple):
    """The gradients of some parameters. Each list has an entry for every parameter."""

    gradients: list[Any]
    layouts: list[Any]
    """None for no gradient, IRREGULAR, or a value that tells all about it but its address."""
    addresses: list[int]


class Front(Protocol):
    """The functions that gradient_reader, watcher and write_noter make run at every step."""

    mixes_dtypes: bool
    """Whether a gradient's dtype may be any float, rather than its parameter's."""

    def storage(self, array: Any) -> Dense:
        """The memory of a parameter or a state."""

    def shard(self, param: Any) -> Shard | None:
        """How it is split among processes, if it can be. storage() gives this process's part."""

    def check_real(self, param: Any) -> None:
        """Refuses a complex parameter, for which storage() gives pairs along a last axis."""

    def dense(self, state: Any) -> Any:
        """A state that users have put in, or its values in an array that storage() takes."""

    def table(self, param: Any) -> TableCore | None:
        """The table whose weight it is, if any, told of the present gradient's meaning."""

    def gradient(self, array: Any) -> Storage:
        """The values of a gradient, in its own memory if that can be."""

    def zeros(self, param: Any, shape: Shape, dtype: DType) -> Any:
        """A state for param, on its device."""

    def counter(self, old: Any, count: int) -> tuple[Any, NDArray[Any]]:
        """What users see of a count, which is the old one if that will do, and its memory."""

    def gradient_reader(self, params: Sequence[Any]) -> Callable[[], GradientInfo]:
        """A function that looks at their gradients, and keeps none."""

    def watcher(
        self, params: Sequence[Any], states: Sequence[Any], counts: Sequence[Any]
    ) -> Callable[[], bool]:
        """A function that tells whether all of these still lie where and as they did."""

    def write_noter(self, arrays: Sequence[Any]) -> Callable[[], None] | None:
        """A function that tells the library's autograd of a write to all of these, unless ours."""
