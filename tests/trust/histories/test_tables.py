"""Tables of every kind on both fronts, beside one dense PyTorch embedding in float64."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

import nd
from nd.tables.pytorch import functional
from opreg import torch_nn, torch_optim
from tests.needs import needs_table_files
from tests.trust.histories import history
from tests.trust.histories.history import assert_close

ROWS, WIDTH, CAPACITY = 48, 4, 10
FIRST = np.random.default_rng(0).normal(size=(ROWS, WIDTH))
STRIDE = -(2**57) - 1  # A keyed table knows row i by the id i * STRIDE.
KINDS = ["plain", "keyed", "capacity", "files", "keyed files"]
CLOSED_FORMS = [
    ("AdamW", {"weight_decay": 0.1}),
    ("Adam", {"amsgrad": True}),
    ("SGD", {"momentum": 0.8, "weight_decay": 0.1}),
    ("RMSprop", {"eps": 0.01}),
    ("Adagrad", {"initial_accumulator_value": 0.1}),
]
OTHERS = [("Adam", {"weight_decay": 0.1}), ("NAdam", {}), ("Adamax", {})]
LAZY = [("SparseAdam", {}), ("Adagrad", {})]


class OnArrays:
    optim = nd.optim

    def __init__(self, rows, **options):
        if "init" in options:
            self.table = nd.Table(rows, WIDTH, dtype="float64", **options)
        else:
            self.table = nd.Table.from_array(FIRST, **options)
        self.weight = self.table

    def rows(self, ids):
        return self.table(ids).asnumpy()

    def backward(self, ids, pulls):
        with nd.autograd.record():
            rows = self.table(ids)
        rows.backward(nd.array(pulls, dtype="float64"))

    peek = rows

    def backward_through(self, batches):
        with nd.autograd.record():
            found = [self.table(ids) for ids, _ in batches]
        nd.autograd.backward(found, [nd.array(pulls, dtype="float64") for _, pulls in batches])

    def numpy(self, array):
        return array.asnumpy()

    def scale(self, array, row, factor):
        array[row] *= factor


class OnTensors:
    optim = torch_optim

    def __init__(self, rows, **options):
        if "init" in options:
            self.table = torch_nn.Embedding(rows, WIDTH, dtype=torch.float64, **options)
        else:
            self.table = torch_nn.Embedding.from_pretrained(torch.tensor(FIRST), False, **options)

    weight = property(lambda self: self.table.weight)

    def rows(self, ids):
        return self.numpy(self.table.eval()(torch.tensor(ids)))

    def backward(self, ids, pulls):
        self.table.train()(torch.tensor(ids)).backward(torch.tensor(pulls))

    def peek(self, ids):
        """It leaves the layer's mode alone, and so must add no id."""
        with torch.no_grad():
            return (
                self.weight[torch.tensor([0])]
                if self.table.num_embeddings is None
                else self.table(torch.tensor(ids))
            )

    def backward_through(self, batches):
        found = [self.table.train()(torch.tensor(ids)) for ids, _ in batches]
        for rows, (_, pulls) in zip(found, batches, strict=True):
            rows.backward(torch.tensor(pulls))

    def numpy(self, array):
        return array.detach().clone().numpy()

    def scale(self, array, row, factor):
        array.detach()[row] *= factor


class Oracle:
    """Its second half is never looked up, and so has what an evicted row comes back with."""

    def __init__(self, name, options, sparse, capacity):
        first = torch.tensor(np.concatenate([FIRST, FIRST]))
        self.layer = torch.nn.Embedding.from_pretrained(first, False, sparse=sparse)
        self.optimizer = getattr(torch.optim, name)(self.layer.parameters(), **options)
        self.capacity, self.known = capacity, []
        """The rows that a keyed table has, from the one unused for longest."""

    def arrays(self):
        state = self.optimizer.state.get(self.layer.weight, {})
        states = {name: each for name, each in state.items() if np.ndim(each) == 2}
        return {"weight": self.layer.weight.detach(), **states}

    def meet(self, rows):
        self.known = [row for row in self.known if row not in rows] + list(rows)
        while len(self.known) > self.capacity:
            row = self.known.pop(0)
            for array in self.arrays().values():
                array[row] = array[ROWS + row]

    def step(self, rows, pulls):
        self.optimizer.zero_grad()
        self.layer(torch.tensor(rows)).backward(torch.tensor(pulls))
        with torch.sparse.check_sparse_tensor_invariants():
            self.optimizer.step()


