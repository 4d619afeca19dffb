"""What gloo processes check together.

Usage: python -m tests.nd.tables.sharded.ranks FOLDER SIZE CHECK ...
"""

import copy
import datetime
import errno
import io
import itertools
import multiprocessing
import os
import shutil
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.nn import functional

from opreg import OpregError, torch_nn, torch_optim
from tests.nd.tables.sharded.models import (
    KEY_OF,
    Model,
    Pair,
    assert_close,
    batch_of,
    first_rows,
    place,
    wrapped,
)

TIME_OUT = 60


def refused(text):
    return pytest.raises(OpregError, match=text)


def rows_of(layer):
    return torch_nn.to_torch(layer).weight.detach()


def catch_up(folder):
    pair = Pair("AdamW", lr=0.03, weight_decay=0.2)
    pair.train(range(6))
    assert torch_nn.update_paths(pair.ours)["tables.item.weight"] == "catch-up"
    pair.check()
    rank, size = place()
    assert len(pair.ours.user.weight) == len(torch.arange(64).chunk(size)[rank])
    assert 0 < len(pair.ours.tables["keyed"].ids) < len(KEY_OF) * 1.5 / size


def clipping_and_accumulation(folder):
    pair = Pair("AdamW", lr=0.03, max_grad_norm=0.5, folder=folder)
    pair.train(range(2), passes=10)
    pair.train(range(2, 4), passes=2)
    assert pair.norm > 0.5
    assert pair.optimizer.grad_norm == pytest.approx(float(pair.norm), rel=1e-4)
    pair.check()

    # One row of one table, on one rank, overflows.
    pair.optimizer.zero_grad()
    pair.parallel(batch_of(9, own=True)).backward()
    (pair.ours.user(torch.tensor([63])).sum() * (1 if place()[0] else torch.inf)).backward()
    pair.optimizer.step()
    assert pair.optimizer.skipped_steps == 1
    pair.train(range(4, 6))
    pair.check()


def other_rules(folder):
    pair = Pair("Adam", lr=0.03, weight_decay=0.01)
    pair.ours.tables["keyed"](KEY_OF[None])  # No replay reaches the time before an id has come.
    pair.train(range(6))
    assert torch_nn.update_paths(pair.ours)["tables.item.weight"] == "replay"
    pair.check()
    for name, options in [
        ("SGD", {"lr": 0.1, "momentum": 0.9, "max_grad_norm": 0.3}),
        ("SGD", {"lr": 0.1, "sparse": True, "folder": folder}),
        ("Adagrad", {"lr": 0.1, "sparse": True}),
        ("RMSprop", {"lr": 0.003, "eps": 1e-3}),
    ]:
        pair = Pair(name, **options)
        pair.train(range(5), passes=2)
        pair.check()


def lazy_rows(folder):
    """Rank 0 alone has ids, and in one step no rank's loss has the table."""
    torch.manual_seed(place()[0])  # The tables start as rank 0's.
    ours, (rank, size) = nn.Embedding(9, 3, sparse=True, max_norm=1.5), place()
    optimizer = torch_optim.SparseAdam(ours.parameters(), lr=0.1)
    weight = ours.weight
    assert torch_nn.shard(ours).weight is weight
    torch.manual_seed(0)
    theirs = nn.Embedding(9, 3, sparse=True, max_norm=1.5)
    oracle = torch.optim.SparseAdam(theirs.parameters(), lr=0.1)
    for ids in ([8, 1, 8], [0], None, [7, 8], [1]):
        optimizer.zero_grad()
        oracle.zero_grad()
        if ids:
            rows = functional.embedding(
                torch.tensor(ids[: 0 if rank else None]).long(), weight, max_norm=1.5, sparse=True
            )
            if not rank:
                rows.sin().sum().backward()
                weight.grad.mul_(size * 2).div_(2)
            theirs(torch.tensor(ids)).sin().sum().backward()
        optimizer.step()
        oracle.step()
    assert_close(rows_of(ours), theirs.weight.detach())
    assert type(torch_nn.to_torch(ours)) is nn.Embedding
    torch.save(torch_nn.to_torch(ours), io.BytesIO())


