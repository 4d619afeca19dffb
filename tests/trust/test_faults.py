"""Ctrl-C, threads, fork and the interpreter's exit."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nd
import opreg
import sym
from tests.trust.processes import output_of

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and interval timers")


@posix
def test_ctrl_c_returns_only_once_every_worker_has_stopped():
    # Each step adds 1 everywhere, so a worker still writing, or cut short, leaves two values.
    interrupts, torn = output_of("""
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        weight, grad = nd.zeros(1 << 21), nd.full(1 << 21, -1)
        values, interrupts, torn = np.asarray(weight), 0, 0
        nd.sgd_update(weight, grad, lr=1, out=weight)
        for delay in np.geomspace(1e-5, 1e-2, 30):
            for target in (weight, values):
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay)
                    while True:
                        nd.sgd_update(target, grad, lr=1, out=target)
                except KeyboardInterrupt:
                    interrupts += 1
                    torn += int(np.ptp(values[::-4096].copy()) > 0)
        before = values[0]
        nd.sgd_update(weight, grad, lr=1, out=weight)
        print(interrupts, torn + int((values != before + 1).any()))
    """)
    assert (interrupts, torn) == ("60", "0")


def train(seed):
    """Compiles, records, binds and runs threaded kernels, on arrays of its own."""
    weight = nd.array(np.random.default_rng(seed).normal(size=(300, 256 + seed % 2)))
    weight.attach_grad(stype="row_sparse")
    mean, var, ids = nd.zeros(weight.shape), nd.zeros(weight.shape), nd.arange(900) % 299
    sizes = {"input_dim": 300, "output_dim": weight.shape[1], "sparse_grad": True}
    executor = sym.tanh(sym.var("x") * seed).bind(opreg.cpu(), [weight])
    for step in range(1, 6):
        with nd.autograd.record():
            loss = nd.Embedding(ids, weight, **sizes).sin().sum()
        loss.backward()
        nd.adam_update(weight, weight.grad, mean, var, lr=0.01 * seed / step, out=weight)
    return executor.forward()[0].asnumpy()


def test_threads_get_the_answers_that_they_would_alone():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(train, range(1, 9)))
    finally:
        sys.setswitchinterval(interval)
    for seed, found in enumerate(together, 1):
        assert_array_equal(found, train(seed))


@posix
def test_a_child_works_whatever_other_threads_were_doing_at_the_fork():
    statuses = output_of("""
        import itertools, os, signal, sys, threading
        import opreg.device.randomness

        def work(number):
            nd.random.seed(number)
            noise = nd.random.uniform(shape=(1 << 16) + number)
            weight = nd.zeros(noise.shape)
            nd.sgd_update(weight, nd.ones(noise.shape), lr=1, out=weight)
            opreg.update_op(name="user_fork", replace=True)(lambda weight: weight * number)
            return (nd.user_fork(weight).asnumpy() == -number).all()

        def keep_busy(task):
            for number in itertools.count():
                task(number)

        work(1)
        sys.setswitchinterval(1e-4)
        tasks = [
            lambda number: nd.random.seed(number) or nd.random.normal(),
            lambda number: nd.random.normal(shape=1 << 16),
            lambda number: nd.empty((0, number)),
            lambda number: nd.ones(1 << 17).exp(),
        ]
        for task in tasks:
            threading.Thread(target=keep_busy, args=(task,), daemon=True).start()
        for number in range(12):
            if not (child := os.fork()):
                signal.alarm(30)
                nd.random.uniform()
                os._exit(0 if work(number) else 1)
            print(os.waitpid(child, 0)[1])
    """)
    assert statuses == ["0"] * 12


def test_the_interpreter_exits_while_kernels_run_and_may_run_one_on_its_way_out():
    assert output_of("""
        import atexit, threading
        started = threading.Event()

        def forever(weight, grad):
            while True:
                nd.sgd_update(weight, grad, lr=1, out=weight)
                started.set()

        atexit.register(lambda: print(float(nd.sqrt(nd.full(1 << 20, 9)).min())))
        arrays = nd.ones(1 << 23), nd.ones(1 << 23)
        threading.Thread(target=forever, args=arrays, daemon=True).start()
        started.wait()
    """) == ["3.0"]
