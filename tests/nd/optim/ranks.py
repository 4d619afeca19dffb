"""What gloo processes check together. Usage: python -m tests.nd.optim.ranks FOLDER SIZE [CHECK ...]

The oracle is the same optimizer on whole tensors, which other tests hold to PyTorch's numbers.
"""

import copy
import datetime
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from nd.optim import pytorch as optim
from opreg import Rate, Tensor, update_op
from opreg.kernel import tensor_max
from tests.nd.optim.fronts import EVERY, normal

# With 2 or 3 ranks, these give even, uneven and empty shards.
SHAPES = [(7, 5), (1, 6), (6, 4), (5,), (1,), (2, 3, 4)]


@update_op()
def _peak_update(weight: Tensor, grad: Tensor, *, lr: Rate) -> Tensor:
    """All that is compared is negative, so an empty shard must not offer a zero."""
    return weight + lr * grad / tensor_max(-1 - abs(grad))


Peak = optim.from_rule(_peak_update)


def drawn(seed, shape, dtype=torch.float32):
    return torch.tensor(normal(seed, *shape)).to(dtype)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_alike(found, expected, what):
    tolerance = {"rtol": 2e-5, "atol": 2e-6}
    torch.testing.assert_close(whole(found), expected, **tolerance, msg=lambda m: f"{what}: {m}")


def compare(make, mesh, placements, shapes=SHAPES, dtype=torch.float32):
    """Trains whole tensors and DTensors. placements gives those of a tensor with so many axes."""

    def spread(tensor):
        return distribute_tensor(tensor.clone(), mesh, placements(tensor.ndim), src_data_rank=None)

    plain = [torch.nn.Parameter(drawn(at, shape, dtype)) for at, shape in enumerate(shapes)]
    split = [torch.nn.Parameter(spread(each.detach())) for each in plain]
    theirs, ours = make(plain), make(split)
    for step in range(3):
        for at, (one, other) in enumerate(zip(plain, split, strict=True)):
            one.grad = drawn([step, at], one.shape, dtype) + one.detach()
            other.grad = spread(one.grad)
        theirs.step()
        ours.step()
    for optimizer in (theirs, ours) if hasattr(ours, "eval") else ():
        optimizer.eval()
    for one, other in zip(plain, split, strict=True):
        what = f"{type(ours).__name__}, {tuple(one.shape)}, {other.placements}"
        assert_alike(other, one, what)
        assert ours.state[other].keys() == theirs.state[one].keys()
        for name, value in theirs.state[one].items():
            assert_alike(ours.state[other][name], value, f"{what}, {name}")
    if theirs.grad_norm:
        assert abs(ours.grad_norm / theirs.grad_norm - 1) < 1e-6


def makers(**common):
    for name, options in EVERY.items():
        if name == "AdamWScheduleFree" and "capturable" in common:
            continue
        shapes = [shape for shape in SHAPES if name != "Muon" or len(shape) == 2]
        yield (lambda params, n=name, o=options: getattr(optim, n)(params, **o, **common)), shapes
    yield (lambda params: Peak(params, lr=0.1, **common)), SHAPES


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def every_optimizer(folder):
    mesh = line()
    for make, shapes in makers(max_grad_norm=3.0):
        compare(make, mesh, lambda ndim: [Shard(0)], shapes)


def other_placements(folder):
    size = dist.get_world_size()
    meshes = [(line(), lambda ndim: [Shard(ndim - 1)]), (line(), lambda ndim: [Replicate()])]
    if size == 4:
        grid = init_device_mesh("cpu", (2, 2))
        meshes = [
            (grid, lambda ndim: [Replicate(), Shard(0)]),
            (grid, lambda ndim: [Shard(0), Shard(ndim - 1)]),
        ]
    for mesh, placements in meshes:
        for make, shapes in (*makers(), *makers(max_grad_norm=3.0, capturable=True)):
            compare(make, mesh, placements, shapes)
    compare(optim.Adam, line(), lambda ndim: [Shard(0)], dtype=torch.complex64)


def partial_gradients(folder):
    mesh = line()
    param = torch.nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [Replicate()]))
    optimizer = optim.SGD([param], lr=1)
    for _ in range(3):
        param.grad = DTensor.from_local(torch.ones(4), mesh, [Partial()])
        optimizer.step()
    assert whole(param).tolist() == [-3 * dist.get_world_size()] * 4


def skipping(folder):
    """One rank's infinity stops them all."""
    mesh, gradient = line(), torch.ones(6)
    param = torch.nn.Parameter(distribute_tensor(torch.zeros(6), mesh, [Shard(0)]))
    optimizer = optim.SGD([param], lr=1, skip_nonfinite=True)
    for gradient[0] in (1, torch.inf, 1):
        param.grad = distribute_tensor(gradient.clone(), mesh, [Shard(0)])
        optimizer.step()
    assert (whole(param).tolist(), optimizer.skipped_steps) == ([-2] * 6, 1)


