"""The part of a Module that has an optimizer and checkpoints."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import nd
from nd import NDArray
from nd.io import DataBatch
from nd.kvstore.store import KVStore, Lender, combine, lend, take_from_rank_0, world_of
from nd.optimizer import Optimizer, Updater
from opreg.core.errors import OpregAssertionError, OpregTypeError, OpregValueError, warn
from opreg.core.files import PathLike, naming, reading, replacing
from sym import model
from sym.graph.inference import check_names
from sym.module.network import Network
from sym.module.replicas import joined

DEFAULT_OPTIONS = (("learning_rate", 0.01),)
_PICKLE = b"\x80"

RowIds = Callable[[Any], Mapping[str, NDArray | Sequence[NDArray]]] | None


class Learner(Network):
    """A network that can take steps."""

    _updater: Updater | None = None
    _store: KVStore | None = None
    _pulls = False
    _states_path: str | None = None
    _unchanged: Sequence[tuple[Any, Any]] = ()
    """The stores and optimizer arguments with which fit() goes on as before."""

    @classmethod
    def load(
        cls, prefix: PathLike, epoch: int, load_optimizer_states: bool = False, **options: Any
    ) -> Self:
        """A Module for a checkpoint, yet to be bound. options are those of Module()."""
        symbol, args, aux = model.load_checkpoint(prefix, epoch)
        module = cls(symbol, **options)
        module._loaded, module.params_initialized = (args, aux), True
        if load_optimizer_states:
            module._states_path = model.epoch_path(prefix, epoch, "states")
            _read_states(module._states_path)
        return module

    def save_checkpoint(
        self, prefix: PathLike, epoch: int, save_optimizer_states: bool = False
    ) -> None:
        """Writes a checkpoint that MXNet loads too, though not its optimizer states."""
        if save_optimizer_states:
            self.save_optimizer_states(model.epoch_path(prefix, epoch, "states"))
        model.save_checkpoint(prefix, epoch, self.symbol, *self.get_params())

    def save_params(self, fname: PathLike) -> None:
        """Writes the parameters as a checkpoint's .params file holds them."""
        model.write_params(fname, *self.get_params())

    def load_params(self, fname: PathLike) -> None:
        """Sets the parameters from a file that `save_params` has written."""
        self.set_params(*model.read_params(fname))

    def save_optimizer_states(self, fname: PathLike) -> None:
        """Writes the optimizer's states and step counts to a file."""
        states = self._optimizing().get_states()
        with replacing(fname) as file:
            file.write(states)

    def load_optimizer_states(self, fname: PathLike) -> None:
        """Reads what `save_optimizer_states` has written. MXNet's pickles are refused."""
        _restore(self._optimizing(), fname)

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
        kvstore: str | KVStore | None = "local",
        optimizer: str | Optimizer = "sgd",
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
            force_init: Whether to replace an optimizer that is there already.
        """
        self._ready()
        store = kvstore if isinstance(kvstore, KVStore) else KVStore(kvstore or "local")
        if self._updater and not force_init:
            warn("there is an optimizer already; pass force_init=True to replace it")
            return
        self._store = store if store is kvstore or store.num_workers > 1 else None
        self._take_from_rank_0()
        # MXNet keeps parameters in a store, and so pulls rows, only in these cases.
        self._pulls = bool(self._store or (kvstore and len(self._sharing.devices) > 1))
        sizes = [d.shape[max(0, d.get_batch_axis(d.layout))] for d in self.data_shapes]
        items = int(world_of(store).counts_of(sizes[0] if sizes else 1).sum())
        names = dict(enumerate(self._param_names))
        asked = optimizer, copy.copy(optimizer_params)
        if not isinstance(optimizer, Optimizer):
            options = {"rescale_grad": 1 / items, **dict(optimizer_params or ())}
            optimizer = Optimizer.create_optimizer(
                optimizer, sym=self.symbol, param_idx2name=names, **options
            )
        elif optimizer_params and optimizer_params is not DEFAULT_OPTIONS:
            raise OpregValueError("optimizer_params is for an optimizer that is given by name")
        self._indices = optimizer._serve(self.symbol, self._param_names)
        updater = Updater(optimizer)
        if self._states_path:
            _restore(updater, self._states_path)
        self._updater, self._states_path = updater, None
        self._optimizer = optimizer  # MXNet's scripts read the rate from it.
        if store is kvstore:
            lend(store, Lender(lambda: self._replicas.params[0], self._keep_rows))
        choices = ("local", None, kvstore), (("sgd", DEFAULT_OPTIONS), asked)
        self._unchanged = list(itertools.product(*choices))

    def borrow_optimizer(self, shared_module: "Learner") -> None:
        """Steps with another Module's optimizer and its states, which go by the same names."""
        self._ready()
        updater = shared_module._optimizing()
        check_names(self._param_names, shared_module._param_names)
        self._updater, self._optimizer = updater, updater.optimizer
        for name in ("_store", "_pulls", "_indices", "_unchanged"):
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
        if self._store:
            steps = updater._steps_of(self._indices[name] for name in grads)
            combine(
                self._store, "update", grads, {n: steps.get(self._indices[n], 0) for n in grads}
            )
        updater([self._indices[n] for n in grads], [*grads.values()], [params[n] for n in grads])


def _flat(ids: NDArray | Sequence[NDArray], param: NDArray) -> NDArray:
    """A copy of the ids, which may come as a list by device."""
    parts = ids if isinstance(ids, list | tuple) else [ids]
    return joined([nd.array(part, param.context, "int64").reshape(-1) for part in parts])


def _read_states(path: PathLike) -> bytes:
    with reading(path) as file:
        states = file.read()
        # Our files start with a length, whose low byte may be pickle's mark too, and then JSON.
        if states[:1] == _PICKLE and states[4:9] != b"\0\0\0\0{":
            raise OpregValueError(
                "this is a pickle, as MXNet's .states files are. Reading one can run any code, "
                "so opreg never does; load the parameters alone, and the optimizer starts afresh"
            )
    return states


def _restore(updater: Updater, path: PathLike) -> None:
    states = _read_states(path)
    with naming(path):
        updater.set_states(states)
