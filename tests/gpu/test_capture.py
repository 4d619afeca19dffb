"""A step that a CUDA graph replays is the next step, and one that would not be is refused."""

import contextlib
import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nd
import opreg
from opreg.device.context import CPU, activated, array_module
from tests.gpu.scenes import optimizer_names, random


@contextlib.contextmanager
def capturing(gpu):
    """Yields a list, which afterwards holds the graph."""
    graphs = []
    with activated(gpu):
        array_module(gpu).cuda.Device().synchronize()
        with array_module(gpu).cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                yield graphs
            finally:
                graphs.append(stream.end_capture())


def model(ctx, dtype="float32"):
    params = [nd.array(np.linspace(-1, 2, size), ctx, dtype) for size in (5, 1031)]
    for param in params:
        param.grad = nd.ones_like(param)
    return params


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"max_grad_norm": 30, "skip_nonfinite": True}),
        ("NAdam", {"state_dtype": "int8", "skip_nonfinite": True}),
        ("Prodigy", {"d0": 0.01, "skip_nonfinite": True}),
        ("Adagrad", {"lr_decay": 0.5, "skip_nonfinite": True}),
        ("Adam", {"state_dtype": "bfloat16", "skip_nonfinite": True}),
    ],
)
def test_replays_follow_the_rate_the_count_and_the_gradient(name, options, gpu):
    ours, theirs, rate = model(gpu), model(CPU), nd.array([0.125], gpu)
    optimizer = getattr(nd.optim, name)(ours, lr=rate, capturable=True, **options)
    reference = getattr(nd.optim, name)(theirs, lr=0.125, **options)
    optimizer.step()
    reference.step()
    with capturing(gpu) as graphs:
        optimizer.step()
    for step, value in enumerate([0.5, -2, np.inf, 3, 0.25]):
        rate[:] = reference.param_groups[0]["lr"] = 2.0**-step
        for param in ours + theirs:
            param.grad[:] = value
        with activated(gpu):
            graphs[0].launch()
        reference.step()
        if step == 3:  # The optimizer prepares another call, and the graph's must outlive that.
            kept = [param.grad for param in ours]
            ours[0].grad = theirs[0].grad = None
            for each in (optimizer, reference):
                each.step()
            ours[0].grad, theirs[0].grad = kept[0], nd.ones_like(theirs[0])
            gc.collect()
    for found, expected in zip(ours, theirs, strict=True):
        assert_allclose(found.asnumpy(), expected.asnumpy(), rtol=1e-5, atol=1e-6)
    assert [int(optimizer.state[param]["step"]) for param in ours] == [5, 6]
    assert optimizer.skipped_steps == reference.skipped_steps == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in optimizer_names() if name not in ("Muon", "AdamWScheduleFree")]
)
def test_every_optimizer_without_products_is_replayed(name, gpu):
    ends = []
    for ctx, options in [(gpu, {"lr": nd.array([0.125], gpu), "capturable": True}), (CPU, {})]:
        with ctx:
            params = [random(5, 8), random(8, 3)]
        for param in params:
            param.grad = nd.sin(param * 9)
        optimizer = getattr(nd.optim, name)(params, **{"lr": 0.125} | options)
        optimizer.step()
        if options:
            with capturing(gpu) as graphs:
                optimizer.step()
        for _ in range(6):
            with activated(ctx):
                graphs[0].launch() if options else optimizer.step()
        ends.append(np.concatenate([param.asnumpy().ravel() for param in params]))
    assert_allclose(*ends, rtol=1e-4, atol=1e-5)


def test_skipping_waits_once_and_never_if_capturable(gpu, record):
    for capturable in (False, True):
        optimizer = nd.optim.Adam(model(gpu), skip_nonfinite=True, capturable=capturable)
        for _ in range(2):
            record.waits.clear()
            record.launches.clear()
            optimizer.step()
            assert len(record.waits) == 1 - capturable
            assert len(record.launches) <= 5 + 2 * capturable


