"""torch_nn.shard among gloo processes on loopback. The checks themselves are in ranks.py."""

import gc
import shutil
import subprocess
import sys
import weakref

import pytest
import torch

from opreg import OpregError, torch_nn, torch_optim
from tests.paths import ROOT

QUICK = ["catch_up", "clipping_and_accumulation", "evaluation", "traffic", "bad_input", "refusals"]
QUICK += ["inside_a_larger_model", "saving", "loading"]
LONG = ["other_rules", "lazy_rows", "on_the_meta_device", "loading_what_one_process_saved"]
LONG += ["full_disk", "rolling_back", "no_ids", "resuming_adagrad", "files_at_different_steps"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and has tables in files")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(size, *checks):
        command = [sys.executable, "-m", "tests.nd.tables.sharded.ranks", tmp_path, str(size)]
        return subprocess.run(
            [*command, *checks], capture_output=True, text=True, cwd=ROOT, timeout=600
        )

    return run


def check(run):
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    ("size", "checks"),
    [
        (2, QUICK),
        pytest.param(2, LONG, marks=pytest.mark.slow),
        pytest.param(3, QUICK + LONG, marks=pytest.mark.slow),
    ],
    ids=["2", "2-long", "3"],
)
def test_ranks_train_as_one_process_does(size, checks, job):
    check(job(size, *checks))


@pytest.mark.slow
@pytest.mark.parametrize(("writers", "readers"), [(3, [2, 1, 0]), (0, [3])], ids=["3", "alone"])
def test_a_checkpoint_loads_on_any_number_of_ranks(writers, readers, job):
    check(job(writers, "saving"))
    for size in readers:
        check(job(size, "loading"))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_a_dead_rank_is_an_error_and_leaves_all_files_at_one_step(size, job):
    check(job(size, "dying"))
    check(job(size, "reopening"))


@pytest.mark.slow
def test_an_uncaught_error_leaves_all_files_at_one_step(job):
    errors = job(2, "crashing").stderr
    assert "ZeroDivisionError" in errors
    assert "a rank has died" in errors
    check(job(2, "reopening"))
    assert "2 ranks made these files" in job(3, "reopening").stderr


@pytest.mark.slow
def test_a_rank_that_hangs_is_an_error_within_the_time_out(job):
    check(job(2, "hanging"))


def test_one_of_several_processes_does_not_train_alone(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(OpregError, match=r"call torch.distributed.init_process_group\(\) first"):
        torch_nn.shard(torch_nn.Embedding(10, 4))


def test_an_earlier_optimizer_lets_go_of_the_whole_table():
    layer = torch_nn.Embedding(10, 4)
    optimizer, whole = torch_optim.SGD(layer.parameters(), lr=1), weakref.ref(layer._table)
    (before := torch_nn.shard(layer)(torch.tensor([3]))).sum().backward()
    optimizer.step()
    gc.collect()
    assert whole() is None
    torch.testing.assert_close(layer(torch.tensor([3])), before - 1)


def test_a_keyed_table_keeps_the_buckets_that_checkpoints_have():
    def bucket(id_):
        word = id_ % 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return str((word ^ word >> 31) % 384)

    layer, ids = torch_nn.shard(torch_nn.Embedding(None, 4)), [7, -1, 2**62]
    rows = layer(torch.tensor(ids))
    saved = layer.state_dict()["weight"]
    assert saved.keys() == {"new_rows", *map(str, range(384))}
    for id_, row in zip(ids, rows, strict=True):
        assert saved[bucket(id_)][0].tolist() == [id_]
        assert torch.equal(saved[bucket(id_)][1][0], row)


def stored_model():
    """tests/stored/sharded_torch.zip has this after one step on the ids 7 and -1, and row 2."""
    keyed = torch_nn.Embedding(None, 2, init=lambda ids: ids[:, None] * [1.0, 2.0])
    plain = torch.nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False)
    model = torch_nn.shard(torch.nn.ModuleDict({"keyed": keyed, "plain": plain}))
    return model, torch_optim.SGD(model.parameters(), lr=0.5, momentum=0.5)


def step_stored(model, optimizer):
    optimizer.zero_grad()
    (model.keyed(torch.tensor([7, -1])).sum() + model.plain(torch.tensor([2])).sum()).backward()
    optimizer.step()


@pytest.mark.filterwarnings("ignore:.*(distributed|Checkpoint)")
def test_a_stored_checkpoint_resumes(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    shutil.unpack_archive(ROOT / "tests/stored/sharded_torch.zip", tmp_path)
    model, optimizer = stored_model()
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoint.load(saved, checkpoint_id=tmp_path)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    step_stored(model, optimizer)  # The first moved by 0.5, and with momentum this moves by 0.75.
    assert model.keyed(torch.tensor([7, -1])).tolist() == [[5.75, 12.75], [-2.25, -3.25]]
    assert model.plain(torch.tensor([1, 2])).tolist() == [[0, 0], [-1.25, -1.25]]
