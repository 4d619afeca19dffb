"""Where the columns of Rows live. This Backing is memory; a Folder is files."""

from opreg.core.annotations import Array
from opreg.core.dtypes import DType
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context
from opreg.device.memory import allocate


class Backing:
    lasting = False
    """Whether a column that is asked for again, with more rows, still has its values."""

    def column(self, name: str, shape: Shape, dtype: DType, ctx: Context) -> Array:
        """An array whose new rows are zero, and take no memory until they are written."""
        return allocate(shape, dtype, ctx, zeroed=True)

    def drop(self, name: str) -> None:
        """Forgets a column."""

    def clear(self) -> None:
        """Forgets every column."""

    def reserve(self, count: int) -> None:
        """Raises unless so many rows of each column can be written."""

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """Zeros on the host, as large as a column may be, that nothing needs to outlast."""
        return allocate(shape, dtype, CPU, zeroed=True)

    def before_read(self, places: Array) -> None:
        """Called before the rows at some places are read."""

    def before_write(self, places: Array | None) -> None:
        """Called before the rows at some places, or else all of them, are written."""

    def begin(self) -> None:
        """Called before writes that make sense only together."""

    def end(self) -> None:
        """Called once they have all been made, and never if they were cut short."""
