"""The tensor ops and EmbeddingBag against NumPy and PyTorch, in values and gradients."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import nd
import opreg

BLOCK, LENGTHS = (3, 4, 5), np.array([2, 1, 3, 3])
PADDING = torch.arange(3)[:, None, None] >= torch.tensor(LENGTHS)[:, None]
RAGGED = {"sequence_length": LENGTHS, "use_sequence_length": True}
IDS = np.array([[2, 0], [2, 1]])
PICKS = np.arange(15).reshape(3, 5) % 4


def reversed_sequences(x):
    each = [torch.cat([x[:n, at].flip(0), x[n:, at]]) for at, n in enumerate(LENGTHS)]
    return torch.stack(each, 1)


# name: (ours, PyTorch's, the shape of each input). Values lie between 0.1 and 0.9.
CASES = {
    "gamma": (nd.gamma, lambda x: x.lgamma().exp(), BLOCK),
    "gammaln": (nd.gammaln, torch.lgamma, BLOCK),
    "erfinv": (nd.erfinv, torch.erfinv, BLOCK),
    "clip": (lambda x: x.clip(0.3, 0.6), lambda x: x.clip(0.3, 0.6), BLOCK),
    "divide": (lambda x, y: x / y, torch.div, (3, 1, 5), (4, 1)),
    "power": (lambda x, y: x**y, torch.pow, (4, 1), BLOCK),
    "modulo": (lambda x, y: -x % y, lambda x, y: -x % y, BLOCK, (5,)),
    "maximum": (nd.maximum, torch.maximum, BLOCK, (3, 1, 1)),
    "hypot": (nd.hypot, torch.hypot, BLOCK, (1,)),
    "sum": (lambda x: x.sum(axis=1, exclude=True), lambda x: x.sum((0, 2)), BLOCK),
    "long mean": (lambda x: x.mean(axis=-1), lambda x: x.mean(-1), (2, 5000)),
    "prod": (lambda x: x.prod(axis=0), lambda x: x.prod(0), BLOCK),
    "max": (lambda x: x.max(axis=(0, 2)), lambda x: x.amax((0, 2)), BLOCK),
    "norm": (lambda x: x.norm(axis=1), lambda x: x.norm(dim=1), BLOCK),
    "cumsum": (lambda x: nd.cumsum(x, axis=-2), lambda x: x.cumsum(-2), BLOCK),
    "flat cumsum": (nd.cumsum, lambda x: x.flatten().cumsum(0), BLOCK),
    "moments": (
        lambda x: nd.stack(*nd.moments(x, axes=(0, 2))),
        lambda x: torch.stack(torch.var_mean(x, (0, 2), correction=0)[::-1]),
        BLOCK,
    ),
    "moveaxis": (lambda x: nd.moveaxis(x, [0, 1], [2, 0]), lambda x: x.permute(1, 2, 0), BLOCK),
    "tile": (lambda x: x.tile((2, 1, 3)), lambda x: x.tile(2, 1, 3), (2, 3)),
    "repeat": (lambda x: x.repeat(2, axis=1), lambda x: x.repeat_interleave(2, 1), BLOCK),
    "slice": (lambda x: x.slice((1, 3), (3, 0), (1, -2)), lambda x: x[1:, [3, 1]], BLOCK),
    "concatenate": (lambda *xs: nd.concatenate(xs), lambda *xs: torch.cat(xs), (1, 3), (2, 3)),
    "split_v2": (lambda x: nd.split_v2(x, (1, 3), 1)[1], lambda x: x[:, 1:3], BLOCK),
    "equal split_v2": (lambda x: nd.split_v2(x, 3, 0, True)[2], lambda x: x[2], BLOCK),
    "diag": (lambda x: x.diag(-1, 2, 0), lambda x: x.diagonal(-1, 2, 0), BLOCK),
    "diag of a vector": (lambda x: x.diag(2), lambda x: x.diag(2), (3,)),
    "depth_to_space": (
        lambda x: x.depth_to_space(2),
        lambda x: functional.pixel_shuffle(functional.channel_shuffle(x, 4), 2),
        (2, 8, 2, 3),
    ),
    "space_to_depth": (
        lambda x: x.space_to_depth(2),
        lambda x: functional.channel_shuffle(functional.pixel_unshuffle(x, 2), 3),
        (2, 3, 4, 2),
    ),
    "take": (lambda x: x.take(IDS, axis=1), lambda x: x[:, IDS], BLOCK),
    "pick": (
        lambda x: x.pick(PICKS, axis=1),
        lambda x: x.gather(1, torch.tensor(PICKS)[:, None])[:, 0],
        BLOCK,
    ),
    "gather_nd": (lambda x: nd.gather_nd(x, IDS), lambda x: x[IDS[0], IDS[1]], BLOCK),
    "where": (lambda x, y: nd.where(x > y, x, -y), lambda x, y: x.where(x > y, -y), BLOCK, BLOCK),
    "sort": (lambda x: x.sort(axis=1), lambda x: x.sort(1)[0], BLOCK),
    "topk": (lambda x: x.topk(k=2, ret_typ="value"), lambda x: x.topk(2)[0], BLOCK),
    "dot": (nd.dot, lambda x, y: torch.tensordot(x, y, 1), BLOCK, (5, 2, 2)),
    "batch_dot": (lambda x, y: nd.batch_dot(x, y, True), lambda x, y: x.mT @ y, BLOCK, (3, 4, 2)),
    "gemm2": (
        lambda x, y: nd.linalg.gemm2(x, y, transpose_b=True, alpha=0.5),
        lambda x, y: 0.5 * x @ y.T,
        (3, 4),
        (2, 4),
    ),
    "SequenceMask": (
        lambda x: nd.SequenceMask(x, value=-1, **RAGGED),
        lambda x: x.masked_fill(PADDING, -1),
        BLOCK,
    ),
    "SequenceLast": (
        lambda x: nd.SequenceLast(x, axis=1, **RAGGED),
        lambda x: x[range(4), LENGTHS - 1],
        (4, 3, 2),
    ),
    "SequenceReverse": (lambda x: nd.SequenceReverse(x, **RAGGED), reversed_sequences, BLOCK),
}


def compare(ours, theirs, *shapes):
    """Both functions on the same float64 values, and their gradients for the same head."""
    rng = np.random.default_rng(0)
    values = [rng.uniform(0.1, 0.9, shape) for shape in shapes]
    arrays = [nd.from_numpy(each) for each in values]
    tensors = [torch.tensor(each, requires_grad=True) for each in values]
    for array in arrays:
        array.attach_grad()
    with nd.autograd.record():
        found = ours(*arrays)
    expected = theirs(*tensors)
    assert_allclose(found.asnumpy(), expected.detach().numpy(), 1e-11, 1e-12, strict=True)
    head = rng.normal(size=found.shape)
    found.backward(nd.from_numpy(head))
    expected.backward(torch.tensor(head))
    for array, tensor in zip(arrays, tensors, strict=True):
        assert_allclose(array.grad.asnumpy(), tensor.grad.numpy(), 1e-9, 1e-11)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(name):
    compare(*CASES[name])


@pytest.mark.parametrize("offsets", [[0, 2, 3], [0, 0, 4, 4, 6], [0]])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("mean", False), ("sum", True)])
@pytest.mark.parametrize("sparse_grad", [False, True])
def test_embedding_bag_matches_pytorch(offsets, mode, weighted, sparse_grad):
    ids, offsets = np.array([4, 1, 4, 0, 4, 2]), np.array(offsets)
    options = {"input_dim": 7, "output_dim": 19, "mode": mode, "sparse_grad": sparse_grad}

    def theirs(table, factors=None):
        bags = torch.tensor(ids), table, torch.tensor(offsets)
        return functional.embedding_bag(*bags, mode=mode, per_sample_weights=factors)

    shapes = [(7, 19), (6,)][: 1 + weighted]
    compare(lambda *arrays: nd.EmbeddingBag(ids, offsets, *arrays, **options), theirs, *shapes)


def test_embedding_bags_gradient_lists_only_the_rows_that_were_read():
    table, sizes = nd.ones((1000, 2)), {"input_dim": 1000, "output_dim": 2}
    table.attach_grad(stype="row_sparse")
    with nd.autograd.record():
        bags = nd.array([7, 3, 7]), nd.array([0, 2]), table, nd.array([1, 2, 4])
        pooled = nd.EmbeddingBag(*bags, mode="mean", **sizes)
    pooled.backward()
    assert_array_equal(pooled.asnumpy()[:, 0], [1.5, 4])
    assert table.grad.indices.asnumpy().tolist() == [3, 7]
    assert_array_equal(table.grad.data.asnumpy()[:, 0], [1, 4.5])


@pytest.mark.parametrize("offsets", [[1], [0, 2, 1], [0, 4], [-1], []])
def test_embedding_bag_refuses_offsets_that_make_no_bags(offsets):
    with pytest.raises(opreg.OpregError, match="offset"):
        nd.EmbeddingBag(nd.zeros(3), nd.array(offsets), nd.ones((2, 2)), input_dim=2, output_dim=2)


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_csr_product_matches_scipy(stype, transposed):
    matrix = scipy.sparse.random(9, 9, 0.2, "csr", "float32", random_state=0)
    dense = np.arange(27, dtype="float32").reshape(9, 3) * (np.arange(9) % 2)[:, None].astype("f4")
    found = nd.dot(nd.array(matrix), nd.array(dense).tostype(stype), transpose_a=transposed)
    assert found.stype == ("row_sparse" if transposed else "default")
    assert_allclose(found.asnumpy(), (matrix.T if transposed else matrix) @ dense, rtol=1e-6)


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_the_norm_of_a_huge_sparse_matrix_needs_no_dense_copy(stype):
    shape = (1_000_000, 1000 if stype == "row_sparse" else 10**9)
    if stype == "csr":
        matrix = nd.sparse.csr_matrix(([3, 4], ([0, 999_999], [5, 7])), shape=shape)
    else:
        matrix = nd.sparse.row_sparse_array((np.eye(2, 1000) * [[3], [4]], [0, 9]), shape=shape)
    tracemalloc.start()
    try:
        assert matrix.norm().asscalar() == 5
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


def test_integers_divide_and_take_powers_as_in_c():
    lhs, rhs = (nd.array(v, dtype="int8") for v in ([-7, 2, -1, -1, 1], [2, -128, -128, -3, -128]))
    assert (lhs / rhs).asnumpy().tolist() == [-3, 0, 0, 0, 0]
    assert (lhs**rhs).asnumpy().tolist() == [49, 0, 1, -1, 1]


def test_a_whole_integer_sum_wraps_as_a_partial_one_does():
    values = nd.full((1, 3), 100, dtype="int8")
    assert values.sum().asscalar() == values.sum(axis=1).asscalar() == 44


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite"])
def test_special_values_are_told_apart(name):
    values = np.array([0, np.nan, np.inf, -np.inf, 3e38], "float32")
    assert_array_equal(getattr(nd.contrib, name)(values).asnumpy(), getattr(np, name)(values))
    assert [nd.all_finite(values[at : at + 1]).asscalar() for at in range(5)] == [1, 0, 0, 0, 1]


@pytest.mark.parametrize("endpoint", [False, True])
def test_linspace(endpoint):
    assert_allclose(
        nd.linspace(2, -1, 7, endpoint).asnumpy(), np.linspace(2, -1, 7, endpoint), 1e-6
    )


@pytest.mark.parametrize("ascending", [False, True])
@pytest.mark.parametrize(("size", "k"), [(10_007, 1), (10_007, 10), (40_000, 300)])
def test_topk_of_long_lines(size, k, ascending):
    data = np.random.default_rng(0).integers(0, size, (3, size)).astype("float32")
    data[1, [5, -1]], data[2, -1] = np.nan, -1
    values, places = nd.array(data).topk(k=k, ret_typ="both", is_ascend=ascending, dtype="int64")
    ordered = np.sort(data) if ascending else np.sort(data)[:, ::-1]
    np.testing.assert_array_equal(values.asnumpy(), ordered[:, :k])
    np.testing.assert_array_equal(np.take_along_axis(data, places.asnumpy(), 1), ordered[:, :k])
    assert all(len(set(line)) == k for line in places.asnumpy())


@pytest.mark.parametrize("shape", [(2, 3), (512, 17), (513, 64), (70_000, 2), (30, 40, 5)])
def test_sums_down_columns(shape):
    data, axes = np.random.default_rng(0).random(shape, "float32"), tuple(range(len(shape) - 1))
    for name in ("sum", "mean"):
        expected = getattr(data, name)(axes, "float64")
        np.testing.assert_allclose(getattr(nd, name)(data, axis=axes).asnumpy(), expected, 2e-6)
