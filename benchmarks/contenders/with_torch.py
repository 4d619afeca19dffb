"""PyTorch's API. These take torch.optim, or opreg's drop-in for it."""

import itertools
import os
import tempfile

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from benchmarks.contenders import inputs
from benchmarks.contenders.inputs import BATCH, RATE, TABLE, WIDTH, normal


def _parameter(values):
    return torch.nn.Parameter(torch.tensor(values))


def _with_gradients(shapes):
    parameters = [_parameter(normal(2 * k, *shape)) for k, shape in enumerate(shapes)]
    for k, parameter in enumerate(parameters):
        parameter.grad = torch.tensor(normal(2 * k + 1, *parameter.shape))
    return parameters


def optimizer(optim, name, shapes, options):
    parameters = _with_gradients(shapes)
    return getattr(optim, name)(parameters, lr=RATE, **options).step, parameters[0].detach().numpy


def compiled(optim, name, shapes, options):
    step, read = optimizer(optim, name, shapes, options)
    return torch.compile(lambda: step()), read


def clipped(optim, name, shapes, options):
    """A step after clip_grad_norm_."""
    parameters = _with_gradients(shapes)
    updater = getattr(optim, name)(parameters, lr=RATE, **options)

    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        updater.step()

    return step, parameters[0].detach().numpy


def compiled_lamb(_, shapes, decay):
    """PyTorch has no LAMB, so this is the paper's formula under torch.compile."""
    parameters, age = _with_gradients(shapes), torch.zeros(())
    moments = [(torch.zeros_like(each), torch.zeros_like(each)) for each in parameters]

    @torch.compile
    @torch.no_grad()
    def step():
        age.add_(1)
        for weight, (mean, squares) in zip(parameters, moments):
            mean.lerp_(weight.grad, 0.1)
            squares.lerp_(weight.grad.square(), 0.001)
            scale = (squares / (1 - 0.999**age)).sqrt() + 1e-6
            direction = mean / (1 - 0.9**age) / scale + decay * weight
            weight.sub_(RATE * weight.norm() / direction.norm() * direction)

    return step, parameters[0].detach().numpy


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


def fused_tables(tables_module, sizes, scale, width=WIDTH):
    """FBGEMM's batched tables, which apply row-wise Adagrad inside their backward pass."""
    place = (tables_module.EmbeddingLocation.HOST, tables_module.ComputeDevice.CPU)
    tables = tables_module.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, *place) for rows in sizes],
        optimizer=tables_module.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=RATE,
        eps=1e-8,
    )
    weights = tables.split_embedding_weights()
    for k, weight in enumerate(weights):
        weight.copy_(torch.from_numpy(scale * normal(k, *weight.shape)))
    return tables, weights[0].numpy


def fused_training(tables_module):
    tables, read = fused_tables(tables_module, [TABLE] * 2, 0.1)
    offsets = torch.arange(2 * BATCH + 1)
    batches = itertools.cycle([(torch.cat(batch[:2]), batch[2]) for batch in _batches()])

    def step():
        ids, label = next(batches)
        _descend(*tables(ids, offsets).split(WIDTH, dim=1), label)

    return step, read


def stored_as(optim, name, shapes, form, options):
    """An optimizer on bfloat16 parameters, or on filters that are stored channels last."""
    parameters = _with_gradients(shapes)
    for parameter in parameters:
        change = {"dtype": torch.bfloat16} if form == "bfloat16" else _CHANNELS_LAST
        grad, parameter.grad = parameter.grad.to(**change), None
        parameter.data = parameter.data.to(**change)
        parameter.grad = grad
    step = getattr(optim, name)(parameters, **options).step
    return step, lambda: parameters[0].detach().float().numpy()


_CHANNELS_LAST = {"memory_format": torch.channels_last}


def resume(optim, shapes):
    """A state's way through a file. Without one, PyTorch would copy nothing."""
    parameters, folder = _with_gradients(shapes), tempfile.TemporaryDirectory()
    saved, resumed = (optim.AdamW(parameters, lr=RATE, fused=True) for _ in range(2))
    saved.step()

    def step():
        path = os.path.join(folder.name, "state")
        torch.save(saved.state_dict(), path)
        resumed.load_state_dict(torch.load(path))

    zeros = torch.zeros_like(parameters[0])
    return step, lambda: resumed.state.get(parameters[0], {}).get("exp_avg", zeros).numpy()
