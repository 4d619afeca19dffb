"""Measures keyed tables and tables in files: python -m benchmarks.large_tables [MEASURE...].

Each measure runs in a process of its own. Files go to the temporary folder, and need 3 GB there.
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import os
import re
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.limits import time_ratio
from opreg import nd
from opreg.storage.folder import Folder
from opreg.storage.journal import Journal

MILLION, BATCH, WIDTH = 10**6, 8192, 64


def hashes(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-(2**63), 2**63, count)


def step(table, optimizer, ids) -> None:
    with nd.autograd.record():
        rows = table(ids)
    rows.backward()
    optimizer.step()


def train(table, ids):
    """Takes AdamW's steps through all ids, and returns the optimizer."""
    optimizer = nd.optim.AdamW([table])
    for start in range(0, len(ids), BATCH):
        step(table, optimizer, ids[start : start + BATCH])
    return optimizer


def seconds(function, *arguments) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def memory(field: str) -> int:
    """Bytes, as Linux counts them for this process."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def disk_use(folder) -> int:
    return sum(path.stat().st_blocks * 512 for path in Path(folder).iterdir())


def alone(function, *arguments):
    """Calls it in a new process, whose memory nothing else has used."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def growth():
    """Trains on ids that are all new, in rows of 16 floats."""
    train(nd.Table(None, 16), hashes(100_000))
    for count in (MILLION, 3 * MILLION, 10 * MILLION):
        taken = seconds(train, nd.Table(None, 16), hashes(count))
        yield f"{count:,} new ids", f"{taken:.2f} s, {taken / count * 1e9:.0f} ns an id"


def key_bytes():
    """Resident memory beyond the rows themselves, just before and after the map has doubled."""
    for count, capacity in itertools.product((8 * MILLION, 9 * MILLION), (None, 16 * MILLION)):
        extra = alone(_bytes_per_key, count, capacity)
        yield f"{count:,} ids" + ", with a capacity" * bool(capacity), f"{extra:.1f} bytes an id"


def _bytes_per_key(count: int, capacity: int | None) -> float:
    ids, table = hashes(count), nd.Table(None, 1, capacity=capacity)
    with nd.autograd.train_mode():
        table(ids[:BATCH])
        before = memory("RssAnon")
        for start in range(0, count, BATCH):
            table(ids[start : start + BATCH])
    return (memory("RssAnon") - before) / count - 4


def warm_step():
    """A lookup, its backward pass and AdamW's step, on known ids among a million."""
    import torch

    from opreg import torch_nn, torch_optim

    def in_nd(rows, ids, **options):
        table = nd.Table(rows, WIDTH, **options)
        optimizer = train(table, ids)
        return lambda at: step(table, optimizer, ids[at])

    def in_pytorch(rows, ids, **options):
        layer = torch_nn.Embedding(rows, WIDTH, **options)
        optimizer, ones = torch_optim.AdamW(layer.parameters()), torch.ones(BATCH, WIDTH)

        def run(at):
            optimizer.zero_grad()
            layer(torch.from_numpy(ids[at])).backward(ones)
            optimizer.step()

        for start in range(0, MILLION, BATCH):
            run(np.arange(start, start + BATCH) % MILLION)
        return run

    def repeated(run):
        batches = itertools.cycle(np.random.default_rng(1).integers(MILLION, size=(256, BATCH)))
        return lambda: run(next(batches))

    for front, make in (("nd", in_nd), ("PyTorch", in_pytorch)):
        for sparse in (False, True):
            plain, keyed = (
                repeated(make(rows, ids, sparse=sparse))
                for rows, ids in ((MILLION, np.arange(MILLION)), (None, hashes(MILLION)))
            )
            yield f"{front}, sparse={sparse}", f"{time_ratio(keyed, plain, 5):.2f}x a plain table's"


