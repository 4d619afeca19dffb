import math
import pathlib
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opreg
import sym
from sym.optim import AdagradOptimizer
from tests.sym.nets.training import SLICE, Training


def counting(**options):
    """With no memory and a gradient of -1, each step adds 1 to the weight."""
    return AdagradOptimizer(1.0, epsilon=0, decay=0, **options)


def trace(run, name, steps):
    return [(run.step([-1]), run[name].item())[1] for _ in range(steps)]


def test_swa_averages_within_its_bounds_and_feeds_back():
    bounds = {"swa_avg_start_it": 2, "swa_avg_end_it": 5, "swa_feedback_end_it": math.inf}
    assert trace(Training(counting(swa_options=bounds), [0]), "w_swa", 6) == [0, 2, 2.5, 3, 3, 3]
    feedback = {**bounds, "swa_feedback_start_it": 1, "swa_feedback_step": 3}
    assert trace(Training(counting(swa_options=feedback), [0]), "w", 7) == [1, 2, 3, 3, 4, 5, 3]


def test_options_are_attributes_that_count_until_a_parameter_is_attached():
    opt = counting(swa_options={"swa_avg_start_it": 1}, ema_options={"ema_teacher_alpha": 0.5})
    assert (opt.swa_avg_start_it, opt.swa_feedback_step) == (1, None)
    opt.swa_avg_start_it, opt.param2ema_teacher_param = 2, {"w": "teacher"}
    run = Training(opt, [0])
    assert trace(run, "w_swa", 3) == [0, 2, 2.5]
    assert run["teacher"] > 0


def test_swa_never_feeds_back_an_empty_average():
    bounds = {"swa_avg_start_it": 1, "swa_avg_end_it": 1, "swa_feedback_start_it": 1}
    assert trace(Training(counting(swa_options=bounds), [0]), "w", 2) == [1, 2]


def test_ema_copies_then_averages_at_its_steps():
    options = {"ema_alpha": 0.5, "ema_start": 2, "ema_step": 2, "ema_end": 7}
    run = Training(counting(ema_options=options), [0])
    assert trace(run, "w_ema", 8) == [1, 2, 2, 3, 3, 4.5, 4.5, 4.5]
    assert run["w"] == 8


@pytest.mark.parametrize("predefined", [False, True])
def test_a_teacher_is_created_only_if_init_lacks_it(predefined):
    opt, init = counting(ema_options={"ema_teacher_alpha": 0.5, "ema_start": 0}), sym.Net("init")
    opt.set_mapping_for_param2ema_teacher_param({"w": "teacher"})
    if predefined:
        init.ones_like("w", "teacher")
    assert trace(Training(opt, [0], init=init), "teacher", 1) == [1 if predefined else 0.5]
    assert opt.get_auxiliary_parameters().local == ["w_squared_sum"] + ["teacher"] * (
        not predefined
    )


def test_weight_scale_follows_the_ordinary_counter():
    scaling = SimpleNamespace(stepsize=2, upper_bound_iter=6, scale=10, to_aux=True)
    opt = counting(weight_scale=scaling, use_dedicated_lr_iteration_counter=True, iter_val=5)
    assert trace(Training(opt, [0]), "w", 5) == [10, 11, 120, 121, 122]


def test_rare_rows_decay_more():
    opt = AdagradOptimizer(1e-30, weight_decay=0.5, rowWise=True, counter_halflife=4)
    run = Training(opt, np.ones((3, 2)), SLICE)
    run.step(np.zeros((3, 2)), [0, 0, 1])
    assert run["w_avg_squared_sum"].tolist() == [0.5, 0.25, 0]
    run.step(np.zeros((3, 2)), [0, 1, 2])
    assert run["w_avg_squared_sum"].tolist() == [0.5 + 1, 0.25 + 4, 0.25]
    assert_allclose(run["w_update_counter"], 1 + np.array([2, 1, 0]) * 2**-0.25)
    assert run["w_prev_update_iter"].tolist() == [2, 2, 2]