def evaluation(folder):
    """Ids that a keyed table lacks are left out of bags, and those from before shard() stay."""
    rank = place()[0]
    layers = [torch_nn.EmbeddingBag(None, 4, mode=mode, seed=rank) for mode in ("mean", "max")]
    layers.append(torch_nn.Embedding(None, 4, seed=rank))
    for layer in layers:
        alone = type(layer)(None, 4, seed=0)
        alone.mode = getattr(layer, "mode", None)
        layer(KEY_OF[None, :9])
        alone(KEY_OF[None, :12])
        torch_nn.shard(layer)(KEY_OF[None, 9:12])
        ids = KEY_OF[rank : rank + 16].view(4, 4)
        assert_close(layer.eval()(ids), alone.eval()(ids))
        assert_close(torch_nn.to_torch(layer)(ids), alone(ids))
        assert len(torch_nn.to_torch(layer).ids) == 12 + 1


def no_ids(folder):
    none, ours = torch.zeros(0, dtype=torch.int64), torch.tensor([[1, 8]] * (place()[0] == 1))
    for mode, rows in itertools.product(["sum", "mean", "max"], [10, None]):
        layer = torch_nn.shard(torch_nn.EmbeddingBag(rows, 4, mode=mode))
        optimizer = torch_optim.SGD(layer.parameters(), lr=1, max_grad_norm=100)
        for inputs, bags in [((none, none), 0), ((none, torch.zeros(2).long()), 2)]:
            result = layer(*inputs)
            assert torch.equal(result, torch.zeros(bags, 4))
            result.sum().backward()
            optimizer.step()
            assert optimizer.grad_norm == 0
        layer(ours.long().view(-1, 2)).sum().backward()
        optimizer.step()
        norm = {"sum": 8**0.5, "mean": 2**0.5, "max": 2}[mode]
        assert optimizer.grad_norm == pytest.approx(norm / place()[1])


def on_the_meta_device(folder):
    torch.manual_seed(place()[0])
    with torch.device("meta"):
        plain, filed = nn.Embedding(3000, 8, 2999), torch_nn.Embedding(30, 4, path=folder, seed=5)
    with refused(r"only torch_nn.shard\(\) makes"):
        filed(torch.tensor([0]))
    rows = rows_of(torch_nn.shard(plain))
    assert not rows[-1].any()
    assert len(rows.unique(dim=0)) == 3000
    assert abs(rows.std() - 1) < 0.05
    alone = torch_nn.Embedding(None, 4, seed=5)
    assert_close(torch_nn.shard(filed)(torch.arange(30)), alone(torch.arange(30)))

    torch.manual_seed(0)
    plain.to_empty(device="cpu").reset_parameters()
    assert (rows_of(plain) == 0).all(1).nonzero().tolist() == [[2999]]
    nn.init.trunc_normal_(plain.weight, std=0.1)
    assert len((rows := rows_of(plain)).unique(dim=0)) == 3000
    assert abs(rows.std() - 0.1) < 0.005

    narrow = torch_nn.shard(nn.Embedding(30, 4)).to(torch.bfloat16)
    assert torch.equal(narrow(torch.arange(30)), rows_of(narrow))


def traffic(folder):
    """The exchanges do not depend on the tables, and a repeated id costs no more bytes."""

    def exchanges(count, repeats):
        layers = {str(at): nn.Embedding(50, 2 + at % 3) for at in range(count)}
        tables = torch_nn.shard(torch_nn.EmbeddingDict(layers))
        optimizer = torch_optim.AdamW(tables.parameters())
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            ids = torch.arange(50).repeat(repeats)
            tables(dict.fromkeys(layers, ids), concat=True).sum().backward()
            optimizer.step()
        return spy.call_count, sum(call.args[1].nbytes for call in spy.call_args_list)

    assert exchanges(1, 1)[0] == exchanges(7, 1)[0] == 4 + 5
    assert exchanges(3, 1) == exchanges(3, 20)


