"""The data that all contenders start from. NumPy's legacy generator never changes."""

import itertools

import numpy as np

RATE, WIDTH, BATCH, BATCHES, TABLE = 1e-3, 64, 8192, 64, 1_000_000


class Timed(float):
    """The seconds that a step has measured for itself."""


def normal(seed, *shape):
    """A repeating block of odd length, since drawing millions of numbers is slow."""
    block = np.random.RandomState(seed).standard_normal(100_003).astype("float32")
    return np.resize(block, shape).copy()


def row_gradients(rows=TABLE):
    """Values and distinct rows. By the time a batch recurs, its rows have left the cache."""
    random = np.random.RandomState(2)
    for number in range(BATCHES):
        ids = random.permutation(np.unique(random.randint(rows, size=2 * BATCH)))[:BATCH]
        yield normal(100 + number, BATCH, WIDTH), np.sort(ids)


def labelled_pairs():
    """Two ids, as skewed as words are and scattered over the table, and a label."""
    random = np.random.RandomState(3)
    for _ in range(BATCHES):
        first, second = random.zipf(1.1, (2, BATCH)) % TABLE * 7919 % TABLE
        yield first, second, random.randint(2, size=BATCH).astype("float32")


def popular_ids(rows, *shape, known=None):
    """Batches of ids by Zipf's law, from so many known ones that are scattered over the rows."""
    random, shares = np.random.RandomState(4), np.arange(1, (known or rows) + 1) ** -1.1
    below = np.cumsum(shares / shares.sum())[:-1]
    for _ in range(BATCHES // 2):
        yield np.searchsorted(below, random.random_sample(shape)) * 7919 % rows


def adam_rates():
    """The rate of each step with bias correction folded in, as MXNet's op wants it."""
    return (RATE * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) for t in itertools.count(1))
