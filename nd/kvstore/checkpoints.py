"""Checkpoints that all ranks write together, which are complete or absent.

Each save fills a new folder of shards. Only then does rank 0 replace the manifest that names it,
and only after that does it remove the old shards.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nd.kvstore.parallel import DataParallel
from nd.kvstore.shards import Part, prepare_load, write_shard
from nd.kvstore.tables import ShardedTable
from nd.kvstore.world import World
from opreg.core.errors import OpregOSError, OpregTypeError, OpregValueError, placed
from opreg.core.files import PathLike, naming, reading, replacing, sync
from opreg.core.text import parse_json

FORMAT, VERSION, MANIFEST = "opreg.sharded", 1, "checkpoint.json"
_SHARDS = re.compile(r"shards-[0-9a-f]{12}")


def save_checkpoint(folder: PathLike, parts: Mapping[str, Part], metadata: Any = None) -> None:
    """Saves sharded tables and DataParallel optimizers by name, with their weights and states.

    Every rank calls it, with a folder that they all see. Rank 0's metadata, such as the step
    number, is saved as JSON. If any rank fails or dies, the folder keeps its last checkpoint.
    """
    world = _world_of(parts)
    with world.agreed("save_checkpoint") as facts, naming(folder):
        facts += [f"the part {name!r}" for name in parts]
        try:
            json.dumps(metadata)
        except (TypeError, ValueError) as error:
            raise OpregTypeError(f"metadata must suit JSON: {error}") from None
    shards = Path(folder, world.share(f"shards-{secrets.token_hex(6)}")[0])
    names = _write(world, shards, parts)
    fields = {
        "ranks": world.size,
        "shards": shards.name,
        "parts": list(parts),
        "metadata": metadata,
    }
    with world.agreed("save_checkpoint"):
        if world.rank == 0:
            _commit(shards, names, {"format": FORMAT, "version": VERSION, **fields})


def _write(world: World, shards: Path, parts: Mapping[str, Part]) -> list[str]:
    """Returns the names of all ranks' files. If any rank fails, none of them stays."""
    try:
        with world.agreed("save_checkpoint"):
            with naming(shards):
                shards.mkdir(parents=True, exist_ok=True)
            written = [write_shard(shards, at, part) for at, part in enumerate(parts.values())]
    except Exception:
        shutil.rmtree(shards, ignore_errors=True)
        raise
    return [name for rank in world.share(written) for part in rank for name in part]


def _commit(shards: Path, names: list[str], manifest: dict[str, Any]) -> None:
    with naming(shards):
        if missing := set(names) - set(os.listdir(shards)):
            raise OpregOSError(f"rank 0 cannot see {min(missing)}; the ranks must share the folder")
        sync(shards)
    with replacing(shards.parent / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=1).encode())
    with naming(shards.parent):
        sync(shards.parent)
        for old in shards.parent.iterdir():
            if old != shards and _SHARDS.fullmatch(old.name):
                shutil.rmtree(old, ignore_errors=True)


def load_checkpoint(folder: PathLike, parts: Mapping[str, Part]) -> Any:
    """Restores the named parts, on any number of ranks, and returns the metadata.

    If anything does not fit on any rank, nothing changes on any.
    """
    world = _world_of(parts)
    with world.agreed("load_checkpoint") as facts:
        manifest = _manifest(folder)
        shards, saved, loads = Path(folder, manifest["shards"]), manifest["parts"], []
        facts += [f"the checkpoint {shards.name}", *(f"the part {name!r}" for name in parts)]
        for name, part in parts.items():
            if name not in saved:
                raise OpregValueError(f"{name!r} is not among the saved parts, {saved!r:.200}")
            with placed(f"part {name!r}"):
                loads.append(prepare_load(shards, saved.index(name), manifest["ranks"], part))
    with world.agreed("load_checkpoint"):
        for load in loads:
            load()
    return manifest.get("metadata")


def _manifest(folder: PathLike) -> dict[str, Any]:
    with naming(folder):
        path = Path(folder, MANIFEST)
    with reading(path) as file:
        manifest = parse_json(file.read())
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise OpregValueError("this file was not written by save_checkpoint")
        if (version := manifest.get("version")) != VERSION:
            raise OpregValueError(f"it has version {version!r:.20}, and this opreg reads {VERSION}")
        match manifest:
            case {"ranks": int(ranks), "shards": str(name), "parts": list()}:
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
