"""Convolution and its two adjoints as matrix products, one bounded block of patches at a time.

An image is (batch, channels, *sizes), its response (batch, filters, *windows), and the weight
(filters, channels / groups, *kernel).
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from operators.layers.windows import Sweep
from opreg import Array

Sweeps = tuple[Sweep, ...]

CPU_BLOCK = 1 << 19  # elements of patches at a time: they are read back from the cache
GPU_BLOCK = 1 << 26


def convolve(xp: Any, image: Array, weight: Array, sweeps: Sweeps, groups: int, out: Array) -> None:
    """Fills out, which is contiguous, with the response."""
    filters = weight.reshape(groups, len(weight) // groups, -1)
    scratch = xp.empty(0, image.dtype)
    for images, rows, band in _blocks(xp, image, sweeps):
        patches = _patches(xp, image[images], band)
        if not patches.flags.c_contiguous:  # New memory for each block would cost page faults.
            if scratch.size < patches.size:
                scratch = xp.empty(patches.size, image.dtype)
            copy = scratch[: patches.size].reshape(patches.shape)
            copy[...] = patches
            patches = copy
        columns = patches.reshape(len(patches), groups, filters.shape[2], -1)
        target = out[images, :, rows].reshape(len(patches), *filters.shape[:2], -1)
        xp.matmul(filters, columns, out=target)


def spread(
    xp: Any, response: Array, weight: Array, sweeps: Sweeps, groups: int, out: Array
) -> None:
    """Fills out with the image in which each response is spread over its window."""
    filters = weight.reshape(groups, len(weight) // groups, -1).swapaxes(1, 2)
    # With one filter to a group there is nothing to sum, and matmul is slow at that.
    product = xp.multiply if filters.shape[2] == 1 else xp.matmul
    out[...] = 0
    for images, rows, band in _blocks(xp, out, sweeps):
        part, target = response[images, :, rows], out[images]
        columns = product(filters, part.reshape(len(part), groups, filters.shape[2], -1))
        patches = columns.reshape(*target.shape[:2], -1, *part.shape[2:])
        taps = itertools.product(*(map(sweep.tap, range(sweep.kernel)) for sweep in band))
        for number, tap in enumerate(taps):
            windows, elements = zip(*tap, strict=True)
            target[:, :, *elements] += patches[:, :, number, *windows]


def correlate(
    xp: Any, image: Array, response: Array, sweeps: Sweeps, groups: int, out: Array
) -> None:
    """Fills out, which is contiguous, with the weight's gradient, given the response's."""
    total = out.reshape(groups, len(out) // groups, -1)
    total[...] = 0
    for images, rows, band in _blocks(xp, image, sweeps):
        # The batch joins the windows, so that one product sums over both.
        patches = xp.moveaxis(_patches(xp, image[images], band), 0, 1 + len(band))
        columns = xp.ascontiguousarray(patches).reshape(groups, total.shape[2], -1)
        part = response[images, :, rows].swapaxes(0, 1).reshape(*total.shape[:2], -1)
        total += xp.matmul(part, columns.swapaxes(1, 2))


def _blocks(xp: Any, image: Array, sweeps: Sweeps) -> Iterator[tuple[slice, slice, Sweeps]]:
    """Some whole images, or a band of one image's rows of windows, with the band's geometry."""
    first, *others = sweeps
    limit = CPU_BLOCK if xp is np else GPU_BLOCK
    row = image.shape[1] * first.kernel * math.prod(s.kernel * s.windows for s in others)
    pointwise = all(s.kernel == s.stride == 1 and s.size == s.windows for s in sweeps)
    # A pointwise image is its own patches, and cutting it into bands would only copy it.
    bands = 1 if pointwise else min(first.windows, -(-row * first.windows // limit))
    height, batch = -(-first.windows // bands), max(1, limit // (row * first.windows))
    for start in range(0, len(image), batch):
        for top in range(0, first.windows, height):
            count = min(height, first.windows - top)
            band = first._replace(windows=count, pad=first.pad - top * first.stride)
            yield slice(start, start + batch), slice(top, top + count), (band, *others)


def _patches(xp: Any, image: Array, sweeps: Sweeps) -> Array:
    """A view (batch, channels, *kernel, *windows) of the image, or of a padded copy."""
    extents = tuple(sweep.extent for sweep in sweeps)
    places, elements = zip(*(s.inside(0, 1, s.extent) for s in sweeps), strict=True)
    covered = image[:, :, *elements]
    if covered.shape[2:] != extents:
        padded = xp.zeros((*image.shape[:2], *extents), image.dtype)
        padded[:, :, *places] = covered
        covered = padded
    steps = list(zip(covered.strides[2:], sweeps, strict=True))
    return xp.lib.stride_tricks.as_strided(
        covered,
        (*image.shape[:2], *(s.kernel for s in sweeps), *(s.windows for s in sweeps)),
        (
            *covered.strides[:2],
            *(step * sweep.dilate for step, sweep in steps),
            *(step * sweep.stride for step, sweep in steps),
        ),
    )
