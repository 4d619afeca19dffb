"""Which tables DistributedDataParallel must leave alone, and which it cannot take."""

import functools

import torch
import torch.distributed as dist

from nd.distributed.process_group import GroupWorld
from nd.tables.core import TableCore
from nd.tables.pytorch.watched import table_of
from nd.torch_bridge import private
from opreg.core.errors import OpregValueError


@functools.cache
def watch_ddp() -> None:
    """Called once there is a table that is sharded, keyed or in files."""
    private.leave_out_of_ddp(_is_left_out)


def is_read_only(table: TableCore) -> bool:
    """Every rank can open the whole of such a table, and none changes it."""
    return bool(table.states and table.unwritable)


def _is_left_out(param: torch.Tensor, group: "dist.ProcessGroup") -> bool:
    if not (table := table_of(param)):
        return False
    if not table.sharding:
        if table.index.grows and not is_read_only(table):
            raise OpregValueError(
                "under DistributedDataParallel each rank would give an id of a keyed table another "
                "row; call torch_nn.shard(model) before wrapping the model"
            )
        return is_read_only(table)
    world = table.sharding.world
    own = dist.get_process_group_ranks(world.group) if isinstance(world, GroupWorld) else []
    if own != dist.get_process_group_ranks(group):
        raise OpregValueError(
            f"{table.sharding.name} is spread over other ranks than DistributedDataParallel has, "
            "so its copies would drift apart; give both the same process group"
        )
    return True
