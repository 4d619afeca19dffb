"""The drop-in works on any layout, and never through a stale pointer."""

import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from nd.optim import pytorch as optim
from nd.torch_bridge import private
from opreg import OpregError
from tests.nd.optim.fronts import (
    DROP_IN,
    TORCH,
    assert_close,
    everything,
    normal,
    params_of,
    start,
    train,
    weights,
)

SHAPE = (2, 3, 4, 5)
LAYOUTS = {
    "plain": torch.clone,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "strided": lambda x: x.repeat_interleave(2, dim=-1)[..., 1::2],
}
GRADIENT_LAYOUTS = {
    **LAYOUTS,
    "expanded": lambda x: x[:1].expand(SHAPE),
    "negated": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.fixture(params=["guards", "public"], autouse=True)
def comparing(request, monkeypatch):
    """Layouts are compared by a private part of PyTorch, or without it."""
    if request.param == "public":
        monkeypatch.setattr(private, "TensorGuards", None)


def tensor(seed, *shape):
    return torch.tensor(normal(seed, *shape), dtype=torch.float32)


@pytest.mark.parametrize("name", ["Adam", "RowWiseAdagrad"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_give_what_contiguous_ones_do(layout, name):
    param = torch.nn.Parameter(LAYOUTS[layout](tensor(0, *SHAPE)))
    place = param.data_ptr(), param.stride()
    ours = getattr(optim, name)([param], lr=0.1)
    theirs = start(TORCH if name == "Adam" else DROP_IN, name, [SHAPE], lr=0.1)
    for step, arrange in enumerate(2 * [*GRADIENT_LAYOUTS.values()]):
        param.grad = arrange(tensor(step + 1, *SHAPE))
        params_of(theirs)[0].grad = param.grad.resolve_neg().contiguous()
        ours.step()
        theirs.step()
    assert_close(weights(DROP_IN, ours), weights(TORCH, theirs))
    assert (param.data_ptr(), param.stride()) == place


def new_data(model, optimizer):
    model.weight.data = model.weight.data * 2


def transposed_data(model, optimizer):
    model.weight.data = model.weight.data.t()  # the same address and shape


def new_state(model, optimizer):
    optimizer.state[model.weight]["exp_avg"] = torch.ones(4, 4)


def new_state_data(model, optimizer):
    optimizer.state[model.weight]["exp_avg_sq"].data = torch.ones(4, 4)


def shared_memory(model, optimizer):
    model.share_memory()
    optimizer.state[model.weight]["exp_avg"].share_memory_()


def flattened(model, optimizer):
    torch.nn.utils.vector_to_parameters(torch.linspace(0, 1, 20), model.parameters())


def swapped(model, optimizer):
    torch.utils.swap_tensors(model.weight, torch.nn.Parameter(torch.eye(4)))


def other_parameter(model, optimizer):
    optimizer.param_groups[0]["params"][0] = model.weight = torch.nn.Parameter(torch.eye(4))


def widened(model, optimizer):
    model.to(torch.float64)
    if not isinstance(optimizer, optim.Adam):  # PyTorch's converts its states only here.
        reloaded(model, optimizer)


def reloaded(model, optimizer):
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    "replace",
    [
        *(new_data, transposed_data, new_state, new_state_data, shared_memory, flattened),
        *(swapped, other_parameter, widened, reloaded),
    ],
)
def test_replaced_storage_is_followed(replace):
    results = []
    for side in (DROP_IN, TORCH):
        model = torch.nn.Linear(4, 4)
        model.weight.data, model.bias.data = tensor(0, 4, 4), tensor(1, 4)
        optimizer = side.optim.Adam(model.parameters(), lr=0.1)
        train(side, optimizer, range(3))
        replace(model, optimizer)
        results.append(train(side, optimizer, range(3, 6)))
    assert_close(*results)


def test_a_model_that_becomes_16_bit_keeps_float32_states():
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = optim.SGD(model.parameters(), lr=0.001, momentum=0.5)
    train(DROP_IN, optimizer, range(2))
    old, state = model.weight.data, optimizer.state[model.weight]
    model.to(torch.bfloat16)
    before, rounded = old.clone(), model.weight.detach().float()
    train(DROP_IN, optimizer, [2])
    assert torch.equal(old, before)
    assert_close(state["master_weight"], rounded - 0.001 * state["momentum_buffer"])


def test_gradients_are_read_where_they_are_now():
    param, kept = DROP_IN.param([0.0] * 64), []
    optimizer = optim.SGD([param], lr=1)
    for value in (1.0, 2.0, 4.0):
        param.grad = torch.full((64,), value)
        optimizer.step()
        kept.append(param.grad.data.fill_(torch.nan))  # No later gradient can take its address.
        param.grad.data = torch.full((64,), 8 * value)
        optimizer.step()
        kept.append(param.grad.data.fill_(torch.nan))
        optimizer.zero_grad()
        optimizer.step()
    assert param.tolist() == [-63] * 64


@pytest.mark.parametrize("rows", [None, range(5)], ids=["dense", "sparse"])
def test_a_step_keeps_no_gradient_alive(rows):
    optimizer = start(DROP_IN, "Adam", [(5, 3)], max_grad_norm=1)
    DROP_IN.give(param := params_of(optimizer)[0], normal(1, 5, 3), rows)
    optimizer.step()
    gradient = weakref.ref(param.grad)
    memory = StorageWeakRef((param.grad._values() if rows else param.grad).untyped_storage())
    optimizer.zero_grad()
    assert gradient() is None
    assert memory.expired()


@pytest.mark.parametrize("which", ["weight", "gradient", "state"])
def test_freed_storage_is_an_error(which):
    optimizer = start(DROP_IN, "Adam")
    train(DROP_IN, optimizer, range(2))
    other, param = params_of(optimizer)
    param.data = param.data.clone()
    state = optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"].clone()
    param.grad = param.grad.clone()
    optimizer.step()
    before = other.tolist()
    {"weight": param, "gradient": param.grad, "state": state}[which].untyped_storage().resize_(0)
    with pytest.raises(OpregError, match="parameter 1 of group 0: .*has been freed"):
        optimizer.step()
    assert other.tolist() == before


def test_data_of_another_shape_is_an_error():
    optimizer = start(DROP_IN, "Adam", [(6,)])
    train(DROP_IN, optimizer, range(2))
    (param,) = params_of(optimizer)
    param.grad.data = torch.ones(0)
    with pytest.raises(OpregError, match=r"shape \(6,\), but its gradient has \(0,\)"):
        optimizer.step()
    param.data = param.data[:3]
    with pytest.raises(OpregError, match=r"exp_avg has shape \(6,\)"):
        train(DROP_IN, optimizer, [2])


def test_a_gradient_inside_its_parameter_is_read_first():
    results = []
    for sparse in (False, True):
        memory = torch.arange(130.0).reshape(65, 2)
        param = torch.nn.Parameter(memory[1:])
        ids = torch.arange(64)[None]
        rows = torch.sparse_coo_tensor(ids, memory[:-1], (64, 2), check_invariants=True)
        param.grad = rows if sparse else memory[:-1]
        optim.SGD([param], lr=1).step()
        results.append(param.unique().tolist())
    assert results == [[2], [2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_the_gradients_of_lookups(layer, dtype):
    """Every row is looked up, so PyTorch's dense step is the oracle. The sums are exact."""
    ids, start_values = torch.tensor([[0, 2], [2, 1], [2, 2]]), torch.arange(6.0).reshape(3, 2)
    ours = layer.from_pretrained(start_values.to(dtype, copy=True), freeze=False, sparse=True)
    theirs = layer.from_pretrained(start_values, freeze=False)
    optimizers = [
        side.AdamW(m.parameters(), 0.1) for side, m in ((optim, ours), (torch.optim, theirs))
    ]
    for step in range(3):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            ((step - 0.5) * model(ids)).sum().backward()
            optimizer.step()
    assert not ours.weight.grad.is_coalesced()
    found = optimizers[0].state[ours.weight].get("master_weight", ours.weight)
    assert_close(found.detach(), theirs.weight.detach())


@pytest.mark.parametrize("flag", [False, True])
def test_row_ids_are_checked_whatever_the_coalesced_flag_says(flag):
    optimizer = optim.Adagrad([table := DROP_IN.param([[1.0]] * 3)], lr=0.1, eps=0)

    def step(ids):
        parts = torch.tensor([ids]), torch.tensor([[3.0], [4.0]]), (3, 1)
        table.grad = torch.sparse_coo_tensor(*parts, is_coalesced=flag, check_invariants=False)
        optimizer.step()

    step([1, 1])
    step([0, 2])
    assert optimizer.state[table]["sum"].tolist() == [[9], [49], [16]]
    before = everything(DROP_IN, optimizer)
    for ids in ([0, 3], [-1, 0]):
        with pytest.raises(OpregError, match=r"outside \[0, 3\)"):
            step(ids)
    assert everything(DROP_IN, optimizer) == before
