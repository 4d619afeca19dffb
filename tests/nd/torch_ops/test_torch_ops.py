"""Ops as PyTorch ops. The oracles are torch.library.opcheck, gradcheck and nd's own results."""

from typing import Annotated

import numpy as np
import pytest

import nd
import opreg
from opreg import Tensor, elementwise_op, per_input
from opreg.core.binding import bind
from tests.samples import all_samples

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from nd.torch_ops.library import registered  # noqa: E402
from opreg import torch_ops  # noqa: E402

# The first sample of each op. A schema has no place for a composite schedule's keywords.
SAMPLES = {opreg.get_op(s[0]): s for s in all_samples()[::-1] if s[2].get("policy") != "composite"}
QUICK = {"BatchNorm", "Concat", "Dropout", "Embedding", "adam_update", "multi_sgd_mom_update"}


def leaf(*shape):
    return torch.rand(shape, dtype=torch.float64).add(0.5).requires_grad_()


def tensors_for(op, inputs, params):
    tensors = [torch.from_numpy(np.array(each)) for each in inputs]
    call = bind(op, tensors, params, lambda value: isinstance(value, torch.Tensor))
    for item, tensor in zip(call.declared, call.inputs, strict=True):
        tensor.requires_grad_(bool(op.gradient) and tensor.is_floating_point() and not item.mutated)
    return tensors, registered(op).signature.keywords(call)


def every_op():
    slow = pytest.mark.slow
    marked = [pytest.param(op, id=op.name, marks=[slow] * (op.name not in QUICK)) for op in SAMPLES]
    return pytest.mark.parametrize("op", marked)


@every_op()
def test_opcheck_passes(op):
    _, keywords = tensors_for(op, *SAMPLES[op][1:])
    if op.name == "_sample_multinomial":  # opcheck cannot add up an integer and a float output.
        keywords["get_prob"] = False
    torch.library.opcheck(getattr(torch_ops, op.name), (), keywords)


@every_op()
def test_results_states_and_gradients_are_those_of_nd(op):
    name, inputs, params = SAMPLES[op]
    tensors, keywords = tensors_for(op, inputs, params)
    arrays = [nd.array(each, dtype=each.dtype) for each in inputs]
    wanted = [(t, a) for t, a in zip(tensors, arrays, strict=True) if t.requires_grad]
    for _, array in wanted:
        array.attach_grad()
    with nd.autograd.record(train_mode=False):
        results = getattr(torch_ops, op.name)(**keywords), getattr(nd.op, name)(*arrays, **params)
    ours, theirs = (each if isinstance(each, list | tuple) else [each] for each in results)
    for tensor, array in zip([*ours, *tensors], [*theirs, *arrays], strict=True):
        assert tensor.shape == array.shape
        assert op.random or np.array_equal(tensor.detach(), array.asnumpy())
    heads = [(t, a) for t, a in zip(ours, theirs, strict=True) if t.requires_grad]
    if heads and not op.random:
        sum(tensor.sum() for tensor, _ in heads).backward()
        nd.autograd.backward([array for _, array in heads], train_mode=False)
        for tensor, array in wanted:
            found = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            np.testing.assert_allclose(found, array.grad.asnumpy(), rtol=1e-6)


def declare_bent(power):
    def gradient(forward, grad):
        return grad * forward.data ** (power - 1) * (power * forward.scale)

    @elementwise_op("torch_bent", gradient=per_input(gradient), replace=True)
    def bent(data: Tensor, *, scale: Annotated[float, "A factor."] = 1.0) -> Tensor:
        return scale * data**power


