"""Calls, executors, nets and MXNet's optimizers that share arrays, and come back at any time.

The oracle has no history: it is the same work prepared anew, on copies, on the NumPy back end.
"""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import rule

import nd
from opreg.kernel.backends import cpu_backend
from tests.trust.histories import history
from tests.trust.histories.history import assert_close
from tests.trust.histories.programs import PROGRAMS

SHAPES = [(6, 5, 3), (40, 9, 4), (130, 3, 17), (65, 32, 33)]  # Threads share the last.
READ = "gbsri"


@dataclass(eq=False)
class Operand:
    array: nd.NDArray
    model: np.ndarray
    """What it should hold. The model of a view is a view."""

    def copy(self):
        """Reading a sparse array's rows would sort them, so the model tells which are stored."""
        return nd.array(self.model, dtype=self.model.dtype).tostype(self.array.stype)


@dataclass(eq=False)
class Job:
    name: str
    run: object
    operands: list


class Arrays(history.History):
    def begin(self):
        self.jobs = []
        self.shape = self.pick(SHAPES)
        for _ in range(3):
            self.prepare()

    def new(self, letter, sparse=False):
        rows, _, width = shape = self.shape
        if letter in "ti":
            values = (
                self.random.integers(rows, size=rows) if letter == "i" else np.zeros(1, np.int64)
            )
            return Operand(nd.array(values, dtype="int64"), values)
        shape = self.pick([(rows, 1, width), (1, shape[1], 1)]) if letter == "b" else shape
        values = self.random.uniform(0.1 if letter in "vV" else -1, 1, shape).astype(np.float32)
        if not sparse:
            return Operand(nd.array(values), values)
        values[self.random.random(rows) < (0 if letter == "W" else 0.85)] = 0
        return Operand(nd.array(values).tostype("row_sparse"), values)

    def source(self, letter, sparse, job=None):
        """Something to read: new, or the memory of another operand, which some job may write."""
        known = [each for other in self.jobs for each in other.operands]
        if job and job.name == "mxnet_optimizer":  # It may take its weights one by one.
            written = [
                x.model
                for x, each in zip(job.operands, PROGRAMS[job.name][1], strict=True)
                if each not in READ
            ]
            known = [x for x in known if not any(x.model is model for model in written)]
        known = [x for x in known if x.array.stype == "default" and x.model.shape == self.shape]
        sparse = letter == "r" or (letter == "s" and (sparse or self.chance(0.3)))
        if sparse or letter == "i" or not known or self.chance(0.5):
            return self.new(letter, sparse)
        other = self.pick(known)
        if letter == "b":
            return Operand(other.array[:1], other.model[:1])
        return self.pick([other, Operand(other.array.reshape(self.shape), other.model)])

    @rule()
    def prepare(self):
        name = self.pick(list(PROGRAMS))
        make, letters, _ = PROGRAMS[name]
        sparse = letters[0] == "R" or (letters[0] == "W" and self.chance(0.4))
        operands = [
            self.source(each, sparse) if each in READ else self.new(each, sparse and each.isupper())
            for each in letters
        ]
        self.jobs = [*self.jobs[-4:], Job(name, make(*[x.array for x in operands]), operands)]
        self.run(self.jobs[-1], self.random.integers(1, 4))

    def run(self, job, times):
        (make, letters, _), rate = PROGRAMS[job.name], self.pick([0.1, 0.25, 0.5])
        for _ in range(times):
            with cpu_backend("numpy"):
                copies = [each.copy() for each in job.operands]
                make(*copies)(rate, *copies)
            job.run(rate, *[each.array for each in job.operands])
            for letter, operand, expected in zip(letters, job.operands, copies, strict=True):
                if letter not in READ:
                    self.accept(operand, expected.asnumpy())
        self.check_all(sparse=False)

    def accept(self, operand, expected):
        """Rounding must not add up. But a read sorts a sparse array, so most are put off."""
        if operand.array.stype == "default" or self.chance(0.3):
            assert_close(found := operand.array.asnumpy(), expected, 2e-5)
            expected = found
        operand.model[...] = expected
        if np.abs(expected).max() > 1e6:  # Jobs that feed each other grow until they overflow.
            operand.array *= 2.0**-20
            operand.model *= 2.0**-20

    def check_all(self, sparse):
        for operand in (each for job in self.jobs for each in job.operands):
            if operand.array.stype == "default":
                assert (operand.array.asnumpy() == operand.model).all()
            elif sparse:
                assert_close(operand.array.asnumpy(), operand.model, 2e-5)
                assert (np.diff(operand.array.indices.asnumpy()) > 0).all()

    @rule()
    def run_all(self):
        for job in self.jobs:
            self.run(job, 1)

    def swap(self, job):
        _, letters, bound = PROGRAMS[job.name]
        for at, letter in enumerate(letters):
            if letter in READ and not bound and self.chance(0.7):
                job.operands[at] = self.source(
                    letter, job.operands[0].array.stype != "default", job
                )

    @rule(times=st.integers(1, 4))
    def feed(self, times):
        job = self.pick(self.jobs)
        for _ in range(times):
            self.swap(job)
            self.run(job, self.random.integers(1, 3))

    @rule()
    def edit(self):
        operand, row = self.pick(self.pick(self.jobs).operands), self.random.integers(self.shape[0])
        if operand.array.stype == "default" and operand.model.shape == self.shape:
            self.pick([operand.array, np.asarray(operand.array)])[row] = operand.model[row] = 0.5

    @rule()
    def resize(self):
        """The same job, on arrays of another shape for a while."""
        shape, jobs = self.shape, self.jobs
        self.shape, self.jobs, old = self.pick(SHAPES[:3]), [], self.pick(jobs)
        make, letters, bound = PROGRAMS[old.name]
        operands = [self.new(each, each in "rR") for each in letters]
        fresh = bound or "t" in letters
        run = make(*[each.array for each in operands]) if fresh else old.run
        self.run(Job(old.name, run, operands), 3)
        self.shape, self.jobs = shape, jobs

    @rule()
    def save(self):
        path = self.folder / "arrays.params"
        arrays = [each.array for each in self.pick(self.jobs).operands]
        nd.save(path, arrays)
        self.interrupted(lambda: nd.save(path, arrays))
        for found, array in zip(nd.load(path), arrays, strict=True):
            assert (found.asnumpy() == array.asnumpy()).all()
        self.check_all(sparse=True)

    @rule()
    def interrupt(self):
        """What it was writing is then anyone's guess, but the job goes on from what that shows."""
        job = self.pick(self.jobs)
        self.swap(job)
        arrays = [each.array for each in job.operands]
        self.interrupted(lambda: job.run(0.2, *arrays))
        for letter, operand in zip(PROGRAMS[job.name][1], job.operands, strict=True):
            if letter not in READ:
                operand.model[...] = operand.array.asnumpy()
        self.run(job, 2)


@pytest.mark.parametrize("length", history.LENGTHS)
def test_histories(length):
    Arrays.check(12, length)
