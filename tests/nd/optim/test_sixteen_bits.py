"""Training in float16 and bfloat16 neither underflows nor stalls."""

import numpy as np
import pytest

from opreg import OpregError
from opreg.kernel.backends import cpu_backend
from tests.nd.optim.fronts import (
    ARRAYS,
    BFLOAT16,
    EVERY,
    TORCH,
    assert_close,
    everything,
    normal,
    params_of,
    start,
    train,
)

SHORT = ["float16", "bfloat16"]


def steady(front, optimizer, gradient, steps):
    (param,) = params_of(optimizer)
    front.give(param, np.broadcast_to(gradient, param.shape))
    for _ in range(steps):
        optimizer.step()
    return front.read(param)


def test_the_second_moment_does_not_underflow(front):
    optimizer = front.optim.Adam([front.param([1.0, 1.0], "float16")], lr=0.001, eps=1e-8)
    half_a_step = 2.0**-12
    assert steady(front, optimizer, [0, 0.001], 1) == pytest.approx([1, 0.999], abs=half_a_step)
    assert steady(front, optimizer, 0.0, 1) == pytest.approx([1, 0.99833], abs=half_a_step)


def test_master_weights_add_up_small_steps(front):
    optimizer = front.optim.SGD([front.param([1.0], "bfloat16")], lr=0.001)
    assert steady(front, optimizer, 1.0, 100) == np.array(0.9, BFLOAT16).astype(float)


@pytest.mark.parametrize(("dtype", "lr"), [("bfloat16", 1e-3), ("float16", 1e-4)])
def test_stochastic_rounding_adds_them_up_with_no_master(front, dtype, lr):
    param = front.param(np.ones(4096), dtype)
    optimizer = front.optim.SGD([param], lr=lr, stochastic_rounding=True)
    moved = (1 - steady(front, optimizer, 1.0, 100)) / (100 * lr)
    assert moved.mean() == pytest.approx(1, abs=0.015)  # five standard errors
    assert moved.std() < 0.25  # Independent draws give 0.2 at most.
    assert list(optimizer.state[param]) == ["step"]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((n, "bfloat16") for n in EVERY), ("Adam", "float16")]
)
def test_the_master_weight_takes_the_float32_steps(front, name, dtype):
    oracle = TORCH if hasattr(TORCH.optim, name) and name != "SparseAdam" else ARRAYS
    short = front.param(normal(0, 5, 3), dtype)
    wide = oracle.param(front.read(short))
    ours = getattr(front.optim, name)([short], lr=0.003, **EVERY[name])
    theirs = getattr(oracle.optim, name)([wide], lr=0.003, **EVERY[name])
    for step in range(5):
        front.give(short, normal(step + 1, 5, 3))
        oracle.give(wide, front.read(short.grad))
        ours.step()
        theirs.step()
    states = {name: value for name, value in ours.state[short].items() if name != "step"}
    assert {front.dtype(value) for value in states.values() if value.ndim} == {"float32"}
    master = front.read(states["master_weight"])
    assert_close(master, oracle.read(wide))
    assert (front.read(short) == master.astype(dtype).astype(float)).all()


@pytest.mark.parametrize("name", EVERY)
def test_the_lean_options_track_float32_on_average(name):
    """All weights get the same gradients, so that their mean shows any bias."""
    lean = {"stochastic_rounding": True, "state_dtype": "bfloat16"}
    lr, moved = 1 if name == "Adadelta" else 0.002, {}
    for dtype, options in (("float32", {}), ("bfloat16", lean)):
        param = ARRAYS.param(np.ones((256, 64)), dtype)
        optimizer = getattr(ARRAYS.optim, name)([param], lr=lr, **EVERY[name], **options)
        for gradient in [1.0, 0.5, 2.0, -0.25] * 5:
            found = steady(ARRAYS, optimizer, gradient, 1)
        moved[dtype] = 1 - found.mean()
    assert moved["bfloat16"] == pytest.approx(moved["float32"], rel=0.03)
    assert "master_weight" not in optimizer.state[param]


def test_a_bfloat16_average_keeps_decaying(front):
    """Rounded to nearest, 0.999*v would be v for ever."""
    param = front.param(np.ones(4096))
    optimizer = front.optim.Adam([param], state_dtype="bfloat16")
    steady(front, optimizer, 1.0, 1)
    steady(front, optimizer, 0.0, 200)
    squares = optimizer.state[param]["exp_avg_sq"]
    assert front.dtype(squares) == "bfloat16"
    assert front.read(squares).mean() == pytest.approx(0.001 * 0.999**200, rel=0.005)


def test_adam_with_bfloat16_states_is_one_kernel(front, native_calls):
    train(front, start(front, "Adam", [(100,)], state_dtype="bfloat16"), [0])
    ((launch,),) = native_calls
    assert launch.executable.backend == "llvm"
    dtypes = [operand.spec.dtype.name for operand in launch.operands]
    assert dtypes == ["float32", "float32", "bfloat16", "bfloat16", "float32"]


@pytest.mark.parametrize("dtype", SHORT)
def test_the_seed_alone_decides_the_rounding(front, dtype):
    def run(seed):
        optimizer = start(front, "SGD", [(99,)], dtype, stochastic_rounding=True, seed=seed)
        return train(front, optimizer, range(3)).tolist()

    with cpu_backend("numpy"):
        on_numpy = run(1)
    assert run(1) == on_numpy != run(2)


@pytest.mark.parametrize("dtype", SHORT)
def test_every_element_moves_once_at_every_length(front, dtype):
    params = [front.param(np.ones(n), dtype) for n in (1, 7, 8, 15, 16, 17, 33, 65, 70_001)]
    for param in params:
        front.give(param, np.ones(param.shape))
    front.optim.SGD(params, lr=0.25, momentum=0.5).step()
    assert all((front.read(param) == 0.75).all() for param in params)


def test_a_weight_written_from_outside_overrules_its_master(front):
    param = front.param([1.0, 1.0], "bfloat16")
    optimizer = front.optim.SGD([param], lr=0.001)
    steady(front, optimizer, 1.0, 1)
    param.detach()[0] = 4
    steady(front, optimizer, 1.0, 1)
    assert_close(front.read(optimizer.state[param]["master_weight"]), [3.999, 0.998])


def test_float64_has_no_16_bit_states(front):
    optimizer = start(front, "Adam", dtype="float64", state_dtype="bfloat16")
    before = everything(front, optimizer)
    with pytest.raises(OpregError, match="state_dtype .* not float64"):
        train(front, optimizer, [0])
    assert everything(front, optimizer) == before
