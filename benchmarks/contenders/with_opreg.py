"""What opreg offers beyond MXNet's API."""

from benchmarks.contenders.inputs import RATE, TABLE, normal
from benchmarks.contenders.with_mxnet import pair_model


def optimizer(mx, name, shapes, options):
    parameters = [mx.nd.array(normal(2 * k, *shape)) for k, shape in enumerate(shapes)]
    for k, parameter in enumerate(parameters):
        parameter.grad = mx.nd.array(normal(2 * k + 1, *parameter.shape))
    return getattr(mx.nd.optim, name)(parameters, lr=RATE, **options).step, parameters[0].asnumpy


def one_graph(mx):
    """Forward, backward and row-wise Adagrad as one graph, which never stores the gradient."""
    loss, tables, slots, batches = pair_model(mx)
    sym, update = mx.sym, mx.sym.contrib.group_adagrad_update
    updates = [
        update(
            sym.var(name),
            grad,
            sym.var(f"{name}_history"),
            lr=RATE,
            epsilon=1e-16,
            out=sym.var(name),
        )
        for name, grad in zip(tables, sym.grad(loss, list(tables)))
    ]
    histories = {f"{name}_history": mx.nd.full((TABLE, 1), 0) for name in tables}
    executor = sym.Group(updates).bind(mx.cpu(), {**tables, **slots, **histories})
    return lambda: executor.forward(**next(batches)), tables["first_table"].asnumpy