def saves():
    """Saves a table with AdamW's states, and then what one step has changed."""
    for count in (MILLION // 10, MILLION):
        ids, table = hashes(count), nd.Table(None, WIDTH)
        optimizer, rng = train(table, ids), np.random.default_rng(1)
        with tempfile.TemporaryDirectory() as folder:
            times = [f"all {seconds(table.save, folder) * 1e3:.0f} ms"]
            for changed in (1000, 10_000):
                each = []
                for _ in range(5):
                    step(table, optimizer, rng.choice(ids, changed, replace=False))
                    each.append(seconds(table.save, folder))
                times.append(f"{changed:,} rows {statistics.median(each) * 1e3:.0f} ms")
            times.append(f"load {seconds(nd.Table(None, WIDTH).load, folder) * 1e3:.0f} ms")
        yield f"{count:,} ids", ", ".join(times)


def beyond_memory(rows: int = 400 * MILLION, steps: int = 400, cap: int = 2 * 10**9):
    """AdamW on random rows of a table in files, while the system refuses more private memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with tempfile.TemporaryDirectory() as folder:
        table, rng = nd.Table(rows, WIDTH, path=folder), np.random.default_rng(0)
        optimizer, times, peak = nd.optim.AdamW([table]), [], 0
        for _ in range(steps):
            times.append(seconds(step, table, optimizer, rng.integers(rows, size=BATCH)))
            peak = max(peak, memory("RssAnon"))
        touched = len(table.ids)
        table.close()
        yield (
            f"{rows * WIDTH * 4 / 1e9:.0f} GB of weights, {touched:,} rows touched",
            f"{statistics.median(times) * 1e3:.0f} ms a step, {peak / 1e6:.0f} MB of private "
            f"memory, {disk_use(folder) / 1e9:.2f} GB of disk",
        )


def _in_files(folder: str):
    """A table of a million rows with AdamW's states, all of them written and flushed."""
    table = nd.Table(None, WIDTH, path=folder)
    optimizer = train(table, np.arange(MILLION))
    table.flush()
    return table, optimizer


def journal():
    """Warm steps on a table in files, with the journal and with its work left out, in turns."""
    rng, keep = np.random.default_rng(0), Journal.keep
    popularity = np.cumsum(np.arange(1, MILLION + 1) ** -1.1)
    draws = {
        "Zipf's ids": lambda: popularity.searchsorted(popularity[-1] * rng.random(BATCH)) * 7919,
        "uniform ids": lambda: rng.integers(MILLION, size=BATCH),
    }
    with tempfile.TemporaryDirectory() as folder:
        table, optimizer = _in_files(folder)
        for name, draw in draws.items():
            times = {True: [], False: []}
            for kept in (True, False) * 2:
                Journal.keep = keep if kept else lambda journal, *_: journal.begin()
                table.flush()
                dirty(table)
                steps = [seconds(step, table, optimizer, draw() % MILLION) for _ in range(300)]
                times[kept].append(steps)
            first, all_ = (
                np.sum(np.array(times[True])[:, :n]) / np.sum(np.array(times[False])[:, :n])
                for n in (10, 300)
            )
            yield (
                name,
                f"{all_:.2f}x over 300 steps after a flush, and {first:.2f}x over the first 10",
            )
        Journal.keep = keep


def dirty(table) -> None:
    """Writes each page, as the system makes the first write after a flush slow in any case."""
    for column in table._table.index.rows.columns.values():
        column.dense.array.reshape(-1)[::1024] *= 1


def cold_rows():
    """A step whose rows are on the disk alone, with and without asking for them first."""
    rng, ask = np.random.default_rng(0), Folder.before_read
    with tempfile.TemporaryDirectory() as folder:
        _in_files(folder)[0].close()
        for asks in (True, False):
            Folder.before_read, times = ask if asks else lambda *_: None, []
            for _ in range(3):
                gc.collect()  # Pages stay in the cache for as long as they are mapped.
                for path in Path(folder).glob("*.bin"):
                    with open(path, "rb") as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                with contextlib.closing(nd.Table(None, WIDTH, path=folder)) as table:
                    ids = rng.integers(MILLION, size=BATCH)
                    times.append(seconds(step, table, nd.optim.AdamW([table]), ids))
                del table
            name = "asked for first" if asks else "one fault at a time"
            yield name, f"{statistics.median(times) * 1e3:.0f} ms a step"


MEASURES = {
    each.__name__: each
    for each in (growth, key_bytes, warm_step, saves, beyond_memory, journal, cold_rows)
}


def report(name: str) -> None:
    for case, result in MEASURES[name]():
        print(name, case, result, sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(MEASURES)}")
    names = parser.parse_args().names or list(MEASURES)
    if unknown := set(names) - set(MEASURES):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    for name in names:
        alone(report, name)
