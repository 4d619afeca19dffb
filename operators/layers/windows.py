"""The geometry of sliding windows, which convolution and pooling share."""

from typing import Annotated, Literal, NamedTuple, TypeVar

from opreg import Array, parsers
from opreg.core.dtypes import widened
from opreg.core.errors import OpregValueError
from opreg.core.inference import PartialShape, describe
from opreg.core.params import Params

T = TypeVar("T")

POSITIVE, NATURAL = parsers.Tuple(parsers.Int(1)), parsers.Tuple(parsers.Int(0))

Stride = Annotated[tuple[int, ...], POSITIVE, "The step between windows; 1 if left out."]
Padding = Annotated[tuple[int, ...], NATURAL, "Added at both ends of each axis; 0 if left out."]
Layout = Annotated[
    Literal["NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"] | None,
    "The order of the axes. By default, channels come second.",
]
CudnnOff = Annotated[bool, "A hint for cuDNN, which opreg does not use."]


class Sweep(NamedTuple):
    """How windows slide along one axis."""

    size: int
    windows: int
    kernel: int
    stride: int = 1
    dilate: int = 1
    pad: int = 0
    """How far before the first element the first window starts."""

    @property
    def extent(self) -> int:
        """The length that the windows cover, padding included."""
        return (self.windows - 1) * self.stride + span(self.kernel, self.dilate)

    def tap(self, place: int) -> tuple[slice, slice]:
        """The windows that hold no padding at this place, and the elements that they hold there."""
        return self.inside(place * self.dilate, self.stride, self.windows)

    def inside(self, first: int, step: int, count: int) -> tuple[slice, slice]:
        """Which of count evenly spaced points miss the padding, and where they lie in the input."""
        first -= self.pad
        low = max(0, -(first // step))
        high = max(low, min(count, -((first - self.size) // step)))
        return slice(low, high), slice(first + low * step, first + high * step, step)


def span(kernel: int, dilate: int) -> int:
    """The length of a dilated window."""
    return (kernel - 1) * dilate + 1


def room(size: int, window: int, pad: int) -> int:
    """How far a window can slide along a padded axis."""
    if window > size + 2 * pad:
        raise OpregValueError(
            f"a kernel spanning {window} exceeds the padded size {size + 2 * pad}"
        )
    return size + 2 * pad - window


def check_ranks(params: Params, *names: str) -> None:
    """Checks that the layout and the named tuples, where given, suit the kernel."""
    rank = len(params.kernel)
    if not 1 <= rank <= 3:
        raise OpregValueError(f"kernel must have 1, 2 or 3 sizes, not {params.kernel}")
    for name in names:
        if params[name] and len(params[name]) != rank:
            raise OpregValueError(f"{name} must have {rank} sizes, as kernel does: {params[name]}")
    if params.get("layout") and len(params.layout) != rank + 2:
        raise OpregValueError(f"layout {params.layout} does not suit the kernel {params.kernel}")


def with_rank(shape: PartialShape | None, rank: int, name: str = "data") -> PartialShape:
    """What is known of a shape that must have so many axes."""
    if shape is not None and len(shape) != rank:
        raise OpregValueError(f"{name} must have {rank} axes, but has shape {describe(shape)}")
    return shape or (None,) * rank


def channels_last(layout: str | None) -> bool:
    return layout is not None and layout.endswith("C")


def to_standard(shape: tuple[T, ...], layout: str | None) -> tuple[T, ...]:
    """A shape in some layout, reordered to have channels second."""
    return (shape[0], shape[-1], *shape[1:-1]) if channels_last(layout) else shape


def from_standard(shape: tuple[T, ...], layout: str | None) -> tuple[T, ...]:
    return (shape[0], *shape[2:], shape[1]) if channels_last(layout) else shape


def widen(array: Array) -> Array:
    """The array in the type that it is computed in."""
    return array.astype(widened(array.dtype), copy=False)


def standard(array: Array, layout: str | None) -> Array:
    """The array widened, with channels second."""
    if channels_last(layout):
        array = array.transpose(to_standard(tuple(range(array.ndim)), layout))
    return widen(array)


def restored(array: Array, layout: str | None) -> Array:
    """An array with channels second, back in some layout."""
    if channels_last(layout):
        return array.transpose(from_standard(tuple(range(array.ndim)), layout))
    return array
