"""What safetensors and npz have in common: plain arrays by name, and text metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nd.files.binary import Block, at
from opreg.core.dtypes import DType
from opreg.core.errors import OpregKeyError, OpregTypeError, did_you_mean
from opreg.core.inference import Shape
from opreg.core.text import encoded


@dataclass(frozen=True)
class Table:
    """An open file. Values are read only when they are asked for."""

    blocks: dict[str, Block]
    metadata: dict[str, str]

    @property
    def layout(self) -> dict[str, tuple[Shape, DType]]:
        """Each array's shape and dtype, in the order in which they were saved."""
        return {name: (block.shape, block.dtype) for name, block in self.blocks.items()}

    def read(self, name: str) -> Any:
        """A new NumPy array that is writeable and C-contiguous."""
        if name not in self.blocks:
            raise OpregKeyError(f"there is no array {name!r}{did_you_mean(name, self.blocks)}")
        with at(f"array {name!r:.80}"):
            return self.blocks[name].read()


def check_texts(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    for text in (*arrays, *metadata, *metadata.values()):
        if not isinstance(text, str):
            raise OpregTypeError(f"names and metadata must be strings, not {text!r:.80}")
        encoded(text)
