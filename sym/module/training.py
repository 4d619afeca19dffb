"""The Module: a network with an optimizer, loops over data, and checkpoints."""

import copy
import itertools
import operator
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

from tqdm import tqdm

import nd
from nd import NDArray, metric
from nd.io import DataBatch
from nd.kvstore.store import KVStore, combine, take_from_rank_0, world_of
from nd.optimizer import Optimizer, Updater
from opreg.core.errors import OpregRuntimeError, OpregValueError, warn
from opreg.core.files import PathLike, naming, reading, replacing
from opreg.core.parsers import Int, Optional, parsed
from sym import model
from sym.module.network import DEFAULT_INITIALIZER, Network, Params

_DEFAULT_OPTIONS = (("learning_rate", 0.01),)
_PICKLE = b"\x80"


class Module(Network):
    """Runs and trains a symbol on one device. Use fit(), or its steps in this order:

    bind, init_params or set_params, init_optimizer; then forward, backward, update.
    """

    _updater: Updater | None = None
    _store: KVStore | None = None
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

    def save_optimizer_states(self, fname: PathLike) -> None:
        states = self._optimizing().get_states()
        with replacing(fname) as file:
            file.write(states)

    def load_optimizer_states(self, fname: PathLike) -> None:
        _restore(self._optimizing(), fname)

    @property
    def optimizer_initialized(self) -> bool:
        return self._updater is not None

    def _optimizing(self) -> Updater:
        if self._updater is None:
            raise OpregRuntimeError("call init_optimizer() first")
        return self._updater

    def init_optimizer(
        self,
        kvstore: str | KVStore | None = "local",
        optimizer: str | Optimizer = "sgd",
        optimizer_params: Any = _DEFAULT_OPTIONS,
        force_init: bool = False,
    ) -> None:
        """As in MXNet, an optimizer given by name has rescale_grad = 1 / batch size by default.

        With kvstore="dist_sync", all ranks start from rank 0's parameters, and their batches join.
        """
        self._ready()
        store = kvstore if isinstance(kvstore, KVStore) else KVStore(kvstore or "local")
        if self._updater and not force_init:
            warn("there is an optimizer already; pass force_init=True to replace it")
            return
        self._store = store if store is kvstore or store.num_workers > 1 else None
        self._take_from_rank_0()
        sizes = [each.shape[max(0, each.layout.find("N"))] for each in self.data_shapes]
        items = int(world_of(store).counts_of(sizes[0] if sizes else 1).sum())
        names = dict(enumerate(self._param_names))
        asked = optimizer, copy.copy(optimizer_params)
        if not isinstance(optimizer, Optimizer):
            options = {"rescale_grad": 1 / items, **dict(optimizer_params or ())}
            optimizer = Optimizer.create_optimizer(
                optimizer, sym=self.symbol, param_idx2name=names, **options
            )
        elif optimizer_params and optimizer_params is not _DEFAULT_OPTIONS:
            raise OpregValueError("optimizer_params is for an optimizer that is given by name")
        elif not optimizer.idx2name:
            optimizer.idx2name = names
        updater = Updater(optimizer)
        if self._states_path:
            _restore(updater, self._states_path)
        self._updater, self._states_path = updater, None
        choices = ("local", None, kvstore), (("sgd", _DEFAULT_OPTIONS), asked)
        self._unchanged = list(itertools.product(*choices))

    def _take_from_rank_0(self) -> None:
        if self._store:
            args, aux = self._params(self._executor)
            take_from_rank_0(self._store, "Module", {**args, **aux})

    def update(self) -> None:
        """Updates each parameter that has a gradient."""
        executor, names = self._ready(), self._param_names
        trained = [at for at, name in enumerate(names) if executor.grad_dict[name] is not None]
        groups = executor.grad_dict, executor.arg_dict
        if self._store:
            combine(self._store, "update", {names[at]: groups[0][names[at]] for at in trained})
        self._optimizing()(trained, *([group[names[at]] for at in trained] for group in groups))

    def update_metric(self, eval_metric: Any, labels: Sequence[Any], pad: int | None = 0) -> None:
        """Gives a metric the labels and the last outputs, less the items that are padding."""
        outputs = dict(zip(self.output_names, self._unpadded(self.get_outputs(), pad), strict=True))
        names = [each.name for each in self.label_shapes] or self.label_names
        names = names if len(names) == len(labels) else [str(at) for at in range(len(labels))]
        eval_metric.update_dict(dict(zip(names, self._unpadded(labels, pad), strict=True)), outputs)

    def _unpadded(self, arrays: Sequence[Any], pad: int | None) -> list[Any]:
        """An array may have several rows for each item; one with none, such as a loss, stays."""
        if not pad:
            return list(arrays)
        items = len(self._executor.arg_dict[self.data_names[0]])
        return [
            each[: len(each) // items * (items - pad)]
            if each.ndim and len(each) % items == 0
            else each
            for each in arrays
        ]

    def _inferring(self, data: Any, num_batch: int | None, reset: bool) -> Iterator[DataBatch]:
        self._ready()
        if reset:
            data.reset()
        for batch in itertools.islice(data, parsed("num_batch", Optional(Int(0)), num_batch)):
            self.forward(batch, is_train=False)
            yield batch

    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        merge_batches: bool = True,
        reset: bool = True,
        always_output_list: bool = False,
    ) -> Any:
        """The outputs for an iterator's items, or for one array: one array, or a list of them."""
        if hasattr(eval_data, "shape"):
            eval_data, reset = [DataBatch([eval_data])], False
        batches = [
            [output.copy() for output in self._unpadded(self.get_outputs(), batch.pad)]
            for batch in self._inferring(eval_data, num_batch, reset)
        ]
        if not (merge_batches and batches):
            return batches
        merged = [_joined(parts) for parts in zip(*batches, strict=True)]
        return merged if always_output_list or len(merged) > 1 else merged[0]

    def score(
        self,
        eval_data: Any,
        eval_metric: Any,
        num_batch: int | None = None,
        batch_end_callback: Any = None,
        score_end_callback: Any = None,
        reset: bool = True,
        epoch: int = 0,
    ) -> list[tuple[str, float]]:
        """Pairs of a metric's name and its value over an iterator. Padding does not count."""
        eval_metric, count = metric.create(eval_metric), 0
        eval_metric.reset()
        for count, batch in enumerate(self._inferring(eval_data, num_batch, reset), 1):
            self.update_metric(eval_metric, batch.label or (), batch.pad)
            _call(batch_end_callback, model.BatchEndParam(epoch, count - 1, eval_metric, locals()))
        _call(score_end_callback, model.BatchEndParam(epoch, count, eval_metric, locals()))
        values: list[tuple[str, float]] = eval_metric.get_name_value()
        return values

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        eval_metric: Any = "acc",
        epoch_end_callback: Any = None,
        batch_end_callback: Any = None,
        kvstore: str | KVStore | None = "local",
        optimizer: str | Optimizer = "sgd",
        optimizer_params: Any = _DEFAULT_OPTIONS,
        eval_end_callback: Any = None,
        eval_batch_end_callback: Any = None,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Params = None,
        aux_params: Params = None,
        allow_missing: bool = False,
        force_rebind: bool = False,
        force_init: bool = False,
        begin_epoch: int = 0,
        num_epoch: int | None = None,
        validation_metric: Any = None,
        *,
        progress: bool | None = None,
    ) -> None:
        """Trains from begin_epoch up to num_epoch, after whichever steps are not done yet.

        Each epoch has a progress bar: on a terminal only, unless progress says otherwise.
        """
        first = parsed("begin_epoch", Int(0), begin_epoch)
        epochs = range(first, parsed("num_epoch", Int(0), num_epoch))
        eval_metric = metric.create(eval_metric)
        validation_metric = metric.create(validation_metric or eval_metric)
        if force_rebind or not self.for_training:
            self.bind(train_data.provide_data, train_data.provide_label, force_rebind=True)
        if force_init or arg_params or aux_params or not self.params_initialized:
            self.init_params(initializer, arg_params, aux_params, allow_missing, force_init)
        if not self._updater or (kvstore, (optimizer, optimizer_params)) not in self._unchanged:
            self.init_optimizer(kvstore, optimizer, optimizer_params, force_init)
        else:
            self._take_from_rank_0()
        for epoch in epochs:
            self._train(train_data, eval_metric, epoch, batch_end_callback, progress)
            if epoch_end_callback:
                _call(epoch_end_callback, epoch, self.symbol, *self.get_params())
            if eval_data is not None:
                callbacks = eval_batch_end_callback, eval_end_callback
                scores = self.score(eval_data, validation_metric, None, *callbacks, epoch=epoch)
                for name, value in scores:
                    self.logger.info("Epoch[%d] Validation-%s=%f", epoch, name, value)
            train_data.reset()

    def _train(
        self, data: Any, eval_metric: Any, epoch: int, callback: Any, progress: bool | None
    ) -> None:
        start, hidden = time.perf_counter(), None if progress is None else not progress
        eval_metric.reset()
        total = operator.length_hint(data) or None
        with tqdm(desc=f"epoch {epoch}", total=total, unit="batch", disable=hidden) as bar:
            for number, data_batch in enumerate(data):
                self.forward_backward(data_batch)
                self.update()
                self.update_metric(eval_metric, data_batch.label or (), data_batch.pad)
                bar.set_postfix(dict(eval_metric.get_name_value()), refresh=False)
                bar.update()
                _call(callback, model.BatchEndParam(epoch, number, eval_metric, locals()))
        for name, value in eval_metric.get_name_value():
            self.logger.info("Epoch[%d] Train-%s=%f", epoch, name, value)
        self.logger.info("Epoch[%d] Time cost=%.3f", epoch, time.perf_counter() - start)


def _call(callbacks: Any, *arguments: Any) -> None:
    for callback in callbacks if isinstance(callbacks, list | tuple) else filter(None, [callbacks]):
        callback(*arguments)


def _joined(parts: Sequence[NDArray]) -> Any:
    if not parts[0].ndim:
        parts = [part.reshape(1) for part in parts]
    return nd.op.concat(*parts, dim=0) if len(parts) > 1 else parts[0]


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
