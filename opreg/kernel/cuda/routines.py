"""The kernels around a lookup that no rule traces: they check, mask and group its ids.

Each function here only allocates, and describes its work as a Task. One launch takes all the tasks
of a kind, so many tables cost no more launches than one.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opreg.core.annotations import Array
from opreg.core.dtypes import FLOAT64, INT64, DType, widened
from opreg.device.context import Context, activated, context_of
from opreg.device.gpus import load_cupy
from opreg.device.memory import address_of, allocate
from opreg.kernel.cuda.body import COMPUTED, STORED, converted
from opreg.kernel.cuda.drivers import PRELUDE
from opreg.kernel.cuda.launching import OPTIONS
from opreg.kernel.cuda.tasks import MAX_BLOCKS, NEVER, PARAMETER_BYTES, THREADS, WARP

CHECKED = (np.dtype("int32"), INT64)


@dataclass(frozen=True)
class Routine:
    name: str
    fields: str
    """The fields of its task, of 64 bits each."""
    body: str
    """What is done for each `at` below the task's count. It may see `team`, if it has team_bits."""

    @functools.cached_property
    def words(self) -> int:
        return 3 + self.fields.count(";")

    @property
    def capacity(self) -> int:
        return PARAMETER_BYTES // (8 * self.words)

    @property
    def symbol(self) -> str:
        return f"opreg_{self.name}_kernel"

    @property
    def source(self) -> str:
        bits = "task.team_bits" if "team_bits" in self.fields else "0"
        return f"""{PRELUDE}
struct Task {{ Index first_block; Index blocks; Index count; {self.fields} }};

extern "C" __global__ void __launch_bounds__({THREADS})
{self.symbol}(const Batch<Task, {self.capacity}> batch) {{
  const Task& task = batch.mine();
  const Index thread = (blockIdx.x - task.first_block) * {THREADS} + threadIdx.x;
  const Index size = Index(1) << {bits}, teams = task.blocks * {THREADS} >> {bits};
  const Team team = {{thread & (size - 1), size}};
  for (Index at = thread >> {bits}; at < task.count; at += teams) {{{self.body}  }}
}}
"""


@dataclass(slots=True)
class Task:
    """It keeps its arrays alive until it has been launched."""

    routine: Routine
    ctx: Context
    count: int
    fields: tuple[Array | int | None, ...]
    team_bits: int = 0


def run(tasks: Iterable[Task]) -> None:
    """Queues tasks that do not depend on each other."""
    alike: dict[tuple[Routine, Context], list[Task]] = {}
    for task in tasks:
        if task.count:
            alike.setdefault((task.routine, task.ctx), []).append(task)
    for (routine, ctx), own in alike.items():
        with activated(ctx):
            for start in range(0, len(own), routine.capacity):
                _launch(routine, own[start : start + routine.capacity])


