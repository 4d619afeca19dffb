"""The files of one part of a checkpoint, and how other ranks than their writers read them.

"3.weights.5" and "3.optimizer.5", both safetensors, are rank 5's share of the fourth part. What all
ranks hold alike counts as a single share, rank 0's. A table that is keyed or in files has the head
"3.table.5" in place of its weights, and only options in "3.optimizer.5". Its rows and states
outlast one save, so they are in a folder beside the shards.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from nd.distributed.routing import Share
from nd.files import safetensors
from nd.files.binary import Block
from nd.kvstore.ballots import momentum_spec
from nd.kvstore.owners import BLOCK
from nd.kvstore.parallel import DataParallel
from nd.kvstore.tables import ShardedTable
from nd.ndarray import NDArray, storage_of
from nd.optim import checkpoint, saved
from nd.tables.core import TableCore
from nd.tables.states import STATE
from nd.tables.stored import checkpoint as stored
from nd.tables.stored.head import CHECKPOINT, Head, read_head
from nd.update.members import STEP
from opreg.core.annotations import Array
from opreg.core.dtypes import DType
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.device.context import CPU, activated, moved
from opreg.device.memory import allocate, note_writes
from opreg.storage import Spec
from opreg.storage.id_map import spans

Part: TypeAlias = ShardedTable | DataParallel
Layout: TypeAlias = dict[str, tuple[Shape, DType]]
ROWS = "sharded-rows"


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
    if not (isinstance(part, DataParallel) and part._momenta):
        return {}
    return {name: part._momenta.momentum_of(param) for name, param in _params(part).items()}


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


def keyed_table(part: Part) -> TableCore | None:
    return part._keyed if isinstance(part, ShardedTable) else None


@contextlib.contextmanager
def keyed_shard(
    folder: Path, number: int, part: Part, table: TableCore
) -> Iterator[tuple[list[str], Head]]:
    """Writes this rank's files, and gives their names. If the block fails, its new rows go."""
    paths = [_path(folder, number, kind, part._world.rank) for kind in ("optimizer", "table")]
    groups = [
        {**group, "params": group.get("param_names") or [0] * len(group["params"])}
        for group in part.optimizer.param_groups
    ]
    checkpoint.write(paths[0], part.optimizer._method, {"state": {}, "param_groups": groups})
    with stored.written(table, folder.parent / ROWS, paths[1]) as head:
        yield [path.name for path in paths], head


def prepare_keyed_load(folder: Path, number: int, writers: int, part: Part) -> Callable[[], None]:
    """As prepare_load, for what keyed_shard wrote."""
    if not (isinstance(part, ShardedTable) and (table := part._keyed)):
        raise OpregValueError("it was saved from a table that is keyed, or has a path")
    own, optimizer, sources = part._share, part.optimizer, []
    for rank in _writers_of(own, writers):
        writer = Share(rank, writers, own.total)
        head = read_head(_path(folder, number, "table", rank), CHECKPOINT)
        claim = None if writer == own else functools.partial(own.claim, writer)
        if claim and (states := [name for name in head.arrays if name.startswith(STATE)]):
            raise OpregValueError(
                f"{states[0]} has no row for each id, so it needs {writers} ranks"
            )
        sources.append(stored.Source(head, writer.length, claim))
    load_rows = stored.prepare_load(table, folder.parent / ROWS, sources)
    path = _path(folder, number, "optimizer", _writers_of(own, writers)[0])
    with checkpoint.opened(path, optimizer._method) as contents:
        contents["state"] = {}
    saved.match(optimizer._method, optimizer.param_groups, contents, checkpoint.shape_of)

    def load() -> None:
        optimizer._restore(contents, checkpoint.shape_of, checkpoint.read_for)
        load_rows()

    return load


def _writers_of(share: Share, writers: int) -> range:
    """Only these had any of its rows."""
    common = math.gcd(share.size, writers)
    return range(share.rank % common, writers, common)


