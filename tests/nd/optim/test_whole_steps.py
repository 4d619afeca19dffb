"""Interrupts, handlers and other threads see a step whole; and it costs only its own parameters."""

import collections
import itertools
import os
import signal
import subprocess
import sys
import threading
import tracemalloc

import pytest
import torch

import nd
import opreg
from nd.update import parameters
from opreg import torch_optim
from tests.trust.histories.history import interrupted


def on_arrays():
    weight = nd.zeros(1)
    schedule = nd.optim.Schedule("fixed")
    weight.grad, optimizer = nd.ones(1), nd.optim.Adam([weight], lr=1, schedule=schedule)

    def counts():
        group = optimizer.param_groups[0]
        return (
            -round(weight.asscalar()),
            int(optimizer.state[weight]["step"]),
            group["schedule_step"],
        )

    return optimizer, counts


def on_tensors():
    weight = torch.zeros(1)
    weight.grad, optimizer = torch.ones(1), torch_optim.Adam([weight], lr=1)
    return optimizer, lambda: (-round(weight.item()), int(optimizer.state[weight]["step"]))


@pytest.mark.parametrize("make", [on_arrays, on_tensors])
def test_ctrl_c_leaves_a_step_whole_or_absent(make):
    optimizer, counts = make()
    optimizer.step()
    for moment in itertools.count():
        was_interrupted = interrupted(optimizer.step, moment)
        assert len(set(counts())) == 1
        if not was_interrupted:
            break
    assert 20 < counts()[0] <= moment


def test_a_thread_that_saves_sees_whole_steps():
    weights = [nd.zeros(1) for _ in range(2)]
    optimizer, done, seen = nd.optim.SGD(weights, momentum=1.0), threading.Event(), set()
    for weight in weights:
        weight.grad = nd.ones(1)

    def save():
        while not done.is_set():
            states = optimizer.state_dict()["state"].values()
            numbers = {
                n for each in states for n in (each["step"], each["momentum_buffer"].asscalar())
            }
            seen.add(len(numbers))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    (saver := threading.Thread(target=save)).start()
    try:
        for _ in range(500):
            optimizer.step()
    finally:
        done.set(), saver.join(), sys.setswitchinterval(interval)
    assert max(seen) == 1


@pytest.mark.skipif(os.name != "posix", reason="faulthandler cannot be chained here")
def test_a_native_handler_stays_chained():
    program = """
import faulthandler, signal, nd
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
faulthandler.register(signal.SIGTERM, chain=True)
nd.optim.SGD([nd.ones(1)]).step()
signal.raise_signal(signal.SIGTERM)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "handled" in done.stdout and "most recent call first" in done.stderr
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.fixture
def admitted(monkeypatch):
    made, member = [], parameters.Member
    monkeypatch.setattr(parameters, "Member", lambda *a, **k: made.append(1) or member(*a, **k))
    return made


@pytest.mark.parametrize("name", ["AdamW", "Prodigy"])
def test_a_step_on_a_few_of_many_parameters_looks_at_only_those(name, monkeypatch):
    def trained():
        params = [torch.full((2,), 1.0 + at) for at in range(100)]
        optimizer = getattr(torch_optim, name)(params, lr=0.1)
        for step in range(12):
            optimizer.zero_grad()
            for param in params if step == 5 else params[step % 4 * 7 :][:3]:
                param.grad = param.sin()
            optimizer.step()
        return torch.stack(params), optimizer

    found, optimizer = trained()
    assert len(next(reversed(optimizer._engine._kept))) == 3
    monkeypatch.setattr("nd.update.engine.MANY", 1000)
    torch.testing.assert_close(found, trained()[0])


def test_groups_that_take_turns_are_each_prepared_once(admitted):
    params = [torch.ones(2) for _ in range(2)]
    optimizer = torch_optim.AdamW([{"params": [each]} for each in params])
    for group in optimizer.param_groups * 4:
        optimizer.param_groups, group["params"][0].grad = [group], torch.ones(2)
        optimizer.step()
    assert len(admitted) == 2 and [optimizer.state[each]["step"] for each in params] == [4, 4]


def test_unaligned_weights_share_their_temporaries():
    size = 1 << 16
    params = [
        torch.frombuffer(bytearray(4 * size + 1), dtype=torch.float32, offset=1) for _ in range(16)
    ]
    for at, param in enumerate(params):
        param.grad = torch.full((size,), float(at))
    optimizer = torch_optim.SGD(params, lr=1)
    tracemalloc.start()
    optimizer.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4 * size and [-each[-1].item() for each in params] == list(range(16))


def test_a_lazy_layer_may_get_its_shape_after_a_step():
    layer = torch.nn.LazyLinear(1)
    optimizer = torch_optim.AdamW(layer.parameters())
    optimizer.step()
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg"].shape == (1, 3)


def test_a_walk_over_pytorchs_public_subclasses_meets_each_name_once():
    def walk(parent):
        for child in parent.__subclasses__():
            yield from walk(child)
            if "._" not in child.__module__ and child.__module__.startswith(("torch.optim", "nd.")):
                yield child

    names = collections.Counter(each.__name__ for each in set(walk(torch.optim.Optimizer)))
    assert names["AdamW"] == max(names.values()) == 1


def test_prodigys_groups_show_its_estimates():
    prodigyopt, groups = pytest.importorskip("prodigyopt"), []
    for kind in (torch_optim.Prodigy, prodigyopt.Prodigy):
        param = torch.zeros(5)
        optimizer = kind([param], d0=1e-4)
        groups.append(group := optimizer.param_groups[0])
        assert group["d"] == 1e-4
        for _ in range(4):
            param.grad = param - 1
            optimizer.step()
    assert groups[0]["d_hat"] == pytest.approx(groups[1]["d_hat"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"max_grad_norm": 1}), ("LAMB", {}), ("RowWiseAdagrad", {})]
)
def test_fsdp1s_flat_shards_take_only_elementwise_rules(name, options):
    param = torch.ones(4)
    param._fsdp_flattened = True
    with pytest.raises(opreg.OpregError, match="FSDP1 .* use fully_shard"):
        getattr(torch_optim, name)([param], **options)
    optimizer = torch_optim.AdamW([param])
    optimizer.step()
    optimizer.param_groups[0]["skip_nonfinite"] = True
    with pytest.raises(opreg.OpregError, match="FSDP1"):
        optimizer.step()
