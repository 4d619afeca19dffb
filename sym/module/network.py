"""The part of a Module that holds arrays and runs single steps."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import nd
from nd import NDArray
from nd.initializer import InitDesc, Uniform, create
from nd.io import DataBatch, DataDesc
from opreg.core.errors import (
    OpregAssertionError,
    OpregRuntimeError,
    OpregTypeError,
    OpregValueError,
    listed,
)
from opreg.core.graph import walk
from opreg.core.inference import Shape
from opreg.core.interrupts import Guard
from opreg.core.parsers import Float, Tuple, parsed
from opreg.device.context import CPU, as_context
from sym.execution.executor import Executor
from sym.model import Arrays
from sym.module.inputs import checked_names, descriptions, fed, input_types, names_of
from sym.module.replicas import ExecutorGroup, Replicas, Sharing, joined, standing_in
from sym.symbol import Symbol

DEFAULT_INITIALIZER = Uniform(0.01)
_DEFAULT_LABEL = "softmax_label"
_KEPT_SHAPES = 4  # executors, since a last batch or a validation set often has another size
_KEPT_BYTES = 1 << 30  # in the buffers of those that are not in use

Params = Mapping[str, NDArray] | None


class Network:
    """A symbol whose arguments are data, labels, states or parameters."""

    def __init__(
        self,
        symbol: Symbol,
        data_names: Sequence[str] | None = ("data",),
        label_names: Sequence[str] | None = (_DEFAULT_LABEL,),
        logger: Any = logging,
        context: Any = None,
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(symbol, Symbol):
            raise OpregTypeError(f"a Module needs a Symbol, not {type(symbol).__name__}")
        devices = context if isinstance(context, list | tuple) else [context]
        loads = parsed("work_load_list", Tuple(Float(1e-9)), work_load_list or [1] * len(devices))
        if not devices or len(loads) != len(devices):
            raise OpregValueError(f"there are {len(devices)} devices for {len(loads)} work loads")
        self.symbol, self.logger = symbol, logger
        self._sharing = Sharing([as_context(device) for device in devices], loads)
        arguments = symbol.list_arguments()
        self.data_names = checked_names("data_names", data_names, arguments)
        unlabelled = label_names in ([_DEFAULT_LABEL], (_DEFAULT_LABEL,)) and (
            _DEFAULT_LABEL not in arguments
        )
        self.label_names = (
            [] if unlabelled else checked_names("label_names", label_names, arguments)
        )
        self._state_names = checked_names("state_names", state_names, arguments)
        inputs = self.data_names + self.label_names + self._state_names
        others = [name for name in arguments if name not in inputs]
        # For inference, people pass label_names=None. The labels are still no parameters.
        self._unnamed_labels = [name for name in others if name.split("_")[-1] == "label"]
        self._param_names = [name for name in others if name not in self._unnamed_labels]
        self._fixed = checked_names("fixed_param_names", fixed_param_names, self._param_names)
        self.output_names = symbol.list_outputs()
        self._output_axes = [DataDesc.get_batch_axis(each.attr("__layout__")) for each in symbol]
        self.data_shapes: list[DataDesc] = []
        self.label_shapes: list[DataDesc] = []
        self.binded = self.for_training = self.inputs_need_grad = self.params_initialized = False
        self._bound: list[Replicas] = []  # the latest is last
        self._loaded: tuple[Arrays, Arrays] | None = None
        self._spare: tuple[Arrays, Arrays] = {}, {}
        """What a loaded checkpoint has beyond the parameters. The next checkpoint has it too."""
        self._guard = Guard()
        """Held while the parameters are not those of a whole step, and while they are read."""
        self._bound_with: object = None
        self._label_order: list[str] = []
        """The names of the last batch's labels."""
        self._labelled = False
        self._pulled: Arrays = {}  # the ids of the rows that the coming batch needs
        self._standing: Arrays = {}  # the rows that the last one saw

    @property
    def _replicas(self) -> Replicas:
        if not self._bound:
            raise OpregAssertionError("call bind() first")
        return self._bound[-1]

    @property
    def output_shapes(self) -> list[tuple[str, Shape]]:
        """The name and the shape of each output."""
        shapes = (output.shape for output in self._outputs(True))
        return list(zip(self.output_names, shapes, strict=True))

    @property
    def _label_shapes(self) -> list[DataDesc]:
        """MXNet's tutorial on prediction passes this to bind(), and many scripts copy that."""
        return self.label_shapes

    @property
    def _exec_group(self) -> ExecutorGroup:
        """MXNet's scripts reach in here to clip gradients and to pull rows."""
        return self._replicas.group()

    def bind(
        self,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: "Network | None" = None,
        grad_req: str | Mapping[str, str] = "write",
    ) -> None:
        """Makes the arrays for inputs of some shapes. Parameters that are set already keep their
        values.

        Args:
            data_shapes, label_shapes: A `DataDesc`, or a pair of a name and a shape, for each
                input.
            for_training: Whether to make gradients.
            inputs_need_grad: Whether the data get gradients too, for `get_input_grads`.
            force_rebind: Whether to bind a Module that is bound already. Otherwise that is
                refused, unless the arguments are the same.
            shared_module: A Module whose parameters, auxiliary states and optimizer this one then
                shares.
            grad_req: "write", "add" or "null", for all gradients or in a dict by name.
        """
        if inputs_need_grad and not for_training:
            raise OpregAssertionError("inputs_need_grad needs for_training")
        data = descriptions("data_shapes", data_shapes, self.data_names)
        labels = descriptions("label_shapes", label_shapes or (), self.label_names)
        typed = [(*each, each.dtype, each.layout) for each in data + labels]
        asked = typed, for_training, inputs_need_grad, shared_module, grad_req
        if self.binded and not force_rebind:
            if asked == self._bound_with:
                return
            raise OpregRuntimeError("the Module is bound already; pass force_rebind=True")
        if for_training:
            self._check_trainable()
        wanted = [name for name in self._param_names if name not in self._fixed]
        wanted += self.data_names if inputs_need_grad else []
        requests = dict.fromkeys(wanted, grad_req if isinstance(grad_req, str) else "write")
        if not isinstance(grad_req, str):
            requests.update(grad_req)
        inputs, requests = data + labels, requests if for_training else {}
        types = input_types(self.symbol, inputs, self._param_names)
        shared = {} if shared_module is None else self._arrays_of(shared_module)
        replicas = Replicas.bound(
            self.symbol, self._sharing, inputs, self._param_names, requests, types, shared
        )
        if self.params_initialized and shared_module is None:
            values = self._loaded or self._replicas.params
            self._fill(replicas, None, *values, allow_missing=False, allow_extra=True)
            if self._loaded:
                args, aux = (
                    {name: array for name, array in given.items() if name not in own}
                    for given, own in zip(values, replicas.params, strict=True)
                )
                self._spare = args, aux
        self._bound_with = asked
        self._bound, self._loaded, self._pulled = [replicas], None, {}
        self.data_shapes, self.label_shapes = data, labels
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad
        if shared_module is not None:
            self.params_initialized, self._guard = True, shared_module._guard
            self._follow(shared_module)

    def _check_trainable(self) -> None:
        if len(self._sharing.devices) <= 1:
            return
        for node in walk(self.symbol._heads):
            pools = node.op and node.op.name == "_contrib_SyncBatchNorm"
            if pools and not node.params.use_global_stats:
                raise OpregValueError(
                    f"{node.name}: SyncBatchNorm cannot pool the statistics of several devices. "
                    "Train on one, or use BatchNorm, which normalizes each device's share alone"
                )

    def _arrays_of(self, other: "Network") -> Arrays:
        if not isinstance(other, Network):
            raise OpregAssertionError(f"shared_module must be a Module, not {type(other).__name__}")
        args, aux = other._ready().params
        names, arrays = self._param_names + self.symbol.list_auxiliary_states(), args | aux
        if missing := [name for name in names if name not in arrays]:
            raise OpregValueError(f"shared_module has no parameter {listed(missing)}")
        return {name: arrays[name] for name in names}

    def _follow(self, shared_module: "Network") -> None:
        """Takes over whatever else goes with shared parameters."""

    def reshape(
        self, data_shapes: Sequence[Any], label_shapes: Sequence[Any] | None = None
    ) -> None:
        """Binds for other shapes now, as forward() would on meeting them."""
        data = descriptions("data_shapes", data_shapes, self.data_names)
        labels = descriptions("label_shapes", label_shapes or (), self.label_names)
        self._replicas_for(dict(data + labels))
        self.data_shapes, self.label_shapes = data, labels or self.label_shapes

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Params = None,
        aux_params: Params = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """Gives the parameters their first values. If that fails, none of them changes.

        Args:
            initializer: One of `mx.init`, or its name. It fills the parameters that are not given.
            arg_params, aux_params: Values for the parameters and for the auxiliary states, by name.
            allow_missing: Whether such a dict may lack some names.
            force_init: Whether to replace values that are set already. Otherwise they stay, and
                new values or an initializer are refused.
            allow_extra: Whether to accept names that the network lacks.
        """
        replicas = self._replicas
        if self.params_initialized and not force_init:
            if arg_params or aux_params or initializer not in (None, DEFAULT_INITIALIZER):
                raise OpregRuntimeError("the parameters are set already; pass force_init=True")
            return
        with self._guard:
            self._fill(replicas, initializer, arg_params, aux_params, allow_missing, allow_extra)
            self.params_initialized, self._pulled = True, {}

    def _fill(
        self,
        replicas: Replicas,
        initializer: Any,
        arg_params: Params,
        aux_params: Params,
        allow_missing: bool,
        allow_extra: bool,
    ) -> None:
        values, attributes = {}, self.symbol.attr_dict()
        initializer = create(initializer) if isinstance(initializer, str) else initializer
        for given, arrays in zip((arg_params, aux_params), replicas.params, strict=True):
            missing = [name for name in arrays if name not in (given or {})]
            if missing and not allow_missing and (given is not None or not initializer):
                raise OpregValueError(f"there is no value for {listed(missing)}; see allow_missing")
            # MXNet saves the labels among the parameters, if it is not told their names.
            known = {*arrays, *self.label_names, *self._unnamed_labels}
            if not allow_extra and (extra := [name for name in given or {} if name not in known]):
                raise OpregValueError(
                    f"the network has no parameter {listed(extra)}; pass allow_extra=True to "
                    "set_params or fit to leave that out"
                )
            values.update({name: value for name, value in (given or {}).items() if name in arrays})
            if initializer:
                for name in missing:
                    values[name] = nd.zeros(arrays[name].shape, CPU, arrays[name].dtype)
                    initializer(InitDesc(name, attributes.get(name)), values[name])
        replicas.executors[0].copy_params_from(values)

    def set_params(
        self,
        arg_params: Params,
        aux_params: Params,
        allow_missing: bool = False,
        force_init: bool = True,
        allow_extra: bool = False,
    ) -> None:
        """Copies values in, by name. With allow_missing, the other parameters keep theirs."""
        self.init_params(None, arg_params, aux_params, allow_missing, force_init, allow_extra)

    def get_params(self) -> tuple[Arrays, Arrays]:
        """Copies, on the CPU, of the parameters and of the auxiliary states."""
        with self._guard:
            groups = self._loaded or self._ready().params
            args, aux = ({name: array.copyto(CPU) for name, array in g.items()} for g in groups)
        return args, aux

    def _ready(self) -> Replicas:
        replicas = self._replicas
        if not self.params_initialized:
            raise OpregAssertionError("call init_params() or set_params() first")
        return replicas

    def forward(self, data_batch: DataBatch, is_train: bool | None = None) -> None:
        """Runs a batch, whose shapes may differ from those given to bind().

        Its arrays go by the names in its `provide_data` and `provide_label`, if it has those, and
        otherwise in the order that bind() was given.
        """
        self._ready()
        if is_train and not self.for_training:
            self._check_trainable()
        names = names_of(getattr(data_batch, "provide_data", None))
        feed = fed("data", data_batch.data, names, self.data_shapes)
        labels = getattr(data_batch, "label", None) or ()
        self._label_order = names_of(getattr(data_batch, "provide_label", None))
        self._labelled = bool(labels and self.label_shapes)
        if self._labelled:
            feed |= fed("label", labels, self._label_order, self.label_shapes)
        replicas = self._replicas_for({name: array.shape for name, array in feed.items()})
        params, pulled, self._pulled = replicas.params[0], self._pulled, {}
        with self._guard if pulled else contextlib.nullcontext():
            self._standing = {name: nd.sparse.retain(params[name], pulled[name]) for name in pulled}
        with standing_in(params, self._standing, self._guard):
            replicas.forward(self.for_training if is_train is None else is_train, feed)

    def _replicas_for(self, shapes: Mapping[str, Shape]) -> Replicas:
        latest = self._replicas
        if shapes.items() <= latest.shapes.items():
            return latest
        found = next((each for each in self._bound if each.shapes == shapes), None)
        found = found or latest.reshaped(shapes)
        for old, new in zip(latest.params, found.params, strict=True):
            if changed := [name for name in old if old[name] is not new[name]]:
                raise OpregValueError(
                    f"a batch of {shapes} needs other shapes for {listed(changed)}"
                )
        idle = [each for each in self._bound if each is not found][1 - _KEPT_SHAPES :]
        while sum(e._buffer_bytes() for each in idle for e in each.executors) > _KEPT_BYTES:
            del idle[0]
        self._bound = [*idle, found]
        return found

    def backward(self, out_grads: Any = None) -> None:
        """Computes the gradients for the last batch. Losses need no out_grads."""
        replicas = self._ready()
        if not self.for_training:
            raise OpregRuntimeError("backward() needs bind(for_training=True)")
        absent = self._unnamed_labels + ([] if self._labelled else self.label_names)
        if absent and out_grads is None:
            raise OpregRuntimeError(
                f"backward() needs {listed(absent)}: give the Module label_names, "
                "bind() label_shapes, and forward() a batch with labels"
            )
        with standing_in(replicas.params[0], self._standing, self._guard):
            replicas.backward(out_grads, self._output_axes)

    def forward_backward(self, data_batch: DataBatch) -> None:
        """Runs a batch in train mode, and computes its gradients."""
        self.forward(data_batch, is_train=True)
        self.backward()

    def _gathered(
        self, arrays_of: Callable[[Executor], Sequence[Any]], axes: Sequence[int], merge: bool
    ) -> list[Any]:
        groups = zip(*map(arrays_of, self._replicas.executors), strict=True)
        return [joined(g, axis) if merge else list(g) for g, axis in zip(groups, axes, strict=True)]

    def _outputs(self, merge: bool) -> list[Any]:
        return self._gathered(lambda executor: executor.outputs, self._output_axes, merge)

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """The last batch's outputs, or each as a list by device. forward() overwrites them."""
        self._ready()
        return self._outputs(merge_multi_context)

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """The gradient of each of data_names."""
        axes = [self._ready().axes[name] for name in self.data_names]
        if not self.inputs_need_grad:
            raise OpregAssertionError("get_input_grads() needs bind(inputs_need_grad=True)")
        return self._gathered(
            lambda each: [each.grad_dict[name] for name in self.data_names],
            axes,
            merge_multi_context,
        )

    def _states(self, executor: Executor) -> list[NDArray]:
        return [executor.arg_dict[name] for name in self._state_names]

    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        """The array of each of state_names. They start as zeros, and stay from batch to batch."""
        return self._gathered(self._states, [0] * len(self._state_names), merge_multi_context)

    def set_states(self, states: Sequence[Any] | None = None, value: float | None = None) -> None:
        """Copies in an array, or a list by device, for each of state_names; or fills in a value."""
        executors, count = self._ready().executors, len(self._state_names)
        if (states is None) == (value is None) or (states is not None and len(states) != count):
            raise OpregAssertionError(f"set_states takes either {count} states or one value")
        if states is None:
            for state in (state for each in executors for state in self._states(each)):
                state[...] = value
            return
        parts = [s if isinstance(s, list | tuple) else self._sharing.parts(s, 0) for s in states]
        for executor, *own in zip(executors, *parts, strict=True):
            executor.copy_params_from(dict(zip(self._state_names, own, strict=True)))
