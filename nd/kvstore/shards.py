"""The files of one part of a checkpoint, and how other ranks than their writers read them.

"3.weights.5" and "3.optimizer.5", both safetensors, are rank 5's share of the fourth part. What all
ranks hold alike counts as a single share, rank 0's.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nd.files import safetensors
from nd.files.binary import Block
from nd.kvstore.parallel import DataParallel
from nd.kvstore.tables import BLOCK, ShardedTable
from nd.ndarray import NDArray, storage_of
from nd.optim import checkpoint, saved
from nd.optim.members import STEP
from opreg.core.dtypes import DType
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, activated, moved
from opreg.device.memory import allocate, note_writes

Part: TypeAlias = ShardedTable | DataParallel
Layout: TypeAlias = dict[str, tuple[Shape, DType]]


def _path(folder: Path, number: int, kind: str, rank: int) -> Path:
    return folder / f"{number}.{kind}.{rank}.safetensors"


def _params(part: Part) -> dict[str, NDArray]:
    """By name, or else by position."""
    groups = part.optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    names = [name for group in groups for name in group.get("param_names", ())]
    return dict(zip(names or map(str, range(len(params))), params, strict=True))


def _momenta(part: Part) -> dict[str, NDArray]:
    """What a rank has to itself, though the weights are the same on all."""
    if not (isinstance(part, DataParallel) and part._has_own_momenta):
        return {}
    return {name: part._momentum_of(param) for name, param in _params(part).items()}


def write_shard(folder: Path, number: int, part: Part) -> list[str]:
    """Writes this rank's files, and returns their names."""
    rank, written = part._world.rank, []
    holds = rank == 0 or isinstance(part, ShardedTable)
    for kind, arrays in (("weights", _params(part) if holds else {}), ("momenta", _momenta(part))):
        if arrays:
            written.append(_path(folder, number, kind, rank))
            host = {name: moved(storage_of(each).buffer(), CPU) for name, each in arrays.items()}
            safetensors.write(written[-1], host, {})
    if holds:
        written.append(_path(folder, number, "optimizer", rank))
        part.optimizer.save(written[-1])
    return [path.name for path in written]


def prepare_load(folder: Path, number: int, writers: int, part: Part) -> Callable[[], None]:
    """Checks every file that this rank needs, and returns the step that reads them."""
    world, optimizer = part._world, part.optimizer

    def source(kind: str) -> _Whole:
        if isinstance(part, ShardedTable):
            return _Reshared(folder, number, writers, part, kind)
        return _Whole(folder, number, 0, kind)

    copies = source("weights").paired(_params(part))
    # Among other ranks, and so other data, a rank's momentum means nothing: it starts afresh.
    if (momenta := _momenta(part)) and writers == world.size:
        copies += _Whole(folder, number, world.rank, "momenta").paired(momenta)
    states = source("optimizer")
    with checkpoint.opened(states.first, optimizer._method) as contents:
        pass
    for at, state in enumerate(contents["state"].values()):
        state.update({name: states.block(f"{at}.{name}") for name in state if name != STEP})
    saved.match(optimizer._method, optimizer.param_groups, contents, checkpoint.shape_of)

    def load() -> None:
        for momentum in momenta.values():
            momentum[...] = 0
        for target, block in copies:
            storage = storage_of(target)
            with activated(storage.spec.ctx):
                storage.buffer()[...] = moved(block.read(), storage.spec.ctx)
            note_writes([storage.memory])
        optimizer._restore(contents, checkpoint.shape_of, checkpoint.read_for)

    return load


class _Whole:
    """The arrays of one file."""

    def __init__(self, folder: Path, number: int, rank: int, kind: str) -> None:
        self.first = _path(folder, number, kind, rank)
        self.layout = _layout(self.first)

    def block(self, name: str) -> Block:
        def read() -> Any:
            with safetensors.opened(self.first) as table:
                return table.read(name)

        return Block(*self.layout[name], read)

    def paired(self, targets: dict[str, NDArray]) -> list[tuple[NDArray, Block]]:
        """Each array with the saved one of its name, which must be like it."""
        for name in sorted(targets.keys() ^ self.layout.keys()):
            raise OpregValueError(
                f"parameter {name!r:.80} is not both here and in {self.first.name}"
            )
        pairs = [(target, self.block(name)) for name, target in targets.items()]
        for name, (target, block) in zip(targets, pairs, strict=True):
            spec = storage_of(target).spec
            if (block.shape, block.dtype) != (spec.shape, spec.dtype):
                found = f"{block.dtype}{list(block.shape)}"
                raise OpregValueError(f"parameter {name!r} is {spec}, but was saved as {found}")
        return pairs


class _Reshared(_Whole):
    """This rank's rows of a table's arrays, from the files of the ranks that wrote them."""

    def __init__(
        self, folder: Path, number: int, writers: int, table: ShardedTable, kind: str
    ) -> None:
        rank, size, self.total = table._world.rank, table._world.size, table.shape[0]
        self.rank, self.size, self.writers, self.paths = rank, size, writers, {}
        # Only these writers had any of this rank's rows.
        common = math.gcd(size, writers)
        super().__init__(folder, number, rank % common, kind)
        for writer in range(rank % common, writers, common):
            self.paths[writer] = _path(folder, number, kind, writer)
            found, count = _layout(self.paths[writer]), len(range(writer, self.total, writers))
            if found != self._with_rows(count):
                raise OpregValueError(
                    f"{self.paths[writer].name} is no share of a table of {self.total} rows"
                )
        self.layout = self._with_rows(len(range(rank, self.total, size)))

    def _with_rows(self, count: int) -> Layout:
        return {name: ((count, *shape[1:]), dtype) for name, (shape, dtype) in self.layout.items()}

    def block(self, name: str) -> Block:
        return Block(*self.layout[name], functools.partial(self._read, name))

    def _read(self, name: str) -> Any:
        """Reads a block at a time, as one writer's share may be more than this rank can hold."""
        rows = allocate(*self.layout[name], CPU)
        step = max(1, BLOCK // max(1, math.prod(rows.shape[1:])))
        for writer, path in self.paths.items() if rows.size else ():
            count = len(range(writer, self.total, self.writers))
            with safetensors.opened(path) as table:
                for start in range(0, count, step):
                    stop = min(start + step, count)
                    values = table.blocks[name].read(range(start, stop))
                    places, owners = np.divmod(
                        np.arange(start, stop) * self.writers + writer, self.size
                    )
                    rows[places[owners == self.rank]] = values[owners == self.rank]
        return rows


def _layout(path: Path) -> Layout:
    with safetensors.opened(path) as table:
        return table.layout
