"""The Module: loops over data."""

import copy
import functools
import itertools
import operator
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from nd import NDArray, metric
from nd.io import DataBatch
from nd.io.base import restart
from nd.kvstore.store import KVStore
from nd.optimizer import Optimizer
from opreg.core.errors import OpregAssertionError
from opreg.core.parsers import Int, Optional, parsed
from sym import model
from sym.module.inputs import labels_by_output, names_of
from sym.module.learner import DEFAULT_OPTIMIZER, DEFAULT_OPTIONS, DEFAULT_STORE, Learner, RowIds
from sym.module.network import DEFAULT_INITIALIZER, Params
from sym.module.replicas import joined


class Module(Learner):
    """Runs and trains a symbol.

    Use `fit`, or take its steps yourself: first `bind`, `init_params` or `set_params`, and
    `init_optimizer`; then, for each batch, `prepare`, `forward`, `backward` and `update`.

    Args:
        symbol: The network.
        data_names, label_names: The arguments that batches feed. The others are parameters.
        logger: Where `fit` reports its metrics.
        context: A device, or a list of devices among which each batch is split.
        work_load_list: The proportions of that split, by default equal.
        fixed_param_names: The parameters that are not trained.
        state_names: Arguments that are neither fed nor learnt, but set by `set_states`.

    Example:
        >>> scores = sym.FullyConnected(sym.var("data"), num_hidden=2)
        >>> net = sym.SoftmaxOutput(scores, name="softmax")
        >>> batches = mx.io.NDArrayIter(np.eye(2), np.array([0, 1]), batch_size=2)
        >>> module = mx.mod.Module(net)
        >>> module.fit(batches, optimizer_params={"learning_rate": 1}, num_epoch=5)
        >>> module.score(batches, "acc")
        [('accuracy', 1.0)]
    """

    def update_metric(self, eval_metric: Any, labels: Sequence[Any], pad: int | None = 0) -> None:
        """Gives a metric the labels and the last outputs, less the items that are padding."""
        outputs = dict(zip(self.output_names, self._unpadded(self.get_outputs(), pad), strict=True))
        given = dict(zip(self._names_for(labels), self._unpadded(labels, pad), strict=True))
        paired = {name: given[name] for name in self._paired_labels if name in given}
        eval_metric.update_dict(paired | given, outputs)

    @functools.cached_property
    def _paired_labels(self) -> list[str]:
        return labels_by_output(self.symbol, self.label_names or self._unnamed_labels)

    def _names_for(self, labels: Sequence[Any]) -> list[str]:
        """As forward() has read the last batch's labels."""
        own = names_of(self.label_shapes) or self.label_names
        named = len(self._label_order) == len(labels)
        if named and (set(self._label_order).issuperset(own) or len(own) != len(labels)):
            return self._label_order
        return own if len(own) == len(labels) else [str(at) for at in range(len(labels))]

    def _unpadded(self, arrays: Sequence[Any], pad: int | None) -> list[Any]:
        """An array may have several rows for each item; one with none, such as a loss, stays."""
        if not pad:
            return list(arrays)
        items = self._replicas.shapes[self.data_names[0]][0]
        return [
            each[: len(each) // items * (items - pad)]
            if each.ndim and len(each) % items == 0
            else each
            for each in arrays
        ]

    def _inferring(
        self, data: Any, num_batch: int | None, reset: bool, row_ids: RowIds
    ) -> Iterator[DataBatch]:
        self._ready()
        if reset:
            restart(data)
        for batch in itertools.islice(data, parsed("num_batch", Optional(Int(0)), num_batch)):
            self.prepare(batch, row_ids)
            self.forward(_named(batch, data), is_train=False)
            yield batch

    def iter_predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        reset: bool = True,
        sparse_row_id_fn: RowIds = None,
    ) -> Iterator[tuple[list[NDArray], int, DataBatch]]:
        """For each batch: copies of its outputs without the padding, its number, and itself."""
        for number, batch in enumerate(
            self._inferring(eval_data, num_batch, reset, sparse_row_id_fn)
        ):
            outputs = self._unpadded(self.get_outputs(), batch.pad)
            yield [output.copy() for output in outputs], number, batch

    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        merge_batches: bool = True,
        reset: bool = True,
        always_output_list: bool = False,
        sparse_row_id_fn: RowIds = None,
    ) -> Any:
        """Runs the network, and gives its outputs without the padding.

        Args:
            eval_data: An iterator over batches, or one array.
            num_batch: The most batches to run.
            merge_batches: Whether to join the batches' outputs. Otherwise each batch has a list.
            reset: Whether to start the iterator again first.
            always_output_list: Whether a single output comes in a list too.
            sparse_row_id_fn: As for `prepare`.
        """
        if hasattr(eval_data, "shape"):
            eval_data, reset = [DataBatch([eval_data])], False
        predicted = self.iter_predict(eval_data, num_batch, reset, sparse_row_id_fn)
        batches = [outputs for outputs, _, _ in predicted]
        if not (merge_batches and batches):
            return batches
        merged = [joined(parts) for parts in zip(*batches, strict=True)]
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
        sparse_row_id_fn: RowIds = None,
    ) -> list[tuple[str, float]]:
        """Runs the network, and gives a list of pairs of a metric's name and its value.

        Args:
            eval_data: An iterator over batches. Their padding does not count.
            eval_metric: A metric, or anything that `mx.metric.create` takes.
            num_batch, reset, sparse_row_id_fn: As for `predict`.
            batch_end_callback, score_end_callback: Each gets a `BatchEndParam`: after each batch,
                and at the end.
            epoch: The epoch that the callbacks are told.
        """
        eval_metric, count = metric.create(eval_metric), 0
        eval_metric.reset()
        batches = self._inferring(eval_data, num_batch, reset, sparse_row_id_fn)
        for nbatch, eval_batch in enumerate(batches):
            self.update_metric(eval_metric, eval_batch.label or (), eval_batch.pad)
            _call(batch_end_callback, model.BatchEndParam(epoch, nbatch, eval_metric, locals()))
            count += 1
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
        kvstore: str | KVStore | None = DEFAULT_STORE,
        optimizer: str | Optimizer = DEFAULT_OPTIMIZER,
        optimizer_params: Any = DEFAULT_OPTIONS,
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
        sparse_row_id_fn: RowIds = None,
        allow_extra: bool = False,
    ) -> None:
        """Trains the network, after binding and initializing it if that is not done yet.

        A later call goes on from the parameters and the optimizer's states. It takes any
        `arg_params` and `aux_params`, and refuses another optimizer or other options for it.

        Args:
            train_data, eval_data: Iterators over the batches to train on, and to score after each
                epoch.
            eval_metric, validation_metric: The metric of each, or anything that `mx.metric.create`
                takes. The second is by default the first.
            epoch_end_callback: Gets the epoch, the symbol, the parameters and the auxiliary states.
            batch_end_callback, eval_batch_end_callback, eval_end_callback: Each gets a
                `BatchEndParam`: after a training batch, after a validation batch, and after the
                last of those. Every callback may also be a list.
            kvstore, optimizer, optimizer_params: As for `init_optimizer`.
            initializer, arg_params, aux_params, allow_missing, allow_extra: As for `init_params`.
            force_rebind, force_init: Whether to bind again, and to start the parameters and the
                optimizer again.
            begin_epoch, num_epoch: The first epoch, and the one before which to stop.
            progress: Whether each epoch has a progress bar. By default it has one on a terminal.
            sparse_row_id_fn: As for `prepare`.
        """
        if num_epoch is None:
            raise OpregAssertionError("fit() needs num_epoch")
        arguments = dict(locals())  # Callbacks find them among the loop's variables, as in MXNet.
        first = parsed("begin_epoch", Int(0), begin_epoch)
        epochs = range(first, parsed("num_epoch", Int(0), num_epoch))
        eval_metric = metric.create(eval_metric)
        validation_metric = metric.create(validation_metric or eval_metric)
        if self._updater and not force_init:  # A refusal must come before any change.
            self._go_on_with(kvstore, optimizer, optimizer_params)
        if force_rebind or not self.for_training:
            self.bind(train_data.provide_data, train_data.provide_label, force_rebind=True)
        if force_init or not self.params_initialized:
            self.init_params(initializer, arg_params, aux_params, allow_missing, True, allow_extra)
        elif arg_params or aux_params:
            args, aux = self._replicas.params
            self.set_params(arg_params or args, aux_params or aux, allow_missing, True, allow_extra)
        if force_init:
            self._waiting_states = None
        if force_init or not self._updater:
            self.init_optimizer(kvstore, optimizer, optimizer_params, force_init=True)
        else:
            self._take_from_rank_0()
        for epoch in epochs:
            self._train(train_data, eval_metric, epoch, arguments)
            if epoch_end_callback:
                _call(epoch_end_callback, epoch, self.symbol, *self.get_params())
            if eval_data is not None:
                callbacks = eval_batch_end_callback, eval_end_callback
                scores = self.score(eval_data, validation_metric, None, *callbacks, epoch=epoch)
                for name, value in scores:
                    self.logger.info("Epoch[%d] Validation-%s=%f", epoch, name, value)
            train_data.reset()

    def _train(self, data: Any, eval_metric: Any, epoch: int, arguments: dict[str, Any]) -> None:
        callback, progress = arguments["batch_end_callback"], arguments["progress"]
        start, hidden = time.perf_counter(), None if progress is None else not progress
        eval_metric.reset()
        total, scores = operator.length_hint(data) or None, []
        with tqdm(desc=f"epoch {epoch}", total=total, unit="batch", disable=hidden) as bar:
            for nbatch, data_batch in enumerate(data):
                self.prepare(data_batch, arguments["sparse_row_id_fn"])
                with self._guard:  # A training pass moves the auxiliary states already.
                    self.forward_backward(_named(data_batch, data))
                    self.update()
                self.update_metric(eval_metric, data_batch.label or (), data_batch.pad)
                scores = eval_metric.get_global_name_value()  # before a callback resets any
                bar.set_postfix(dict(scores), refresh=False)
                bar.update()
                if callback:
                    _call(
                        callback,
                        model.BatchEndParam(epoch, nbatch, eval_metric, arguments | locals()),
                    )
        for name, value in scores:
            self.logger.info("Epoch[%d] Train-%s=%f", epoch, name, value)
        self.logger.info("Epoch[%d] Time cost=%.3f", epoch, time.perf_counter() - start)


def _named(batch: Any, data: Any) -> Any:
    """A batch whose arrays have no names takes those that its iterator provides."""
    if getattr(batch, "provide_data", None) or not getattr(data, "provide_data", None):
        return batch
    if hasattr(batch, "_fields"):  # Scripts make batches of named tuples, which take no attributes.
        named = DataBatch(batch.data, getattr(batch, "label", None))
    else:
        named = copy.copy(batch)
    named.provide_data, named.provide_label = (
        data.provide_data,
        getattr(data, "provide_label", None),
    )
    return named


def _call(callbacks: Any, *arguments: Any) -> None:
    for callback in callbacks if isinstance(callbacks, list | tuple) else filter(None, [callbacks]):
        callback(*arguments)
