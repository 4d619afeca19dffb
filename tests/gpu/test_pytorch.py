"""PyTorch's tensors on CUDA. Without a device, CPU tensors stand for them before the double."""

import contextlib
import copy
import functools

import pytest

import nd
import opreg

torch = pytest.importorskip("torch")

from opreg import torch_nn, torch_ops, torch_optim  # noqa: E402
from tests.gpu.double.pytorch import STREAM  # noqa: E402

REAL = opreg.num_gpus()


def trained(model, make, batches):
    optimizer = make(model.parameters(), lr=0.01)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [param.detach().cpu() for param in model.parameters()]


@contextlib.contextmanager
def side_stream(device):
    """A stream that does not wait for the default one, so work on the wrong one would show."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        yield


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSprop"])
def test_the_drop_in_steps_as_torch_optim_does(name, device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(33, 257), torch.nn.Linear(257, 3))
    model, batches = model.to(device, torch.float64), torch.randn(4, 8, 33).to(device).double()
    expected = trained(copy.deepcopy(model), getattr(torch.optim, name), batches)
    with side_stream(device):
        found = trained(model, getattr(torch_optim, name), batches)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_and_with_reductions_and_matrix_products(name, device):
    """Muon multiplies in bfloat16, so the distances that the weights move are compared."""
    torch.manual_seed(0)
    model, batches = torch.nn.Linear(33, 40, bias=False).to(device), torch.randn(3, 64, 33)
    start = model.weight.detach().cpu().clone()
    (expected,) = trained(copy.deepcopy(model), getattr(torch.optim, name), batches.to(device))
    (found,) = trained(model, getattr(torch_optim, name), batches.to(device))
    assert (found - expected).norm() < (0.05 if name == "Muon" else 1e-4) * (
        expected - start
    ).norm()


@pytest.mark.parametrize("name", ["SGD", "SparseAdam", "Adagrad"])
def test_so_it_does_on_sparse_gradients(name, device):
    torch.manual_seed(0)
    model = torch.nn.EmbeddingBag(50, 40, sparse=True).to(device, torch.float64)
    batches = torch.randint(50, (4, 16, 5)).to(device)
    expected = trained(copy.deepcopy(model), getattr(torch.optim, name), batches)
    with side_stream(device):
        found = trained(model, getattr(torch_optim, name), batches)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({"max_grad_norm": 1}, 0),
        ({"skip_nonfinite": True}, 1),
        ({"skip_nonfinite": True, "capturable": True}, 0),
    ],
)
def test_the_drop_in_queues_on_pytorchs_stream_and_gives_it_back(options, waits, device, record):
    model = torch.nn.Linear(3, 2)
    trained(model, functools.partial(torch_optim.Adam, **options), torch.ones(2, 3))
    assert len(record.waits) == 2 * waits
    assert {launch.stream.ptr for launch in record.launches} == {STREAM}
    assert record.get_current_stream(record.COUNT - 1) is record.Stream.null


def tables(layer, device, **options):
    """PyTorch's layer and ours, with equal weights."""
    torch.manual_seed(0)
    options |= {"device": device, "dtype": torch.float64}
    theirs, ours = (getattr(each, layer)(200, 40, **options) for each in (torch.nn, torch_nn))
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


@pytest.mark.parametrize(
    ("layer", "name", "options"),
    [
        ("Embedding", "SparseAdam", {"sparse": True}),
        ("Embedding", "RMSprop", {"padding_idx": 3}),
        ("Embedding", "AdamW", {"scale_grad_by_freq": True, "max_norm": 5}),
        ("Embedding", "Adadelta", {}),
        ("EmbeddingBag", "SparseAdam", {"sparse": True, "padding_idx": 3}),
        ("EmbeddingBag", "AdamW", {}),
        ("EmbeddingBag", "Adagrad", {"mode": "max"}),
        ("EmbeddingBag", "Rprop", {"mode": "sum"}),
    ],
)
def test_a_table_trains_as_pytorchs_layer_does(layer, name, options, device):
    theirs, ours = tables(layer, device, **options)
    batches = torch.randint(200, (5, 8, 5)).to(device)
    batches[:, ::2, 0] = 3
    expected = trained(theirs, getattr(torch.optim, name), batches)
    with side_stream(device):
        found = trained(ours, getattr(torch_optim, name), batches)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("layer", ["Embedding", "EmbeddingBag"])
def test_and_so_does_a_keyed_table(layer, device):
    torch.manual_seed(0)
    options = {"device": device, "dtype": torch.float64}
    theirs = getattr(torch.nn, layer)(200, 8, **options)
    first, batches = theirs.weight.detach().cpu().numpy().copy(), torch.randint(150, (5, 8, 5))
    ours = getattr(torch_nn, layer)(None, 8, init=lambda ids: first[ids], **options)
    trained(theirs, torch.optim.AdamW, batches.to(device))
    trained(ours, torch_optim.AdamW, batches.to(device))
    seen = batches[0].to(device)
    for layer in (ours, copy.deepcopy(ours)):
        torch.testing.assert_close(layer.eval()(seen), theirs(seen))
        assert not layer(seen + 1000).any()


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_and_a_table_that_is_sharded_over_one_rank(mode, device):
    theirs, ours = tables("EmbeddingBag", device, mode=mode, padding_idx=3)
    batches = torch.randint(20, (4, 8, 5)).to(device)
    expected = trained(theirs, torch.optim.AdamW, batches)
    with side_stream(device):
        found = trained(torch_nn.shard(ours), torch_optim.AdamW, batches)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch_nn.to_torch(ours).weight, theirs.weight)


