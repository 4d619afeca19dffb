"""On the GPU too, rows that replay their missed steps get the bits of steps on every row."""

import numpy as np
import pytest

from opreg.device.context import activated
from opreg.kernel.cuda import source_of
from opreg.kernel.cuda.replaying import looping
from opreg.storage.indices import group_rows
from tests.gpu.test_nvrtc import compiled
from tests.opreg.rules.replaying import Pair, host


@pytest.mark.parametrize(
    ("recipe", "width", "options"),
    [("nadam", 8, {}), ("own", 7, {}), ("adam", 40, {"states": "int8"})],
)
def test_replay(recipe, width, options, gpu):
    with activated(gpu):
        pair = Pair(recipe, (20, width), ctx=gpu, **options)
        pair.train(range(1, 11))
        pair.check()
    compiled(source_of(looping(pair.history.idle.kernel)), "compute_80")


def test_the_padded_groups_of_a_gradient_catch_up_without_a_wait(gpu, record):
    with activated(gpu):
        pair = Pair("nadam", (20, 8), ctx=gpu)
        pair.train(range(1, 4), listed=0)
        ids = pair.lazy.placed(np.array([19, 17, 19, 19]))
        record.waits.clear()
        pair.replay.catch_up(group_rows(ids.array, 20, padded=True))
        assert not record.waits
    lazy, dense = (host(table.arrays[0])[15:] for table in (pair.lazy, pair.dense))
    assert (lazy == dense).all(axis=1).tolist() == [False, False, True, False, True]
