"""PyTorch's tensors on CUDA. They have no stand-in, so without a device these run on the CPU."""

import contextlib
import copy

import pytest

import nd
import opreg

torch = pytest.importorskip("torch")

from opreg import torch_nn, torch_ops, torch_optim  # noqa: E402


@pytest.fixture
def device():
    if not opreg.num_gpus():
        return torch.device("cpu")
    assert torch.cuda.is_available(), f"PyTorch {torch.__version__} cannot use the GPU"
    return torch.device("cuda", opreg.num_gpus() - 1)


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


@pytest.mark.parametrize("name", ["SGD", "SparseAdam", "Adagrad"])
def test_so_it_does_on_sparse_gradients(name, device):
    torch.manual_seed(0)
    model = torch.nn.EmbeddingBag(50, 40, sparse=True).to(device, torch.float64)
    batches = torch.randint(50, (4, 16, 5)).to(device)
    expected = trained(copy.deepcopy(model), getattr(torch.optim, name), batches)
    with side_stream(device):
        found = trained(model, getattr(torch_optim, name), batches)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("layer", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize(("name", "sparse"), [("SparseAdam", True), ("RMSprop", False)])
def test_a_table_trains_as_pytorchs_layer_does(layer, name, sparse, device):
    torch.manual_seed(0)
    options = {"sparse": sparse, "device": device, "dtype": torch.float64}
    theirs, ours = (getattr(each, layer)(200, 40, **options) for each in (torch.nn, torch_nn))
    ours.load_state_dict(theirs.state_dict())
    batches = torch.randint(200, (6, 8, 5)).to(device)
    expected = trained(theirs, getattr(torch.optim, name), batches)
    with side_stream(device):
        found = trained(ours, getattr(torch_optim, name), batches)
    torch.testing.assert_close(found, expected)


def test_an_op_and_its_gradient(device):
    x = torch.linspace(-2, 2, 1000, device=device, requires_grad=True)
    with side_stream(device):
        ours, theirs = (torch.autograd.grad(f(x).sum(), x) for f in (torch_ops.tanh, torch.tanh))
        torch.testing.assert_close(ours, theirs)


def test_memory_is_shared_both_ways(device):
    tensor = torch.zeros(3, device=device)
    array = nd.from_dlpack(tensor)
    array += 1
    nd.waitall()
    shared = torch.as_tensor(array, device=device) if tensor.is_cuda else torch.from_dlpack(array)
    assert (shared.data_ptr(), tensor.tolist()) == (tensor.data_ptr(), [1, 1, 1])
