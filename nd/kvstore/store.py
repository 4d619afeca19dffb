"""MXNet's KVStore interface. There are no servers: every rank holds and updates every value."""

import collections
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from nd import op
from nd.distributed.mpi import mpi_world
from nd.distributed.sums import add_up, broadcast, check_alike, described
from nd.distributed.vote import check_voter, vote
from nd.distributed.world import LocalWorld, World, progress
from nd.ndarray import NDArray, storage_of, wrap
from nd.optimizer import Optimizer, Updater
from opreg.core.errors import (
    OpregKeyError,
    OpregRuntimeError,
    OpregTypeError,
    OpregValueError,
    did_you_mean,
)
from opreg.core.files import PathLike, reading, replacing
from opreg.core.parsers import Choice, parsed
from opreg.device.launcher import launched_rank, sign_of_others
from opreg.storage import Storage, accumulate, converted

Key: TypeAlias = int | str
_TYPES = Choice("local", "device", "dist_sync", "dist_device_sync", "auto")


class Lender(NamedTuple):
    """Arrays that a Module keeps itself, and that can be pulled from its store by name."""

    arrays: Callable[[], Mapping[str, NDArray]]
    keep_rows: Callable[[str, NDArray], None]
    """Takes the ids of a pull into the lent array itself, which must not lose its other rows."""


