"""What works on PyTorch's layer works on a table, with its numbers."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import parametrizations

import opreg
from nd.tables import cost
from nd.tables.pytorch import functional as ours
from opreg import torch_nn, torch_optim
from tests.nd.tables.pairs import distance, layer_pair, matrix

ROWS, WIDTH = 30, 8
ALL, IDS = torch.arange(ROWS), torch.tensor([[4, 1], [4, 8]])


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * functional.embedding(ids, self.weight, self.padding_idx)


class Trained:
    """A model whose table has rows that are behind, unless it is PyTorch's own."""

    def __init__(self, kind, dtype=torch.float64):
        layer = {"layer": torch_nn.Embedding}.get(kind, nn.Embedding)(ROWS, WIDTH, dtype=dtype)
        self.model = nn.Sequential(layer)
        self.model.load_state_dict({"0.weight": matrix(0, ROWS, WIDTH)})
        optim = torch.optim if kind == "theirs" else torch_optim
        self.optimizer, self.steps = optim.AdamW(self.model.parameters(), lr=0.05), 0
        self.train(2)
        if kind == "converted":
            torch_nn.convert(self.model)
        self.train()

    weight = property(lambda self: self.model[0].weight)

    def train(self, steps=5, model=None):
        for self.steps in range(self.steps + 1, self.steps + 1 + steps):  # noqa: B020
            self.optimizer.zero_grad()
            (model or self.model)(torch.tensor([self.steps % 7, 20])).sin().sum().backward()
            self.optimizer.step()
        return self.weight


def saved_script(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))(ALL)


def saved_after_more_steps(run, script):
    run.train()
    return saved_script(script)


def exported(run):
    file, program = io.BytesIO(), torch.export.export(run.model, (ALL,))
    run.train()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()(ALL)


def forward_mode(run):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(run.weight, matrix(1, ROWS, WIDTH))
        rows = torch.func.functional_call(run.model, {"0.weight": dual}, IDS).square()
        return forward_ad.unpack_dual(rows).tangent


def per_sample(run):
    def loss(weights, ids):
        return torch.func.functional_call(run.model, weights, ids).sin().sum()

    weights = dict(run.model.named_parameters())
    return torch.vmap(torch.func.grad(loss), (None, 0))(weights, IDS)["0.weight"]


def batched(run):
    heads = matrix(1, 3, 2, 2, WIDTH)
    return torch.autograd.grad(run.model(IDS), run.weight, heads, is_grads_batched=True)[0]


def hooked(run):
    def double(weight):
        weight.grad.mul_(2)

    run.weight.register_hook(lambda grad: grad.clamp(-0.3, 0.3))
    run.weight.register_post_accumulate_grad_hook(double)
    return run.train()


def parametrized(run):
    torch.manual_seed(0)
    parametrizations.spectral_norm(run.model[0])
    run.train()
    return run.model(ALL)


def rebuilt(run):
    layer = run.model[0]
    layer.weight = type(layer.weight)(layer.weight.to("meta"), **vars(layer.weight))
    layer.weight = type(layer.weight)(matrix(2, ROWS, WIDTH), requires_grad=True)
    return layer(ALL)


def lent(run, give):
    other = torch.zeros(ROWS, WIDTH, dtype=torch.float64)
    other.data = give(run.weight)
    return other.clone()


def kept_storage(run):
    storage = run.weight.untyped_storage()
    run.train()
    return torch.empty(0, dtype=torch.float64).set_(storage).clone()


def subclass_beside(run):
    class Other(torch.Tensor):
        pass

    run.optimizer.zero_grad()
    (run.weight * matrix(1, ROWS, WIDTH).as_subclass(Other)).sum().backward()
    run.optimizer.step()
    return run.train()


def few_rows(run):
    weight, ids = run.weight, torch.tensor([3, -2, 9])
    for _ in range(3):
        with torch.no_grad():
            weight[ids] = functional.normalize(weight[ids])
        weight.data[5].mul_(0.5)
        weight.data.index_add_(0, ids.abs(), weight.data[10:13].clone())
        run.optimizer.zero_grad()
        (weight[ids].sin().sum() + weight.index_select(0, ids.abs()).sum()).backward()
        run.optimizer.step()
    return weight


def compiled(run):
    return run.train(model=torch.compile(run.model, backend="aot_eager"))


USES = {
    "scripted": lambda run: saved_script(torch.jit.script(run.model)),
    "scripted earlier": lambda run: saved_after_more_steps(run, torch.jit.script(run.model)),
    "traced earlier": lambda run: saved_after_more_steps(run, torch.jit.trace(run.model, ALL)),
    "trained as a script": lambda run: run.train(model=torch.jit.script(run.model)),
    "a copy, scripted": lambda run: saved_script(torch.jit.script(copy.deepcopy(run.model))),
    "pickled": lambda run: pickle.loads(pickle.dumps(run.model))(ALL),
    "exported": exported,
    "compiled": compiled,
    "forward mode": forward_mode,
    "per-sample gradients": per_sample,
    "batched gradients": batched,
    "hooks": hooked,
    "parametrized": parametrized,
    "rebuilt": rebuilt,
    "lent": lambda run: lent(run, lambda weight: weight),
    "gradient lent": lambda run: lent(run, lambda weight: weight.grad),
    "kept storage": kept_storage,
    "another subclass": subclass_beside,
    "a few rows": few_rows,
    "copied in inference": lambda run: torch.inference_mode()(lambda: run.weight.T.reshape(-1))(),
}


