"""The part of a Module that has an optimizer and checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from nd import NDArray
from nd.io import DataBatch
from nd.kvstore.store import Key, KVStore, Lender, combine, lend, take_from_rank_0, world_of
from nd.ndarray import storage_of, wrap
from nd.optimizer import Optimizer, Updater
from nd.optimizer.saving import Saved, encode
from opreg.core.errors import (
    OpregAssertionError,
    OpregRuntimeError,
    OpregTypeError,
    OpregValueError,
)
from opreg.core.files import PathLike, naming, replacing
from opreg.device.context import activated, moved
from opreg.storage import Dense, checked_indices
from sym import model
from sym.graph.inference import check_names
from sym.module.checkpoints import checksum_of, read_states
from sym.module.network import Network
from sym.module.replicas import joined


class _Default(str):
    """An argument that the caller has left out, and not one of the same value."""

    __slots__ = ()


DEFAULT_STORE, DEFAULT_OPTIMIZER = _Default("local"), _Default("sgd")
DEFAULT_OPTIONS = (("learning_rate", 0.01),)

RowIds = Callable[[Any], Mapping[str, NDArray | Sequence[NDArray]]] | None


class Learner(Network):
    """A network that can take steps."""

    _updater: Updater | None = None
    _store: KVStore | None = None
    _pulls = False
    _waiting_states: tuple[str, Saved] | None = None
    """The file that load() has read for the optimizer that is yet to be made."""
    _options: Mapping[str, Any] = {}
    """The optimizer_params that the optimizer was made from."""

    @classmethod
    def load(
        cls, prefix: PathLike, epoch: int, load_optimizer_states: bool = False, **options: Any
    ) -> Self:
        """A Module for a checkpoint, yet to be bound. options are those of Module()."""
        symbol, args, aux = model.load_checkpoint(prefix, epoch)
        module = cls(symbol, **options)
        module._loaded, module.params_initialized = (args, aux), True
        if load_optimizer_states:
            path = model.epoch_path(prefix, epoch, "states")
            saved = read_states(path)
            if saved.weights not in (None, checksum_of(args)):
                raise OpregValueError(
                    f"{path} was saved with other parameters than this checkpoint has, so one of "
                    "two saves is incomplete. Load an earlier epoch, or the parameters alone"
                )
            module._waiting_states = path, saved
        return module

    def save_checkpoint(
        self, prefix: PathLike, epoch: int, save_optimizer_states: bool = False
    ) -> None:
        """Writes a checkpoint that MXNet loads too, though not its optimizer states."""
        with self._guard:
            args, aux = (
                {**spare, **own} for spare, own in zip(self._spare, self.get_params(), strict=True)
            )
            if not save_optimizer_states:
                model.save_checkpoint(prefix, epoch, self.symbol, args, aux)
                return
            saved = self._optimizing()._saved(dump_optimizer=False)
            states = encode(saved._replace(weights=checksum_of(args)))
            # The states are written first, but replace the old ones only if all else has worked.
            with replacing(model.epoch_path(prefix, epoch, "states")) as file:
                file.write(states)
                file.flush()
                model.save_checkpoint(prefix, epoch, self.symbol, args, aux)

    def save_params(self, fname: PathLike) -> None:
        """Writes the parameters as a checkpoint's .params file holds them."""
        with self._guard:
            model.write_params(fname, *self.get_params())

    def load_params(self, fname: PathLike) -> None:
        """Sets the parameters from a file that `save_params` has written."""
        self.set_params(*model.read_params(fname))

    def save_optimizer_states(self, fname: PathLike) -> None:
        """Writes the optimizer's states and step counts to a file."""
        updater = self._optimizing()
        with self._guard, replacing(fname) as file:
            file.write(updater.get_states())

    def load_optimizer_states(self, fname: PathLike) -> None:
        """Reads what `save_optimizer_states` has written. MXNet's pickles are refused."""
        updater, saved = self._optimizing(), read_states(fname)
        with naming(fname):
            updater._restore(saved)

    @property
    def optimizer_initialized(self) -> bool:
        """Whether the Module has an optimizer."""
        return self._updater is not None

    def _optimizing(self) -> Updater:
        if self._updater is None:
            raise OpregAssertionError("call init_optimizer() first")
        return self._updater

    def init_optimizer(
        self,
        kvstore: str | KVStore | None = DEFAULT_STORE,
        optimizer: str | Optimizer = DEFAULT_OPTIMIZER,
        optimizer_params: Any = DEFAULT_OPTIONS,
        force_init: bool = False,
    ) -> None:
        """Makes the optimizer.

        Args:
            kvstore: A `KVStore` or its kind. With "dist_sync", all ranks start from rank 0's
                parameters, and their batches join.
            optimizer: One of `mx.optimizer`, or its name.
            optimizer_params: The arguments of an optimizer that is given by name. As in MXNet,
                `rescale_grad` is by default 1 over the batch size.
            force_init: Whether to replace an optimizer that is there already, with its states and
                counts. Otherwise it stays, and arguments that differ from its own are refused.
        """
        self._ready()
        if self._updater and not force_init:
            self._go_on_with(kvstore, optimizer, optimizer_params)
            return
        store = _store_of(kvstore)
        self._join(store, kvstore)
        sizes = [d.shape[max(0, d.get_batch_axis(d.layout))] for d in self.data_shapes]
        items = int(world_of(store).counts_of(sizes[0] if sizes else 1).sum())
        options = dict(optimizer_params or ())
        if not isinstance(optimizer, Optimizer):
            optimizer = Optimizer.create_optimizer(
                optimizer,
                sym=self.symbol,
                param_idx2name=dict(enumerate(self._param_names)),
                **{"rescale_grad": 1 / items, **options},
            )
        elif options and optimizer_params is not DEFAULT_OPTIONS:
            raise OpregValueError("optimizer_params is for an optimizer that is given by name")
        with self._guard:
            indices, updater = optimizer._serve(self.symbol, self._param_names), Updater(optimizer)
            if self._waiting_states:
                path, saved = self._waiting_states
                with naming(path):
                    updater._restore(saved)
            self._updater, self._indices, self._options = updater, indices, options
            self._waiting_states = None
            self._optimizer = optimizer  # MXNet's scripts read the rate from it.

    def _go_on_with(self, kvstore: Any, optimizer: Any, optimizer_params: Any) -> None:
        """Keeps the optimizer and its states, unless another has been asked for."""
        own, differing = self._optimizing().optimizer, []
        named = isinstance(optimizer, str) and optimizer.lower() == type(own).__name__.lower()
        if not (optimizer is DEFAULT_OPTIMIZER or optimizer is own or named):
            differing.append("optimizer")
        if optimizer_params is not DEFAULT_OPTIONS:
            given = dict(optimizer_params or ())
            differing += [name for name in given if not self._has_option(name, given[name])]
        store = None if kvstore is DEFAULT_STORE else _store_of(kvstore)
        if store and store.num_workers != (self._store.num_workers if self._store else 1):
            differing.append("kvstore")
        if differing:
            raise OpregRuntimeError(
                f"the Module has an optimizer already, with another {differing[0]}. To replace it, "
                "call init_optimizer(..., force_init=True); to change its rate and keep its "
                "states, call set_learning_rate on it"
            )
        if store:
            self._join(store, kvstore)

    def _has_option(self, name: str, value: object) -> bool:
        optimizer = self._optimizing().optimizer
        if name == "learning_rate" and optimizer.lr_scheduler is None:
            return bool(optimizer.lr == value)
        return bool(getattr(optimizer, name, None) == value or self._options.get(name) == value)

    def _join(self, store: KVStore, given: object) -> None:
        """A store that was not given, and joins no ranks, is of no use."""
        self._store = store if store is given or store.num_workers > 1 else None
        self._take_from_rank_0()
        # MXNet keeps parameters in a store, and so pulls rows, only in these cases.
        self._pulls = bool(self._store or (given and len(self._sharing.devices) > 1))
        if self._store:
            self._guard = world_of(store).guard  # A pull reads the parameters too.
        if store is given:
            lend(store, Lender(lambda: self._replicas.params[0], self._keep_rows))

    def borrow_optimizer(self, shared_module: "Learner") -> None:
        """Steps with another Module's optimizer and its states, which go by the same names."""
        self._ready()
        updater = shared_module._optimizing()
        check_names(self._param_names, shared_module._param_names)
        self._updater, self._optimizer = updater, updater.optimizer
        for name in ("_store", "_pulls", "_indices", "_options", "_guard"):
            setattr(self, name, getattr(shared_module, name))

    def _follow(self, shared_module: Network) -> None:
        if isinstance(shared_module, Learner) and shared_module.optimizer_initialized:
            self.borrow_optimizer(shared_module)

    def _take_from_rank_0(self) -> None:
        if self._store:
            args, aux = self._replicas.params
            take_from_rank_0(self._store, "Module", {**args, **aux})

    def prepare(self, data_batch: DataBatch | None, sparse_row_id_fn: RowIds = None) -> None:
        """Pulls the rows that a batch needs, which sparse_row_id_fn(data_batch) gives by name.

        The next forward() and its backward() see only those rows of a row_sparse parameter, so
        an op on the whole table costs no more than they do. As in MXNet, that needs a KVStore
        for init_optimizer(). At all other times, parameters are whole.
        """
        params = self._replicas.params[0]
        wanted = sparse_row_id_fn(data_batch) if sparse_row_id_fn and self._pulls else {}
        if not isinstance(wanted, Mapping):
            raise OpregTypeError("sparse_row_id_fn must give a dict of row ids by parameter name")
        check_names(wanted, params)
        self._pulled = {
            name: _flat(ids, params[name])
            for name, ids in wanted.items()
            if params[name].stype == "row_sparse"
        }

    def _keep_rows(self, name: str, ids: NDArray) -> None:
        self._pulled[name] = _flat(ids, self._replicas.params[0][name])

    def update(self) -> None:
        """Updates each parameter that has a gradient."""
        grads, params = self._ready().grads, self._replicas.params[0]
        updater = self._optimizing()
        indices = [self._indices[name] for name in grads]
        with self._guard:
            if self._store:
                counts = updater._steps_of(indices)
                steps: dict[Key, int] = {n: counts.get(self._indices[n], 0) for n in grads}
                combine(self._store, "update", grads, steps)
            updater(indices, list(grads.values()), [params[name] for name in grads])


def _store_of(kvstore: str | KVStore | None) -> KVStore:
    return kvstore if isinstance(kvstore, KVStore) else KVStore(kvstore or "local")


def _flat(ids: NDArray | Sequence[NDArray], param: NDArray) -> NDArray:
    """A checked copy of the ids, which may come as a list by device."""
    parts, ctx = [], param.context
    for part in ids if isinstance(ids, list | tuple) else [ids]:
        given = storage_of(part).to_dense() if isinstance(part, NDArray) else np.asarray(part)
        with activated(ctx):
            rows = checked_indices(moved(given, ctx), len(param), "row")
        parts.append(wrap(Dense.copy_of(rows)))
    return joined(parts)