class Tables(history.History):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.ours = kind, None

    def begin(self):
        if "files" in self.kind:
            needs_table_files()
        self.side = self.pick([OnArrays, OnTensors])
        self.keyed, self.sparse = self.kind not in ("plain", "files"), self.chance(0.2)
        choices = LAZY if self.sparse else CLOSED_FORMS * 2 + OTHERS * (not self.keyed)
        self.name, options = self.pick(choices)
        self.options, self.stride = {"lr": 0.05, **options}, STRIDE if self.keyed else 1
        self.capacity = CAPACITY if self.kind == "capacity" else ROWS
        self.oracle, self.saved = Oracle(self.name, self.options, self.sparse, self.capacity), None
        self.open()

    def open(self):
        options = {"sparse": self.sparse}
        if self.kind != "plain":
            stride = self.stride
            options["init"] = lambda ids: FIRST[ids // stride]
            options["path"] = self.folder / "table" if "files" in self.kind else None
            options["capacity"] = CAPACITY if self.kind == "capacity" else None
        self.ours = self.side(None if self.keyed else ROWS, **options)
        self.optimizer = getattr(self.side.optim, self.name)([self.ours.weight], **self.options)
        self.follow_rate()

    def teardown(self):
        if self.ours and "files" in self.kind:
            self.ours.table.close()
        super().teardown()

    def follow_rate(self):
        self.optimizer.param_groups[0]["lr"] = self.oracle.optimizer.param_groups[0]["lr"]

    def batch(self):
        """Low rows come often, and high ones seldom."""
        rows = np.unique((ROWS ** self.random.random(5)).astype(int) - 1)
        return rows, self.random.normal(size=(len(rows), WIDTH))

    def backward(self, rows, pulls):
        self.optimizer.zero_grad()
        self.ours.backward(rows * self.stride, pulls)
        self.oracle.meet(rows)

    @rule(steps=st.integers(1, 4))
    def train(self, steps):
        for _ in range(steps):
            self.backward(*(batch := self.batch()))
            self.optimizer.step()
            self.oracle.step(*batch)
        self.evaluate(self.batch()[0])

    def evaluate(self, rows):
        expected = self.oracle.arrays()["weight"].numpy()[rows]
        if self.keyed:
            expected[~np.isin(rows, self.oracle.known)] = 0
        assert_close(self.ours.rows(rows * self.stride), expected, 1e-6)

    def places(self):
        """The oracle's row for each of ours."""
        if not self.keyed:
            return np.arange(ROWS)
        rows = np.asarray(self.ours.table.ids) // self.stride
        assert sorted(rows) == sorted(self.oracle.known)
        return rows

    def arrays(self):
        return {"weight": self.ours.weight, **self.optimizer.state.get(self.ours.weight, {})}

    @rule()
    def read_all(self):
        rows, arrays = self.places(), self.arrays()
        for name, expected in self.oracle.arrays().items():
            if name in arrays:
                assert_close(self.ours.numpy(arrays[name])[: len(rows)], expected[rows], 1e-6)

    @rule()
    def change_the_rate(self):
        self.oracle.optimizer.param_groups[0]["lr"] = self.random.uniform(0.01, 0.1)
        self.follow_rate()
        self.train(2)

    @rule()
    def edit(self):
        rows, arrays, expected = self.places(), self.arrays(), self.oracle.arrays()
        name = self.pick(sorted(arrays.keys() & expected.keys()))
        if len(rows):
            at = int(self.random.integers(len(rows)))
            self.ours.scale(arrays[name], at, 1.5)
            expected[name][rows[at]] *= 1.5
        self.train(2)

    @precondition(lambda self: self.side is OnTensors)
    @rule()
    def touch_a_few_rows(self):
        weight, rows, expected = self.ours.weight, self.places(), self.oracle.arrays()["weight"]
        if len(rows):
            at = torch.from_numpy(self.random.permutation(len(rows))[:3])
            assert_close(weight[at].detach(), expected[rows[at.numpy()]], 1e-6)
            with torch.no_grad():
                weight[at] = 0.5 * weight[at]
            expected[rows[at.numpy()]] *= 0.5
            assert weight.data.shape[1] == WIDTH
        with torch.autograd.set_detect_anomaly(self.chance(0.5)):
            self.train(2)

    @precondition(lambda self: self.side is OnTensors)
    @rule()
    def export(self):
        self.train(2)
        rows, layer = np.arange(ROWS), self.ours.table
        plain = torch_nn.to_torch(layer)
        if not self.keyed and self.chance(0.5):
            torch.jit.save(torch.jit.script(layer), self.folder / "script")
            plain = torch.jit.load(self.folder / "script")
        assert_close(
            plain(torch.tensor(rows * self.stride)).detach(),
            self.ours.rows(rows * self.stride),
            1e-9,
        )

    @precondition(lambda self: self.kind != "capacity")
    @rule()
    def keep_two_graphs_in_flight(self):
        batches = self.batch(), self.batch()
        self.optimizer.zero_grad()
        self.ours.backward_through([(rows * self.stride, pulls) for rows, pulls in batches])
        for rows, _ in batches:
            self.oracle.meet(rows)
        self.optimizer.step()
        self.oracle.step(*map(np.concatenate, zip(*batches, strict=True)))
        self.evaluate(np.arange(ROWS))

    @rule()
    def read_in_a_thread(self):
        ids, training = np.arange(ROWS) * self.stride, threading.Event()

        def read():
            while training.is_set():
                self.ours.peek(ids)

        training.set()
        with ThreadPoolExecutor(1) as pool:
            reader = pool.submit(read)
            try:
                self.train(3)
            finally:
                training.clear()
            reader.result()

    @rule()
    def reload_the_states(self):
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        self.train(2)

    @precondition(lambda self: self.kind != "plain")
    @rule()
    def save(self):
        if self.chance(0.3):
            self.interrupted(lambda: self.ours.table.save(self.folder / "saved"))
        self.ours.table.save(self.folder / "saved")
        self.saved = copy.deepcopy(self.oracle)
        self.train(2)

    @precondition(lambda self: self.saved)
    @rule()
    def go_back(self):
        if self.chance(0.3):
            self.interrupted(lambda: self.ours.table.load(self.folder / "saved"))
        elif "files" not in self.kind and self.chance(0.5):
            self.open()
        self.ours.table.load(self.folder / "saved")
        self.oracle = copy.deepcopy(self.saved)
        self.follow_rate()
        self.train(2)

    @precondition(lambda self: "files" in self.kind)
    @rule()
    def reopen(self):
        self.ours.table.close()
        self.open()
        self.train(2)

    @precondition(lambda self: "files" not in self.kind)
    @rule()
    def copy_all(self):
        self.optimizer.zero_grad()
        self.ours, self.optimizer = copy.deepcopy((self.ours, self.optimizer))
        self.train(2)

    @rule()
    def interrupt_a_read(self):
        self.train(3)
        ids = np.arange(ROWS) * self.stride
        reads = [lambda: self.ours.rows(ids), lambda: self.ours.numpy(self.ours.weight)]
        self.interrupted(self.pick(reads))
        self.evaluate(np.arange(ROWS))

    @rule()
    def interrupt_a_lookup(self):
        rows, pulls = self.batch()
        self.optimizer.zero_grad()
        self.interrupted(lambda: self.ours.backward(rows * self.stride, pulls))
        nd.autograd.set_recording(False), nd.autograd.set_training(False)
        self.backward(rows, pulls)
        self.train(1)

    @rule()
    def interrupt_a_step(self):
        """It is taken whole, or not at all."""

        def count():
            return int(self.optimizer.state.get(self.ours.weight, {}).get("step", 0))

        self.backward(*(batch := self.batch()))
        before = count()
        self.interrupted(self.optimizer.step)
        if count() > before:
            self.oracle.step(*batch)
        self.evaluate(batch[0])
        self.train(1)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|Anomaly)")
@pytest.mark.parametrize("length", history.LENGTHS)
@pytest.mark.parametrize("kind", KINDS)
def test_histories(kind, length, monkeypatch):
    monkeypatch.setattr(functional, "SMALL", 0)
    Tables.check(3, length, kind)