@pytest.mark.parametrize("small", [0, ROWS * WIDTH])
@pytest.mark.parametrize("kind", ["converted", "layer"])
@pytest.mark.parametrize("use", USES.values(), ids=list(USES))
def test_uses(use, kind, small, monkeypatch):
    monkeypatch.setattr(ours, "SMALL", small)
    run = Trained(kind)
    path = "every row: the table is small" if small else "catch-up"
    assert torch_nn.update_paths(run.model) == {"0.weight": path}
    with warnings.catch_warnings(action="ignore"):
        assert distance(use(run), use(Trained("theirs"))) < 1e-7


@pytest.mark.filterwarnings("ignore")
def test_quantization():
    found = []
    for kind in ("converted", "theirs"):
        spec = {nn.Embedding: torch.ao.quantization.float_qparams_weight_only_qconfig}
        model = torch.ao.quantization.quantize_dynamic(Trained(kind, torch.float32).model, spec)
        assert type(model[0]) is torch.ao.nn.quantized.Embedding
        found.append(model(ALL))
    assert distance(*found) < 1e-5


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_rows_fall_behind_again_once_a_script_is_gone():
    run = Trained("converted")
    script = torch.jit.script(run.model)
    run.train()
    assert "shares the memory" in torch_nn.update_paths(run.model)["0.weight"]
    del script
    gc.collect()
    run.train()
    assert torch_nn.update_paths(run.model) == {"0.weight": "catch-up"}


def test_classes_parameters_ties_and_hooks_stay():
    model = nn.ModuleDict({"in": Scaled(ROWS, WIDTH, 1), "out": nn.Linear(WIDTH, ROWS)})
    model["bags"], model["meta"] = nn.EmbeddingBag(9, 3), nn.Embedding(9, 3, device="meta")
    weight, seen = model["in"].weight, []
    model["out"].weight, weight.note = weight, "kept"
    handle, optimizer = (
        weight.register_hook(lambda _: seen.append(1)),
        torch_optim.AdamW(model.parameters()),
    )
    assert torch_nn.convert(torch_nn.convert(model)) is model
    assert type(model["in"]) is Scaled and model["out"].weight is model["in"].weight is weight
    assert isinstance(weight, nn.Parameter) and weight.note == "kept"
    for _ in range(2):
        model["in"](IDS).sum().backward()
        optimizer.step()
        handle.remove()
    assert len(seen) == 1
    assert torch_nn.update_paths(model) == {"in.weight": "catch-up", "bags.weight": None}


def test_a_weight_that_native_code_holds_is_refused():
    model = nn.Sequential(nn.Embedding(9, 3), nn.Embedding(9, 3))
    view = model[1].weight[2:]
    with pytest.raises(opreg.OpregError, match="holds on to the weight of 1"):
        torch_nn.convert(model)
    assert not torch_nn.update_paths(model) and view.requires_grad


@pytest.mark.parametrize("source", ["tensor", "numpy"])
def test_the_source_of_a_pretrained_layer_is_trained_too(source):
    vectors = (
        matrix(0, ROWS, WIDTH) if source == "tensor" else matrix(0, ROWS, WIDTH).numpy().copy()
    )
    layer = torch_nn.Embedding.from_pretrained(torch.as_tensor(vectors), freeze=False)
    optimizer = torch_optim.AdamW(layer.parameters(), lr=0.1)
    for step in range(3):
        layer(torch.tensor([step])).sum().backward()
        optimizer.step()
    assert torch.equal(torch.as_tensor(vectors).clone(), layer(ALL))


def rows_written(weight, habit):
    memory = weight._table.weight.array
    before = memory.copy()
    habit()
    return int((memory != before).any(axis=1).sum())


def test_a_habit_on_a_few_rows_writes_only_those():
    run = Trained("converted")
    weight, ids = run.weight, torch.tensor([11, 12])

    def step_in_anomaly_mode():
        with torch.autograd.set_detect_anomaly(True):
            run.train(1)

    habits = [
        lambda: weight[ids],
        lambda: functional.embedding(ids + 2, weight),
        lambda: weight.data[15:17].zero_(),
        lambda: weight.data.__setitem__(ids + 6, 1),
        step_in_anomaly_mode,
    ]
    assert [rows_written(weight, habit) for habit in habits] == [2] * len(habits)
    assert rows_written(weight, lambda: (weight.data.shape, weight.detach().T)) == 0
    assert rows_written(weight, torch.no_grad()(lambda: run.model(ALL))) == 0
    assert torch_nn.update_paths(run.model) == {"0.weight": "catch-up"}


