"""Arrays in awkward layouts, each inside an allocation whose other bytes must never change."""

import numpy as np

GUARD, MARGIN = 0xA5, 256
WRITABLE = ["plain", "reversed", "stepped", "transposed", "unaligned", "swapped"]
UNWRITABLE = ["read-only", "broadcast"]


class Guarded:
    """`array` has the given values, except that "broadcast" repeats the first row."""

    def __init__(self, values, layout="plain"):
        swap = layout == "swapped" and values.dtype.kind in "fi"
        dtype = values.dtype.newbyteorder() if swap else values.dtype
        self._layout, self._shape, self._dtype = layout, values.shape, dtype
        self._memory = np.full(2 * values.nbytes + 2 * MARGIN, GUARD, np.uint8)
        self.array = self._laid_over(self._memory)
        self.array[...] = values
        if layout == "broadcast" and values.ndim and values.size:
            self.array = np.broadcast_to(self.array[:1], values.shape)
        self.array.flags.writeable = layout in WRITABLE
        self._before = self._memory.copy()

    def _laid_over(self, memory):
        shape, layout = self._shape, self._layout

        def block(*sizes):
            return np.ndarray(sizes, self._dtype, memory, MARGIN + (layout == "unaligned"))

        if layout == "reversed" and shape:
            return block(*shape)[::-1]
        if layout == "stepped":
            return block(*shape, 2)[..., 0]
        return block(*shape[::-1]).T if layout == "transposed" else block(*shape)

    def is_unchanged(self):
        return np.array_equal(self._memory, self._before)

    def guards_are_intact(self):
        """Whether no byte has changed before, after or between the elements."""
        restored = self._memory.copy()
        raw = f"u{self._dtype.itemsize}"
        self._laid_over(restored).view(raw)[...] = self._laid_over(self._before).view(raw)
        return np.array_equal(restored, self._before)
