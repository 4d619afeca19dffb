"""Turns the tables of a model into this rank's shares of them."""

import contextlib
import functools
import itertools
import typing
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from nd.distributed.process_group import GroupWorld
from nd.distributed.routing import own_folder
from nd.distributed.world import LocalWorld, World
from nd.tables.index import WEIGHT
from nd.tables.pytorch.collection import EmbeddingDict
from nd.tables.pytorch.converting import _check_module
from nd.tables.pytorch.ddp import is_read_only, watch_ddp
from nd.tables.pytorch.keyed import KeyedLayer, drawn_seed
from nd.tables.pytorch.sharded import files, saving, uses
from nd.tables.pytorch.sharded.overrides import override, refuse_copy
from nd.tables.pytorch.sharded.share import BUCKETS, Sharding
from nd.tables.pytorch.sharded.steps import expect_sharded_tables
from nd.tables.pytorch.watched import Watched, is_served, make_table, table_of
from nd.tables.stored import opening
from nd.tables.stored.describing import stored_part
from nd.tables.stored.entries import NEW_ROWS, entries_of, put_entries
from nd.torch_bridge import memory, private
from nd.torch_bridge.memory import FLOATS, array_of
from nd.torch_bridge.running import as_pytorch_runs
from opreg.core.errors import OpregRuntimeError, OpregTypeError, OpregValueError, placed
from opreg.device.context import CPU, moved
from opreg.device.launcher import sign_of_others
from opreg.storage.id_map import spans
from opreg.storage.initial import normal_rows
from opreg.storage.keyed import IDS

M = TypeVar("M", bound=nn.Module)
Layer = nn.Embedding | nn.EmbeddingBag
BLOCK = 1 << 20  # elements that are drawn at a time
_worlds = weakref.WeakValueDictionary[int, World]()
"""By the id of its process group, so that all calls of shard() on that have the same."""
_numbers = weakref.WeakKeyDictionary[object, Iterator[int]]()
"""For each group, those of its tables. Its World is freed at different times on the ranks."""


def shard(module: M, process_group: "dist.ProcessGroup | None" = None) -> M:
    """Spreads a model's embedding tables over the ranks, in place, and returns the model.

    Each weight then holds this rank's rows. Wrap the model in `DistributedDataParallel` afterwards,
    and step it with an optimizer of `opreg.torch_optim`. All ranks must make the same lookups and
    steps, each with ids of its own. See docs/distributed.md.

    Args:
        module: Any model. Its tables start as they are on rank 0. One on the meta device is never
            made whole, and its rows start standard normal.
        process_group: The ranks. By default all, or this process alone if there is no group.

    Example:
        >>> layer = mx.torch_nn.shard(torch.nn.Embedding(100_000, 16, device="meta"))
        >>> optimizer = mx.torch_optim.AdamW(layer.parameters())
        >>> layer(torch.tensor([3, 17])).sum().backward()
        >>> optimizer.step()
    """
    _check_module(module)
    world = _world_of(process_group)
    numbers = _numbers.setdefault(getattr(world, "group", world), itertools.count(1))
    expect_sharded_tables()
    watch_ddp()
    with world.guard, private.without_torch_function():
        with world.agreed("shard") as facts:
            tables = _tables_in(module)
            for name, layers in tables.items():
                with placed(name):
                    facts.append(f"{name} as {_checked(world, layers[0])}")
        for name, layers in tables.items():
            label = f"the sharded table {name} (number {next(numbers)})"
            sharding = Sharding(world, label, layers[0].num_embeddings)
            with as_pytorch_runs(memory.context_of(_new_rows(sharding, layers[0].weight, 0))):
                _make_share(sharding, layers[0])
            for layer in layers:
                _override_methods(world, layer)
    for each in module.modules():
        if type(each).forward is EmbeddingDict.forward:
            override(each, forward=functools.partial(uses.look_up_dict, world))
    return module


