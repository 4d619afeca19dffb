"""Checkpoints that all ranks write together, which are complete or absent.

Each save fills a new folder of shards. Only then does rank 0 replace the manifest that names it,
and only after that does it remove the old shards, and keyed tables' outdated rows.
"""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nd.distributed.world import World
from nd.kvstore.parallel import DataParallel, progress_of
from nd.kvstore.shards import (
    ROWS,
    Part,
    keyed_shard,
    keyed_table,
    prepare_keyed_load,
    prepare_load,
    write_shard,
)
from nd.kvstore.tables import ShardedTable
from nd.tables.core import TableCore
from nd.tables.stored.checkpoint import check_metadata, note_saved
from nd.tables.stored.saves import files_of, remove_other_rows, taking_turns
from opreg.core.errors import OpregOSError, OpregTypeError, OpregValueError, placed
from opreg.core.files import PathLike, naming, reading, replacing, sync
from opreg.core.text import parse_json
from opreg.storage.changes import Save

FORMAT, MANIFEST = "opreg.sharded", "checkpoint.json"
VERSION = 2  # The first lacks "keyed", and is still read.
_SHARDS = re.compile(r"shards-[0-9a-f]{12}")


def save_checkpoint(folder: PathLike, parts: Mapping[str, Part], metadata: Any = None) -> None:
    """Saves sharded tables and data-parallel optimizers, with their weights and states.

    Every rank calls it. If any rank fails or dies, the folder keeps its last checkpoint. It waits
    for other jobs that are saving to the folder or loading from it.

    Args:
        folder: A folder that all ranks see.
        parts: Each `ShardedTable` and `DataParallel` to save, by name.
        metadata: Anything that JSON can hold, such as the step number. Rank 0's is saved.

    Example:
        >>> optimizer = mx.kv.DataParallel(nd.optim.Adam([nd.ones(2)]))
        >>> mx.kv.save_checkpoint("run", {"dense": optimizer}, {"step": 40})
    """
    world = _world_of(parts)
    with _guarded(parts) as stack:
        with world.agreed("save_checkpoint") as facts, naming(folder):
            for name, part in parts.items():
                facts += [f"the part {name!r}", progress_of(part.optimizer)]
            check_metadata(metadata)
            if world.rank == 0:
                Path(folder).mkdir(parents=True, exist_ok=True)
                stack.enter_context(taking_turns(Path(folder), writes=True))
        shards = Path(folder, world.share(f"shards-{secrets.token_hex(6)}")[0])
        names, saves = _write(world, shards, parts)
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "ranks": world.size,
            "shards": shards.name,
            "parts": list(parts),
            "keyed": [name for name, part in parts.items() if keyed_table(part)],
            "metadata": metadata,
        }
        with world.agreed("save_checkpoint"):
            if world.rank == 0:
                _commit(shards, names, manifest)
        for table, own in saves:
            note_saved(table, own)


@contextlib.contextmanager
def _guarded(parts: Mapping[str, Part]) -> Iterator[contextlib.ExitStack]:
    """No part steps inside the block. Guards are taken in one order, so two saves cannot lock."""
    with contextlib.ExitStack() as stack:
        for guard in sorted({part._world.guard for part in parts.values()}, key=id):
            stack.enter_context(guard)
        yield stack


def _write(
    world: World, shards: Path, parts: Mapping[str, Part]
) -> tuple[list[Path], list[tuple[TableCore, list[Save]]]]:
    """Returns all ranks' files, and this rank's saves of rows. If any rank fails, none stays."""
    names, saves = [], []
    try:
        with contextlib.ExitStack() as stack, world.agreed("save_checkpoint"):
            with naming(shards):
                shards.mkdir(parents=True, exist_ok=True)
            for at, part in enumerate(parts.values()):
                if table := keyed_table(part):
                    own, head = stack.enter_context(keyed_shard(shards, at, part, table))
                    saves.append((table, head.saves))
                    names += [str(p) for each in head.saves for p in files_of(Path(ROWS), each)]
                else:
                    own = write_shard(shards, at, part)
                names += [f"{shards.name}/{name}" for name in own]
    except Exception:
        shutil.rmtree(shards, ignore_errors=True)
        raise
    return [shards.parent / name for rank in world.share(names) for name in rank], saves