def test_anomaly_mode_still_finds_a_nan():
    with torch.autograd.set_detect_anomaly(True), warnings.catch_warnings(action="ignore"):
        rows = Trained("converted").model(IDS)
        with pytest.raises(RuntimeError, match="Lookups.* returned nan"):
            rows.backward(torch.full_like(rows, torch.nan))


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (lambda run: run.weight.square().sum().backward(), "square gives all .* weight_decay"),
        (lambda run: run.weight.detach().sum(), "sum.* uses all of the weight"),
        (lambda run: run.weight.grad.abs(), "abs needs all of its gradient"),
    ],
)
def test_a_large_table_that_pays_for_every_row_says_so_once(habit, message, monkeypatch):
    monkeypatch.setattr(cost, "LARGE", ROWS * WIDTH)
    run = Trained("converted")
    for _ in range(3):  # Now and then is no habit.
        habit(run), run.train(cost.WINDOW // 2)
    with pytest.warns(opreg.OpregWarning, match=message) as seen:
        for _ in range(3 * cost.WINDOW):
            habit(run), run.train(1)
    assert len(seen) == 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = torch_nn.Embedding(None, 4, max_norm=9.0)
        self.tags = torch_nn.EmbeddingBag(None, 4, padding_idx=7)
        self.items, self.more = torch_nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)

    def forward(self, ids):
        small = ids % 9
        return self.users(ids[:, 0]) + self.tags(ids) + self.items(small[:, 0]) + self.more(small)


@pytest.mark.filterwarnings("ignore")
def test_to_torch_exports_and_runs_without_opreg(tmp_path):
    model = torch_nn.convert(Model())
    optimizer = torch_optim.AdamW(model.parameters(), lr=0.1)
    for ids in ([[2**63 - 1, 7], [-5, 3]], [[4, 3], [4, 7]]):
        optimizer.zero_grad()
        model(torch.tensor(ids)).sum().backward()
        optimizer.step()
    ids = torch.tensor([[2**63 - 1, 99], [-5, 7], [98, 97], [4, 3]])
    plain, expected = torch_nn.to_torch(model.eval()), model(ids)
    assert {type(each) for each in plain.parameters()} == {nn.Parameter}
    exported = torch.export.export(plain, (ids,)).module()
    for each in (plain, exported, torch.jit.script(plain), torch.jit.trace(plain, ids)):
        torch.testing.assert_close(each(ids), expected)
    torch.save([list(plain.children()), ids, model.tags(ids).detach()], tmp_path / "layers.pt")
    program = """
import sys, torch
sys.modules["opreg"] = sys.modules["nd"] = None
layers, ids, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(layers[1](ids), expected)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "layers.pt"], check=True)


def test_fully_shard_takes_a_layer_as_its_own_unit(monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed, found = torch.distributed, []
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        for kind in ("theirs", "converted", "layer"):
            run = Trained(kind)
            fully_shard(run.model[0], mesh=distributed.device_mesh.init_device_mesh("cpu", (1,)))
            run.optimizer = type(run.optimizer)(run.model.parameters(), lr=0.05)
            found.append(run.train().full_tensor())
    finally:
        distributed.destroy_process_group()
    assert max(distance(each, found[0]) for each in found[1:]) < 1e-7


@pytest.mark.filterwarnings("ignore:.*(distributed|Checkpoint)")
def test_a_fresh_adagrad_loads_a_tables_states_from_a_distributed_checkpoint(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    models = [nn.Sequential(torch_nn.Embedding(9, 2), nn.Linear(2, 1)) for _ in range(2)]
    first, second = pairs = [(each, torch_optim.Adagrad(each.parameters())) for each in models]
    models[0](torch.tensor([3])).sum().backward()
    first[1].step()
    checkpoint.save(state_dict.get_optimizer_state_dict(*first), checkpoint_id=tmp_path)
    checkpoint.load(saved := state_dict.get_optimizer_state_dict(*second), checkpoint_id=tmp_path)
    state_dict.set_optimizer_state_dict(*second, saved)
    expected, found = (optimizer.state[model[0].weight]["sum"] for model, optimizer in pairs)
    assert expected.any() and torch.equal(found, expected)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_small_table_takes_the_cheaper_path(kind, monkeypatch):
    monkeypatch.setattr(ours, "SMALL", 100)
    runs = [
        (layer, optim.AdamW(layer.parameters()))
        for layer, optim in zip(layer_pair(kind, 20), (torch_optim, torch.optim), strict=True)
    ]
    paths = []
    for count in (4, 5000, 9000, 5000, 4):
        for layer, optimizer in runs:
            optimizer.zero_grad()
            layer(torch.arange(count).reshape(-1, 2) % 17).square().sum().backward()
            optimizer.step()
        paths.append(runs[0][0].update_path)
    small = "every row: the table is small"
    assert paths == [small, small, "catch-up", "catch-up", small]
    assert distance(runs[0][0].weight, runs[1][0].weight) < 1e-9
    with pytest.raises(IndexError, match="20"):
        runs[0][0](torch.tensor([[1, 20]]))
    if kind == "EmbeddingBag":
        with pytest.raises(opreg.OpregError, match="offset"):
            runs[0][0](torch.tensor([1, 2, 3]), torch.tensor([0, 3, 1]))
