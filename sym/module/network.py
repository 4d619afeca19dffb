"""The part of a Module that holds arrays and runs single steps."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import nd
from nd import NDArray
from nd.initializer import InitDesc, Uniform, create
from nd.io import DataBatch, DataDesc
from opreg.core.dtypes import as_dtype, is_float
from opreg.core.errors import OpregError, OpregRuntimeError, OpregTypeError, OpregValueError, warn
from opreg.core.inference import Shape
from opreg.device.context import CPU, as_context
from sym.execution.executor import Executor
from sym.graph.inference import check_names, listed
from sym.model import Arrays
from sym.symbol import Symbol

DEFAULT_INITIALIZER = Uniform(0.01)
_DEFAULT_LABEL = "softmax_label"
_KEPT_SHAPES = 4  # executors, since a last batch or a validation set often has another size

Params = Mapping[str, NDArray] | None


class Network:
    """A symbol whose arguments are data, labels or parameters, on one device."""

    def __init__(
        self,
        symbol: Symbol,
        data_names: Sequence[str] | None = ("data",),
        label_names: Sequence[str] | None = (_DEFAULT_LABEL,),
        logger: Any = logging,
        context: Any = None,
        *,
        fixed_param_names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(symbol, Symbol):
            raise OpregTypeError(f"a Module needs a Symbol, not {type(symbol).__name__}")
        devices = context if isinstance(context, list | tuple) else [context]
        if len(devices) != 1:
            raise OpregValueError(f"a Module runs on one device, but context has {len(devices)}")
        self.symbol, self.logger, self._ctx = symbol, logger, as_context(devices[0])
        arguments = symbol.list_arguments()
        self.data_names = _names("data_names", data_names, arguments)
        unlabelled = label_names in ([_DEFAULT_LABEL], (_DEFAULT_LABEL,)) and (
            _DEFAULT_LABEL not in arguments
        )
        self.label_names = [] if unlabelled else _names("label_names", label_names, arguments)
        others = [name for name in arguments if name not in self.data_names + self.label_names]
        # For inference, people pass label_names=None. The labels are still no parameters.
        self._unnamed_labels = [name for name in others if name.split("_")[-1] == "label"]
        self._param_names = [name for name in others if name not in self._unnamed_labels]
        self._fixed = _names("fixed_param_names", fixed_param_names, self._param_names)
        self.output_names = symbol.list_outputs()
        self.data_shapes: list[DataDesc] = []
        self.label_shapes: list[DataDesc] = []
        self.binded = self.for_training = self.inputs_need_grad = self.params_initialized = False
        self._executors: dict[tuple[tuple[str, Shape], ...], Executor] = {}  # the latest is last
        self._loaded: tuple[Arrays, Arrays] | None = None
        self._labelled = False

    @property
    def _executor(self) -> Executor:
        if not self._executors:
            raise OpregRuntimeError("call bind() first")
        return next(reversed(self._executors.values()))

    @property
    def output_shapes(self) -> list[tuple[str, Shape]]:
        shapes = (output.shape for output in self._executor.outputs)
        return list(zip(self.output_names, shapes, strict=True))

    @property
    def _label_shapes(self) -> list[DataDesc]:
        """MXNet's tutorial on prediction passes this to bind(), and many scripts copy that."""
        return self.label_shapes

    def bind(
        self,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        *,
        grad_req: str | Mapping[str, str] = "write",
    ) -> None:
        """Makes the arrays, from a DataDesc or (name, shape) for each input. Parameters stay."""
        if self.binded and not force_rebind:
            warn("the Module is bound already; pass force_rebind=True to bind it again")
            return
        if inputs_need_grad and not for_training:
            raise OpregValueError("inputs_need_grad needs for_training")
        data = _descriptions("data_shapes", data_shapes, self.data_names)
        labels = _descriptions("label_shapes", label_shapes or (), self.label_names)
        wanted = [name for name in self._param_names if name not in self._fixed]
        wanted += self.data_names if inputs_need_grad else []
        requests = dict.fromkeys(wanted, grad_req if isinstance(grad_req, str) else "write")
        if not isinstance(grad_req, str):
            requests.update(grad_req)
        shapes: dict[str, Any] = dict(data + labels)
        executor = self.symbol.simple_bind(
            self._ctx, requests if for_training else "null", self._types(data + labels), **shapes
        )
        if self.params_initialized:
            self._fill(executor, None, *self.get_params(), False, False)
        self._executors, self._loaded = {tuple(shapes.items()): executor}, None
        self.data_shapes, self.label_shapes = data, labels
        self.binded, self.for_training, self.inputs_need_grad = True, for_training, inputs_need_grad

    def _types(self, inputs: Sequence[DataDesc]) -> dict[str, Any]:
        """Integers stay integers, as ids do, unless the graph computes with them."""
        types = {each.name: each.dtype for each in inputs if is_float(as_dtype(each.dtype))}
        arguments = self.symbol.list_arguments()
        for each in (each for each in inputs if each.name not in types):
            try:
                inferred: Any = self.symbol.infer_type_partial(**types, **{each.name: each.dtype})
            except OpregError:
                continue
            found = dict(zip(arguments, inferred[0], strict=True))
            if all(found[name] is not each.dtype for name in self._param_names):
                types[each.name] = each.dtype
        return types

    def init_params(
        self,
        initializer: Any = DEFAULT_INITIALIZER,
        arg_params: Params = None,
        aux_params: Params = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """Takes the values that are given, and the initializer's for the rest: all, or none."""
        executor = self._executor
        if self.params_initialized and not force_init:
            warn("the parameters are set already; pass force_init=True to set them again")
            return
        self._fill(executor, initializer, arg_params, aux_params, allow_missing, allow_extra)
        self.params_initialized = True

    def _fill(
        self,
        executor: Executor,
        initializer: Any,
        arg_params: Params,
        aux_params: Params,
        allow_missing: bool,
        allow_extra: bool,
    ) -> None:
        values, attributes = {}, self.symbol.attr_dict()
        initializer = create(initializer) if isinstance(initializer, str) else initializer
        for given, arrays in zip((arg_params, aux_params), self._params(executor), strict=True):
            missing = [name for name in arrays if name not in (given or {})]
            if missing and not allow_missing and (given is not None or initializer is None):
                raise OpregValueError(f"there is no value for {listed(missing)}; see allow_missing")
            if not allow_extra and (extra := [name for name in given or {} if name not in arrays]):
                warn(f"the network has no parameter {listed(extra)}; allow_extra=True accepts that")
            values.update({name: value for name, value in (given or {}).items() if name in arrays})
            for name in missing if initializer else ():
                values[name] = nd.zeros(arrays[name].shape, CPU, arrays[name].dtype)
                initializer(InitDesc(name, attributes.get(name)), values[name])
        executor.copy_params_from(values)

    def _params(self, executor: Executor) -> tuple[Arrays, Arrays]:
        return {name: executor.arg_dict[name] for name in self._param_names}, executor.aux_dict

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
        groups = self._loaded or self._params(self._ready())
        args, aux = ({name: array.copyto(CPU) for name, array in g.items()} for g in groups)
        return args, aux

    def _ready(self) -> Executor:
        executor = self._executor
        if not self.params_initialized:
            raise OpregRuntimeError("call init_params() or set_params() first")
        return executor

    def forward(self, data_batch: DataBatch, is_train: bool | None = None) -> None:
        """Runs a batch, whose shapes may differ from those given to bind()."""
        self._ready()
        feed = _fed("data", data_batch.data, self.data_shapes)
        self._labelled = bool(getattr(data_batch, "label", None) and self.label_shapes)
        if self._labelled:
            feed |= _fed("label", data_batch.label or (), self.label_shapes)
        executor = self._executor_for({name: array.shape for name, array in feed.items()})
        executor.forward(self.for_training if is_train is None else is_train, **feed)

    def _executor_for(self, shapes: dict[str, Any]) -> Executor:
        latest, key = self._executor, tuple(shapes.items())
        if all(latest.arg_dict[name].shape == shape for name, shape in key):
            return latest
        executor = self._executors.pop(key, None) or latest.reshape(True, True, **shapes)
        for old, new in zip(self._params(latest), self._params(executor), strict=True):
            if changed := [name for name in old if old[name] is not new[name]]:
                raise OpregValueError(
                    f"a batch of {shapes} needs other shapes for {listed(changed)}"
                )
        self._executors = dict([*self._executors.items(), (key, executor)][-_KEPT_SHAPES:])
        return executor

    def backward(self, out_grads: Any = None) -> None:
        """Computes the gradients for the last batch. Losses need no out_grads."""
        executor = self._ready()
        if not self.for_training:
            raise OpregRuntimeError("backward() needs bind(for_training=True)")
        absent = self._unnamed_labels + ([] if self._labelled else self.label_names)
        if absent and out_grads is None:
            raise OpregRuntimeError(
                f"backward() needs {listed(absent)}: give the Module label_names, "
                "bind() label_shapes, and forward() a batch with labels"
            )
        executor.backward(out_grads)

    def forward_backward(self, data_batch: DataBatch) -> None:
        self.forward(data_batch, is_train=True)
        self.backward()

    def get_outputs(self) -> list[NDArray]:
        """The last batch's outputs. The next forward() overwrites them."""
        return list(self._ready().outputs)

    def get_input_grads(self) -> list[Any]:
        """The gradient of each of data_names."""
        executor = self._ready()
        if not self.inputs_need_grad:
            raise OpregRuntimeError("get_input_grads() needs bind(inputs_need_grad=True)")
        return [executor.grad_dict[name] for name in self.data_names]


def _names(role: str, names: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    if isinstance(names, str):
        raise OpregTypeError(f"{role} must be a list of names, such as [{names!r}]")
    try:
        check_names(list(names or ()), known)
    except OpregError as error:
        raise error.within(role) from None
    return list(names or ())


def _descriptions(role: str, given: Sequence[Any], names: Sequence[str]) -> list[DataDesc]:
    if not all(isinstance(each, list | tuple) and len(each) == 2 for each in given):
        raise OpregTypeError(f"{role} must be a list of DataDesc or (name, shape)")
    found = [each if isinstance(each, DataDesc) else DataDesc(*each) for each in given]
    if role == "label_shapes" and not (found and names):
        return []  # The labels of an iterator may serve only a metric.
    if sorted(each.name for each in found) != sorted(names):
        raise OpregValueError(f"{role} names {[each.name for each in found]}, not {list(names)}")
    return found


def _fed(role: str, arrays: Sequence[Any], inputs: Sequence[DataDesc]) -> dict[str, Any]:
    if len(arrays) != len(inputs) or not all(hasattr(array, "shape") for array in arrays):
        names = listed([each.name for each in inputs])
        raise OpregValueError(f"the batch's {role} must be a list with an array for {names}")
    return {each.name: array for each, array in zip(inputs, arrays, strict=True)}