def test_and_a_keyed_table_that_is_sharded_so(device):
    layers = [torch_nn.Embedding(None, 8, seed=0, device=device) for _ in range(2)]
    batches = torch.randint(50, (4, 8, 5)).to(device)
    for layer in (layers[0], torch_nn.shard(layers[1])):
        optimizer = torch_optim.AdamW(layer.parameters())
        for batch in batches:
            sum(layer(half).square().sum() for half in batch.chunk(2)).backward()
            optimizer.step()
            layer.load_state_dict(layer.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    ids = torch.arange(60).to(device)
    torch.testing.assert_close(layers[1].eval()(ids), layers[0].eval()(ids))


def test_so_it_does_with_weighted_bags_accumulation_and_clipping(device):
    layers, ends = tables("EmbeddingBag", device, mode="sum"), []
    ids, offsets = torch.randint(30, (3, 2, 40)).to(device), torch.tensor([0, 9, 9, 31]).to(device)
    factors = torch.rand(40, dtype=torch.float64).to(device)
    for layer, library in zip(layers, (torch.optim, torch_optim), strict=True):
        optimizer = library.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        for step in ids:
            optimizer.zero_grad()
            for part in step:
                layer(part, offsets, factors).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(layer.parameters(), 1)
            optimizer.step()
        ends.append(layer.weight.detach().cpu())
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize(
    ("layer", "name", "options", "weighted", "launches"),
    [
        ("Embedding", "SparseAdam", {"sparse": True}, False, 7),
        ("EmbeddingBag", "SparseAdam", {"sparse": True}, False, 8),
        ("EmbeddingBag", "SparseAdam", {"sparse": True, "mode": "sum"}, True, 8),
        ("Embedding", "AdamW", {}, False, 11),
        ("EmbeddingBag", "AdamW", {}, False, 12),
        ("EmbeddingBag", "Rprop", {}, False, 13),
    ],
)
def test_a_tables_step_waits_once(layer, name, options, weighted, launches, device, record):
    _, table = tables(layer, device, **options)
    optimizer = getattr(torch_optim, name)(list(table.parameters()))
    factors = {"per_sample_weights": torch.ones(8, 5, dtype=torch.float64)} if weighted else {}
    for batch in torch.randint(200, (3, 8, 5)):
        record.waits.clear()
        record.launches.clear()
        record.calls.clear()
        optimizer.zero_grad()
        table(batch, **factors).sum().backward()
        optimizer.step()
        assert record.waits == ["bool"]
    assert len(record.launches) + len(record.calls) == launches


@pytest.mark.parametrize(
    ("ids", "offsets", "problem"),
    [([5, 200, 7], [0, 1], "id 200 is outside"), ([5, 6, 7], [0, 2, 1], "never fall")],
)
def test_a_bad_bag_is_named_and_renormalises_nothing(ids, offsets, problem, device):
    theirs, ours = tables("EmbeddingBag", device, max_norm=1)
    with pytest.raises(opreg.OpregError, match=problem):
        ours(torch.tensor(ids, device=device), torch.tensor(offsets, device=device))
    assert torch.equal(ours.weight, theirs.weight)


@pytest.mark.skipif(not REAL, reason="PyTorch's graphs need a real GPU")
def test_pytorchs_graph_replays_a_whole_step(device):
    torch.manual_seed(0)
    ours = torch.nn.Linear(33, 257).to(device, torch.float64)
    batches = torch.randn(5, 8, 33).to(device).double()
    expected = trained(copy.deepcopy(ours), torch.optim.AdamW, batches)
    rate, batch = torch.tensor(0.01, dtype=torch.float64, device=device), batches[0].clone()
    optimizer = torch_optim.AdamW(ours.parameters(), lr=rate, capturable=True)

    def step():
        optimizer.zero_grad()
        ours(batch).square().mean().backward()
        optimizer.step()

    with torch.cuda.device(device):
        with side_stream(device):
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
            step()
        for later in batches[1:]:
            batch.copy_(later)
            graph.replay()
    torch.testing.assert_close([param.detach().cpu() for param in ours.parameters()], expected)


def test_an_op_and_its_gradient(device):
    x = torch.linspace(-2, 2, 1000, device=device, requires_grad=True)
    with side_stream(device):
        ours, theirs = (torch.autograd.grad(f(x).sum(), x) for f in (torch_ops.tanh, torch.tanh))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.skipif(not REAL, reason="only a real GPU's tensors say that they are on one")
def test_memory_is_shared_both_ways(device):
    tensor = torch.zeros(3, device=device)
    array = nd.from_dlpack(tensor)
    array += 1
    nd.waitall()
    shared = torch.as_tensor(array, device=device)
    assert (shared.data_ptr(), tensor.tolist()) == (tensor.data_ptr(), [1, 1, 1])