def rounding(folder):
    """Shards draw different noise, and replicas the same."""
    mesh, size = line(), dist.get_world_size()
    for placement, kinds in ((Shard(0), size), (Replicate(), 1)):
        for options in ({}, {"state_dtype": "int8"}, {"capturable": True}):
            ones = distribute_tensor(torch.ones(size, 512).bfloat16(), mesh, [placement])
            param = torch.nn.Parameter(ones.clone())
            param.grad = ones
            optimizer = optim.Adam([param], lr=2**-9, stochastic_rounding=True, **options)
            optimizer.step()
            found = [None] * size
            dist.all_gather_object(found, param.to_local()[0].tolist())
            assert len(set(map(tuple, found))) == kinds
            assert abs(whole(param).float().mean() - (1 - 2**-9)) < 2**-11
            assert {value.shape[:1] for value in optimizer.state[param].values()} == {(), (size,)}
    # Muon gathers its 8-bit states. Their noise is not that of one process, so its steps differ.
    plain = torch.zeros(7, 40)
    split = distribute_tensor(plain.clone(), mesh, [Shard(0)])
    optimizers = [optim.Muon([each], state_dtype="int8") for each in (plain, split)]
    for step in range(3):
        plain.grad = drawn(step, plain.shape)
        split.grad = distribute_tensor(plain.grad, mesh, [Shard(0)])
        for optimizer in optimizers:
            optimizer.step()
    assert (whole(split) - plain).norm() < 0.03 * plain.norm()


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))


def train(model, optimizer, steps):
    for step in steps:
        model(drawn(step, (4, 5))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def fsdp_and_checkpoints(folder):
    """A sharded run passes from torch.optim to us, through whole tensors, and back."""
    for name, options in (("AdamW", {}), ("SGD", {"momentum": 0.9}), ("Adafactor", {})):
        plain, model = network(), fully_shard(network(), mesh=line())
        form, full = StateDictOptions(full_state_dict=True), None
        train(plain, getattr(torch.optim, name)(plain.parameters(), 0.05, **options), range(8))
        outer = optim if name == "Adafactor" else torch.optim  # PyTorch's fails on shards.
        for number, side in enumerate((outer, optim, optim, outer)):
            optimizer = getattr(side, name)(model.parameters(), 0.05, **options)
            if number == 2:
                set_optimizer_state_dict(model, optimizer, full, options=form)
            elif number:
                weights = copy.deepcopy(model.state_dict())
                state = get_optimizer_state_dict(model, optimizer)
                dcp.load(state, checkpoint_id=folder / f"{name}{number - 1}")
                set_optimizer_state_dict(model, optimizer, state)
                model.load_state_dict(weights)
            train(model, optimizer, range(2 * number, 2 * number + 2))
            state = get_optimizer_state_dict(model, optimizer)
            dcp.save(state, checkpoint_id=folder / f"{name}{number}")
            full = get_optimizer_state_dict(model, optimizer, options=form)
        for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
            assert_alike(found, expected, name)


def zero_redundancy(folder):
    """Sums span the ranks, also when one has no parameter, or none with a gradient."""
    for name, options in EVERY.items():
        for shapes in ([(7, 5), (1, 6), (6, 4), (2, 2)], [(3, 4)]):
            plain, dealt = ([drawn(1, s).requires_grad_() for s in shapes] for _ in range(2))
            kind, options = getattr(optim, name), {**options, "max_grad_norm": 2.0}
            theirs = kind(plain, skip_nonfinite=True, **options)
            ours = ZeroRedundancyOptimizer(dealt, kind, skip_nonfinite=True, **options)
            for step, scale in enumerate((None, 1, torch.inf, 1, None, 1)):
                for params, optimizer in ((plain, theirs), (dealt, ours)):
                    for at, param in enumerate(params):
                        param.grad = drawn([step, at], param.shape) + param.detach()
                    params[0].grad = scale and scale * params[0].grad
                    optimizer.step()
            assert ours.optim.skipped_steps == 1
            for found, expected in zip(dealt, plain, strict=True):
                assert_alike(found, expected, name)
            ours.consolidate_state_dict()
            if dist.get_rank() == 0:
                assert len(ours.state_dict()["state"]) == len(theirs.state_dict()["state"])


def rank_of(rank, size, folder, checks):
    timeout = datetime.timedelta(seconds=100)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    torch.set_num_threads(1)
    for check in checks:
        globals()[check](folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    folder, size, *checks = sys.argv[1:]
    # Forking spares each rank the imports, which take longer than the checks.
    arguments = int(size), Path(folder), checks
    torch.multiprocessing.start_processes(rank_of, arguments, int(size), start_method="fork")
