"""The drop-in on PyTorch's own table of optimizer inputs, beside torch.optim.

Run with -s to see how many inputs there are.
"""

import collections
import copy
import io
import re
import warnings

import pytest
import torch

from nd.optim import pytorch as optim
from tests.nd.optim.fronts import normal

# PyTorch refuses these only for the sake of its own kernels.
ACCEPTED = {
    "lr as Tensor doesn't work with foreach & not capturable",
    "betas must be either both floats or both Tensors",
    r"betas\[0\] as a Tensor is not supported for capturable=False and foreach=True",
}


@pytest.fixture(scope="module")
def table():
    """Importing it takes a second, and freezes PyTorch's flags."""
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng([]):
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        yield pytest.importorskip("torch.testing._internal.common_optimizers")


def trained(sides, info, options, dtype):
    """The weights and the saved states, after two steps with each side in turn."""

    def drawn(*seed, shape):
        parts = torch.tensor(normal(seed, *shape, 2))
        return (torch.view_as_complex(parts) if dtype.is_complex else parts[..., 0]).to(
            dtype, copy=True
        )

    shapes = [(5, 3), (2, 4)] + [(7,), (), (2, 3, 2)] * (info.name not in ("Muon", "SparseAdam"))
    params = [drawn(at, shape=shape).requires_grad_() for at, shape in enumerate(shapes)]

    def closure():
        for at, param in enumerate(params):
            gradient = param.detach() - drawn(step, at, shape=param.shape)
            param.grad = (
                gradient.relu().to_sparse() if info.only_supports_sparse_grads else gradient
            )
        return sum(
            param.grad.abs().square().sum() / 2 for param in params if not param.grad.is_sparse
        )

    file = None
    for turn, side in enumerate(sides):
        optimizer = getattr(side, info.name)(params, **copy.deepcopy(options))
        if file:
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for step in (2 * turn, 2 * turn + 1):  # noqa: B007
            with torch.no_grad():
                optimizer.step(closure)
        torch.save(saved := optimizer.state_dict(), file := io.BytesIO())
    return params, saved


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_input_trains_and_saves_as_in_pytorch(table, every):
    """The slow run adds foreach and fused, complex numbers, and the inputs that are for CUDA."""
    counts = collections.Counter()
    skipped = ("differentiable",) if every else ("differentiable", "foreach", "fused")
    for info in table.optim_db:
        if getattr(optim, info.name) is info.optim_cls:
            counts["PyTorch's own class"] += len(info.optim_inputs_func("cpu"))
            continue
        inputs = table._get_optim_inputs_including_global_cliquey_kwargs(
            "cpu", torch.float32, info, skip=skipped
        )
        runs = [(each.kwargs, each.kwargs, torch.float32) for each in inputs]
        # Those for CUDA add capturable=True, which PyTorch refuses on the CPU.
        for each in info.optim_inputs_func("cuda") * every:
            plain = {name: value for name, value in each.kwargs.items() if name != "capturable"}
            runs += [(each.kwargs, plain, torch.float64)]
            runs += [(each.kwargs, plain, torch.complex64)] * info.supports_complex
        for ours, theirs, dtype in runs:
            (found, saved), (expected, wanted) = (
                trained([optim] * 2, info, ours, dtype),
                trained([torch.optim] * 2, info, theirs, dtype),
            )
            # Muon iterates in bfloat16. Some of PyTorch's numbers are float32 beside any weight.
            tolerance = {"rtol": 2e-5, "atol": 2e-4 if info.name == "Muon" else 2e-6}
            check = {
                **tolerance,
                "msg": lambda text, what=(info.name, ours, dtype): f"{what}: {text}",
            }
            torch.testing.assert_close(found, expected, **check)
            assert saved["param_groups"][0].keys() == wanted["param_groups"][0].keys()
            torch.testing.assert_close(saved["state"], wanted["state"], check_dtype=False, **check)
            if dtype is torch.float32 and not ours.get("foreach"):
                passed, _ = trained([torch.optim, optim], info, ours, dtype)
                back, _ = trained([optim, torch.optim], info, ours, dtype)
                torch.testing.assert_close([passed, back], [expected] * 2, **check)
            counts[dtype] += 1
    print(counts)
    assert counts[torch.float32] > 70


def test_every_error_input_fails_as_in_pytorch(table):
    counts = collections.Counter()
    for info in table.optim_db:
        for case in info.optim_error_inputs_func("cpu", torch.float32):
            given = case.optimizer_error_input
            params = [torch.ones(2, 2)] if given.params is None else given.params
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                if given.desc in ACCEPTED:
                    getattr(optim, info.name)(params, **given.kwargs)
                    counts["accepted"] += 1
                    continue
                at_step = case.error_on is table.OptimizerErrorEnum.STEP_ERROR
                optimizer = at_step and getattr(optim, info.name)(params, **given.kwargs)
                with pytest.raises(case.error_type) as caught:
                    optimizer.step() if at_step else getattr(optim, info.name)(
                        params, **given.kwargs
                    )
            assert re.search(case.error_regex, str(caught.value)), (info.name, given.desc)
            counts["refused"] += 1
    print(counts)
    assert counts["refused"] > 100


def test_a_differentiable_step_has_pytorchs_gradient(table):
    for info in table.optim_db:
        results = []
        for side in (optim, torch.optim) * ("differentiable" in info.supported_impls):
            first, gradient = (torch.tensor(normal(n, 4), requires_grad=True) for n in range(2))
            param = first.clone()
            param.grad = gradient
            getattr(side, info.name)([param], lr=0.1, differentiable=True).step()
            results.append(torch.autograd.grad(param.square().sum(), first))
        torch.testing.assert_close(results[:1], results[1:])
