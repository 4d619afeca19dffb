"""Where kernels cannot run, layers and optimizers are PyTorch's."""

import copy

import pytest

import opreg

torch = pytest.importorskip("torch")

from nd.torch_bridge import memory  # noqa: E402
from opreg import torch_nn, torch_optim  # noqa: E402
from tests.gpu import double  # noqa: E402
from tests.gpu.test_pytorch import tables, trained  # noqa: E402


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("layer", ["Embedding", "EmbeddingBag"])
def test_cuda_without_cupy(layer, moved, monkeypatch):
    batches = torch.randint(200, (3, 8, 5))
    theirs, ours = tables(layer, "cpu")
    with double.installed(cupy=None):
        monkeypatch.setattr(memory, "context_of", lambda tensor: opreg.gpu(0))
        if moved:
            ours.weight.data = ours.weight.data.clone()
        else:
            _, ours = tables(layer, "cpu")
        with pytest.warns(UserWarning, match="CUDA needs CuPy"):
            found = trained(ours, torch_optim.AdamW, batches)
        together = torch_nn.EmbeddingDict({"a": ours})({"a": batches[0]}, concat=True)
    torch.testing.assert_close(found, trained(theirs, torch.optim.AdamW, batches))
    torch.testing.assert_close(together, theirs(batches[0]))


def test_a_resume_gives_pytorchs_fused_step_its_count_on_the_device(monkeypatch):
    """The meta device stands for mps: it is not the CPU, and has no kernels of ours."""
    source = torch.nn.Linear(2, 2)
    source(torch.ones(2)).sum().backward()
    (saved := torch.optim.Adam(source.parameters(), fused=True)).step()
    counts = []
    monkeypatch.setattr(torch, "_fused_adam_", lambda *lists, **_: counts.extend(lists[5]))
    for library in (torch.optim, torch_optim):
        model = copy.deepcopy(source).to("meta")
        model(torch.ones(2, device="meta")).sum().backward()
        optimizer = library.Adam(model.parameters(), fused=True)
        optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
        optimizer.step()
    assert [(each.device.type, each.dtype) for each in counts] == [("meta", torch.float32)] * 4
