"""What torch.optim accepts, the drop-in accepts: names, inputs, states and checkpoints."""

import collections
import copy
import importlib
import io
import pkgutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as checkpoints

from nd.optim import pytorch as optim
from opreg import OpregError
from tests.nd.optim.fronts import (
    DROP_IN,
    EVERY,
    TORCH,
    assert_close,
    normal,
    params_of,
    start,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse invariant", "ignore:torch.distributed is", "ignore:Detected an existing"
)
SHARED = [name for name in EVERY if hasattr(torch.optim, name)]


def alike(program):
    """Runs it on both sides."""
    assert_close(program(DROP_IN), program(TORCH))


def test_every_name_and_submodule_is_there():
    for name in torch.optim.__all__:
        ours, theirs = getattr(optim, name), getattr(torch.optim, name)
        assert issubclass(ours, theirs) and ours is not theirs if name in EVERY else ours is theirs
    for _, name, _ in pkgutil.iter_modules(torch.optim.__path__):
        if not name.startswith("_"):
            ours, theirs = (
                importlib.import_module(f"{p}.{name}") for p in ("opreg.torch_optim", "torch.optim")
            )
            for each in theirs.__all__:
                assert getattr(ours, each) is getattr(optim if each in EVERY else theirs, each)
    assert issubclass(optim.AdamW, optim.Adam)


def test_a_subclass_overrides_as_in_pytorch():
    def program(side):
        class Halving(side.optim.AdamW):
            def __init__(self, params, share):
                super().__init__(params, lr=0.1)
                self.share = share

            def step(self, closure=None):
                self.param_groups[0]["lr"] *= self.share
                return super().step(closure)

        optimizer = Halving([side.param(normal(0, 3))], 0.5)
        return train(side, optimizer, range(3))

    alike(program)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Adam", (), {"betas": collections.UserList([0.5, 0.75])}),
        ("Adamax", (), {"betas": collections.deque([0.5, 0.75])}),
        ("NAdam", (), {"betas": np.array([0.5, 0.75])}),
        ("Adam", (), {"betas": torch.tensor([0.5, 0.75]), "amsgrad": None}),
        ("Rprop", (), {"etas": collections.UserList([0.4, 1.5])}),
        ("SGD", (0.1, 1.05, -0.5), {}),
        ("RMSprop", (0.1, 0.9, 1e-8, 0, 1.5, False, False, None, True), {}),
        ("Adagrad", (0.1, 0, 0, 0.5, 1e-10, True), {}),
    ],
)
def test_options_that_pytorch_takes(name, arguments, options):
    def program(side):
        optimizer = getattr(side.optim, name)([side.param(normal(0, 3))], *arguments, **options)
        return train(side, optimizer, range(3))

    alike(program)


@pytest.mark.parametrize("name", [name for name in SHARED if name != "SparseAdam"])
def test_a_group_may_leave_the_constructors_ranges(name):
    def program(side):
        optimizer = start(side, name, [(3, 2)], **EVERY[name])
        for step, change in enumerate([{}, {"lr": -8.6e-18}, {"lr": -1e-5, "weight_decay": -0.1}]):
            optimizer.param_groups[0].update(change)
            train(side, optimizer, [step])
        return weights(side, optimizer).round(3 if name == "Muon" else 9)

    alike(program)


def test_a_group_may_turn_nesterovs_momentum_off():
    def program(side):
        groups = [{"params": [side.param([1.0])], "momentum": each} for each in (0, 0.5)]
        return train(side, side.optim.SGD(groups, 0.1, 0.9, nesterov=True), range(3))

    alike(program)


def test_our_own_options_can_be_read_while_unset():
    optimizer = start(DROP_IN, "Adam")
    for _ in range(2):
        assert optimizer.param_groups[0]["max_grad_norm"] is None
        optimizer.load_state_dict(optimizer.state_dict())
    assert optim.AdamW(params_of(optimizer), **start(DROP_IN, "AdamW").defaults)


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_a_gradient_may_be_sparse_along_any_leading_axes(name, dtype, axes):
    def program(side):
        kind = torch.float32 if name != "SGD" else dtype  # PyTorch has no more than that.
        param = torch.tensor(normal(0, 3, 4, 2)).to(kind).requires_grad_()
        optimizer = getattr(side.optim, name)([param], lr=0.1, **EVERY[name])
        for step in range(4):
            ids = np.random.default_rng(step).integers(0, param.shape[:axes], (4, axes)).T
            values = torch.tensor(normal(step, 4, *param.shape[axes:])).to(kind)
            values = values * (1 + 2j) if kind.is_complex else values
            param.grad = torch.sparse_coo_tensor(ids, values, param.shape, check_invariants=True)
            optimizer.step()
        return param.detach().numpy()

    alike(program)


