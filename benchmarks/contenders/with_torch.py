"""PyTorch's API. These take torch.optim, or opreg's drop-in for it."""

import itertools

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks.contenders import inputs
from benchmarks.contenders.inputs import BATCH, RATE, TABLE, WIDTH, normal


def _parameter(values):
    return torch.nn.Parameter(torch.tensor(values))


def optimizer(optim, name, count, size, options):
    parameters = [_parameter(normal(2 * k, size)) for k in range(count)]
    for k, parameter in enumerate(parameters):
        parameter.grad = torch.tensor(normal(2 * k + 1, size))
    return getattr(optim, name)(parameters, lr=RATE, **options).step, parameters[0].detach().numpy


def rows(optim, rule):
    table = _parameter(normal(0, TABLE, WIDTH))
    if rule == "adam":
        updater = optim.SparseAdam([table], lr=RATE)
    else:
        updater = optim.Adagrad([table], lr=RATE, initial_accumulator_value=1)
    grads = itertools.cycle(
        [
            torch.sparse_coo_tensor(ids[None], values, table.shape).coalesce()
            for values, ids in inputs.row_gradients()
        ]
    )

    def step():
        table.grad = next(grads)
        updater.step()

    return step, table.detach().numpy


def _batches():
    return [[torch.tensor(part) for part in batch] for batch in inputs.labelled_pairs()]


def _descend(first, second, label):
    binary_cross_entropy_with_logits((first * second).sum(1), label, reduction="sum").backward()


def training(optim):
    tables = [_parameter(0.1 * normal(k, TABLE, WIDTH)) for k in (0, 1)]
    updater, batches = optim.SparseAdam(tables, lr=RATE), itertools.cycle(_batches())

    def step():
        *ids, label = next(batches)
        updater.zero_grad()
        found = (torch.nn.functional.embedding(*pair, sparse=True) for pair in zip(ids, tables))
        _descend(*found, label)
        updater.step()

    return step, tables[0].detach().numpy


def fused_training(tables_module):
    """FBGEMM's batched tables, which apply row-wise Adagrad inside their backward pass."""
    place = (tables_module.EmbeddingLocation.HOST, tables_module.ComputeDevice.CPU)
    tables = tables_module.SplitTableBatchedEmbeddingBagsCodegen(
        [(TABLE, WIDTH, *place)] * 2,
        optimizer=tables_module.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=RATE,
        eps=1e-8,
    )
    weights = tables.split_embedding_weights()
    for k, weight in enumerate(weights):
        weight.copy_(torch.tensor(0.1 * normal(k, TABLE, WIDTH)))
    offsets = torch.arange(2 * BATCH + 1)
    batches = itertools.cycle([(torch.cat(batch[:2]), batch[2]) for batch in _batches()])

    def step():
        ids, label = next(batches)
        _descend(*tables(ids, offsets).split(WIDTH, dim=1), label)

    return step, weights[0].numpy
