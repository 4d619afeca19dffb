"""Parameters that FSDP2 and tensor parallelism split among processes, as DTensors.

Nothing of torch.distributed.tensor is imported until a program has done so.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import sys
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import torch
from torch import distributed

from nd.torch_bridge.memory import shape_of, shared, tensor_over
from opreg.core.errors import OpregValueError
from opreg.core.inference import Shape
from opreg.runtime.compute import Step
from opreg.runtime.totals import Results
from opreg.storage import Dense, Storage

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

_TENSORS, _ZERO = "torch.distributed.tensor", "torch.distributed.optim.zero_redundancy_optimizer"


def is_split(tensor: object) -> TypeGuard[DTensor]:
    return isinstance(tensor, getattr(sys.modules.get(_TENSORS), "DTensor", ()))


def local(tensor: Any) -> Any:
    """This process's shard of a DTensor, and any other tensor itself."""
    if not is_split(tensor):
        return tensor
    shard = tensor._local_tensor
    return shard.wait() if hasattr(shard, "wait") else shard  # It may still be on its way.


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The processes that some groups span between them, and the device that they talk on."""

    groups: tuple[distributed.ProcessGroup | None, ...]
    device: torch.device

    def combining(self, results: Results) -> Step:
        """Every rank folds all shares in the same order, so all get the very same numbers."""
        parts = [tensor_over(each).view(-1) for _, each in results]
        sizes = [len(part) for part in parts]
        maxima = torch.tensor([name == "tensor_max" for name, _ in results], device=self.device)
        maxima = maxima.repeat_interleave(torch.tensor(sizes, device=self.device))

        def combine() -> None:
            own = torch.cat(parts).to(self.device, torch.float64)
            for group in self.groups:
                shares = own.new_empty(distributed.get_world_size(group), len(own))
                distributed.all_gather(list(shares), own, group)
                own = torch.where(maxima, shares.amax(0), shares.sum(0))
            torch._foreach_copy_(parts, own.to(parts[0].device).split(sizes))  # type: ignore[no-untyped-call]

        return combine


def calling_zero() -> Ranks | None:
    """The ranks of a ZeroRedundancyOptimizer that is making ours. Only the stack shows it."""
    frame = inspect.currentframe() if _ZERO in sys.modules else None
    while frame:
        zero: Any = frame.f_globals.get("__name__") == _ZERO and frame.f_locals.get("self")
        if hasattr(zero, "process_group"):
            return Ranks((zero.process_group,), zero._default_device)
        frame = frame.f_back
    return None


@dataclasses.dataclass(frozen=True)
class Split:
    """How a DTensor lies on its mesh. The engine knows it as a Shard."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: Shape

    @classmethod
    def of(cls, param: Any) -> Self:
        if any(each.is_partial() for each in param.placements):
            raise OpregValueError("it is a DTensor that awaits a reduction; redistribute it")
        return cls(param.device_mesh, tuple(param.placements), shape_of(param))

    def _cuts(self) -> dict[int, int]:
        """For each dimension of the mesh that splits the tensor, the axis along which."""
        placed = enumerate(self.placements)
        return {n: each.dim for n, each in placed if hasattr(each, "dim") and self.mesh.size(n) > 1}

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(self._cuts().values())

    @property
    def number(self) -> int:
        place, sizes = self.mesh.get_coordinate() or (), self.mesh.shape
        return sum(place[n] * math.prod(sizes[:n]) for n in self._cuts())

    @property
    def peers(self) -> Ranks:
        groups = tuple(map(self.mesh.get_group, self._cuts()))
        return Ranks(groups, torch.device(self.mesh.device_type))

    def of_state(self, shape_for: Callable[[Shape], Shape]) -> Self:
        shape = shape_for(self.shape)

        def followed(placement: Any) -> Any:
            """A state is split along the axis that grows with the parameter's, if it has one."""
            axis = getattr(placement, "dim", None)
            grown = shape_for(tuple(size + (at == axis) for at, size in enumerate(self.shape)))
            moved = [at for at, size in enumerate(shape) if grown[at] != size]
            if moved == [axis]:
                return placement
            if not moved:
                return _replicated()
            strided = {n: getattr(placement, n) for n in ["split_factor"] if hasattr(placement, n)}
            return type(placement)(*moved, **strided)

        return type(self)(self.mesh, tuple(map(followed, self.placements)), shape)

    def spread(self, local: torch.Tensor) -> torch.Tensor:
        """Single numbers stay plain tensors, as in PyTorch's optimizers."""
        return self._distributed(local, self.placements) if self.shape else local

    def fitted(self, array: Any) -> Any:
        if not isinstance(array, torch.Tensor) or shape_of(array) != self.shape:
            return array  # Whoever uses it says what is wrong.
        if not is_split(array):
            return self._cut(array) if self.shape else array
        if not self.shape or array.device_mesh != self.mesh:
            return self.fitted(array.full_tensor())
        return alike(array, self.placements)

    def gather(self, local: Storage) -> Storage:
        part = tensor_over(_dense(local))
        # Neither Gloo nor NCCL carries int16.
        carried = torch.float16 if part.dtype == torch.int16 else part.dtype
        sent = part.view(carried).to(self.mesh.device_type).contiguous()
        whole = self._distributed(sent, self.placements).full_tensor()
        return shared(whole.to(part.device).contiguous(), local.spec.dtype)

    def scatter(self, whole: Storage, local: Storage) -> None:
        tensor_over(_dense(local)).copy_(self._cut(tensor_over(_dense(whole)))._local_tensor)

    def _cut(self, whole: torch.Tensor) -> DTensor:
        """Every process has the whole, so this needs no exchange."""
        everywhere = self._distributed(whole, (_replicated(),) * self.mesh.ndim)
        return alike(everywhere, self.placements)

    def _distributed(self, part: torch.Tensor, placements: tuple[Placement, ...]) -> DTensor:
        """DTensor.from_local would move an offloaded shard to the mesh's device."""
        from torch.distributed.tensor import DTensor
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        whole = torch.empty(self.shape[: part.dim()], dtype=part.dtype, device="meta")
        spec = DTensorSpec(
            self.mesh, placements, TensorMeta(whole.shape, whole.stride(), part.dtype)
        )
        return DTensor(part, spec, requires_grad=False)


def in_runs(own: torch.Tensor, total: int, group: distributed.ProcessGroup | None) -> torch.Tensor:
    """The DTensor of so many rows, of which each rank of the group has one run."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard

    mesh = DeviceMesh.from_group(typing.cast(distributed.ProcessGroup, group), own.device.type)
    return Split(mesh, (Shard(0),), (total, *own.shape[1:])).spread(own)


def is_run(tensor: DTensor, rank: int, size: int) -> bool:
    """Whether a DTensor is split so, and holds the run of this rank."""
    mesh, is_by_rows = tensor.device_mesh, all(each.is_shard(0) for each in tensor.placements)
    return is_by_rows and (mesh.shape, tuple(mesh.get_coordinate() or ())) == ((size,), (rank,))


def alike(tensor: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    """The DTensor itself if it is placed so, and otherwise a copy that is."""
    if tensor.placements == placements:
        return tensor
    with torch.no_grad():
        return tensor.redistribute(placements=placements)


def _replicated() -> Placement:
    from torch.distributed.tensor import Replicate

    return Replicate()


def _dense(storage: Storage) -> Dense:
    if not isinstance(storage, Dense):
        raise OpregValueError("a DTensor's gradient must be dense")
    return storage
