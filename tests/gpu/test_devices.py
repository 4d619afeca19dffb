"""Where arrays lie, how they move, and when the host waits."""

import numpy as np
import pytest

import nd
import nd.optim
import opreg
from nd.ndarray import storage_of
from operators.tensor import matrices
from opreg.device.context import CPU, activated, array_module, sparse_module
from opreg.kernel import arrays
from opreg.storage.borrowed import borrowed
from tests.gpu.scenes import MATRIX, STYPES


def test_memory_is_borrowed_by_its_address(gpu):
    """That is how PyTorch's tensors are reached."""
    owner = storage_of(nd.array(MATRIX, gpu))
    transposed = borrowed(owner.address, owner.spec.but(shape=(3, 4)), (4, 12), owner)
    assert transposed.spec.ctx == gpu
    np.testing.assert_array_equal(transposed.array.get(), MATRIX.T)


@pytest.mark.parametrize("source", STYPES)
@pytest.mark.parametrize("target", STYPES)
def test_copies_between_devices(source, target, gpu):
    array = nd.array(MATRIX).tostype(source)
    for ctx in (gpu, opreg.gpu(0), CPU):
        assert array.as_in_context(ctx).context == array.copyto(ctx).context == ctx
        copied = array.copyto(nd.zeros(MATRIX.shape, ctx, stype=target))
        np.testing.assert_array_equal(copied.asnumpy(), MATRIX)
        array = array.as_in_context(ctx)
        array.wait_to_read()
    nd.waitall()


def test_cupys_own_arrays_are_shared_or_copied(gpu):
    xp = array_module(gpu)
    with activated(gpu):
        weight, grad = xp.ones((4, 6), "float32"), xp.array(MATRIX)
        matrices = sparse_module(gpu).csr_matrix(grad), sparse_module(gpu).coo_matrix(grad)
    nd.signsgd_update(weight[:, ::2], grad, lr=1, out=weight[:, ::2])
    np.testing.assert_array_equal(weight.get()[:, ::2], 1 - np.sign(MATRIX))
    for source in (grad, *matrices):
        np.testing.assert_array_equal(nd.array(source, gpu).asnumpy(), MATRIX)


def test_inputs_on_two_devices_are_refused(gpu):
    here, there = nd.ones(3), nd.ones(3, gpu)
    with pytest.raises(opreg.OpregError, match=rf"grad is on gpu\({gpu.device_id}\).* on cpu\(0\)"):
        nd.signsgd_update(here, there, lr=1, out=here)
    with pytest.raises(opreg.OpregError, match=r"out has device cpu\(0\)"):
        nd.signsgd_update(there, there, lr=1, out=here)
    with pytest.raises(opreg.OpregError, match=r"lr is on cpu\(0\)"):
        nd.signsgd_update(there, there, lr=nd.ones(1), out=there)
    assert here.asnumpy().tolist() == there.asnumpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: nd.sparse.row_sparse_array(([[1]], [3]), shape=(3, 1)),
        lambda: nd.sparse.csr_matrix(([1], [3], [0, 1]), shape=(1, 3)),
        lambda: nd.Embedding(nd.array([4]), nd.ones((4, 2)), input_dim=4, output_dim=2),
        lambda: nd.ones(3)[nd.array([3])],
    ],
)
def test_an_index_out_of_range_does_not_wrap(mistake, gpu):
    with gpu, pytest.raises(IndexError, match="outside"):
        mistake()


def test_a_schedule_feeds_an_update_without_waiting(gpu, record):
    weight, grad, counter = nd.ones(4, gpu), nd.ones(4, gpu), nd.array([2], dtype="int64")
    record.waits.clear()
    rate = nd.learning_rate(counter, base_lr=1, policy="exp", gamma=0.5, ctx=gpu)
    nd.signsgd_update(weight, grad, lr=rate, out=weight)
    assert (rate.context, record.waits) == (gpu, [])
    assert weight.asnumpy().tolist() == [0.75] * 4


def test_seeds_repeat_on_the_device(gpu):
    draws = []
    for seed in (1, 1, 2):
        nd.random.seed(seed)
        draws.append(nd.random.normal(shape=50, ctx=gpu).asnumpy())
    assert (draws[0] == draws[1]).all()
    assert (draws[0] != draws[2]).any()