def _world_of(group: "dist.ProcessGroup | None") -> World:
    if group is None and not (dist.is_available() and dist.is_initialized()):
        if sign := sign_of_others():
            raise OpregRuntimeError(
                f"shard: {sign} says that this is one of several processes; call "
                "torch.distributed.init_process_group() first"
            )
        return _worlds.setdefault(id(None), LocalWorld())
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise OpregTypeError(f"shard: expected a process group with this rank, not {group!r:.80}")
    on_gpu = dist.get_backend(group) == "nccl"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return _worlds.setdefault(id(group), GroupWorld(group, device))


def _tables_in(module: nn.Module) -> dict[str, list[Layer]]:
    """The layers of each weight that is yet to be sharded, by the name of the first."""
    by_weight: dict[int, tuple[str, list[Layer]]] = {}
    for name, layer in module.named_modules():
        if not isinstance(layer, Layer):
            continue
        if (weight := dict(layer.named_parameters(recurse=False)).get(WEIGHT)) is None:
            raise OpregValueError(f"the weight of {name!r} is computed, and not a Parameter")
        if not (table := table_of(weight)) or not (table.sharding or is_read_only(table)):
            by_weight.setdefault(id(weight), (repr(name or WEIGHT), []))[1].append(layer)
    for name, other in module.named_modules():
        for key, param in other.named_parameters(recurse=False):
            if id(param) in by_weight and not (isinstance(other, Layer) and key == WEIGHT):
                raise OpregValueError(
                    f"the weight of {by_weight[id(param)][0]} is also that of {name!r}, which "
                    "needs all its rows; untie them, or shard only the other tables"
                )
    return dict(by_weight.values())


def _checked(world: World, layer: Layer) -> str:
    """Refuses what cannot be sharded, and tells what the ranks must agree on."""
    weight, total = layer.weight, layer.num_embeddings
    usual = type(weight) in (nn.Parameter, Watched) and weight.dtype in FLOATS
    if not (usual and (weight.is_meta or is_served(weight))):
        raise OpregTypeError("its weight must be a plain Parameter of floats, on a device of ours")
    if weakref.getweakrefs(weight) or private.is_held_natively(weight) or weight.grad is not None:
        raise OpregRuntimeError(
            "its weight is in use; shard a model before it is trained, compiled or wrapped"
        )
    if layer.scale_grad_by_freq:
        raise OpregValueError("scale_grad_by_freq would count one rank's ids alone; leave it out")
    table, options = table_of(weight), getattr(layer, "_unmade", None)
    if table and opening.path_of(table):
        raise OpregValueError(
            "each rank needs files of its own; make the layer with device='meta', and shard() "
            "opens them"
        )
    states = table.states if table else None
    if states and states.has_arrays:
        raise OpregValueError("it has an optimizer's states; shard a model before it is trained")
    if (options and options.capacity) or (states and states.rows.capacity):
        raise OpregValueError(
            "with a capacity each rank would evict other ids than one process does; leave it out, "
            "and give the table a path if memory is short"
        )
    if total is None and world.size > BUCKETS:
        raise OpregValueError(f"a keyed table can be spread over {BUCKETS} ranks at most")
    if not (options or total is None) and total != len(weight):
        raise OpregValueError(f"its weight has {len(weight)} rows, and not its num_embeddings")
    if options and options.path is not None:
        own_folder(options.path, world.rank, world.size)
        if Path(options.path, opening.HEAD).exists():
            raise OpregValueError(f"{options.path} has a table that is not sharded")
        if total is not None and not np.diff(Sharding(world, "", total).bounds).all():
            raise OpregValueError(f"{total} rows are too few to give each rank files")
    place = "in files" if options and options.path is not None else "in memory"
    made = "yet to be made" if weight.is_meta else "made"
    return f"{weight.dtype}[{total}, {weight.shape[1]}] {place}, {made}"


def _make_share(sharding: Sharding, layer: Layer) -> None:
    is_drawn = False
    if isinstance(layer, KeyedLayer) and layer._unmade:
        _open(sharding, layer)
    elif sharding.total is None:
        _deal_ids(sharding, typing.cast(KeyedLayer, layer))
    elif is_drawn := layer.weight.is_meta:
        _draw(sharding, layer)
    else:
        _deal_rows(sharding, layer.weight)
    typing.cast(Watched, layer.weight)._table.sharding = sharding
    if is_drawn:
        uses.zero_padding(layer)