class KVStore:
    """Arrays by key, which all ranks sum into and read from. See docs/distributed.md.

    A key is an int or a name, and goes with an array or a list of arrays. A list of keys goes with
    a list of those. Every rank must make the same calls to `init`, `push`, `pushpull`, `broadcast`,
    `barrier` and `save_optimizer_states`. A call is complete when it returns, so MXNet's hint
    `priority` has no effect.

    Args:
        name: The kind of store, as for `create`.

    Attributes:
        rank, num_workers: The number of this process, from 0, and how many there are.
        type: The kind of store.

    Example:
        >>> store, total = mx.kv.KVStore("local"), nd.zeros(2)
        >>> store.init("total", total)
        >>> store.pushpull("total", [nd.ones(2), nd.array([2, 3])], out=total)
        >>> total
        [3. 4.]
        <NDArray 2 float32 @cpu(0)>
    """

    def __init__(self, name: str = "local") -> None:
        if parsed("kvstore", _TYPES, name) == "auto":
            name = "dist_sync" if launched_rank() or sign_of_others() else "local"
        self.type = name
        self._world = mpi_world() if name.startswith("dist") else LocalWorld()
        self.rank, self.num_workers = self._world.rank, self._world.size
        self._values: dict[Key, NDArray] = {}
        self._updater: Callable[[Key, NDArray, NDArray], None] | None = None
        self._votes: collections.Counter[Key] | None = None
        self._lender = Lender(dict, lambda name, ids: None)

    @property
    def local_rank(self) -> int:
        """This rank's number among those on its machine, as in `mx.gpu(kv.local_rank)`."""
        return self._world.local_rank

    @property
    def bytes_sent(self) -> int:
        """The payload that this process has sent to other ranks, through any store."""
        return self._world.bytes_sent

    def init(self, key: Any, value: Any) -> None:
        """Stores a copy of rank 0's value under each new key."""
        with self._world.guard:
            with self._world.agreed("init") as facts:
                fresh = {}
                for each, arrays in _grouped(key, value).items():
                    if each in self._values or len(arrays) > 1:
                        raise OpregValueError(f"key {each!r} can be given only one first value")
                    facts.append(described(f"key {each!r}", arrays[0]))
                    fresh[each] = converted(arrays[0], arrays[0].spec)
            for each, storage in fresh.items():
                broadcast(self._world, storage)
                self._values[each] = wrap(storage)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """Sums the values of all ranks, then stores the sum or, with an optimizer, steps by it."""
        with self._world.guard:
            if not self._stepped_directly(key, value):
                self._push(key, value)

    def _push(self, key: Any, value: Any) -> None:
        with self._world.agreed("push") as facts:
            matched = _matched(self._values, key, value)
            lends = self._only_reads_gradients()
            sums = {
                each: arrays[0] if lends and len(arrays) == 1 else _summed(arrays)
                for each, arrays in matched
            }
            steps = self._updater._steps_of(sums) if isinstance(self._updater, Updater) else {}
            facts.append("an optimizer" if self._updater else "no optimizer")
            facts += self._facts_about(sums, steps)
        self._combine(sums, steps)
        if not self._updater:
            self._values.update((each, wrap(storage)) for each, storage in sums.items())
            return
        keys, stored = list(sums), [self._values[each] for each in sums]
        grads = [wrap(sums[each]).as_in_context(self._values[each].context) for each in keys]
        if isinstance(self._updater, Updater):  # It takes them all in one prepared call.
            self._updater(keys, grads, stored)
        else:
            for arguments in zip(keys, grads, stored, strict=True):
                self._updater(*arguments)

    def _only_reads_gradients(self) -> bool:
        """With nothing to add them to, gradients need no copy for a step that only reads them."""
        alone = self.num_workers == 1 and self._votes is None
        return alone and isinstance(self._updater, Updater) and self._updater.optimizer._is_plain

    def _stepped_directly(self, keys: Any, grads: Any) -> bool:
        """A list that has come before needs no checks but the optimizer's own."""
        listed = isinstance(keys, list | tuple) and isinstance(grads, list | tuple)
        if not (listed and isinstance(self._updater, Updater) and self._only_reads_gradients()):
            return False
        if len(keys) != len(grads) or not {int, str}.issuperset(map(type, keys)):
            return False
        return self._updater._updated_at_once(keys, list(map(self._values.get, keys)), grads)

    def _facts_about(
        self, storages: Mapping[Key, Storage], steps: Mapping[Key, int]
    ) -> Iterator[str]:
        """What the ranks must agree on before _combine."""
        yield "a sum" if self._votes is None else "a vote"
        for each, storage in storages.items():
            if self._votes is not None:
                check_voter(f"key {each!r}", storage)
            yield described(f"key {each!r}", storage)
        yield progress(sum(steps.values()))

    def _combine(self, storages: Mapping[Key, Storage], steps: Mapping[Key, int]) -> None:
        """A vote's round is the key's count of steps where it has one, as a resume restores it."""
        if self._votes is None:
            add_up(self._world, list(storages.values()))
        else:
            rounds = [steps.get(each, self._votes[each]) for each in storages]
            vote(self._world, list(storages.values()), rounds)
            self._votes.update(storages.keys())

    def pull(
        self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = False
    ) -> None:
        """Copies the stored values to out. With ignore_sparse, a sparse out is left as it is."""
        with self._world.guard:
            values = self._pullable()
            for each, targets in list(_matched(values, key, out)):
                for target in targets:
                    if target.spec.stype == "default" or not ignore_sparse:
                        values[each].copyto(wrap(target))

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        """push, then pull into out or else into value."""
        with self._world.guard:
            self.push(key, value)
            self.pull(key, value if out is None else out)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        """init, then pull into out."""
        with self._world.guard:
            self.init(key, value)
            self.pull(key, out)

    def row_sparse_pull(
        self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None
    ) -> None:
        """Makes each out hold just the rows in row_ids, which is one array or one for each out."""
        values = self._pullable()
        pairs = [(each, t) for each, targets in _matched(values, key, out) for t in targets]
        if isinstance(row_ids, NDArray):
            lists = [storage_of(row_ids)]
        else:
            lists = [ids for group in _grouped(key, row_ids).values() for ids in group]
        lists *= len(pairs) if len(lists) == 1 else 1
        if len(lists) != len(pairs) or any(t.spec.stype != "row_sparse" for _, t in pairs):
            raise OpregValueError("row_sparse_pull needs row_sparse outs, and row_ids for each")
        with self._world.guard:
            for (each, target), ids in zip(pairs, lists, strict=True):
                stored = values[each]
                rows = wrap(ids).as_in_context(stored.context)
                if target is storage_of(stored):
                    self._lender.keep_rows(str(each), rows)
                elif target.spec.ctx == stored.context:
                    op._sparse_retain(stored, rows, out=wrap(target))
                else:
                    op._sparse_retain(stored, rows).copyto(wrap(target))

    def _pullable(self) -> Mapping[Key, NDArray]:
        lent: Any = self._lender.arrays()  # A ChainMap writes only to its first mapping.
        return collections.ChainMap(self._values, lent)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """From now on a push updates the stored value, with the sum as its gradient."""
        self._set_updater(Updater(optimizer))

    def _set_updater(self, updater: Callable[[Key, NDArray, NDArray], None]) -> None:
        """As in MXNet: from now on a push calls updater(key, sum, stored)."""
        self._updater = updater

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """With {"type": "majority_vote"}, a push gives the sign of the sum of the ranks' signs."""
        if not isinstance(compression_params, Mapping) or set(compression_params) != {"type"}:
            raise OpregValueError("""the compression must be {"type": "majority_vote" or "none"}""")
        kind = parsed("type", Choice("majority_vote", "none"), compression_params["type"])
        self._votes = None if kind == "none" else collections.Counter()

    def barrier(self) -> None:
        """Waits for all ranks."""
        with self._world.guard, self._world.agreed("barrier"):
            pass

    def save_optimizer_states(self, fname: PathLike, dump_optimizer: bool = False) -> None:
        """Rank 0 writes the states, which are the same on all."""
        with self._world.guard:
            with self._world.agreed("save_optimizer_states") as facts:
                updater = self._own_updater()
                facts.append(progress(sum(updater._steps_of(updater.states).values())))
            with self._world.agreed("save_optimizer_states"):
                if self.rank == 0:
                    with replacing(fname) as file:
                        file.write(updater.get_states(dump_optimizer))

    def load_optimizer_states(self, fname: PathLike) -> None:
        """Reads what save_optimizer_states wrote."""
        with reading(fname) as file:
            self._own_updater().set_states(file.read())

    def _own_updater(self) -> Updater:
        if not isinstance(self._updater, Updater):
            raise OpregRuntimeError("there are no optimizer states before set_optimizer")
        return self._updater