def test_a_users_op_is_registered_at_first_use_and_differentiates_twice():
    declare_bent(3)
    assert torch_ops.torch_bent is torch.ops.opreg.torch_bent
    assert str(torch_ops.torch_bent.default._schema).endswith("data, float scale=1.) -> Tensor")
    x = leaf(2, 3)
    torch.testing.assert_close(torch_ops.torch_bent(x.T, 2), 2 * x.T**3)
    assert torch.autograd.gradgradcheck(lambda x: torch_ops.torch_bent(x, scale=0.5), x)
    declare_bent(2)
    torch.testing.assert_close(torch.ops.opreg.torch_bent(x), x**2)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_size(backend):
    declare_bent(3)

    def loss(x, gamma):
        normal = opreg.torch_ops.LayerNorm(opreg.torch_ops.torch_bent(x), gamma, gamma)
        return opreg.torch_ops.broadcast_mul(normal * x, gamma).sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 5):
            inputs = leaf(rows, 4), leaf(4)
            found, expected = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss))
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_update_takes_a_scheduled_rate_and_writes_its_state(backend):
    @torch.compile(fullgraph=True, backend=backend)
    def step(weight, mom, counter):
        rate = torch_ops.LearningRate(counter, 1.0, "exp", gamma=0.5)
        return torch_ops.sgd_mom_update(weight, weight, mom, momentum=1.0, lr_tensor=rate)

    weight, mom = torch.ones(2), torch.zeros(2)
    for count in (1, 2):
        weight = step(weight, mom, torch.tensor([count]))
    assert (weight.tolist(), mom.tolist()) == ([-0.125] * 2, [-0.625] * 2)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda a, b: torch_ops.broadcast_mul(torch_ops.tanh(a), b[0]),
            lambda a, b: a.tanh() * b[0],
        ),
        (lambda a, b: torch_ops.dot(a, b, transpose_b=True), lambda a, b: a @ b.T),
        (
            lambda a, b: torch_ops.softmax(a) + torch_ops.floor(b),
            lambda a, b: a.softmax(1) + b.floor(),
        ),
        (lambda a, b: torch_ops.Concat([a, b], dim=0), lambda a, b: torch.cat([a, b])),
        (lambda a, b: torch_ops.split(a * b, num_outputs=3)[1], lambda a, b: (a * b)[:, 1:2]),
    ],
)
def test_forward_mode_gives_pytorchs_derivatives(ours, theirs):
    a, b, *tangents = torch.rand(4, 2, 3, dtype=torch.float64)
    found, expected = (torch.func.jvp(f, (a, b), (*tangents,)) for f in (ours, theirs))
    torch.testing.assert_close(found, expected)
    with torch.autograd.forward_ad.dual_level():
        dual = ours(*map(torch.autograd.forward_ad.make_dual, (a, b), tangents))
        torch.testing.assert_close(tuple(torch.autograd.forward_ad.unpack_dual(dual)), expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_can_be_compiled(backend):
    sine, x = torch_ops.sin, torch.tensor([1.0, 2.0])
    slope = torch.compile(lambda x: torch.func.jvp(sine, (x,), (2 * x,))[1], backend=backend)
    torch.testing.assert_close(slope(x), 2 * x * x.cos())


def test_forward_mode_gives_a_jacobian():
    x = torch.tensor([1.0, 2.0])
    torch.testing.assert_close(torch.func.jacfwd(torch_ops.sin)(x), x.cos().diag())


def test_inference_tensors_go_with_others():
    with torch.inference_mode():
        frozen = torch.ones(2)
    assert torch_ops.elemwise_add(frozen, torch.ones(2)).tolist() == [2, 2]


def test_forward_mode_can_be_nested():
    def slope(function):
        return lambda x: torch.func.jvp(function, (x,), (torch.ones(2),))[1]

    x = torch.tensor([1.0, 2.0])
    torch.testing.assert_close(slope(slope(torch_ops.sin))(x), -x.sin())


@pytest.mark.parametrize(
    "function", [lambda x: torch_ops.sgd_update(x, x, lr=1.0), lambda x: torch_ops.make_loss(x)]
)
def test_forward_mode_is_refused_where_there_is_no_derivative(function):
    with pytest.raises(RuntimeError, match="has no forward mode"):
        torch.func.jvp(function, (torch.ones(2),), (torch.ones(2),))


def test_only_what_the_gradient_reads_must_stay_unchanged():
    x = leaf(3)
    torch_ops.square(x).mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 4 * x.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch_ops.exp(x).mul_(2).sum().backward()


def test_random_ops_follow_pytorchs_generator():
    x = leaf(100)
    y = checkpoint(lambda x: torch_ops.Dropout(x, is_train=True), x, use_reentrant=False)
    y.sum().backward()
    assert 0 < (y == 0).sum() < 100
    torch.testing.assert_close(x.grad * x, y)


def test_arguments_read_as_in_nd():
    x = torch.arange(6.0).reshape(2, 3).bfloat16()
    assert torch_ops.sum(x, axis=1).tolist() == torch_ops.sum(x, [1]).tolist() == [3, 12]
    assert torch_ops.cast(x, torch.int8).dtype == torch.int8
    assert torch_ops.topk(x).tolist() == [[2], [2]]
    assert [each.tolist() for each in torch_ops.topk(x, ret_typ="both")] == [[[2], [5]], [[2], [2]]]
    assert torch_ops.slice(x, [None, 1], [1, None]).tolist() == [[1, 2]]
    assert torch_ops.dot(x.to("meta"), x.T.to("meta")).shape == (2, 2)


def test_bad_calls_name_their_cause():
    x = torch.ones(2)
    with pytest.raises(AttributeError, match="did you mean 'adam_update'"):
        torch_ops.adam_updat  # noqa: B018
    with pytest.raises(ValueError, match=r"sgd_update: grad has shape \(3,\)"):
        torch_ops.sgd_update(x, torch.ones(3), 0.1)
    with pytest.raises(TypeError, match="lr must be given"):
        torch_ops.sgd_update(x, x)
    with pytest.raises(TypeError, match="give lr or lr_tensor"):
        torch_ops.sgd_update(x, x, 0.1, lr_tensor=torch.ones(1))
    with pytest.raises(TypeError, match="data must be dense"):
        torch_ops.abs(x.to_sparse())
    with pytest.raises(TypeError, match="complex64.* is not a supported dtype"):
        torch_ops.abs(x.cfloat())


# As torch.ops._caffe2.LearningRate of PyTorch 1.x gives them, at iteration 25.
@pytest.mark.parametrize(
    ("args", "rate"),
    [
        ((1.0, "inv", 0.5, 0.1), 0.5345),
        ((1.0, "inv"), 0.0385),
        ((2.0, "exp"), 2),
        ((1.0, "step"), 1),
        ((1.0, "fixed", 1.0, 1.0), 1),
        ((1.0, "cyclical"), 0.005),
        ((1.0, "pieceWarmup"), 0.5),
        ((1.0, "compositeCosine"), 0.1),
    ],
)
def test_learning_rate_has_caffe2s_signature(args, rate):
    found = torch_ops.LearningRate(torch.tensor([25]), *args)
    assert (found.shape, found.dtype) == ((), torch.float32)
    assert found.item() == pytest.approx(rate, abs=5e-5)


def test_learning_rate_refuses_an_argument_that_its_policy_would_ignore():
    with pytest.raises(ValueError, match="'exp' does not use power"):
        torch_ops.LearningRate(torch.tensor([25]), 1.0, "exp", 0.5)


def test_learning_rate_passes_opcheck():
    arguments = torch.tensor([25]), 1.0, "inv", 0.5, 0.1
    torch.library.opcheck(torch.ops.opreg.LearningRate, arguments)
