"""Optax, with the whole step jitted and its buffers donated."""

import jax
import numpy as np

from benchmarks.contenders.inputs import RATE, normal


def dense(optax, name, shapes, options):
    transform = getattr(optax, name)(RATE, **options)
    weights, grads = (
        [jax.device_put(normal(2 * k + odd, *shape)) for k, shape in enumerate(shapes)]
        for odd in (0, 1)
    )
    state = transform.init(weights)

    def advance(weights, state, grads):
        changes, state = transform.update(grads, state, weights)
        return optax.apply_updates(weights, changes), state

    compiled = jax.jit(advance, donate_argnums=(0, 1))

    def step():
        nonlocal weights, state
        weights, state = compiled(weights, state, grads)
        for weight in weights:
            weight.block_until_ready()

    return step, lambda: np.array(weights[0])
