"""Under PyTorch, all work goes to its current stream, and all memory comes from its allocator.

The double's side stream always lags, so work on any other raises. Its fixture fails a test that has
taken memory from CuPy's pool.
"""

import copy

import pytest

from opreg.device.context import activated, array_module

torch = pytest.importorskip("torch")

from opreg import torch_nn, torch_optim  # noqa: E402
from tests.gpu.test_pytorch import side_stream, tables  # noqa: E402


def test_the_double_notices_another_stream_and_another_pool(gpu, cuda, record):
    with activated(gpu), pytest.raises(RuntimeError, match="does not wait for the lagging one"):
        array_module(gpu).ones(3)
    assert record.pooled.pop() == 24


@pytest.mark.parametrize("sparse", [False, True])
def test_accumulating_scaling_and_clipping_lose_no_row(sparse, device):
    layers, ends = tables("Embedding", device, sparse=sparse), []
    batches = torch.randint(200, (3, 2, 12)).to(device)
    for layer, library in zip(layers, (torch.optim, torch_optim), strict=True):
        optimizer = library.SGD(layer.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(device.type, init_scale=8.0)
        with side_stream(device):
            for step in batches:
                optimizer.zero_grad()
                for part in step:
                    scaler.scale(layer(part).square().sum()).backward()
                scaler.unscale_(optimizer)
                if not sparse:
                    torch.nn.utils.clip_grad_norm_(layer.parameters(), 1)
                scaler.step(optimizer)
                scaler.update()
            ends.append((layer.weight.detach().cpu(), layer.weight.grad.to_dense().cpu()))
    torch.testing.assert_close(*ends)


def test_a_keyed_table_grows_and_is_saved_loaded_and_converted(device, tmp_path):
    def made():
        layer = torch_nn.Embedding(None, 4, seed=1, device=device)
        return layer, torch_optim.AdamW(layer.parameters(), lr=0.1)

    def step(layer, optimizer, ids):
        optimizer.zero_grad()
        layer(ids).square().sum().backward()
        optimizer.step()

    ids = torch.arange(40, device=device) * 10**9
    with side_stream(device):
        first, from_folder, from_dicts = made(), made(), made()
        for stop in (3, 9, 20):
            step(*first, ids[stop // 2 : stop])
        first[0].save(tmp_path)
        from_folder[0].load(tmp_path)
        for source, target in zip(first, from_dicts, strict=True):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
        for pair in (first, from_folder, from_dicts):
            step(*pair, ids[5:])
        rows = first[0].eval()(ids)
        for other in (from_folder[0], from_dicts[0], torch_nn.to_torch(first[0])):
            torch.testing.assert_close(other.eval()(ids), rows)
        torch.testing.assert_close(first[0].double()(ids), rows.double())


def test_rows_that_are_behind_are_read_and_differentiated_twice(device):
    layers, found = tables("Embedding", device), []
    ids = torch.randint(200, (4, 12)).to(device)
    for layer, library in zip(layers, (torch.optim, torch_optim), strict=True):
        optimizer = library.AdamW(layer.parameters(), lr=0.1)
        with side_stream(device):
            for batch in ids:
                optimizer.zero_grad()
                layer(batch).square().sum().backward()
                optimizer.step()
            weight = layer.weight
            (slope,) = torch.autograd.grad(layer(ids[0]).pow(3).sum(), weight, create_graph=True)
            with torch.no_grad():
                reads = layer(ids[1]), weight[3].clone(), weight.index_select(0, ids[2])
            found.append((slope.detach(), *reads, optimizer.state[weight]["exp_avg"].clone()))
    torch.testing.assert_close(*found)