def create(name: str = "local") -> KVStore:
    """Makes a `KVStore`.

    Args:
        name: "local" for a store within this process, "dist_sync" for one across the ranks of an
            MPI job, or "auto" for the second under a launcher and the first elsewhere. MXNet's
            "device" and "dist_device_sync" are the same as the first two.

    Example:
        >>> store = mx.kv.create("local")
        >>> store.rank, store.num_workers
        (0, 1)
    """
    return KVStore(name)


def world_of(kvstore: KVStore) -> World:
    if not isinstance(kvstore, KVStore):
        raise OpregTypeError(f"expected a KVStore from mx.kv.create, not {type(kvstore).__name__}")
    return kvstore._world


def lend(kvstore: KVStore, lender: Lender) -> None:
    """Replaces the store's lender. A key that is given to init hides an array of that name."""
    kvstore._lender = lender


def take_from_rank_0(kvstore: KVStore, action: str, arrays: Mapping[str, NDArray]) -> None:
    """Like a broadcast into the arrays themselves, which leaves no copy in the store."""
    world = kvstore._world
    with world.guard:
        with world.agreed(action) as facts:
            facts += [described(name, storage_of(array)) for name, array in arrays.items()]
        for array in arrays.values():
            broadcast(world, storage_of(array))


def combine(
    kvstore: KVStore, action: str, arrays: Mapping[str, NDArray], steps: Mapping[Key, int]
) -> None:
    """Like a pushpull into the arrays themselves, which leaves no copy in the store.

    steps counts the updates that each name's parameter has had.
    """
    with kvstore._world.guard:
        with kvstore._world.agreed(action) as facts:
            storages: dict[Key, Storage] = {name: storage_of(a) for name, a in arrays.items()}
            facts += kvstore._facts_about(storages, steps)
        kvstore._combine(storages, steps)


def _grouped(key: Any, value: Any) -> dict[Key, list[Storage]]:
    """The arrays of each key. A key that is listed twice gets those of both places."""
    keys, values = (key, value) if isinstance(key, list | tuple) else ([key], [value])
    if not isinstance(values, list | tuple) or len(values) != len(keys):
        raise OpregValueError(f"{len(keys)} keys need a list of as many values")
    groups: dict[Key, list[Storage]] = {}
    for each, arrays in zip(keys, values, strict=True):
        if not isinstance(each, str | numbers.Integral):
            raise OpregTypeError(f"a key is an int or a str, not {each!r:.80}")
        listed = arrays if isinstance(arrays, list | tuple) and arrays else [arrays]
        name = str(each) if isinstance(each, str) else int(each)
        groups.setdefault(name, []).extend(map(storage_of, listed))
    return groups


def _matched(
    values: Mapping[Key, NDArray], key: Any, value: Any
) -> Iterator[tuple[Key, list[Storage]]]:
    """As _grouped, for known keys and arrays that are like their values."""
    for each, arrays in _grouped(key, value).items():
        if each not in values:
            hint = did_you_mean(str(each), [k for k in values if isinstance(k, str)])
            raise OpregKeyError(f"key {each!r} has not been given to init{hint}")
        for array in arrays:
            check_alike(f"key {each!r}", storage_of(values[each]).spec, array.spec)
        yield each, arrays


def _summed(arrays: list[Storage]) -> Storage:
    """New storage on the first array's device, which is sparse only if all of them are."""
    first, *rest = arrays
    alike = all(each.spec.stype == first.spec.stype for each in rest)
    total = converted(first, first.spec if alike else first.spec.but(stype="default"))
    ctx = total.spec.ctx
    for each in rest:
        accumulate(total, each if each.spec.ctx == ctx else converted(each, each.spec.but(ctx=ctx)))
    return total
