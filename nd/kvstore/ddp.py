"""The store's majority vote, as a communication hook of PyTorch's DistributedDataParallel."""

from nd.distributed.vote import check_voter, vote
from nd.distributed.world import World
from opreg.core.errors import OpregTypeError
from opreg.core.packages import import_extra
from opreg.storage import RowSparse, converted

# Before the modules that need PyTorch, so that its absence is explained.
import_extra("torch", "torch")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed import GradBucket  # type: ignore[attr-defined]  # noqa: E402

from nd.distributed.process_group import GroupWorld, flat_tensor  # noqa: E402
from nd.optim.pytorch.tensors import Tensors  # noqa: E402
from nd.torch_bridge.running import as_pytorch_runs, gpus_of  # noqa: E402

__all__ = ["MajorityVoteState", "majority_vote_hook"]


class MajorityVoteState:
    """What majority_vote_hook keeps between steps.

    Args:
        process_group: The ranks that vote, which are those of the model. By default, all.

    Attributes:
        step: Counts the votes, and decides which way zeros and ties go. Restore it to resume a run
            exactly.
        bytes_sent: The payload that this rank has sent to the others.

    Example:
        >>> state = mx.kv.ddp.MajorityVoteState()
        >>> state.step = 1000  # as it was at the checkpoint
    """

    def __init__(self, process_group: "dist.ProcessGroup | None" = None) -> None:
        self.process_group, self.step, self.bytes_sent = process_group, 0, 0


def majority_vote_hook(
    state: MajorityVoteState, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Gives each gradient the sign that most ranks have, for one bit a value in each direction.

    Register it with `DistributedDataParallel`, which then calls it. Plain SGD on such gradients
    takes signSGD's step.

    Args:
        state: A `MajorityVoteState`.
        bucket: Some of the model's gradients.

    Example:
        >>> from opreg.kv.ddp import MajorityVoteState, majority_vote_hook
        >>> from torch import distributed
        >>> store = distributed.HashStore()  # for a job of one process
        >>> distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        >>> model.register_comm_hook(MajorityVoteState(), majority_vote_hook)
        >>> model(torch.tensor([[5.0, -0.1]])).sum().backward()
        >>> model.module.weight.grad
        tensor([[ 1., -1.]])
        >>> distributed.destroy_process_group()
    """
    if not isinstance(state, MajorityVoteState):
        raise OpregTypeError(f"the state must be a MajorityVoteState, not {type(state).__name__}")
    gradient = bucket.buffer()
    world = GroupWorld(state.process_group, gradient.device)
    on_gpu = gradient.is_cuda
    with as_pytorch_runs(*gpus_of([gradient])):
        signs = _voted(world, gradient, state.step)
    state.step += bucket.is_last()
    state.bytes_sent += world.bytes_sent
    future = torch.futures.Future[torch.Tensor](devices=[gradient.device] if on_gpu else None)
    future.set_result(signs)
    return future


def _voted(world: World, gradient: torch.Tensor, step: int) -> torch.Tensor:
    storage = Tensors().gradient(gradient)
    check_voter("the bucket", storage)
    if gradient.is_sparse:  # A rank's repeats of a row make one ballot.
        storage = converted(storage, storage.spec.but(stype="row_sparse"))
    vote(world, [storage], [step])
    if not isinstance(storage, RowSparse):
        return gradient
    rows = flat_tensor(storage.rows.array, torch.int64)[None]
    values = flat_tensor(storage.values.array, gradient.dtype).reshape(storage.values.spec.shape)
    return torch.sparse_coo_tensor(
        rows, values, gradient.shape, is_coalesced=True, check_invariants=False
    )
