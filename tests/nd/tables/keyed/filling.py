"""Trains tables until the disk of a folder, its argument, is full."""

import contextlib
import gc
import itertools
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nd
from tests.nd.tables.keyed.stored import train


def fill(folder, rows, left):
    """Something else takes all but `left` bytes of the disk."""
    tables = [
        nd.Table(n, 64, seed=0, path=path) for n, path in ((rows, folder / "t"), (None, None))
    ]
    ours, twin = ((table, nd.optim.AdamW([table])) for table in tables)
    with contextlib.suppress(OSError):
        (folder / "other").write_bytes(bytes(max(shutil.disk_usage(folder).free - left, 0)))
    with pytest.raises(OSError, match="No space left"):
        for step in itertools.count():
            batch = [np.arange(1000 * step, 1000 * step + 1500) * 7]
            train(*ours, batch), train(*twin, batch)
    with pytest.raises(OSError, match="No space left"):
        (folder / "rest").write_bytes(bytes(64 << 20))
    with pytest.raises(OSError, match="No space left"):
        tables[0].save(folder / "saved")
    assert not list(folder.glob("saved/*"))
    tables[0](tables[1].ids)  # Rows that are behind catch up, on the disk that they have.
    tables[1](tables[1].ids)
    (folder / "other").unlink()
    train(*ours, batch), train(*twin, batch)
    tables[0].close()
    reopened = nd.Table(rows, 64, path=folder / "t")
    ids = tables[1].ids
    assert_array_equal(reopened(ids).asnumpy(), tables[1](ids).asnumpy())
    reopened.close()


if __name__ == "__main__":
    for rows, left in itertools.product((None, 10**6), (0, 3 << 20, 5 << 20, 9 << 20, 30 << 20)):
        folder = Path(sys.argv[1], "run")
        fill(folder, rows, left)
        shutil.rmtree(folder)
        gc.collect()  # Files take up the disk for as long as they are mapped.