def bad_input(folder):
    rank, pair = place()[0], Pair("AdamW", lr=0.03)
    pair.train(range(2))
    tables, good = pair.ours.tables, torch.tensor([[1, 2]])
    for inputs, text in [
        ({"tags": torch.tensor([[1, 50]])}, r"feature 'tags': id 50 is outside \[0, 50\)"),
        ({"tags": good.float()}, "must be a tensor of int32 or int64"),
        ({"tags": (good[0], torch.tensor([1]))}, "offsets must start at 0"),
        ({"tags": (good, None, good.float())}, "per_sample_weights need the mode sum"),
        ({"tagz": good}, "there is no feature 'tagz'"),
        ({"peak": good}, "the ranks disagree"),
    ]:
        with refused(text):
            tables({"keyed": good, **(inputs if rank == 1 else {"tags": good})})
    with refused("the ranks disagree"):
        pair.optimizer.step() if rank else tables({"tags": good})

    pair.optimizer.zero_grad()
    pair.parallel(batch_of(7, own=True)).backward()
    moment = pair.optimizer.state[pair.ours.gain]["exp_avg"]
    if rank == 1:
        pair.optimizer.state[pair.ours.gain]["exp_avg"] = torch.zeros(2)
    with refused("exp_avg has shape"):
        pair.optimizer.step()
    pair.optimizer.state[pair.ours.gain]["exp_avg"] = moment
    pair.optimizer.zero_grad()
    pair.theirs.zero_grad()
    pair.train(range(2, 4))
    pair.check()


def full_disk(folder):
    """The disk of rank 1 fills up, first for new rows and then for the optimizer's states."""
    rank, size = place()
    layer = torch_nn.Embedding(None, 4, path=folder, init=first_rows, device="meta")
    optimizer = torch_optim.SGD(torch_nn.shard(layer).parameters(), lr=size, momentum=0.5)
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    filling = mock.patch("os.posix_fallocate", full if rank == 1 else os.posix_fallocate)
    with filling, refused("No space left"):
        layer(KEY_OF)
    (before := layer(KEY_OF)).sum().backward()
    with filling, refused("No space left"):
        optimizer.step()
    layer.flush()
    assert torch.equal(layer(KEY_OF), before)
    optimizer.step()
    assert_close(layer(KEY_OF), before - size)


def refusals(folder):
    tied = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
    tied[1].weight = tied[0].weight
    for model, text in [
        (tied, "is also that of '1'"),
        (nn.Embedding(10, 4, scale_grad_by_freq=True), "one rank's ids alone"),
        (torch_nn.Embedding(None, 4, capacity=8), "with a capacity"),
        (torch_nn.Embedding(9, 4, path=folder / str(place()[0])), "device='meta'"),
        (nn.Embedding(10 + place()[0], 4), "the ranks disagree"),
        (wrapped(nn.Embedding(10, 4)), "before it is trained, compiled or wrapped"),
    ]:
        with refused(text):
            torch_nn.shard(model)
    with refused(r"call torch_nn.shard\(model\)"):
        wrapped(torch_nn.Embedding(None, 4))

    layer, x = torch_nn.shard(nn.Embedding(12, 4)), torch.ones(4)
    for use in [
        lambda weight: functional.linear(x, weight),
        torch.no_grad()(lambda weight: x @ weight.T),
        lambda weight: weight[torch.tensor([1])],
        lambda weight: weight.square().sum(),
        lambda weight: functional.embedding(torch.tensor([1]), weight.double()),
    ]:
        with refused("no output layer"):
            use(layer.weight)
    with refused("none of a subclass"):
        layer(torch.tensor([1]).as_subclass(type("Ids", (torch.Tensor,), {})))
    for use in (copy.deepcopy, torch.jit.script, lambda it: torch.save(it, io.BytesIO())):
        with refused("this rank's rows alone"):
            use(layer)
    layer(torch.tensor([1])).sum().backward()
    with refused("give the optimizer max_grad_norm"):
        nn.utils.clip_grad_norm_(layer.parameters(), 1)
    with refused("an optimizer of opreg.torch_optim"):
        torch.optim.SGD(layer.parameters()).step()
    for kind in (torch_optim.LAMB, torch_optim.Adafactor):
        with refused("needs all rows"):
            kind(layer.parameters(), lr=0.1).step()


