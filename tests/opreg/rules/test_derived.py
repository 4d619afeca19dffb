"""Gradients that are derived from formulas are those that PyTorch finds for the same formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import nd
import opreg
import sym
from opreg import Tensor, elementwise_op, kernel, torch_ops
from opreg.kernel import exp, row_max, row_mean, row_sum, sqrt, where
from opreg.kernel.derivatives import DERIVATIVES
from opreg.kernel.expression import Kind
from opreg.kernel.primitives import PRIMITIVES
from opreg.testing import check_op


@elementwise_op
def plain_rms_norm(x: Tensor, *, eps: float = 1e-6) -> Tensor:
    return x / sqrt(row_mean(x * x) + eps)


@elementwise_op(broadcast=True)
def gained_rms_norm(x: Tensor, gain: Tensor, *, eps: float = 1e-6) -> Tensor:
    return gain * plain_rms_norm(x, eps=eps)


def declared(formula, **options):
    elementwise_op("derived_here", replace=True, **options)(formula)
    return nd.derived_here


def gradients(function, *values, dtype="float64"):
    """Those of the sum of the output's squares."""
    arrays = [nd.array(each, dtype=dtype) for each in values]
    for array in arrays:
        array.attach_grad()
    with nd.autograd.record():
        out = function(*arrays)
    out.backward(2 * out.detach())
    return [array.grad.asnumpy() for array in arrays]


def agree(function, oracle, *shapes):
    values = [np.random.default_rng(at).uniform(0.2, 0.8, x) for at, x in enumerate(shapes)]
    tensors = [torch.tensor(each, requires_grad=True) for each in values]
    oracle(*tensors).square().sum().backward()
    for found, tensor in zip(gradients(function, *values), tensors, strict=True):
        np.testing.assert_allclose(found, tensor.grad, rtol=1e-9, atol=1e-12, strict=True)


def test_every_primitive_on_reals_has_a_derivative():
    real = {name for name, row in PRIMITIVES.items() if row.kind is Kind.REAL}
    assert real - set(DERIVATIVES) == {"from_bits"}


@pytest.mark.parametrize(
    "name", [name for name in kernel.__all__ if name in PRIMITIVES and name != "where"]
)
def test_each_function(name):
    shift = 1 if name == "arccosh" else 0
    oracle = getattr(torch, name, None) or (lambda x: x ** (1 / 3))
    ours = declared(lambda x: getattr(kernel, name)(x + shift) + x)
    agree(ours, lambda x: oracle(x + shift) + x, (3, 7))


@pytest.mark.parametrize(
    ("formula", "oracle"),
    [
        (lambda a, b: a**b - b / a + a % b * -b, None),
        (lambda a, b: where(a > b, a * b, 2**a), lambda a, b: torch.where(a > b, a * b, 2**a)),
        (lambda a, b: row_sum(a * b), lambda a, b: (a * b).sum(-1, keepdim=True) + 0 * a * b),
        (lambda a, b: row_sum(row_max(a)) * b, lambda a, b: 7 * a.amax(-1, True) * b + 0 * a),
        (lambda a, b: a / row_mean(b), lambda a, b: a / b.mean(-1, keepdim=True)),
    ],
)
@pytest.mark.parametrize("other", [(2, 3, 7), (7,), (3, 1), (1,)])
def test_two_inputs_that_broadcast(formula, oracle, other):
    agree(declared(formula, broadcast=True), oracle or formula, (2, 3, 7), other)


def test_one_array_may_be_both_inputs():
    ours = declared(lambda a, b: a * a / b + b)
    agree(lambda x: ours(x, x), lambda x: 2 * x, (5,))


def test_a_slope_that_does_not_count_gives_no_nan():
    guarded = declared(lambda x: where(x > 0, sqrt(x), 1))
    assert gradients(guarded, [-1, 0, 4])[0].tolist() == [0, 0, 1]
    swish = declared(lambda x: x / (1 + exp(-x)) + 1)
    assert gradients(swish, [-200, 200], dtype="float32")[0].tolist() == [0, 402]


@pytest.mark.parametrize("shape", [(9,), (5, 40), (2, 3, 7)])
def test_an_rms_norm_is_pytorchs(shape):
    agree(nd.plain_rms_norm, lambda x: F.rms_norm(x, shape[-1:], eps=1e-6), shape)
    agree(nd.gained_rms_norm, lambda x, g: F.rms_norm(x, shape[-1:], g, 1e-6), shape, shape[-1:])


def test_an_rms_norm_passes_both_checkers():
    check_op("plain_rms_norm")
    check_op("gained_rms_norm", [np.arange(12.0).reshape(3, 4), np.linspace(0.5, 1, 4)], eps=0.1)
    x, gain = (torch.rand(s, dtype=torch.float64, requires_grad=True) for s in [(3, 4), (4,)])
    torch.library.opcheck(torch_ops.plain_rms_norm, (x,))
    torch.library.opcheck(torch_ops.gained_rms_norm, (x, gain, 0.1))
    assert torch.autograd.gradcheck(torch_ops.gained_rms_norm, (x, gain), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(torch_ops.gained_rms_norm, (x, gain))


def test_a_graph_of_a_gradient_is_one_kernel_and_can_be_saved():
    graph = sym.grad(sym.plain_rms_norm(2 * sym.var("x"), eps=0.5) * sym.var("y"), "x")
    assert graph.tojson().count('"op": "_gradient_plain_rms_norm"') == 1
    x, y = torch.rand(2, 3, 20)
    (found,) = sym.load_json(graph.tojson()).eval(x=nd.array(x.numpy()), y=nd.array(y.numpy()))
    expected = torch.func.grad(lambda x: (F.rms_norm(2 * x, (20,), eps=0.5) * y).sum())(x)
    np.testing.assert_allclose(found.asnumpy(), expected, rtol=1e-4, atol=1e-6)


def test_a_sparse_head_gives_a_sparse_gradient():
    weight = nd.full((5, 2), 2)
    weight.attach_grad(stype="row_sparse")
    with nd.autograd.record():
        rows = nd.Embedding(
            nd.array([3]), weight.log(), input_dim=5, output_dim=2, sparse_grad=True
        )
    rows.backward()
    assert weight.grad.indices.asnumpy().tolist() == [3]
    assert weight.grad.data.asnumpy().tolist() == [[0.5, 0.5]]


def test_a_call_of_an_op_that_has_been_replaced_does_not_get_the_new_gradient():
    x = nd.ones(1)
    x.attach_grad()
    with nd.autograd.record():
        out = declared(lambda x: 2 * x)(x)
    declared(lambda x: 3 * x)
    with pytest.raises(opreg.OpregError, match="replaced since"):
        out.backward()


def test_any_number_of_inputs_and_a_tuple_of_numbers():
    @elementwise_op(replace=True)
    def derived_here(*terms: Tensor, factors: tuple[float, float]) -> Tensor:
        return factors[0] * terms[0] * terms[1] + factors[1] * terms[2]

    check_op("derived_here", factors=(3, 4))
