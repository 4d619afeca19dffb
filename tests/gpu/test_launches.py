"""A whole step of an EmbeddingDict takes a few launches and one wait, with few tables or many."""

import itertools

import pytest

import opreg

torch = pytest.importorskip("torch")

from opreg import torch_nn, torch_optim  # noqa: E402

ROWS, WIDTH, BATCH = 300, 8, 6


def bags(count):
    """Ids and offsets. The first bag and the last are empty."""
    inner = torch.randint(count + 1, (BATCH - 3,)).sort().values
    offsets = torch.cat([torch.zeros(2, dtype=torch.int64), inner, torch.tensor([count])])
    return torch.randint(ROWS, (count,)) * (torch.rand(count) < 0.7), offsets


def closed_bags():
    ids, offsets = bags(20)
    return ids.int(), torch.cat([offsets, offsets[-1:]]).int()


CASES = {
    "rows": ("Embedding", {}, lambda: (torch.randint(ROWS, (BATCH, 3))[:, 1],)),
    "padded rows": ("Embedding", {"padding_idx": 2}, lambda: (torch.randint(9, (BATCH,)),)),
    "even bags": ("EmbeddingBag", {"mode": "sum"}, lambda: (torch.randint(ROWS, (BATCH, 5)),)),
    "padded means": ("EmbeddingBag", {"padding_idx": 0}, lambda: bags(25)),
    "closed bags": ("EmbeddingBag", {"include_last_offset": True}, closed_bags),
    "weighted": (
        "EmbeddingBag",
        {"mode": "sum", "padding_idx": 0},
        lambda: (*bags(25), torch.rand(25, dtype=torch.float64)),
    ),
    "long bags": ("EmbeddingBag", {"padding_idx": 1}, lambda: bags(1600)),
}
OPTIMIZERS = {
    "listed rows": ("Adagrad", {}),
    "catch-up": ("AdamW", {}),
    "replay": ("Adam", {"weight_decay": 0.1}),
}


class Run:
    """Tables of two widths, of which the first serves two features."""

    def __init__(self, library, case, count, path, device, *, concat=True):
        torch.manual_seed(0)
        (kind, options, self.draw), (name, hyper) = CASES[case], OPTIMIZERS[path]
        self.layers = {
            f"t{at}": getattr(torch.nn, kind)(ROWS, WIDTH << at % 2, **options).to(device).double()
            for at in range(count)
        }
        self.features = {name: name for name in self.layers} | {"again": "t0"}
        self.device, self.concat, self.tables = device, concat, None
        if library is torch_optim:
            self.tables = torch_nn.EmbeddingDict(self.layers, {"again": "t0"})
        self.weights = [layer.weight for layer in self.layers.values()]
        self.optimizer = getattr(library, name)(self.weights, lr=0.05, **hyper)

    def inputs(self):
        return {name: tuple(x.to(self.device) for x in self.draw()) for name in self.features}

    def rows(self, inputs):
        if self.tables is None:
            return torch.cat([self.layers[self.features[n]](*x) for n, x in inputs.items()], 1)
        found = self.tables(inputs, concat=self.concat)
        return found if self.concat else torch.cat([*found.values()], 1)

    def step(self):
        self.optimizer.zero_grad()
        self.rows(self.inputs()).sin().sum().backward()
        self.optimizer.step()


@pytest.mark.parametrize("path", OPTIMIZERS)
@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_pytorchs_layers_do(case, path, device):
    ends = []
    for library in (torch.optim, torch_optim):
        run = Run(library, case, 3, path, device, concat=path != "replay")
        for _ in range(4):
            run.step()
        with torch.no_grad():
            ends.append([run.rows(run.inputs()), *(each.clone() for each in run.weights)])
    torch.testing.assert_close(*ends)
    assert set(torch_nn.update_paths(run.tables).values()) == {path}


def counts(step, record):
    for _ in range(3):
        for each in (record.waits, record.launches, record.calls):
            each.clear()
        step()
    return len(record.launches) + len(record.calls), len(record.waits)