def inside_a_larger_model(folder):
    """DistributedDataParallel must not copy rank 0's share over the others."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 1))
    expected = model[0].weight.detach().clone()
    torch_nn.shard(model[0])
    for _ in range(2):
        wrapped(model)(torch.tensor([1])).sum().backward()
    assert torch.equal(rows_of(model[0]), expected)
    groups = [dist.new_group([rank]) for rank in range(place()[1])]
    torch_nn.shard(apart := nn.Sequential(nn.Embedding(12, 4), model[1]), groups[place()[0]])
    with refused("the same process group"):
        wrapped(apart)


def _pair_for_checkpoints(files):
    return Pair("AdamW", lr=0.03, weight_decay=0.2, folder=files)


def _state_of(pair):
    model, optimizer = get_state_dict(pair.parallel, pair.optimizer)
    return {"model": model, "optimizer": optimizer}


def _load(pair, path):
    dcp.load(state := _state_of(pair), checkpoint_id=path)
    saved = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(pair.parallel, pair.optimizer, **saved)


def resuming_adagrad(folder):
    """It alone has states before its first step."""
    first, second = (Pair("Adagrad", lr=0.1, initial_accumulator_value=0.2) for _ in range(2))
    first.train_ours(range(2))
    dcp.save(_state_of(first), checkpoint_id=folder)
    _load(second, folder)
    second.train_theirs(range(2))
    second.train(range(2, 5))
    second.check()


def saving(folder):
    pair = _pair_for_checkpoints(folder)
    pair.train(range(4))
    group = dist.new_group() if dist.is_initialized() else None  # for the thread that writes
    path = folder.parent / "checkpoint"
    writing = dcp.async_save(_state_of(pair), checkpoint_id=path, process_group=group)
    pair.train(range(4, 5))
    writing.result()
    pair.train(range(5, 6))
    assert torch_nn.update_paths(pair.ours)["tables.item.weight"] == "catch-up"
    pair.check()
    whole = get_model_state_dict(pair.ours, options=StateDictOptions(full_state_dict=True))
    assert_close(whole["user.weight"], pair.theirs.user.weight.detach())


def loading(folder):
    """It goes on from where `saving` saved, which may have been on other ranks."""
    for files, steps in [(None, 0), (folder / "new", 0), (folder / "used", 3)]:
        pair = _pair_for_checkpoints(files)
        pair.train_ours(range(20, 20 + steps))
        _load(pair, folder.parent / "checkpoint")
        pair.train_theirs(range(4))
        pair.train(range(4, 7))
        pair.check()

    plain = {"model": {"user.weight": torch.empty(64, 5)}}
    dcp.load(plain, checkpoint_id=folder.parent / "checkpoint")
    (pair := _pair_for_checkpoints(None)).train_theirs(range(4))
    assert_close(plain["model"]["user.weight"], pair.theirs.user.weight.detach())


def rolling_back(folder):
    """With the plain state dicts, whose keys are numbers, and with the model loaded first."""
    pair = _pair_for_checkpoints(None)

    def state():
        return {"model": pair.ours.state_dict(), "optimizer": pair.optimizer.state_dict()}

    pair.train(range(3))
    dcp.save(state(), checkpoint_id=folder)
    pair.train_ours(range(8, 11))
    dcp.load(saved := state(), checkpoint_id=folder)
    pair.ours.load_state_dict(saved["model"])
    pair.optimizer.load_state_dict(saved["optimizer"])
    pair.train(range(3, 5))
    pair.check()


def loading_what_one_process_saved(folder):
    pair, alone = _pair_for_checkpoints(None), Model(True)
    optimizer = torch_optim.AdamW(alone.parameters(), lr=0.03, weight_decay=0.2)
    for step in range(3):
        optimizer.zero_grad()
        alone(batch_of(step)).backward()
        optimizer.step()
    pair.train_theirs(range(3))
    pair.ours.load_state_dict(alone.state_dict())
    pair.check()

    saved = [None] * place()[1]
    dist.all_gather_object(saved, pair.ours.tables["keyed"].state_dict())
    with pytest.raises(RuntimeError, match="another rank's rows"):
        pair.ours.tables["keyed"].load_state_dict(saved[place()[0] - 1])


def _in_files(folder):
    layer = torch_nn.Embedding(30, 4, path=folder.parent / "files", init=first_rows, device="meta")
    optimizer = torch_optim.SGD(torch_nn.shard(layer).parameters(), lr=1, momentum=0.5)

    def step():
        optimizer.zero_grad()
        layer(torch.arange(30)).sum().backward()
        optimizer.step()

    return layer, step


def dying(folder):
    """The last rank is killed in a step, some time after a flush."""
    (rank, size), (layer, step) = place(), _in_files(folder)
    step()
    layer.flush()
    step()
    if rank == size - 1:
        mock.patch.object(torch_optim.SGD, "step", lambda _: os._exit(0)).start()
    start = time.monotonic()
    for _ in range(2):
        with refused("a rank has died"):
            step()
    assert time.monotonic() - start < TIME_OUT + 5


def files_at_different_steps(folder):
    layer, step = _in_files(folder)
    step()
    layer.flush()
    own = folder.parent / "files" / "rank-{}-of-{}".format(*place())
    shutil.copytree(own, folder / own.name)
    step()
    layer.close()
    if place()[0] == 1:
        shutil.rmtree(own)
        shutil.copytree(folder / own.name, own)
    dist.barrier()
    with refused("taken 2 steps, but rank 1 has .* 1 steps; load a checkpoint"):
        _in_files(folder)


def crashing(folder):
    layer, step = _in_files(folder)
    step()
    layer.flush()
    for number in range(3):
        step()
        assert 1 / (place()[0] + 1 - number)  # Rank 0 fails first.


def hanging(folder):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    layer, start = torch_nn.shard(nn.Embedding(10, 4), group), time.monotonic()
    if place()[0]:
        with refused("has not made the same call in time"):
            layer(torch.tensor([1]))
        assert time.monotonic() - start < TIME_OUT / 2
    dist.barrier()


def reopening(folder):
    """After `dying` or `crashing`, all files are at the flush."""
    layer, step = _in_files(folder)
    first = torch.from_numpy(first_rows(torch.arange(30).numpy()))
    assert_close(layer(torch.arange(30)), first - 1)
    step()
    assert_close(layer(torch.arange(30)), first - 2.5)


def rank_of(rank, size, folder, checks):
    torch.set_num_threads(1)
    if size:
        meeting, limit = f"file://{folder}/meeting-{os.getppid()}", datetime.timedelta(0, TIME_OUT)
        dist.init_process_group("gloo", meeting, limit, size, rank)
    for name in checks:
        (own := folder / f"{name}-{size}").mkdir(exist_ok=True)
        globals()[name](own)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    folder, size, *checks = sys.argv[1:]
    # Forking spares each rank the imports. With a size of 0, one process has no group.
    start = multiprocessing.get_context("fork").Process
    ranks = [
        start(target=rank_of, args=(rank, int(size), Path(folder), checks))
        for rank in range(int(size) or 1)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