@pytest.mark.parametrize("name", ["Adam", "LAMB", "Prodigy", "Lion"])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1}, {"state_dtype": "bfloat16"}])
def test_a_complex_number_is_two_floats(name, options):
    pairs = start(DROP_IN, name, [(5, 3, 2)], **options)
    param = torch.view_as_complex(params_of(pairs)[0].detach().clone())
    optimizer = getattr(optim, name)([param], **options)
    for step in range(3):
        train(DROP_IN, pairs, [step])
        param.grad = torch.view_as_complex(params_of(pairs)[0].grad).conj().resolve_conj().conj()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(torch.view_as_real(param), params_of(pairs)[0])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_a_float32_gradient_keeps_its_precision(dtype, sparse):
    param = DROP_IN.param(normal(0, 5, 3), dtype)
    twin = param.detach().float().requires_grad_()
    ours, theirs = optim.AdamW([param], 0.1), torch.optim.AdamW([twin], 0.1)
    param.grad_dtype = None
    for step in range(3):
        twin.grad = torch.tensor(normal(step, 5, 3), dtype=torch.float32)
        param.grad = twin.grad.to_sparse(1) if sparse else twin.grad
        ours.step()
        theirs.step()
    assert_close(ours.state[param].get("master_weight", param).detach(), twin.detach())


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_what_kernels_cannot_step_is_left_to_pytorch():
    def program(side):
        tied, plain = side.param(normal(0, 3)), side.param(normal(1, 4))
        sparse, meta = torch.eye(2).to_sparse(), torch.ones(2, device="meta")
        optimizer = side.optim.SGD([tied, plain, tied, sparse, meta], 0.1, 0.9)
        optimizer.register_step_post_hook(lambda *_: steps.append(side))
        for step in range(3):
            side.give(tied, normal(step, 3)), side.give(plain, normal(step, 4))
            sparse.grad, meta.grad = sparse.clone(), meta.clone()
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert optimizer.state[meta]["momentum_buffer"].is_meta
        return torch.cat([tied, plain, sparse.to_dense().flatten()]).detach()

    steps = []
    alike(program)
    assert steps == [DROP_IN] * 3 + [TORCH] * 3


@pytest.mark.parametrize("option", ["max_grad_norm", "stochastic_rounding"])
def test_but_not_if_that_would_drop_an_option(option):
    plain, meta = torch.ones(2), torch.ones(2, device="meta")
    plain.grad, meta.grad = plain.clone(), meta.clone()
    with pytest.raises(OpregError, match=f"'odd': the device meta .* own step lacks {option}=1"):
        optim.Adam([("plain", plain), ("odd", meta)], **{option: 1}).step()
    assert plain.tolist() == [1, 1]


def moved_count(optimizer, param):
    optimizer.state[param]["step"].share_memory_()


def other_count(optimizer, param):
    optimizer.state[param]["step"] = torch.tensor(7.0, dtype=torch.float64)


def count_data(optimizer, param):
    optimizer.state[param]["step"].data = torch.tensor(1.0)


def common_count(optimizer, param):
    optimizer.state[param]["step"] = optimizer.state[params_of(optimizer)[1]]["step"]


def common_state(optimizer, param):
    optimizer.state[param]["exp_avg"] = optimizer.state[params_of(optimizer)[1]]["exp_avg"]


def transposed(optimizer, param):
    optimizer.state[param]["exp_avg"].t_()


def transposed_data(optimizer, param):
    state = optimizer.state[param]["exp_avg_sq"]
    state.data = state.data.t()