def _launch(routine: Routine, tasks: Sequence[Task]) -> None:
    words, blocks = [], 0
    for task in tasks:
        own = min(-(-(task.count << task.team_bits) // THREADS), MAX_BLOCKS)
        words += [blocks, own, task.count, *map(_word, task.fields)]
        blocks += own
    words += [NEVER, *[0] * (routine.words - 1)] * (routine.capacity - len(tasks))
    packed, kind = struct.pack(f"{len(words)}q", *words), [("words", np.int64, (len(words),))]
    _compiled(routine, load_cupy().RawKernel)((blocks,), (THREADS,), (np.frombuffer(packed, kind),))


def _word(field: Array | int | None) -> int:
    if field is None:
        return 0
    return int(field) if isinstance(field, int | np.integer) else address_of(field)


@functools.cache
def _compiled(routine: Routine, kind: type) -> Array:
    return kind(routine.source, routine.symbol, OPTIONS)


CHECK = Routine(
    "check_ids",
    "const char* given; Index stride; Index* whole; Index limit; bool* verdict; Index kind;",
    """
    const bool narrow = task.kind & 1, bounds = task.kind & 2;
    const auto read = [&](Index place) -> Index {
      if (bounds && place == task.count - 1) return task.limit - 1;
      const char* given = task.given + place * task.stride;
      return narrow ? *(const int*)given : *(const Index*)given;
    };
    const Index value = read(at);
    const bool inside = value >= 0 && value < task.limit;
    if (!inside || (bounds && (at ? value < read(at - 1) : value != 0))) *task.verdict = false;
    task.whole[at] = inside ? value : 0;
""",
)


def checking(flat: Array, limit: int, verdict: Array, *, bounds: bool) -> tuple[Array, Task]:
    """A copy of a vector as int64, which is in [0, limit) even if the verdict is made false.

    Bounds must also start at 0 and never fall, and their copy has limit - 1 appended.
    """
    ctx, count = context_of(flat), len(flat) + bounds
    whole, kind = allocate((count,), INT64, ctx), (flat.dtype != INT64) + 2 * bounds
    return whole, Task(CHECK, ctx, count, (flat, flat.strides[0], whole, limit, verdict, kind))


COUNT = Routine(
    "count_in_bags",
    "const Index* ids; const Index* places; const Index* bounds; Index padding; Index* masked; "
    "Index* sizes; Index team_bits;",
    """
    const Index first = task.bounds[at], last = task.bounds[at + 1];
    double left_out = 0;
    if (task.masked) {
      for (Index member = first + team.member; member < last; member += team.size) {
        const bool pads = task.ids[member] == task.padding;
        task.masked[member] = pads ? -1 : task.places[member];
        left_out += pads;
      }
      left_out = team.reduce<true>(left_out);
    }
    if (team.member == 0) task.sizes[at] = last - first - (Index)left_out;
""",
)


def counting(
    ids: Array, places: Array, bounds: Array, padding: int | None
) -> tuple[Array, Array, Task]:
    """The places, with -1 wherever the id is padding, and how many others each bag has."""
    ctx, bags = context_of(ids), len(bounds) - 1
    sizes = allocate((bags,), INT64, ctx)
    masked = None if padding is None else allocate((len(ids),), INT64, ctx)
    team = 1 if masked is None else max(1, len(ids) // max(bags, 1))
    bits = ((THREADS if team > THREADS else min(team, WARP)) - 1).bit_length()
    task = Task(COUNT, ctx, bags, (ids, places, bounds, padding, masked, sizes, bits), bits)
    return places if masked is None else masked, sizes, task


@functools.cache
def copier(dtype: DType) -> Routine:
    stored, real = STORED[dtype.name], widened(dtype)

    def read(element: str) -> str:
        return f"{COMPUTED[real]}({converted(element, dtype, real)})"

    return Routine(
        "copy_slices",
        f"const char* source; Index row_stride; Index column_stride; {stored}* out; Index width; "
        f"const Index* sizes; const {stored}* factors; const Index* bounds; Index bags;",
        f"""
    const Index slice = at / task.width, column = at % task.width;
    const Index row = task.factors ? group_of(task.bounds, task.bags, slice) : slice;
    const char* place = task.source + row * task.row_stride + column * task.column_stride;
    auto value = {read(f"*(const {stored}*)place")};
    if (task.sizes && task.sizes[row] > 1)
      value = value / {converted("(double)task.sizes[row]", FLOAT64, real)};
    if (task.factors) value = value * {read("task.factors[slice]")};
    task.out[at] = {converted("value", real, dtype)};
""",
    )


def copying(
    source: Array,
    out: Array,
    sizes: Array | None = None,
    factors: Array | None = None,
    bounds: Array | None = None,
) -> Task:
    """Copies a matrix of any strides to a plain one, and divides its rows by any sizes.

    With factors, out has a row for each of those: the row of its bag, times the factor.
    """
    bags = 0 if bounds is None else len(bounds) - 1
    fields = source, *source.strides, out, source.shape[1], sizes, factors, bounds, bags
    return Task(copier(out.dtype), context_of(out), out.size, fields)


KEYS = Routine(
    "key_ids",
    "const Index* ids; const Index* bounds; Index bags; Index* keys; Index limit; Index base; "
    "Index shift; Index first;",
    """
    const Index row = task.ids[at] < 0 ? task.limit : task.ids[at];
    const Index slice = task.bounds ? group_of(task.bounds, task.bags, at) : at;
    task.keys[at] = (task.base + row) << task.shift | (task.first + slice);
""",
)
GROUPS = Routine(
    "group_keys",
    "const Index* keys; Index limit; Index base; Index shift; Index* rows; Index* order; "
    "Index* starts;",
    """
    const Index members = task.count - 1;
    Index start = at;
    if (at < members) {
      const Index key = task.keys[at], row = key >> task.shift;
      const bool leads = at == 0 || task.keys[at - 1] >> task.shift != row;
      task.order[at] = key - (row << task.shift);
      task.rows[at] = leads && row - task.base < task.limit ? row - task.base : -1;
      if (!leads) start = group_of(task.keys, members, ((row + 1) << task.shift) - 1) + 1;
    }
    task.starts[at] = start;
""",
)


class TableIds(NamedTuple):
    """The ids of one or more lookups in a table, whose slices lie end to end."""

    limit: int
    parts: Sequence[tuple[Array, Array | None]]
    """Each one's plain ids, of which negative ones are left out, and any bounds of their bags."""

    @property
    def slices(self) -> list[int]:
        """How many each part has."""
        return [len(ids) if bounds is None else len(bounds) - 1 for ids, bounds in self.parts]


def fit_one_sort(tables: Sequence[TableIds]) -> bool:
    """Whether an int64 has room for a table, a row and a slice."""
    return sum(each.limit + 1 for each in tables).bit_length() + _shift(tables) < 63


def _shift(tables: Sequence[TableIds]) -> int:
    return max(sum(each.slices) for each in tables).bit_length()


def grouped(tables: Sequence[TableIds]) -> list[tuple[Array, Array, Array]]:
    """For each table, the arrays of padded RowGroups. One sort serves them all, and none waits."""
    ctx, shift = context_of(tables[0].parts[0][0]), _shift(tables)
    count = sum(len(ids) for table in tables for ids, _ in table.parts)
    keys = allocate((count,), INT64, ctx)
    rows, order, starts = (allocate((count + len(tables),), INT64, ctx) for _ in range(3))
    keying, grouping, found, base, done = [], [], [], 0, 0
    for number, table in enumerate(tables):
        begin, first = done, 0
        for (ids, bounds), slices in zip(table.parts, table.slices, strict=True):
            fields = ids, bounds, slices, keys[done:], table.limit, base, shift, first
            keying.append(Task(KEYS, ctx, len(ids), fields))
            done, first = done + len(ids), first + slices
        own = rows[begin:done], order[begin:done], starts[begin + number : done + number + 1]
        grouping.append(
            Task(GROUPS, ctx, done - begin + 1, (keys[begin:], table.limit, base, shift, *own))
        )
        found.append(own)
        base += table.limit + 1
    run(keying)
    with activated(ctx):
        keys.sort()
    run(grouping)
    return found


MARK = Routine(
    "mark_rows",
    "int* marks; const Index* rows; Index value;",
    """
    if (task.rows[at] >= 0) task.marks[task.rows[at]] = task.value;
""",
)


def marking(marks: Array, rows: Array, value: int) -> Task:
    """Gives some rows' int32 marks a value. Negative rows are passed over."""
    return Task(MARK, context_of(marks), len(rows), (marks, rows, value))
