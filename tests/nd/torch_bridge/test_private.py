"""Notices when one of PyTorch's private names no longer does what opreg rests on."""

import re
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from nd.torch_bridge import private
from opreg import torch_nn
from tests.paths import ROOT

aten = torch.ops.aten


class Noting(torch.Tensor):
    seen = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen.append("function")
        with private.without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        cls.seen.append("dispatch")
        with private.without_torch_function(), private.without_dispatch():
            return func(*args, **(kwargs or {}))


def test_subclasses_and_the_blocks_that_pass_them_by():
    plain = torch.ones(2)
    noting = private.subclass_of(Noting, plain, False)
    Noting.seen.clear()
    assert noting.add_(1) is noting and plain.tolist() == [2, 2]
    assert Noting.seen == ["function", "dispatch"]
    setattr(noting, private.IS_PARAMETER, True)
    assert isinstance(noting, torch.nn.Parameter)
    wrapper = private.wrapper_of(Noting, (2**20, 2**20), dtype=torch.float16, device=plain.device)
    assert (wrapper.shape, wrapper.dtype) == ((2**20, 2**20), torch.float16)


def test_the_holders_of_a_storage_and_of_a_tensor_are_counted():
    leaf = torch.ones(2, requires_grad=True)
    storage = leaf.untyped_storage()
    handle, alias = private.storage_handle(storage), leaf.detach()
    assert private.tensors_on(handle) == 2
    del alias
    assert private.tensors_on(handle) == 1
    loss = leaf.sum()
    assert not private.is_held_natively(leaf)
    loss = leaf.square()
    assert private.is_held_natively(leaf) and loss.grad_fn


def test_many_tensors_are_scaled_in_one_call():
    tensors = [torch.ones(2), torch.ones(1)]
    private.multiply_each(tensors, torch.tensor(3.0))
    assert [tensor.tolist() for tensor in tensors] == [[3, 3], [3]]


def test_hooks_are_shared():
    source, target, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    source.register_hook(lambda _: seen.append("before"))
    source.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    private.copy_hooks(source, target)
    target.backward()
    assert seen == ["before", "after"]


@pytest.mark.filterwarnings("ignore")
def test_transformations_show():
    seen = []

    def note(x):
        seen.append(private.is_transformed())
        return x + 1

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    note(x), torch.vmap(note)(x), torch.jit.trace(note, x, check_trace=False)
    for block in (forward_ad.dual_level(), Mode()):
        with block:
            note(x)
    assert seen == [False, True, True, True, True]


def test_a_batched_gradient_has_no_storage():
    leaf, seen = torch.ones(2, requires_grad=True), []
    (twice := 2 * leaf).register_hook(lambda grad: seen.append(private.has_storage(grad)))
    torch.autograd.grad(twice, leaf, torch.ones(2), retain_graph=True)
    torch.autograd.grad(twice, leaf, torch.eye(2), is_grads_batched=True)
    assert seen == [True, False]


def test_an_operator_tells_what_it_writes():
    assert private.written_arguments(aten.add_.Tensor) == {0, "self"}
    assert "out" in private.written_arguments(aten.add.out)
    assert not private.written_arguments(aten.view.default)


def test_an_assignment_to_data_is_seen():
    with pytest.raises(RuntimeError, match="cannot be given other memory"):
        torch_nn.Embedding(None, 2).weight.data = torch.zeros(1, 2)


def test_the_guards_notice_another_shape():
    guards = private.TensorGuards(torch.ones(2), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    assert guards.check(torch.zeros(2)) and not guards.check(torch.zeros(3))


def test_hooks_of_modules_and_optimizers_show():
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    assert not private.has_hooks(layer) and not private.is_observed(optimizer)
    layer.register_forward_pre_hook(print), optimizer.register_step_post_hook(print)
    assert private.has_hooks(layer) and private.is_observed(optimizer)


@pytest.mark.filterwarnings("ignore")
def test_the_wrappers_for_many_processes_show(monkeypatch):
    from torch.distributed import fsdp

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed = torch.distributed
    first, second, third = (torch.nn.Linear(1, 1, bias=False) for _ in range(3))
    whole = torch.nn.Sequential(first, torch.nn.Linear(1, 1))
    hooks = torch.nn.modules.module._global_module_registration_hooks
    monkeypatch.setattr(torch.nn.modules.module, "_global_module_registration_hooks", hooks.copy())
    private.leave_out_of_ddp(lambda param, _: param is first.weight)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(whole)
        fsdp.fully_shard(second, mesh=distributed.device_mesh.init_device_mesh("cpu", (1,)))
        flat = fsdp.FullyShardedDataParallel(
            third, device_id=torch.device("cpu"), use_orig_params=True
        )
        assert all(map(private.is_flat_shard, flat.parameters()))
    finally:
        distributed.destroy_process_group()
    assert "0.weight" in wrapped.parameters_to_ignore and not private.is_flat_shard(first.weight)
    assert private.is_sharded_by_fsdp(second) and not private.is_sharded_by_fsdp(first)


def test_no_other_room_imports_a_private_module():
    sources = [path for path in (ROOT / "nd").rglob("*.py") if "torch_bridge" not in path.parts]
    pattern = re.compile(r"\btorch(\.\w+)*(\.| import )_(?!_)")
    assert [path.name for path in sources if pattern.search(path.read_text())] == []