def grown(optimizer, param):
    param.data, param.grad = torch.cat([param.data, param.data]), None
    for name in ("exp_avg", "exp_avg_sq"):
        optimizer.state[param][name].resize_(8, 4)[4:] = 0


def shrunk(optimizer, param):
    param.data, param.grad = param.data[:2], None
    for name in ("exp_avg", "exp_avg_sq"):
        optimizer.state[param][name].resize_(2, 4)


def offloaded(optimizer, param):
    state = optimizer.state[param]["exp_avg"]
    kept = state.clone()
    state.untyped_storage().resize_(0).resize_(kept.nbytes)
    state.copy_(kept)


def stepped_by_another(optimizer, param):
    other = type(optimizer)([param])
    other.state[param] = dict(optimizer.state[param])
    other.step()


@pytest.mark.parametrize(
    "edit",
    [
        *(moved_count, other_count, count_data, common_count, common_state, transposed),
        *(transposed_data, grown, shrunk, offloaded, stepped_by_another),
    ],
)
def test_the_tensors_in_the_state_are_the_state(edit):
    def program(side):
        optimizer = start(side, "Adam", [(4, 4)] * 2, lr=0.1)
        train(side, optimizer, range(3))
        edit(optimizer, param := params_of(optimizer)[0])
        held = dict(optimizer.state[param])
        found = train(side, optimizer, range(3, 6))
        saved = optimizer.state_dict()["state"][0]
        assert all(saved[name] is tensor for name, tensor in held.items())
        return np.concatenate([found, *(side.read(each).ravel() for each in held.values())])

    alike(program)


def test_a_resized_vector_is_noticed_though_it_has_not_moved():
    optimizer = start(DROP_IN, "Adam", [(6,)])
    train(DROP_IN, optimizer, range(2))
    (state,) = optimizer.state.values()
    state["exp_avg"].resize_(3)
    with pytest.raises(OpregError, match=r"exp_avg has shape \(3,\)"):
        optimizer.step()


def test_steps_may_be_taken_in_inference_mode():
    def program(side):
        optimizer = start(side, "Adam")
        with torch.inference_mode():
            return train(side, optimizer, range(3))

    alike(program)


def test_a_count_goes_on_where_float32_stops():
    optimizer = start(DROP_IN, "Adam", [(2,)])
    train(DROP_IN, optimizer, [0])
    (state,) = optimizer.state.values()
    state["step"].fill_(2**24 - 2)
    train(DROP_IN, optimizer, range(5))
    assert state["step"].item() == 2**24 + 3


def test_a_large_state_starts_as_zeros_in_memory_that_was_used():
    for _ in range(4):
        torch.full((1_200_003,), torch.nan)
        optimizer = optim.Adagrad([param := torch.empty(1_200_003)])
        assert not optimizer.state[param]["sum"].any()
        optimizer.state[param]["sum"].fill_(torch.nan)


def test_adagrad_shares_its_sums_before_any_step():
    optimizer = start(DROP_IN, "Adagrad", [(3,)], initial_accumulator_value=2)
    optimizer.share_memory()
    (total,) = (state["sum"] for state in optimizer.state.values())
    assert total.is_shared()
    train(DROP_IN, optimizer, [0])
    assert_close(total, 2 + normal([0, 0, 1], 3) ** 2)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Lion"])
def test_a_wrappers_entries_survive_a_save(name):
    optimizer, file = start(DROP_IN, name), io.BytesIO()
    stepped, idle = params_of(optimizer)
    stepped.grad = torch.ones_like(stepped)
    optimizer.step()
    extras = {"slow": torch.ones(9), "seen": torch.arange(2), "k": 3, "none": None}
    extras["nested"] = {"list": [torch.ones(1), 2.5]}
    optimizer.state[stepped].update(extras, note="text")
    optimizer.state[idle].update(extras)
    optimizer.state["epoch"], optimizer.state["wrapper"]["k"] = 4, 5
    torch.save(optimizer.state_dict(), file)
    loader = start(DROP_IN, name)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(DROP_IN, loader, [0])
    for param in params_of(loader):
        torch.testing.assert_close({key: loader.state[param][key] for key in extras}, extras)
    assert loader.state[params_of(loader)[0]]["note"] == "text"
    assert (loader.state["epoch"], loader.state["wrapper"]) == (4, {"k": 5})


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["module.a.w", "module.b.w"], [0, 1]),
        (["_orig_mod.b.w", "_orig_mod.a.w"], [1, 0]),
        (["base.model.b.w", "base.model.a._checkpoint_wrapped_module.w"], [1, 0]),
        (["b.w", "c.w"], [0, 1]),
    ],
)
def test_names_are_matched_through_wrappers_and_otherwise_by_position(names, order):
    saver, loader = (
        optim.Adam([(n, torch.ones(2)) for n in own]) for own in (["a.w", "b.w"], names)
    )
    train(DROP_IN, saver, [0])
    loader.load_state_dict(saver.state_dict())
    found, saved = (
        [each.state[p]["exp_avg"].tolist() for p in params_of(each)] for each in (loader, saver)
    )
    assert found == [saved[at] for at in order]
    assert loader.param_groups[0]["param_names"] == names