@pytest.mark.parametrize(
    ("capturable", "warm", "stype", "problem"),
    [
        (False, True, "default", "pass capturable=True"),
        (True, False, "default", "first take a step outside the capture"),
        (True, True, "row_sparse", "needs dense gradients"),
    ],
)
def test_a_capture_that_would_replay_wrongly_is_refused(capturable, warm, stype, problem, gpu):
    params = model(gpu)
    params[0].grad = params[0].grad.tostype(stype)
    optimizer = nd.optim.Adam(params, capturable=capturable)
    if warm:
        optimizer.step()
    with capturing(gpu), pytest.raises(opreg.OpregError, match=problem):
        optimizer.step()
    optimizer.step()
    assert int(optimizer.state[params[1]]["step"]) == 1 + warm


def test_so_is_one_of_matrix_products(gpu):
    weight = nd.ones((4, 3), gpu)
    weight.grad = nd.ones_like(weight)
    optimizer = nd.optim.Muon([weight], capturable=True)
    optimizer.step()
    with capturing(gpu), pytest.raises(opreg.OpregError, match="Muon: .* cannot capture"):
        optimizer.step()


def test_so_is_one_of_numbers_that_the_host_works_out(gpu):
    (weight, _), counter = model(gpu), nd.array([3], dtype="int64")
    updater = opreg.optimizer.get_updater(opreg.optimizer.create("adam"))
    rate = nd.learning_rate(counter, base_lr=1, policy="exp", gamma=0.5, ctx=gpu)
    updater(0, weight.grad, weight)
    with capturing(gpu):
        for arguments in [(0, weight.grad, weight), ([0], [weight.grad], [weight])]:
            with pytest.raises(opreg.OpregError, match="cannot capture .* use nd.optim"):
                updater(*arguments)
        with pytest.raises(opreg.OpregError, match="learning_rate: .* cannot capture"):
            nd.learning_rate(counter, base_lr=1, policy="exp", gamma=0.5, ctx=gpu, out=rate)
    assert updater.optimizer.num_update == 1


def test_a_rate_on_another_device_is_refused(gpu):
    optimizer = nd.optim.Adam(model(gpu), lr=nd.array([0.1]), capturable=True)
    with pytest.raises(opreg.OpregError, match=r"cpu\(0\)"):
        optimizer.step()


@pytest.mark.parametrize("other", [CPU, opreg.gpu(0)], ids=str)
def test_parameters_that_replays_would_leave_out_are_refused(other, gpu):
    if other is gpu:
        pytest.skip("there is only one GPU")
    optimizer = nd.optim.Adam(params := model(gpu) + model(other), capturable=True)
    optimizer.step()
    with capturing(gpu), activated(other), pytest.raises(opreg.OpregError, match="2 of .* is on"):
        optimizer.step()
    assert [int(optimizer.state[param]["step"]) for param in params] == [1] * 4


def test_so_are_lookups_and_reads(gpu):
    with gpu:
        table, ids = nd.Table(9, 2), nd.array([1, 4], dtype="int64")
        weight = nd.ones((9, 2))
    for work in [
        lambda: table.lookup(ids),
        lambda: nd.Embedding(ids, weight, input_dim=9, output_dim=2),
        weight.asnumpy,
    ]:
        with capturing(gpu), pytest.raises(opreg.OpregError, match="cannot capture"):
            work()


@pytest.mark.parametrize("layout", ["transposed", "with gaps"])
def test_under_pytorch_a_strided_gradient_is_refused(layout, cuda):
    import torch

    weight = torch.zeros(3, 4)
    weight.grad = torch.ones(4, 3).T if layout == "transposed" else torch.ones(3, 8)[:, ::2]
    optimizer = opreg.torch_optim.Adam([weight], capturable=True)
    optimizer.step()
    cuda.stream.begin_capture()
    with pytest.raises(opreg.OpregError, match="laid out as their weights"):
        optimizer.step()


def test_and_so_are_a_lookup_and_a_step_on_the_cpu(cuda, monkeypatch):
    import torch

    from nd.torch_bridge import memory

    layer = opreg.torch_nn.Embedding(9, 2)
    monkeypatch.setattr(memory, "context_of", lambda tensor: CPU)
    weight = torch.zeros(3)
    weight.grad = torch.ones(3)
    optimizer = opreg.torch_optim.Adam([weight], capturable=True)
    optimizer.step()
    cuda.stream.begin_capture()
    with pytest.raises(opreg.OpregError, match="look the ids up outside the capture"):
        layer(torch.tensor([1]))
    with pytest.raises(opreg.OpregError, match=r"is on cpu\(0\), and replays run only on gpu"):
        optimizer.step()
