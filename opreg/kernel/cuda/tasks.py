"""A launch as the device reads it, and how many threads it gets."""

import struct
import typing
from collections.abc import Sequence

from opreg.kernel.cuda.body import STORED
from opreg.kernel.expression import ROW_REDUCTIONS, Level
from opreg.kernel.program import Kernel, Launch, Reach, tiles_in

if typing.TYPE_CHECKING:
    from opreg.storage import Dense, RowGroups

WARP, THREADS, MAX_BLOCKS = 32, 256, 8192
ACCESS = 16  # bytes in the widest load or store
PARAMETER_BYTES = 4096  # what any driver lets a kernel take by value
_FIRST_FIELDS = ("Index first_block", "Index blocks", "Index count")
FIRST_OPERAND = len(_FIRST_FIELDS)
_WORD = struct.Struct("q")
SHORT = 1024  # members in all groups, up to which one team may sum them all
NEVER = 2**62


class SpanSums(Kernel):
    """Step i sums the members from i * span up to (i + 1) * span, if one group has them all."""


class StaleRowsKernel(Kernel):
    """Brings rows up to date. The last two operands are their marks and the steps' numbers.

    The marks' index serves all the operands before them. The launch's scalars are the number of
    steps so far, the first row if there is no index, and the width and height of the numbers.
    """


class ReplayKernel(StaleRowsKernel):
    """Runs on a row once for each step that it missed. A step's scalars are a row of numbers."""


class PreviewKernel(ReplayKernel):
    """Its operands are copies of the listed rows, and the marks stay as they are."""


class ClosedFormKernel(StaleRowsKernel):
    """Runs on a row once. The row's mark picks the column of numbers that its row loads read."""


def span_of(groups: "RowGroups") -> int:
    """A power of two near the root of the members' number, so that neither sum is long."""
    members = groups.order.spec.size
    return 1 << members.bit_length() // 2 if members > SHORT else NEVER


class TaskLayout:
    """The struct that a kernel takes. Each field is 64 bits, and the scalars come last.

    It holds every number in its exact C type, so none depends on how CuPy would pass it.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        operands = kernel.operands
        sizes = [each.dtype.itemsize for each in operands if each.level is Level.ELEMENT]
        self.lanes = ACCESS // min(sizes, default=ACCESS // 4)
        """Elements that a thread takes at a time."""
        self.exchanges = any(node.name in ROW_REDUCTIONS for node in kernel.nodes) or any(
            operands[number].level is Level.ROW for number, _ in kernel.stores
        )
        """Whether the threads of a row exchange values in the kernel's body."""
        self.cooperates = self.exchanges or type(kernel) in (ReplayKernel, ClosedFormKernel)
        """Whether they do so at all, and so must share a warp or a block."""
        slow = any(not n.level and n.name in ("power", "fmod") for n in kernel.nodes)
        self.turns = 8 if slow else 1
        """Every thread computes the uniform values, so it takes more elements if they cost much."""
        self.grouped = [
            at for at, each in enumerate(operands) if each.reach in (Reach.SUMMED, Reach.IN_TURN)
        ]
        summed = [at for at in self.grouped if operands[at].reach is Reach.SUMMED]
        self.spanned = [] if isinstance(kernel, SpanSums) else summed
        """The operands that come with the sums of their spans."""
        self.scalars = 1 + max((n.value for n in kernel.nodes if n.name == "scalar"), default=-1)
        if isinstance(kernel, StaleRowsKernel):
            self.scalars = 4

        self.fields = list(_FIRST_FIELDS)
        self.fields += [
            f"{STORED[each.dtype.name]}* operand{at}" for at, each in enumerate(operands)
        ]
        if kernel.by_rows:
            self.fields += ["Index width", "Index team_bits", "const Index* listed"]
        self.fields += ["Index depth"] * kernel.in_blocks + ["Index lacking"] * kernel.ragged
        for at in kernel.indexed:
            self.fields += [f"const Index* index{at}", f"Index rows{at}"]
        if self.grouped:
            self.fields += [
                "const Index* order",
                "const Index* starts",
                "Index groups",
                "Index span",
            ]
        self.fields += [f"const {STORED[kernel.real.name]}* spans{at}" for at in self.spanned]
        self._pack = struct.Struct(f"{len(self.fields)}q").pack
        self.fields += [f"double scalar{number}" for number in range(self.scalars)]
        self.size = 8 * len(self.fields)
        self.capacity = PARAMETER_BYTES // self.size
        """How many tasks one launch can take."""
        self.unused = _WORD.pack(NEVER).ljust(self.size, b"\0")
        """Fills a batch: a task whose first block is beyond any grid."""

    def head(self, launch: Launch, first_block: int, spans: Sequence["Dense"]) -> tuple[bytes, int]:
        """The fields before the scalars, and the number of blocks. Keep the arrays alive."""
        words = [storage.address for storage in launch.operands]
        if self.kernel.by_rows:
            team, groups = max(1, -(-launch.width // self.lanes)), launch.groups
            if self.cooperates and team > WARP:
                team = THREADS if 2 * team > THREADS else WARP
            team = min(team, THREADS * MAX_BLOCKS)
            team_bits = (team - 1).bit_length()
            threads = -(-launch.count // launch.depth) << team_bits
            listed = groups.rows.address if groups and groups.padded else 0
            words += [launch.width, team_bits, listed]
            words += [launch.depth] * self.kernel.in_blocks + [launch.lacking] * self.kernel.ragged
            addresses = [index.address for index in launch.indexes]
            if isinstance(self.kernel, StaleRowsKernel) and not addresses:
                addresses = [0]
            for at, address in zip(self.kernel.indexed, addresses, strict=True):
                words += [address, self._rows(launch, at)]
            if self.grouped and groups:
                words += [groups.order.address, groups.starts.address, groups.starts.spec.size - 1]
                words += [span_of(groups), *(each.address for each in spans)]
                words += [0] * (len(self.spanned) - len(spans))
        else:
            threads = -(-launch.count // (self.lanes * self.turns))
        blocks = min(-(-threads // THREADS), MAX_BLOCKS)
        return self._pack(first_block, blocks, launch.count, *words), blocks

    def _rows(self, launch: Launch, number: int) -> int:
        spec = launch.operands[number].spec
        if self.kernel.operands[number].level is not Level.ELEMENT:
            return spec.size
        width = tiles_in(launch.width) if self.kernel.operands[number].per_tile else launch.width
        return spec.size // width if width else spec.shape[0]