def _commit(shards: Path, files: list[Path], manifest: dict[str, Any]) -> None:
    folder = shards.parent
    with naming(shards):
        seen = {path for parent in {each.parent for each in files} for path in parent.iterdir()}
        if missing := set(files) - seen:
            raise OpregOSError(
                f"rank 0 cannot see {min(missing).name}; the ranks must share the folder"
            )
        sync(shards)
    with replacing(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=1).encode())
    with naming(folder):
        sync(folder)
        for old in folder.iterdir():
            if old != shards and _SHARDS.fullmatch(old.name):
                shutil.rmtree(old, ignore_errors=True)
    remove_other_rows(folder / ROWS, {path.name.partition(".")[0] for path in files})


def load_checkpoint(folder: PathLike, parts: Mapping[str, Part]) -> Any:
    """Restores the named parts, on any number of ranks, and returns the metadata.

    If anything does not fit on any rank, nothing changes on any. If reading then fails midway,
    every part refuses to step or save until a load succeeds.

    Args:
        folder: The folder that `save_checkpoint` has written.
        parts: Each `ShardedTable` and `DataParallel` to restore, under the name that it was saved
            by.

    Example:
        >>> parts = {"dense": mx.kv.DataParallel(nd.optim.Adam([nd.ones(2)]))}
        >>> mx.kv.save_checkpoint("run", parts, {"step": 40})
        >>> mx.kv.load_checkpoint("run", parts)
        {'step': 40}
    """
    world = _world_of(parts)
    with _guarded(parts) as stack:
        with world.agreed("load_checkpoint"), naming(folder):
            if world.rank == 0:
                stack.enter_context(taking_turns(Path(folder), writes=False))
        return _load(world, folder, parts)


def _load(world: World, folder: PathLike, parts: Mapping[str, Part]) -> Any:
    with world.agreed("load_checkpoint") as facts:
        manifest = _manifest(folder)
        shards, saved, loads = Path(folder, manifest["shards"]), manifest["parts"], []
        facts += [f"the checkpoint {shards.name}", *(f"the part {name!r}" for name in parts)]
        for name, part in parts.items():
            if name not in saved:
                raise OpregValueError(f"{name!r} is not among the saved parts, {saved!r:.200}")
            prepare = prepare_keyed_load if name in manifest["keyed"] else prepare_load
            with placed(f"part {name!r}"):
                loads.append(prepare(shards, saved.index(name), manifest["ranks"], part))
    try:
        with world.agreed("load_checkpoint"):
            for load in loads:
                load()
    except BaseException:
        for part in parts.values():
            part.optimizer._half_loaded = True
        raise
    return manifest.get("metadata")


def _manifest(folder: PathLike) -> dict[str, Any]:
    with naming(folder):
        path = Path(folder, MANIFEST)
    with reading(path) as file:
        manifest = parse_json(file.read())
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise OpregValueError("this file was not written by save_checkpoint")
        if (version := manifest.get("version")) not in (1, VERSION):
            raise OpregValueError(f"it has version {version!r:.20}, and this opreg reads 1 and 2")
        manifest.setdefault("keyed", [])
        match manifest:
            case {"ranks": int(ranks), "shards": str(name), "parts": list(), "keyed": list()}:
                if ranks > 0 and _SHARDS.fullmatch(name):
                    return manifest
        raise OpregValueError("it lacks its ranks, shards or parts")


def _world_of(parts: Any) -> World:
    named = isinstance(parts, Mapping) and parts and all(isinstance(name, str) for name in parts)
    if not (
        named and all(isinstance(each, ShardedTable | DataParallel) for each in parts.values())
    ):
        raise OpregTypeError("parts must be a dict from names to ShardedTables and DataParallels")
    worlds: list[World] = [part._world for part in parts.values()]
    if len({world.size for world in worlds}) > 1:
        raise OpregValueError("the parts of a checkpoint must all be local, or all on MPI")
    return worlds[0]