@pytest.mark.parametrize(
    ("case", "path"),
    [
        ("rows", "listed rows"),
        ("padded rows", "catch-up"),
        ("even bags", "replay"),
        ("closed bags", "catch-up"),
        ("weighted", "catch-up"),
        ("weighted", "replay"),
        pytest.param("long bags", "catch-up", marks=pytest.mark.slow),
        pytest.param("long bags", "replay", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("count", [2, 26])
def test_a_step_takes_twenty_launches_at_most_and_one_wait(count, case, path, cuda, record):
    launches, waits = counts(Run(torch_optim, case, count, path, "cpu").step, record)
    assert (launches <= 20, waits) == (True, 1), [*record.launches, *record.calls]


@pytest.mark.parametrize("name", ["AdamW", pytest.param("Lion", marks=pytest.mark.slow)])
def test_so_does_one_with_every_kind_of_lookup(name, cuda, record):
    cases = dict(zip(map(str, range(26)), itertools.cycle(CASES.values()), strict=False))
    layers = {at: getattr(torch.nn, kind)(ROWS, 4, **own) for at, (kind, own, _) in cases.items()}
    tables = torch_nn.EmbeddingDict(layers).double()
    optimizer = getattr(torch_optim, name)(tables.parameters())

    def step():
        optimizer.zero_grad()
        tables({at: draw() for at, (*_, draw) in cases.items()}, concat=True).sum().backward()
        optimizer.step()

    launches, waits = counts(step, record)
    assert (launches <= 20, waits) == (True, 1), [*record.launches, *record.calls]


def test_clipping_adds_a_few_launches_and_no_wait(cuda, record):
    run = Run(torch_optim, "even bags", 26, "catch-up", "cpu")
    run.optimizer.param_groups[0]["max_grad_norm"] = 1.0
    launches, waits = counts(run.step, record)
    assert (launches <= 20, waits) == (True, 1), [*record.launches, *record.calls]


@pytest.mark.parametrize("concat", [False, True])
@pytest.mark.parametrize("case", [each for each in CASES if each != "long bags"])
def test_nor_does_pytorch_launch_anything_for_each_table(case, concat, cuda):
    """The double cannot see PyTorch's operators, but its profiler can."""
    run = Run(torch_optim, case, 6, "catch-up", "cpu", concat=concat)
    run.step()
    inputs = run.inputs()
    with torch.profiler.profile() as profile:
        run.optimizer.zero_grad()
        rows = run.rows(inputs)
        rows.backward(rows.detach())
        run.optimizer.step()
    free = "empty detach view reshape narrow slice as_strided alias _reshape_alias resolve_neg"
    names = [event.name[6:] for event in profile.events() if event.name.startswith("aten::")]
    assert [name for name in names if name not in free.split()] in ([], ["cat"])


@pytest.mark.parametrize(
    ("ids", "offsets", "problem"),
    [
        ([1, ROWS], [0] * BATCH, f"id {ROWS} is outside"),
        ([-1, 2], [0] * BATCH, "id -1 is outside"),
        ([1, 2], [0, 2, 1, 2, 2, 2], "never fall"),
        ([1, 2], [1] * BATCH, "start at 0"),
        ([1, 2], [0, 0, 0, 0, 0, 3], "offset 3 is outside"),
    ],
)
def test_a_bad_input_among_many_names_its_feature(ids, offsets, problem, device):
    run = Run(torch_optim, "padded means", 3, "catch-up", device)
    bad = torch.tensor(ids, device=device), torch.tensor(offsets, device=device)
    with pytest.raises(opreg.OpregError, match=f"'t1'.*{problem}"):
        run.rows(run.inputs() | {"t1": bad})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("weighted", [False, True])
def test_gradients_of_any_type_and_strides(dtype, weighted, device):
    """Small integers and halves are exact in every type."""
    ids, offsets = torch.tensor([3, 0, 3, 1, 2, 0]), torch.tensor([0, 3, 3])
    head, ends = torch.arange(15.0).reshape(5, 3).T.to(device, dtype), []
    for library in (torch.nn, torch_nn):
        layer = library.EmbeddingBag(4, 5, mode="sum" if weighted else "mean", padding_idx=0)
        factors = torch.arange(6.0).to(device, dtype) if weighted else None
        rows = layer.to(device, dtype)(ids.to(device), offsets.to(device), factors)
        if weighted and library is torch_nn:
            factors.zero_()  # The lookup has its own copy.
        rows.backward(head)
        ends.append(layer.weight.grad.clone())
    assert torch.equal(*ends)


def test_nothing_to_look_up(device):
    tables = torch_nn.EmbeddingDict({"a": torch.nn.EmbeddingBag(9, 2, padding_idx=1)}).to(device)
    optimizer, start = torch_optim.Adagrad(tables.parameters()), tables["a"].weight.detach().clone()
    for ids in ([], [1, 1]):
        given = (
            torch.tensor(ids, dtype=torch.int64, device=device),
            torch.tensor([0], device=device),
        )
        (rows := tables({"a": given}, concat=True)).sum().backward()
        optimizer.step()
        assert not rows.any()
    assert not tables["a"].weight.grad.any()
    assert torch.equal(tables["a"].weight, start)