def test_pruning_zeroes_the_lightest_blocks_and_the_earliest_of_equals():
    options = {"prune_delays": [2, 3], "prune_ratios": [0.6, 0.25], "prune_block_size": 2}
    run = Training(AdagradOptimizer(pruning_options=options), [3, -3, 1, -1, 2, 0, 0.5])
    assert run.step(np.zeros(7)).tolist() == [3, -3, 1, -1, 2, 0, 0.5]
    assert run.step(np.zeros(7)).tolist() == [3, -3, 0, 0, 2, 0, 0]
    run.step(np.zeros(7))
    assert run["w_mask"].tolist() == [1, 1, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("row_wise", [False, True])
def test_a_mask_from_a_file_applies_to_the_updated_rows_only(tmp_path, row_wise):
    source = {"mask_db_path": tmp_path / "m.npz", "mask_db_type": "npz", "mask_blob_name": "keep"}
    np.savez_compressed(source["mask_db_path"], keep=np.array([[True, False]] * 2))
    opt = AdagradOptimizer(1.0, epsilon=0, rowWise=row_wise, pruning_options=source)
    run = Training(opt, np.full((2, 2), 5), SLICE)
    assert run.step([[2, 2]], [1]).tolist() == [[5, 5], [4, 0]]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def truncated(path):
    np.savez(path, w_mask=np.ones(2))
    path.write_bytes(path.read_bytes()[:-25])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (truncated, "truncated"),
        (lambda path: np.savez(path, w_masks=np.ones(2)), "did you mean 'w_masks'"),
        (lambda path: np.savez(path, w_mask=np.ones(3)), r"shape \(3,\), but .* \(2,\)"),
        (lambda path: np.savez(path, w_mask=[1, np.nan]), "zeros and ones"),
        (lambda path: np.savez(path, w_mask=[Trap(path.with_name("ran"))] * 2), "pickle|object"),
    ],
)
def test_a_bad_mask_file_is_refused_by_name(tmp_path, write, message):
    write(path := tmp_path / "masks.npz")
    opt = AdagradOptimizer(pruning_options={"mask_db_path": str(path), "mask_db_type": "npz"})
    with pytest.raises(opreg.OpregError, match=rf"masks\.npz.*({message})"):
        Training(opt, [1, 2])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([1], "must be a dict"),
        ({"mask_tenzor": np.ones(2)}, "did you mean 'mask_tensor'"),
        ({"mask_tensor": [1, 0]}, "must be a NumPy array"),
        ({"mask_tensor": np.array([1, 2])}, "zeros and ones"),
        ({"mask_tensor": np.ones(2), "mask_blob_name": "m"}, "one source"),
        ({"mask_tensor": np.ones(2), "prune_delays": [1], "prune_ratios": [0.5]}, "one source"),
        ({"mask_db_path": "m.npz"}, "mask_db_type='npz'"),
        ({"mask_db_path": "m.db", "mask_db_type": "minidb"}, "mask_db_type='npz'"),
        ({"prune_delays": [1, 2], "prune_ratios": [0.5]}, "2 prune_delays but 1"),
        ({"prune_delays": [1, 1], "prune_ratios": [0.5, 0.5]}, "twice"),
        ({"prune_delays": [1], "prune_ratios": [1.5]}, "prune_ratios: expected"),
        ({"prune_block_size": 4}, "needs prune_delays"),
    ],
)
def test_bad_pruning_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        AdagradOptimizer(pruning_options=options)


@pytest.mark.parametrize("options", [{}, {"swa_options": {"swa_avg_start_it": 99}}])
def test_a_step_keeps_no_copy_of_the_weight(options):
    scaling = SimpleNamespace(stepsize=99, upper_bound_iter=999, scale=0.5, to_aux=True)
    opt = AdagradOptimizer(
        lars=0.5, ema_options={"ema_alpha": 0.5}, weight_scale=scaling, **options
    )
    run = Training(opt, weight := np.ones(1 << 20, "float32"))
    run.ws["g"] = weight
    tracemalloc.start()
    run.ws.run(run.net)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < weight.nbytes / 2
