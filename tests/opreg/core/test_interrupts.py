"""Signals wait for a table's rows, and are neither lost nor left with another handler."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nd


def table_that_raises(number):
    def init(ids):
        signal.raise_signal(number)
        return np.ones((len(ids), 2))

    return nd.Table(None, 2, init=init)


def look_up(table):
    with nd.autograd.train_mode():
        return table([7, 9])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_handler_runs_once_the_rows_are_added(number):
    def handler(*_):
        seen.append(table.ids.asnumpy().tolist())

    seen, table, old = [], table_that_raises(number), signal.signal(number, handler)
    try:
        look_up(table)
        assert seen == [[7, 9]]
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, old)


def test_a_signal_that_is_ignored_stays_so():
    old = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        assert look_up(table_that_raises(signal.SIGINT)).asnumpy().all()
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, old)


def test_another_thread_needs_no_handler():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(look_up, nd.Table(None, 2)).result().shape == (2, 2)