def _put(weight: torch.Tensor, rows: torch.Tensor) -> None:
    """Gives the very Parameter other rows, and makes it a new table."""
    new = nn.Parameter(rows, weight.requires_grad)
    own = ("_table", "_views", "_claim", "_role")
    vars(new).update({name: each for name, each in vars(weight).items() if name not in own})
    private.copy_hooks(weight, new)
    torch.utils.swap_tensors(weight, new)  # type: ignore[no-untyped-call]
    make_table(weight)


def _new_rows(sharding: Sharding, weight: torch.Tensor, count: int) -> torch.Tensor:
    device = getattr(sharding.world, "device", "cpu") if weight.is_meta else weight.device
    return torch.empty(count, weight.shape[1], dtype=weight.dtype, device=device)


def _first_seed(world: World) -> int:
    seed: int = world.share(drawn_seed())[0]
    return seed


def _draw(sharding: Sharding, layer: Layer) -> None:
    """The rows are the same on any number of ranks."""
    seed, start, width = _first_seed(sharding.world), sharding.start, layer.weight.shape[1]
    with sharding.world.agreed("shard"):
        rows = _new_rows(sharding, layer.weight, sharding.stop - start)
        for span in spans(len(rows), max(1, BLOCK // max(1, width))):
            ids = np.arange(start + span.start, start + span.stop)
            rows[span] = torch.from_numpy(normal_rows(ids, width, seed))
    _put(layer.weight, rows)


def _from_first(world: World, rows: Any, counts: Any) -> Any:
    """Rank r gets the next counts[r] of rank 0's rows."""
    received = np.zeros(world.size, np.int64)
    received[0] = counts[world.rank]
    is_first = world.rank == 0
    return world.exchange(rows if is_first else rows[:0], counts * is_first, received)


def _deal_rows(sharding: Sharding, weight: torch.Tensor) -> None:
    rows = _new_rows(sharding, weight, sharding.stop - sharding.start)
    own = _from_first(sharding.world, array_of(weight.detach()), np.diff(sharding.bounds))
    array_of(rows)[...] = own
    _put(weight, rows)


def _deal_ids(sharding: Sharding, layer: KeyedLayer) -> None:
    world, table = sharding.world, layer._stored()
    table.settle()
    entries = entries_of(table)
    ids, counts, places = sharding.distinct(entries[IDS])
    rows = moved(table.weight.array[: len(ids)], CPU)[places.argsort()]
    counts, text = world.share([counts.tolist(), entries[NEW_ROWS].tobytes().decode()])[0]
    ids, rows = (_from_first(world, each, np.array(counts)) for each in (ids, rows))
    put_entries(table, rows, {IDS: ids, NEW_ROWS: np.frombuffer(text.encode(), np.uint8)})
    layer._loaded()


def _open(sharding: Sharding, layer: KeyedLayer) -> None:
    """Makes the share of a table that is keyed or in files."""
    world, options = sharding.world, typing.cast(opening.Options, layer._unmade)
    seed = _first_seed(world)
    with contextlib.ExitStack() as on_failure:
        with world.agreed("shard") as facts, placed(sharding.name):
            if options.path is not None:
                options = options._replace(path=own_folder(options.path, world.rank, world.size))
            _put(layer.weight, _new_rows(sharding, layer.weight, 0))
            table = layer._make_table(options, sharding.stop - sharding.start, seed)
            on_failure.callback(opening.close, table)
            states = stored_part(table)
            states.new_rows.first_id = sharding.start
            facts.append(files.progress_of(table))
            facts.append(f"the seed {states.new_rows.seed}")
        on_failure.pop_all()
    if options.path is not None:
        files.flush_only_together(table)


def _override_methods(world: World, layer: Layer) -> None:
    override(
        layer,
        _save_to_state_dict=saving.save_layer,
        _load_from_state_dict=saving.load_layer,
        _fill_padding_idx_with_zero=uses.zero_padding,
        __prepare_scriptable__=refuse_copy,
    )
    if isinstance(layer, KeyedLayer):
        layer._unmade = None
        override(layer, _look_up=functools.partial(uses.look_up_layer, world))
        override(layer, flush=files.flush, close=files.close, save=refuse_copy, load=refuse_copy)
