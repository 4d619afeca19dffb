"""Where the columns of Rows live. This Home is memory; a Folder is files."""

from opreg.core.annotations import Array
from opreg.core.dtypes import DType
from opreg.core.inference import Shape
from opreg.device.context import CPU, Context
from opreg.device.memory import allocate


class Home:
    lasting = False
    """Whether a column that is asked for again, with more rows, still has its values."""

    def column(self, name: str, shape: Shape, dtype: DType, ctx: Context) -> Array:
        """An array whose new rows are zero, and take no memory until they are written."""
        return allocate(shape, dtype, ctx, zeroed=True)

    def drop(self, name: str) -> None:
        """Forgets a column."""

    def reserve(self, count: int) -> None:
        """Raises unless so many rows of each column can be written."""

    def scratch(self, shape: Shape, dtype: DType) -> Array:
        """Zeros on the host, as large as a column may be, that nothing needs to outlast."""
        return allocate(shape, dtype, CPU, zeroed=True)

    def touch(self) -> None:
        """Is told before a column is written."""

    def begin(self) -> None:
        """Is told before writes that make sense only together."""

    def end(self) -> None:
        """Is told once they have all been made, and never if they were interrupted."""

    def clear(self) -> None:
        """Forgets every column."""
