"""With fused=True, GradScaler's verdict stays on the device, as for PyTorch's fused optimizers."""

import copy
import math

import pytest

torch = pytest.importorskip("torch")

from opreg import torch_nn, torch_optim  # noqa: E402

FACTORS = [math.inf, 1, 2, math.nan, 1, 3]


def scaled_run(model, optimizer, batch, *, clips=False):
    scaler = torch.amp.GradScaler(batch.device.type, init_scale=64.0, growth_interval=2)
    for factor in FACTORS:
        optimizer.zero_grad()
        scaler.scale(model(batch).square().mean() * factor).backward()
        if clips:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    return [(each.detach().cpu(), each.grad.cpu()) for each in model.parameters()]


def linear(device):
    torch.manual_seed(0)
    return torch.nn.Linear(5, 3).to(device), torch.randn(4, 5).to(device)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("Adagrad", {"lr_decay": 0.5})],
)
def test_the_steps_are_pytorchs(name, options, clips, device):
    model, batch = linear(device)
    other = copy.deepcopy(model)
    theirs = getattr(torch.optim, name)(other.parameters(), lr=0.1, **options)
    ours = getattr(torch_optim, name)(model.parameters(), lr=0.1, fused=True, **options)
    found = scaled_run(model, ours, batch, clips=clips)
    assert ours._step_supports_amp_scaling
    torch.testing.assert_close(found, scaled_run(other, theirs, batch, clips=clips))
    for optimizer in (ours, theirs):  # And without the scaler, it counts on from there.
        optimizer.step()
    torch.testing.assert_close([*model.parameters()], [*other.parameters()])
    assert ours.state[model.bias]["step"] == 5
    ours._step_supports_amp_scaling = False
    assert not ours._step_supports_amp_scaling


@pytest.mark.parametrize("options", [{"fused": True}, {"capturable": True, "skip_nonfinite": True}])
def test_nothing_waits(options, cuda, record, monkeypatch):
    model, batch = linear("cpu")
    optimizer = torch_optim.AdamW(model.parameters(), **options)
    scaled_run(model, optimizer, batch)
    record.waits.clear()
    for name in ("item", "__bool__", "__float__"):
        monkeypatch.setattr(torch.Tensor, name, lambda _, name=name: pytest.fail(f"{name} waits"))
    scaled_run(model, optimizer, batch)
    assert not record.waits


def test_what_the_host_must_count_is_skipped_by_the_scaler(device):
    model, batch = linear(device)
    table, ids = torch_nn.Embedding(9, 2, device=device), torch.tensor([1, 4], device=device)
    carried = torch_optim.AdamWScheduleFree(model.parameters(), fused=True)
    carried.train()
    for module, optimizer, given in [
        (model, carried, batch),
        (table, torch_optim.AdamW(table.parameters(), fused=True), ids),
    ]:
        assert all(pair[0].isfinite().all() for pair in scaled_run(module, optimizer, given))
        assert optimizer.state[module.weight]["step"] == 4


def test_pytorchs_own_code_heeds_the_verdict_too(device):
    """Only the first step finds that the parameter is listed twice."""
    ends = []
    for library, options in [(torch.optim, {"foreach": False}), (torch_optim, {"fused": True})]:
        model, batch = linear(device)
        with pytest.warns(UserWarning, match="duplicate"):
            optimizer = library.SGD([*model.parameters(), model.bias], lr=0.1, **options)
        ends.append(scaled_run(model, optimizer, batch))
    torch.testing.assert_close(*ends)
