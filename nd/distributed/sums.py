"""Sums and copies arrays across the ranks, in place."""

from collections.abc import Iterator, Sequence
from typing import Any

from nd.distributed.routing import Route, from_all_owners, replace_rows
from nd.distributed.world import World
from opreg.core.dtypes import DType, widened
from opreg.core.errors import OpregTypeError, OpregValueError
from opreg.device.context import activated, moved
from opreg.device.memory import allocate, note_writes
from opreg.storage import Dense, RowSparse, Spec, Storage

BUCKET = 1 << 18  # Smaller arrays share a message of about so many elements, to spare latency.


def described(name: str, storage: Storage) -> str:
    """What the ranks must agree on before they exchange an array."""
    spec = storage.spec
    if not isinstance(storage, Dense | RowSparse) or spec.dtype.kind == "b":
        raise OpregTypeError(f"{name} must be dense or row_sparse and hold numbers, but is {spec}")
    return f"{name} as {spec.stype} {spec.dtype}{list(spec.shape)}"


def check_alike(name: str, held: Spec, given: Spec) -> None:
    if (given.shape, given.dtype) != (held.shape, held.dtype):
        raise OpregValueError(f"{name} is {held}, which does not go with {given}")


def add_up(world: World, storages: Sequence[Storage], *, mean: bool = False) -> None:
    """Gives each array the sum, or the mean, of its values on all ranks."""
    if world.size == 1:
        return
    divisor = world.size if mean else 1
    for dtype, bucket in _buckets([each for each in storages if isinstance(each, Dense)]):
        _add_up_bucket(world, bucket, dtype, divisor)
    for storage in storages:
        if isinstance(storage, RowSparse):
            with activated(storage.spec.ctx):
                _add_up_rows(world, storage, divisor)
        note_writes([storage.memory])


def _buckets(storages: Sequence[Dense]) -> Iterator[tuple[DType, list[Dense]]]:
    """Depends only on what the ranks have agreed on. 16-bit floats are summed in float32."""
    buckets: dict[DType, list[Dense]] = {}
    sizes: dict[DType, int] = {}
    for storage in storages:
        dtype = widened(storage.spec.dtype)
        if storage.spec.size >= BUCKET:
            yield dtype, [storage]
            continue
        buckets.setdefault(dtype, []).append(storage)
        sizes[dtype] = sizes.get(dtype, 0) + storage.spec.size
        if sizes[dtype] >= BUCKET:
            del sizes[dtype]
            yield dtype, buckets.pop(dtype)
    yield from buckets.items()


def _add_up_bucket(world: World, bucket: list[Dense], dtype: DType, divisor: int) -> None:
    first, ctx = bucket[0], bucket[0].spec.ctx
    places: list[tuple[Dense, Any]] = []
    if len(bucket) == 1 and first.plain and first.spec.dtype == dtype:
        flat = first.array.reshape(-1)
    else:
        flat, end = allocate((sum(each.spec.size for each in bucket),), dtype, ctx), 0
        for storage in bucket:
            start, end = end, end + storage.spec.size
            places.append((storage, flat[start:end].reshape(storage.spec.shape)))
    with activated(ctx):
        for storage, place in places:
            place[...] = moved(storage.array, ctx)
        world.add_up(flat)
        if divisor > 1:
            flat /= divisor
    for storage, place in places:
        with activated(storage.spec.ctx):
            storage.array[...] = moved(place, storage.spec.ctx)


def shares_for_owners(route: Route, rows: Any, divisor: int) -> Any:
    """The rows that reach this rank, divided. Those of one id are still to be added up."""
    arrived = route.to_owners(rows)
    return arrived if divisor == 1 else (arrived / divisor).astype(rows.dtype, copy=False)


def _add_up_rows(world: World, storage: RowSparse, divisor: int) -> None:
    """Owners merge a row before it goes to all, so one that many ranks hold spreads only once."""
    route = Route(world, storage.rows.array)
    arrived = shares_for_owners(route, storage.values.array, divisor)
    owned = RowSparse.from_parts(arrived, route.ids, storage.spec.shape)
    replace_rows(storage, *from_all_owners(world, owned.values.array, owned.rows.array))


def broadcast(world: World, storage: Storage) -> None:
    """Gives an array the values that it has on rank 0."""
    if world.size == 1:
        return
    with activated(storage.spec.ctx):
        if isinstance(storage, RowSparse):
            own = slice(0 if world.rank else None)
            parts = from_all_owners(world, storage.values.array[own], storage.rows.array[own])
            replace_rows(storage, *parts)
        elif isinstance(storage, Dense):
            plain = storage if storage.plain else Dense.copy_of(storage.array)
            world.broadcast(plain.array)
            if plain is not storage:
                storage.array[...] = plain.array
    note_writes([storage.memory])