def prepare_load(folder: Path, number: int, writers: int, part: Part) -> Callable[[], None]:
    """Checks every file that this rank needs, and returns the step that reads them."""
    optimizer = part.optimizer
    if isinstance(part, ShardedTable) and part._share.total is None:
        raise OpregValueError("the table is keyed, but what was saved is not")

    def source(kind: str) -> _Whole:
        if isinstance(part, ShardedTable):
            return _Reshared(folder, number, writers, part, kind)
        return _Whole(folder, number, 0, kind)

    params, weights = _params(part), source("weights")
    weights.check({name: storage_of(param).spec for name, param in params.items()})
    local = part._momenta if isinstance(part, DataParallel) else None
    if not local and _path(folder, number, "momenta", 0).exists():
        raise OpregValueError('its momenta were saved under a vote; give DataParallel by="vote"')
    momenta = _saved_momenta(folder, number, writers, part) if local else {}
    states = source("optimizer")
    with checkpoint.opened(states.first, optimizer._method) as contents:
        pass
    for at, state in enumerate(contents["state"].values()):
        state.update({name: states.block(f"{at}.{name}") for name in state if name != STEP})
    saved.match(optimizer._method, optimizer.param_groups, contents, checkpoint.shape_of)

    def load() -> None:
        for name, param in params.items():
            storage = storage_of(param)
            with activated(storage.spec.ctx):
                storage.buffer()[...] = moved(weights.block(name).read(), storage.spec.ctx)
            note_writes([storage.memory])
        optimizer._restore(contents, checkpoint.shape_of, checkpoint.read_for)
        if local:
            local.restore({param: _mean(blocks) for param, blocks in momenta.items()})

    return load


def _saved_momenta(
    folder: Path, number: int, writers: int, part: Part
) -> dict[NDArray, list[Block]]:
    """For each parameter, the saved momenta from whose mean this rank goes on.

    On as many ranks as saved them, that is its own. On another number the data is dealt out anew,
    so it takes all of them: their mean is the momentum of the joined batch.
    """
    world, params = part._world, _params(part)
    ranks = [world.rank] if writers == world.size else range(writers)
    files = [_Whole(folder, number, rank, "momenta") for rank in ranks]
    for file in files:
        file.check({name: momentum_spec(param) for name, param in params.items()})
    return {param: [file.block(name) for file in files] for name, param in params.items()}


def _mean(blocks: list[Block]) -> Array:
    return functools.reduce(np.add, (block.read() for block in blocks)) / len(blocks)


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

    def check(self, specs: dict[str, Spec]) -> None:
        """The file must hold just these arrays."""
        if odd := specs.keys() ^ self.layout.keys():
            raise OpregValueError(
                f"parameter {min(odd)!r:.80} is not both here and in {self.first.name}"
            )
        for name, spec in specs.items():
            shape, dtype = self.layout[name]
            if (shape, dtype) != (spec.shape, spec.dtype):
                raise OpregValueError(
                    f"parameter {name!r} is {spec}, but was saved as {dtype}{list(shape)}"
                )


class _Reshared(_Whole):
    """This rank's rows of a table's arrays, from the files of the ranks that wrote them."""

    def __init__(
        self, folder: Path, number: int, writers: int, table: ShardedTable, kind: str
    ) -> None:
        self.share, self.paths = table._share, dict[Share, Path]()
        ranks, total = _writers_of(self.share, writers), self.share.total
        super().__init__(folder, number, ranks[0], kind)
        for writer in (Share(rank, writers, total) for rank in ranks):
            path = self.paths[writer] = _path(folder, number, kind, writer.rank)
            if _layout(path) != self._with_rows(writer):
                raise OpregValueError(f"{path.name} is no share of a table of {total} rows")
        self.layout = self._with_rows(self.share)

    def _with_rows(self, share: Share) -> Layout:
        count = share.length or 0
        return {name: ((count, *shape[1:]), dtype) for name, (shape, dtype) in self.layout.items()}

    def block(self, name: str) -> Block:
        return Block(*self.layout[name], functools.partial(self._read, name))

    def _read(self, name: str) -> Any:
        """Reads a block at a time, as one writer's share may be more than this rank can hold."""
        rows = allocate(*self.layout[name], CPU)
        if not rows.size:
            return rows
        step = max(1, BLOCK // math.prod(rows.shape[1:]))
        for writer, path in self.paths.items():
            with safetensors.opened(path) as table:
                for span in spans(writer.length or 0, step):
                    values = table.blocks[name].read(range(span.start, span.stop))
                    own, places = self.share.claim(writer, np.arange(span.start, span.stop))
                    rows[places[own]] = values[own]
        return rows


def _layout(path: Path) -> Layout:
    with safetensors.opened(path) as table:
        return table.layout
