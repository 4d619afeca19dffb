"""With its count and its numbers in the kernels, an optimizer takes the steps that it did."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nd
import opreg
from opreg.rules import counting
from opreg.rules.recipes import Recipe, declared


def stepped(optimizer, params, steps, seed=0):
    rng = np.random.default_rng(seed)
    for step in range(steps):
        for at, param in enumerate(params):
            param.grad = None if at and step == 1 else nd.array(rng.normal(size=param.shape))
        optimizer.step()
    return np.concatenate([param.asnumpy().ravel() for param in params])


def model():
    return [nd.array(np.linspace(-1, 2, 12).reshape(shape)) for shape in ((3, 4), (4, 3))]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, {})
            for name in declared
            if hasattr(nd.optim, name) and name != "AdamWScheduleFree"
        ),
        ("AdamW", {"state_dtype": "int8", "max_grad_norm": 1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1, "state_dtype": "bfloat16", "seed": 5}),
    ],
)
def test_every_optimizer(name, options):
    ends = []
    for own in ({"lr": 0.125}, {"lr": nd.array([0.125]), "capturable": True}):
        params = model()
        ends.append(stepped(getattr(nd.optim, name)(params, **own, **options), params, 7))
    assert_allclose(*ends, rtol=1e-6, atol=1e-7)


def test_changing_numbers_makes_no_new_op():
    params = model()
    optimizer = nd.optim.AdamW(params, capturable=True)
    stepped(optimizer, params, 1)
    made = counting.counting.cache_info().misses
    for lr, beta in [(0.3, 0.8), (0.2, 0.7)]:
        optimizer.param_groups[0].update(lr=lr, betas=(beta, 0.95))
        stepped(optimizer, params, 1)
    assert counting.counting.cache_info().misses == made


def test_the_count_survives_saving_copying_and_a_change_of_mode(tmp_path):
    params, plain = model(), model()
    optimizer, reference = nd.optim.Adam(params, lr=0.1), nd.optim.Adam(plain, lr=0.1)
    for turn, capturable in enumerate([False, True, True, False]):
        optimizer.param_groups[0]["capturable"] = capturable
        found = stepped(optimizer, params, 2, turn)
        assert_allclose(found, stepped(reference, plain, 2, turn), rtol=1e-6)
        if turn == 1:
            optimizer.save(tmp_path / "saved")
            optimizer.load(tmp_path / "saved")
        optimizer, params = copy.deepcopy((optimizer, params))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"schedule": nd.optim.Schedule("exp", gamma=0.5)}, "a schedule runs on the host"),
        ({"lr": nd.array([0.1, 0.2])}, r"lr: expected one number, not shape \(2,\)"),
    ],
)
def test_rates_that_kernels_cannot_read_are_refused(options, problem):
    params = model()
    with pytest.raises(opreg.OpregError, match=problem):
        stepped(nd.optim.Adam(params, capturable=True, **options), params, 1)


def test_numbers_that_branch_on_the_step_are_refused():
    def halting(lr: float = 0.1) -> Recipe:
        return Recipe("sgd_update", lambda step: {"lr": lr if step < 5 else 0.0})

    with pytest.raises(opreg.OpregError, match="capturable=True .* cannot branch"):
        nd.update.method.Method.of(halting).read({"capturable": True})


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Adadelta"])
def test_the_drop_in_with_a_tensor_rate_and_a_scheduler(name):
    torch = pytest.importorskip("torch")
    ends = []
    for library, capturable in ((opreg.torch_optim, True), (torch.optim, False)):
        param, rate = torch.linspace(-1, 2, 9).requires_grad_(), torch.tensor(0.125)
        optimizer = getattr(library, name)([param], lr=rate, capturable=capturable)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            param.grad = (param.detach() + step).sin()
            optimizer.step()
            scheduler.step()
            if step == 1:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        ends.append((param.detach(), float(optimizer.state[param]["step"])))
    torch.testing.assert_close(*ends)
