"""The stream of random numbers of each device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from opreg.core.forking import after_fork, forkable_lock
from opreg.device.context import CPU, Context, activated, array_module

_generators: dict[Context, Any] = {}
_seeds: dict[Context | None, int] = {}  # Under None is the seed of every other device.
_lock = forkable_lock()


def _continue_in_child() -> None:
    """Only a stream that was seeded goes on. Otherwise all workers would draw the same numbers."""
    for ctx in list(_generators):
        if ctx not in _seeds and None not in _seeds:
            del _generators[ctx]
    if CPU in _generators:  # Another thread may have been drawing, under NumPy's own lock.
        _generators[CPU].bit_generator.lock._at_fork_reinit()


after_fork(_continue_in_child)


def generator(ctx: Context) -> Any:
    """NumPy's or CuPy's Generator for ctx. Ask for it at each use, since seeding replaces it."""
    with _lock:
        if ctx not in _generators:
            device = (ctx.device_type == "gpu", ctx.device_id)
            sequence = np.random.SeedSequence(_seeds.get(ctx, _seeds.get(None)), spawn_key=device)
            with activated(ctx):
                state = int(sequence.generate_state(1, np.uint64)[0])
                _generators[ctx] = array_module(ctx).random.default_rng(state)
        return _generators[ctx]


def reseed(seed: int, ctx: Context | None = None) -> None:
    """Restarts the stream of ctx, or of every device. One seed gives each device its own."""
    with _lock:
        if ctx is None:
            _seeds.clear()
            _generators.clear()
        else:
            _generators.pop(ctx, None)
        _seeds[ctx] = seed


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Restarts every stream for the length of a block. Afterwards they go on where they were."""
    with _lock:
        generators, seeds = dict(_generators), dict(_seeds)
    reseed(seed)
    try:
        yield
    finally:
        with _lock:
            _generators.clear()
            _seeds.clear()
            _generators.update(generators)
            _seeds.update(seeds)