def test_a_state_of_an_old_pytorch_loads():
    def program(side):
        old = start(TORCH, "NAdam")
        train(TORCH, old, [0])
        saved = old.state_dict()
        for name in ("decoupled_weight_decay", "maximize", "foreach", "capturable"):
            del saved["param_groups"][0][name]
        for state in saved["state"].values():
            state.update(step=1, mu_product=state["mu_product"].item())
        optimizer = start(side, "NAdam")
        optimizer.load_state_dict(saved)
        return train(side, optimizer, [1, 2])

    alike(program)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), *((n, EVERY[n]) for n in SHARED if n != "SparseAdam")]
)
def test_a_distributed_checkpoint_passes_both_ways(name, options, flat, tmp_path):
    form, results = checkpoints.StateDictOptions(flatten_optimizer_state_dict=flat), []
    for sides in ([TORCH, DROP_IN, TORCH], [TORCH] * 3):
        model = torch.nn.Linear(3, 2, bias=False)
        model.weight.data = DROP_IN.param(normal(0, 2, 3)).data
        for turn, side in enumerate(sides):
            optimizer = getattr(side.optim, name)(model.parameters(), **options)
            folder = {"checkpoint_id": tmp_path / str(len(results)), "no_dist": True}
            if turn:
                state = checkpoints.get_optimizer_state_dict(model, optimizer, options=form)
                dcp.load(state, **folder)
                checkpoints.set_optimizer_state_dict(model, optimizer, state, options=form)
            train(side, optimizer, [2 * turn, 2 * turn + 1])
            optimizer.zero_grad()
            dcp.save(checkpoints.get_optimizer_state_dict(model, optimizer, options=form), **folder)
        results.append(weights(side, optimizer))
    np.testing.assert_allclose(*results, rtol=2e-5, atol=1e-4 if name == "Muon" else 2e-6)


def test_an_older_distributed_checkpoint_of_adamw_loads_as_the_manual_says(tmp_path):
    folder, models = {"checkpoint_id": tmp_path, "no_dist": True}, [torch.nn.Linear(3, 2)]
    first = DROP_IN.optim.AdamW(models[0].parameters(), lr=0.1)
    train(DROP_IN, first, [0, 1])
    saved = checkpoints.get_optimizer_state_dict(models[0], first)
    del saved["param_groups"][0]["decoupled_weight_decay"]
    saved["param_groups"][0].update(max_grad_norm=None, seed=0)
    dcp.save(saved, **folder)

    models.append(copy.deepcopy(models[0]))
    second = DROP_IN.optim.AdamW(models[1].parameters())
    state = checkpoints.get_optimizer_state_dict(models[1], second)
    dcp.load(state, planner=dcp.DefaultLoadPlanner(allow_partial_load=True), **folder)
    checkpoints.set_optimizer_state_dict(models[1], second, state)
    np.testing.assert_array_equal(train(DROP_IN, second, [2]), train(DROP_IN, first, [2]))


def test_a_compiled_training_step_runs_the_kernels(native_calls):
    def program(side):
        optimizer = start(side, "AdamW", lr=0.1)
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for param in params_of(optimizer):
            param.grad = torch.ones_like(param)
        step(), step()
        return weights(side, optimizer)

    alike(program)
    assert len(native_calls) == 2  # PyTorch's own step would give the same weights.