def test_a_strided_array_moves_between_gpus_once_its_source_is_done(gpu, record):
    with activated(gpu):
        columns = array_module(gpu).array(MATRIX)[:, ::2]
    copy = nd.array(columns, opreg.gpu(0))
    assert record.waits == ["Stream.synchronize"] * 2
    np.testing.assert_array_equal(copy.asnumpy(), MATRIX[:, ::2])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dlpack_shares_device_memory(dtype, gpu):
    array = nd.array(MATRIX, gpu, dtype)
    shared = nd.from_dlpack(storage_of(array).array if dtype == "float32" else Foreign(array))
    shared[:] = 2
    assert (shared.context, shared.dtype) == (gpu, array.dtype)
    assert (array.asnumpy() == 2).all()


class Foreign:
    """Shows nothing of an array but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_the_largest_of_a_long_row_with_nan(gpu):
    values = np.random.default_rng(0).permutation(2000).astype("float32")
    values[::700] = np.nan
    found = nd.topk(nd.array(values, gpu), k=8, ret_typ="value").asnumpy()
    np.testing.assert_array_equal(found, np.sort(values)[:-9:-1])


REPEATS = [2, 0, -1, 0]
ALL = slice(None)


@pytest.mark.parametrize(
    "key",
    [
        REPEATS,
        (ALL, REPEATS),
        (None, ..., REPEATS),
        (slice(1, 3), [[0], [0]], REPEATS),
        (1, ALL, REPEATS),
        (ALL, REPEATS, ..., [1]),
        ([1, 1], np.array([True, False, False])),
        [0, 1],
        [],
    ],
    ids=str,
)
def test_of_repeated_indices_the_last_is_stored(key, gpu):
    expected = np.zeros((3, 3, 3), "float32")
    array, shape = nd.array(expected, gpu), expected[key].shape
    for given in (shape, shape[-1:]):
        expected[key] = array[key] = np.arange(np.prod(given)).reshape(given)
        np.testing.assert_array_equal(array.asnumpy(), expected)


def test_only_dense_gpu_arrays_have_the_cuda_array_interface(gpu):
    array = nd.array(MATRIX, gpu)
    interface = array[1:].__cuda_array_interface__
    assert (interface["shape"], interface["typestr"]) == ((3, 3), "<f4")
    assert interface["data"] == (storage_of(array).address + 12, False)
    for other in (nd.array(MATRIX), array.tostype("csr"), array.astype("bfloat16")):
        assert not hasattr(other, "__cuda_array_interface__")


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_csr_times_a_table_hands_on_only_the_rows_that_it_names(dtype, gpu, monkeypatch):
    table, seen = np.arange(2000).reshape(1000, 2) % 7, []
    matrix = np.zeros((2, 1000), int)
    matrix[[0, 0, 1], [3, 900, 3]] = 1, 2, 3
    times = matrices._times
    monkeypatch.setattr(matrices, "_times", lambda a, b: seen.append(b.shape) or times(a, b))
    product = nd.dot(nd.array(matrix, gpu, dtype).tostype("csr"), nd.array(table, gpu, dtype))
    np.testing.assert_array_equal(product.asnumpy(), matrix @ table)
    assert seen == [(3, 2)]


def test_an_integer_op_is_not_cut_into_the_cpus_blocks(gpu, monkeypatch):
    blocks, run = [], arrays._Block.run
    monkeypatch.setattr(arrays._Block, "run", lambda block: blocks.append(run(block)))
    total = nd.ones(1 << 20, gpu, "int32") + 1
    assert len(blocks) == 1
    assert (total.asnumpy() == 2).all()


def test_a_csr_product_is_refused_if_float64_rounds_its_integers(gpu):
    eye = nd.eye(1, ctx=gpu, dtype="int64").tostype("csr")
    with pytest.raises(opreg.OpregError, match="round beyond"):
        nd.dot(eye, nd.full((1, 1), 2**53 + 1, gpu, "int64"))


def test_no_context_is_made_on_a_device_that_is_not_used(gpu, record):
    record.contexts.clear()
    nd.waitall()
    assert not record.contexts
    weight = nd.ones(3, gpu)
    weight.grad = weight * 2
    (optimizer := nd.optim.Adam([weight], max_grad_norm=9)).step()
    weight.wait_to_read()
    nd.waitall()
    assert optimizer.grad_norm == pytest.approx(12**0.5)
    assert record.contexts == {gpu.device_id}


def test_a_device_that_is_used_stays_the_current_one(gpu, record):
    nd.ones(3, gpu).wait_to_read()
    assert record.Device().id == 0


def test_nor_does_work_under_pytorch_make_one_or_change_the_device(gpu, cuda, record):
    import torch

    record.contexts.clear()
    layer = opreg.torch_nn.Embedding(9, 2)
    layer(torch.tensor([1])).sum().backward()
    opreg.torch_optim.AdamW(layer.parameters()).step()
    assert (record.contexts, record.Device().id) == ({gpu.device_id}, 0)
