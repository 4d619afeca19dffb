"""nd.Table, against a plain array that has a dense gradient."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import nd
import opreg
from nd import autograd

ROWS, WIDTH = 30, 5
VALUES = np.random.default_rng(0).standard_normal((ROWS, WIDTH))
SIZES = {"input_dim": ROWS, "output_dim": WIDTH}


def integers(values, ctx=None):
    return nd.array(values, ctx, "int64")


class Run:
    def __init__(self, table, name="AdamW", sparse=False, ctx=None, **options):
        self.weight = nd.array(VALUES, ctx, "float64")
        if table:
            self.weight = nd.Table.from_array(self.weight, sparse)
        else:
            self.weight.attach_grad(stype="row_sparse" if sparse else None)
        self.optimizer = getattr(nd.optim, name)([self.weight], lr=0.05, **options)
        self.random = np.random.default_rng(1)

    def loss(self):
        weight, ctx = self.weight, self.weight.context
        ids, members = (integers(ROWS ** self.random.random(n) // 1, ctx) for n in (3, 4))
        offsets, factors = integers([0, 1, 1], ctx), nd.array([1, 2, 3, 4], ctx, "float64")
        if isinstance(weight, nd.Table):
            rows, bags = weight.lookup(ids), weight.pool(members, offsets, factors, "mean")
        else:
            rows = nd.Embedding(ids, weight, **SIZES, sparse_grad=True)
            bags = nd.EmbeddingBag(members, offsets, weight, factors, **SIZES, mode="mean")
        return nd.square(rows + bags - 1).sum()

    def train(self, steps=8, loss=loss):
        for _ in range(steps):
            with autograd.record():
                total = loss(self)
            total.backward()
            self.optimizer.step()
        return self


def assert_alike(read, runs):
    found, expected = (np.asarray(read(run)) for run in runs)
    np.testing.assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "options", "path"),
    [
        ("AdamW", {"max_grad_norm": 1.0}, "catch-up"),
        ("AdamW", {"sparse": True}, "listed rows"),
        ("SGD", {"momentum": 0.9, "sparse": True}, "catch-up"),
        ("SGD", {"momentum": 0.9, "lazy_update": True}, "catch-up"),
        ("RowWiseAdagrad", {}, "listed rows"),
        ("Lion", {}, "replay"),
        ("LAMB", {}, "every row"),
    ],
    ids=str,
)
def test_training(name, options, path):
    runs = [Run(table, name, **options).train(25) for table in (True, False)]
    assert runs[0].weight.update_path.startswith(path)
    assert runs[0].weight.grad.stype == "row_sparse"
    assert_alike(lambda run: run.weight, runs)


def test_training_leaves_rows_behind():
    run = Run(True).train()
    assert (run.weight.shape, len(run.weight), run.weight.dtype) == (VALUES.shape, ROWS, np.float64)
    assert (run.weight._unwatched.array[0] == VALUES[0]).all()
    assert (run.weight[0].asnumpy() != VALUES[0]).all()


@pytest.mark.parametrize(
    "read",
    [
        lambda run: run.weight + 0,
        lambda run: run.weight[2:],
        lambda run: np.from_dlpack(run.weight),
        lambda run: copy.deepcopy(run.weight),
        lambda run: pickle.loads(pickle.dumps(run.weight)),
        lambda run: run.optimizer.state[run.weight]["exp_avg"],
        lambda run: run.optimizer.state_dict()["state"][0]["exp_avg_sq"],
    ],
)
def test_reads(read):
    assert_alike(read, [Run(table).train() for table in (True, False)])


def test_a_view_stays_current_while_it_lives():
    runs = [Run(table).train() for table in (True, False)]
    views = {run: np.asarray(run.weight)[1:] for run in runs}
    assert_alike(lambda run: views[run.train()], runs)
    assert "shares the memory" in runs[0].weight.update_path
    views.clear()
    assert runs[0].train().weight.update_path == "catch-up"


def test_writes_ties_accumulation_and_resuming(tmp_path):
    runs = [Run(table).train() for table in (True, False)]
    for run in runs:
        run.weight[3] = 1
        run.train(2, lambda run: run.loss() + nd.dot(run.weight, run.weight.T).mean()).train()
        run.optimizer.save(tmp_path / "states")
        nd.save(tmp_path / "weight.npz", {"table": run.weight})
        run.train().optimizer.load(tmp_path / "states")
        run.weight[:] = nd.load(tmp_path / "weight.npz")["table"]
        run.weight.attach_grad("add")
        run.train(4).optimizer.zero_grad(set_to_none=False)
        run.train(4)
    assert runs[0].weight.update_path == "catch-up"
    assert_alike(lambda run: run.weight, runs)


@pytest.mark.parametrize("rows", [1, 63, 64, 65, 6399, 6400, 70_000, 5_000_000])
def test_repeated_ids_are_summed_however_large_the_table(rows):
    """Ids are grouped by a bit for each row, or by a sort of one, two or three passes."""
    random, table = np.random.default_rng(rows), nd.Table.from_array(np.zeros((rows, 1), "f2"))
    for count, bags in ((100, 100), (100, 9), (3, 1), (0, 2)):
        ids = random.choice([0, rows - 1, *random.integers(rows, size=20)], count)
        offsets, head = np.arange(bags) * count // bags, random.integers(1, 9, (bags, 1))
        with autograd.record():
            found = table.lookup(ids) if bags == count else table.pool(ids, offsets)
        found.backward(nd.array(head, dtype="f2"))
        listed, places = np.unique(ids, return_inverse=True)
        sums = np.bincount(places, head[:, 0].repeat(np.diff(offsets, append=count)))
        np.testing.assert_array_equal(table.grad.indices.asnumpy(), listed)
        np.testing.assert_array_equal(table.grad.data.asnumpy()[:, 0], sums)


def stepper(table, **options):
    """A function that takes steps on the gradient of row 0."""
    optimizer = nd.optim.AdamW([table], **options)
    with autograd.record():
        loss = table.lookup([0]).sum()
    loss.backward()

    def steps(count):
        for _ in range(count):
            optimizer.step()

    return steps


def peak_bytes(steps, count):
    tracemalloc.start()
    try:
        steps(count)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_catching_up_adds_under_eight_bytes_a_row():
    rows = 1_000_000
    stepper(nd.Table(9, 1))(2)  # What is made only once does not count.
    lazy, dense = (peak_bytes(stepper(nd.Table(rows, 1, sparse=s)), 2) for s in (True, False))
    assert 4 * rows < dense - lazy < 8 * rows


@pytest.mark.slow
def test_the_history_stays_bounded_over_a_million_steps():
    table = nd.Table.from_array(VALUES)
    steps = stepper(table, lr=1e-4)
    early = peak_bytes(steps, 5000)
    steps(990_000)
    assert peak_bytes(steps, 5000) < 1.5 * early < 2_000_000
    assert table.update_path == "catch-up"
    np.testing.assert_allclose(table[1:].asnumpy(), VALUES[1:] * (1 - 1e-6) ** 1e6, rtol=1e-8)


def test_a_new_table_and_ids_of_any_kind():
    table = nd.Table(2000, 8, dtype="float16")
    values = table.asnumpy()
    assert values.dtype == np.float16
    assert values.astype("f4").std() == pytest.approx(1, abs=0.05)
    for ids in ([[1, 2], [3, 1]], np.array([5], "int32"), nd.array([7, 7]), 4, []):
        np.testing.assert_array_equal(table(ids).asnumpy(), values[np.asarray(ids).astype(int)])
    np.testing.assert_array_equal(table.pool([9], [0, 1]).asnumpy(), [values[9], np.zeros(8)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nd.Table(3, 2).lookup([1, 3]), r"Table.lookup: id 3 is outside \[0, 3\)"),
        (lambda: nd.Table(3, 2).lookup([0.5]), "not a whole number"),
        (lambda: nd.Table(3, 2).lookup(["a"]), "Table.lookup"),
        (lambda: nd.Table(3, 2).pool([1], [1]), "offsets must start at 0"),
        (lambda: nd.Table(0, 2), "rows"),
        (lambda: nd.Table(3, 2, dtype="int32"), "int32"),
        (lambda: nd.Table.from_array(np.ones(3)), "matrix"),
        (lambda: nd.Table.from_array([[1, 2]]), "floats"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(opreg.OpregError, match=message):
        call()
