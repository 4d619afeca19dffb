"""Models in PyTorch. These take torch.optim and name torch.nn, or opreg's drop-ins for the two."""

import importlib
import itertools

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks.contenders.inputs import BATCH, RATE, TABLE, WIDTH, normal, popular_ids
from benchmarks.contenders.with_torch import fused_tables

FEATURES, FEATURE_ROWS, BAGS, BAG = 26, 200_000, 2048, 10
SCALE = 0.1  # of the tables' first values


def _tables(layers, kind, sizes, width=WIDTH, **options):
    make = getattr(importlib.import_module(layers), kind)
    tables = torch.nn.ModuleList(make(rows, width, **options) for rows in sizes)
    for k, table in enumerate(tables):
        table.load_state_dict({"weight": torch.from_numpy(SCALE * normal(k, *table.weight.shape))})
    return tables


def _batches(rows, *shape, known=None):
    return itertools.cycle(list(map(torch.from_numpy, popular_ids(rows, *shape, known=known))))


def _reader(weight):
    """A copy: while a NumPy view of a table lived, its steps would have to visit every row."""
    return lambda: weight.detach().clone().numpy()


def bags(optim, layers, name):
    """The tables of a recommender alone: pooled lookups, their backward pass and the update."""
    tables = _tables(layers, "EmbeddingBag", [FEATURE_ROWS] * FEATURES, mode="sum", sparse=True)
    updater = getattr(optim, name)(tables.parameters(), lr=RATE)
    heads = list(torch.from_numpy(normal(99, FEATURES, BAGS, WIDTH)))
    batches, offsets = _batches(FEATURE_ROWS, FEATURES, BAGS * BAG), torch.arange(BAGS) * BAG

    def step():
        updater.zero_grad()
        pooled = [table(ids, offsets) for table, ids in zip(tables, next(batches))]
        torch.autograd.backward(pooled, heads)
        updater.step()

    return step, _reader(tables[0].weight)


def fused_bags(tables_module):
    tables, read = fused_tables(tables_module, [FEATURE_ROWS] * FEATURES, SCALE)
    head = torch.cat(list(torch.from_numpy(normal(99, FEATURES, BAGS, WIDTH))), dim=1)
    batches = _batches(FEATURE_ROWS, FEATURES * BAGS * BAG)
    offsets = torch.arange(FEATURES * BAGS + 1) * BAG
    return lambda: tables(next(batches), offsets).backward(head), read


def _backward_steps(look_up, batches, head, updater):
    def step():
        updater.zero_grad()
        look_up(next(batches)).backward(head)
        updater.step()

    return step


def _as_dict(layers, tables):
    """The function that looks a batch up in all the tables at once."""
    named = {str(k): table for k, table in enumerate(tables)}
    together = importlib.import_module(layers).EmbeddingDict(named)
    return lambda batch: together(dict(zip(named, batch)), concat=True)


def bags_dict(optim, layers):
    tables = _tables(layers, "EmbeddingBag", [FEATURE_ROWS] * FEATURES, mode="sum")
    head = torch.cat(list(torch.from_numpy(normal(99, FEATURES, BAGS, WIDTH))), dim=1)
    batches = _batches(FEATURE_ROWS, FEATURES, BAGS, BAG)
    updater = optim.RowWiseAdagrad(tables.parameters(), lr=RATE)
    step = _backward_steps(_as_dict(layers, tables), batches, head, updater)
    return step, _reader(tables[0].weight)


def _columns(sizes, width, batch):
    """Batches of one id for each table, and the gradient of their rows side by side."""
    columns = [map(torch.from_numpy, popular_ids(rows, batch)) for rows in sizes]
    return list(zip(*columns)), torch.from_numpy(normal(99, batch, len(sizes) * width))


def features(optim, layers, shape, name, options, together=False, steps=1):
    """A table for each feature. Several steps end with a read, so that no work stays deferred."""
    sizes, width, _ = shape
    options = dict(options)
    tables = _tables(layers, "Embedding", sizes, width, sparse=options.pop("sparse", False))
    updater = getattr(optim, name)(tables.parameters(), lr=RATE, **options)
    batches, head = _columns(*shape)

    def one_by_one(batch):
        return torch.cat([table(ids) for table, ids in zip(tables, batch)], dim=1)

    look_up = _as_dict(layers, tables) if together else one_by_one
    step = _backward_steps(look_up, itertools.cycle(batches), head, updater)

    def many():
        for _ in range(steps):
            step()
        return [table.weight.detach().sum() for table in tables]

    return step if steps == 1 else many, _reader(tables[0].weight)


def fused_features(tables_module, shape):
    sizes, width, batch = shape
    tables, read = fused_tables(tables_module, sizes, SCALE, width)
    batches, head = _columns(*shape)
    joined = itertools.cycle(list(map(torch.cat, batches)))
    offsets = torch.arange(len(sizes) * batch + 1)
    return lambda: tables(next(joined), offsets).backward(head), read


def _training(score, batches, updaters, weight):
    """score gives a batch's logits, and the labels that they are to predict."""
    losses = []

    def step():
        for updater in updaters:
            updater.zero_grad()
        losses[:] = [binary_cross_entropy_with_logits(*score(next(batches)))]
        losses[0].backward()
        for updater in updaters:
            updater.step()

    return step, _reader(weight), lambda: losses[0].item()


def dense_tables(optim, layers, rows=TABLE, known=None):
    """Two tables with sparse=False, so that AdamW moves every row in every step."""
    first, second = tables = _tables(layers, "Embedding", [rows] * 2)
    updater = optim.AdamW(tables.parameters(), lr=RATE, fused=True)

    def score(ids):
        return (first(ids[0]) * second(ids[1])).sum(1), ((ids[0] + ids[1]) % 2).float()

    return _training(score, _batches(rows, 2, BATCH, known=known), [updater], first.weight)


def _perceptron(threads_a_core, *sizes):
    torch.set_num_threads(threads_a_core * torch.get_num_threads())
    torch.manual_seed(0)
    hidden = [(torch.nn.Linear(*pair), torch.nn.GELU()) for pair in itertools.pairwise(sizes)]
    return torch.nn.Sequential(*itertools.chain(*hidden), torch.nn.Linear(sizes[-1], 1))


def perceptron(optim, _, threads_a_core):
    """A model with no table, where the optimizer is a small part between PyTorch's own kernels."""
    model = _perceptron(threads_a_core, *[1024] * 5)
    updater = optim.AdamW(model.parameters(), lr=RATE, fused=True)
    batches = itertools.cycle(torch.from_numpy(normal(0, 32, 64, 1024)))
    return _training(
        lambda x: (model(x), (x[:, :1] > 0).float()), batches, [updater], model[0].weight
    )


def recommender(optim, layers, threads_a_core):
    """Eight tables of bags under lazy Adam, and a perceptron over them under Adam."""
    top = _perceptron(threads_a_core, 8 * WIDTH, 256, 64)
    tables = _tables(layers, "EmbeddingBag", [FEATURE_ROWS] * 8, mode="sum", sparse=True)
    updaters = [
        optim.SparseAdam(tables.parameters(), lr=RATE),
        optim.Adam(top.parameters(), lr=RATE, fused=True),
    ]

    def score(ids):
        pooled = torch.cat([table(own) for table, own in zip(tables, ids)], dim=1)
        return top(pooled), (ids[0, :, :1] % 2).float()

    return _training(score, _batches(FEATURE_ROWS, 8, 512, BAG), updaters, tables[0].weight)
