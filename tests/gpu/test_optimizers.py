"""Optimizers step alike on the GPU and on the CPU."""

import itertools

import pytest

import nd
import nd.kvstore
import nd.optim
import opreg
from opreg.device.context import CPU
from tests.gpu.scenes import MATRIX, STYPES, optimizer_names, play, random, training


def mxnet_optimizer(name, stype):
    updater = opreg.optimizer.get_updater(opreg.optimizer.create(name))
    weight = random(4, 3)
    for _ in range(2):
        updater(0, nd.array(MATRIX).tostype(stype), weight)
        yield weight
        updater.set_states(updater.get_states())


def optimizer(name, dtype="float32", stypes=STYPES[:1], **options):
    """Two groups, whose gradients move in memory at every step, saved and loaded on the way."""
    params = [random(*shape).astype(dtype) for shape in [(4, 3), (5, 8), (2, 1031), (0, 2)]]
    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.5}]
    optimizer, gradients = training(name, groups, lr=0.1, **options), []
    for step in range(3):
        for param, stype in zip(params, itertools.cycle(stypes)):
            param.grad = (random(*param.shape) * (step - 0.5)).astype(dtype).tostype(stype)
            gradients.append(param.grad)
        optimizer.step()
        yield from params
        if step == 1:
            optimizer.load_state_dict(optimizer.state_dict())
    if hasattr(optimizer, "eval"):
        optimizer.eval()
        yield from params


@pytest.mark.parametrize("stype", STYPES[:2])
@pytest.mark.parametrize("name", ["sgd", "adam", "signum", "adagrad", "ftrl", "lamb"])
def test_mxnet_optimizers(name, stype, gpu):
    play(mxnet_optimizer, gpu, name, stype)


@pytest.mark.parametrize("stype", ["default", pytest.param("row_sparse", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", optimizer_names())
def test_optimizers(name, stype, gpu):
    play(optimizer, gpu, name, "float32", [stype])


@pytest.mark.parametrize("name", optimizer_names())
def test_no_optimizer_waits_for_dense_gradients(name, gpu, record):
    with gpu:
        params = [random(4, 3), random(5, 8), random(2, 1031)]
    stepper = training(name, params)
    for _ in range(2):
        for param in params:
            param.grad = nd.ones_like(param)
        stepper.step()
    assert record.launches
    assert not record.waits


@pytest.mark.parametrize(
    "options",
    [
        {"stypes": STYPES[:2], "max_grad_norm": 0.5, "skip_nonfinite": True},
        {"dtype": "float16", "maximize": True},
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "stochastic_rounding": True, "state_dtype": "bfloat16"},
    ],
)
def test_options_of_optimizers(options, gpu):
    play(lambda: optimizer("Adam", **options), gpu)


def test_an_optimizers_step_takes_few_launches_and_never_waits(gpu, record):
    params = [nd.ones(size, gpu) for size in range(1, 101)]
    optimizer = nd.optim.Adam(params)
    for _ in range(2):
        for param in params:
            param.grad = nd.ones(param.shape, gpu)
        record.launches.clear()
        record.waits.clear()
        optimizer.step()
        assert 0 < len(record.launches) <= 5
        assert not record.waits


def test_a_store_sums_over_devices(gpu):
    def scene():
        store, pulled = nd.kvstore.create("local"), nd.zeros(MATRIX.shape)
        store.init(0, nd.ones(MATRIX.shape))
        store.push(0, [nd.array(MATRIX), nd.array(MATRIX, CPU)])
        store.pull(0, out=pulled)
        yield pulled

    play(scene, gpu)
