"""The base class of the optimizers on NDArrays."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from nd.arrays.handle import storage_of, wrap
from nd.ndarray import NDArray
from nd.optim import checkpoint, saved
from nd.optim.arrays import Arrays
from nd.update.engine import Engine
from nd.update.members import STEP, check_weight
from nd.update.method import HasMethod, refuse_unknown
from nd.update.parameters import label_of
from nd.update.states import States, StatesOf
from operators.schedules.policies import Schedule
from opreg.core.dtypes import DType
from opreg.core.errors import OpregRuntimeError, OpregTypeError, OpregValueError, placed
from opreg.core.files import PathLike
from opreg.core.inference import Shape
from opreg.core.parsers import Float, Int, parsed
from opreg.device.memory import note_writes
from opreg.rules.recipes import Recipe
from opreg.storage import Storage, assign, converted, zeros

_ARRAYS = Arrays()
_KEPT = ("params", "name", "initial_lr", "schedule_step")  # in a group, beside the options


class Optimizer(HasMethod):
    """The base of the optimizers, which update arrays from their `grad`. See docs/optimizers.md.

    To make a class of your own, use `from_rule`.

    Args:
        params: A list of arrays, of `(name, array)` pairs, or of groups. A group is a dict with
            such a list as "params", and options of its own.
        *args, **options: The class's options, which are the defaults of every group.

    Attributes:
        param_groups: The groups, as dicts. Each step reads their options anew.
        state: The step count and the states of each parameter that has had a gradient.
        skipped_steps: How many steps `skip_nonfinite` has skipped.

    Example:
        >>> weight, bias = nd.ones(2), nd.ones(1)
        >>> optimizer = nd.optim.SGD([{"params": [weight]}, {"params": [bias], "lr": 0.25}], lr=0.5)
        >>> weight.grad, bias.grad = nd.ones(2), nd.ones(1)
        >>> optimizer.step()
        >>> nd.concatenate([weight, bias])
        [0.5  0.5  0.75]
        <NDArray 3 float32 @cpu(0)>
    """

    _extras: ClassVar[Mapping[str, Any]] = {"schedule": None, "capturable": False}
    _example = """weight = nd.ones((4, 3))
weight.grad = nd.ones((4, 3))
optimizer = nd.optim.{name}([weight])"""
    _voted = False
    """DataParallel sets it for a step whose gradients are the signs of a majority."""
    _half_loaded = False

    def __init__(self, /, params: Iterable[Any], *args: Any, **options: Any) -> None:
        self.param_groups: list[dict[str, Any]] = []
        self.state: StatesOf[NDArray] = States()
        self.skipped_steps = 0
        with placed(type(self).__name__):
            self.defaults = self._bound(args, options)
            if isinstance(params, NDArray):
                raise OpregTypeError("params must be a list of arrays or of groups, not an array")
            if not (listed := _listed(params)):
                raise OpregValueError("params is empty")
        self._engine = Engine(self._method, _ARRAYS)
        self._listed: _Listed | None = _Listed()  # Later on, users may edit the groups.
        for group in listed if isinstance(listed[0], Mapping) else [{"params": listed}]:
            self.add_param_group(group)
        self._listed = None

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "state" and "_engine" in vars(self):
            self._engine.attach(self.param_groups, self.state)

    def __repr__(self) -> str:
        count = sum(len(group["params"]) for group in self.param_groups)
        return f"<{type(self).__name__}: {count} parameters in {len(self.param_groups)} groups>"

    def __getstate__(self) -> dict[str, Any]:
        own = {k: v for k, v in vars(self).items() if k not in ("_engine", "_skips")}
        return own | {"skipped_steps": self.skipped_steps}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _engine=Engine(self._method, _ARRAYS))
        self._engine.attach(self.param_groups, self.state)

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm of all gradients, if max_grad_norm or skip_nonfinite needed it."""
        return self._engine.grad_norm

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds a group of parameters.

        Args:
            param_group: A dict with the parameters as "params", and any options. The other options
                come from the constructor.
        """
        with placed(type(self).__name__):
            if not isinstance(param_group, Mapping) or "params" not in param_group:
                raise OpregTypeError("a group is a dict that has the key 'params'")
            refuse_unknown(param_group, [*self._method.params, *self._extras, *_KEPT])
            group = {**self.defaults, **param_group, **_members(param_group["params"])}
            group.setdefault("schedule_step", 0)
            if "lr" in group:
                group.setdefault("initial_lr", group["lr"])
            recipe = self._method.read(group | scheduled(group)).recipe
            group = recipe.first_shown() | group
            listed = vars(self).get("_listed") or _Listed(self.param_groups)
            listed.check(group, len(self.param_groups), recipe)
        self.param_groups.append(group)
        self._engine.attach([group], self.state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears every gradient.

        Args:
            set_to_none: Whether to drop the gradients, rather than fill them with zeros.
        """
        for group in self.param_groups:
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    storage = storage_of(param.grad)
                    assign(storage, zeros(storage.spec))
                    note_writes([storage.memory])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient. A step that is refused changes nothing.

        Args:
            closure: A function to call first, such as one that computes the gradients.

        Returns:
            What the closure returns.
        """
        self._check_whole()
        loss = None if closure is None else closure()
        with self._engine.guard, placed(type(self).__name__):
            groups = self.param_groups
            rates = [scheduled(group) for group in groups]
            for group, rate in zip(groups, rates, strict=True):
                group.update(rate)

            def done() -> None:
                self._engine.carry(groups, self.state)
                for group in itertools.compress(groups, rates):
                    group["schedule_step"] += 1

            if not self._engine.step(groups, self.state, self._skips, done, voted=self._voted):
                self.skipped_steps += 1
        return loss

    def _switch(self, training: bool) -> None:
        self._check_whole()
        with placed(type(self).__name__):
            self._engine.switch(self.param_groups, self.state, training)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the states and options. Parameters go by name, or else by position."""
        with self._engine.guard:
            return self._exported(lambda storage: wrap(converted(storage, storage.spec)))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores copies of what state_dict() gave. If anything does not fit, nothing changes."""
        with placed(f"{type(self).__name__}.load_state_dict"):
            self._restore(state_dict, _shape_of, _copy_for)

    def save(self, path: PathLike) -> None:
        """Writes the states and options to one safetensors file, whole or not at all.

        Args:
            path: The file. It does not hold the weights, which `nd.save` can write.

        Example:
            >>> weight = nd.ones(2)
            >>> weight.grad = nd.ones(2)
            >>> optimizer = nd.optim.Adam([weight])
            >>> optimizer.step()
            >>> optimizer.save("adam.safetensors")
            >>> resumed = nd.optim.Adam([weight])
            >>> resumed.load("adam.safetensors")
            >>> resumed.state[weight]["step"]
            1
        """
        with self._engine.guard:
            checkpoint.write(path, self._method, self._exported(lambda storage: storage))

    def load(self, path: PathLike) -> None:
        """Restores what save() wrote. If anything does not fit, nothing changes.

        If reading fails midway, the optimizer refuses to step or save until a load succeeds.
        """
        with checkpoint.opened(path, self._method) as contents:
            self._restore(contents, checkpoint.shape_of, checkpoint.read_for)

    def _check_whole(self) -> None:
        if self._half_loaded:
            raise OpregRuntimeError(
                f"{type(self).__name__}: a load into this optimizer failed halfway; load it again"
            )

    def _exported(self, export: Callable[[Storage], Any]) -> dict[str, Any]:
        self._check_whole()
        groups, states, start = [], {}, 0
        for group in self.param_groups:
            params = group["params"]
            keys = list(group.get("param_names") or range(start, start + len(params)))
            start += len(params)
            groups.append({k: v for k, v in group.items() if k != "param_names"} | {"params": keys})
            for key, param in zip(keys, params, strict=True):
                if state := self.state.get(param):
                    states[key] = {
                        name: int(value) if name == STEP else export(storage_of(value))
                        for name, value in state.items()
                    }
        return {"state": states, "param_groups": groups}

    def _restore(
        self,
        source: Any,
        shape_of: Callable[[Any], tuple[Shape, DType]],
        make: Callable[[Any, NDArray], NDArray],
    ) -> None:
        matched = saved.match(self._method, self.param_groups, source, shape_of)
        for options in matched.options:
            self._method.read(options | scheduled(options))
        with self._engine.guard:
            # The old states go first, so that two sets are never in memory at once.
            self._half_loaded = True
            self._engine.reset()
            self.state.clear()
            for group, options in zip(self.param_groups, matched.options, strict=True):
                group.update(options)
            for param, state in matched.states:
                self.state[param].update(
                    {k: v if k == STEP else make(v, param) for k, v in state.items()}
                )
            self._half_loaded = False


def _shape_of(array: Any) -> tuple[Shape, DType]:
    spec = _ARRAYS.memory(array).spec
    return spec.shape, spec.dtype


def _copy_for(array: NDArray, param: NDArray) -> NDArray:
    storage = storage_of(array)
    return wrap(converted(storage, storage.spec.but(ctx=param.context)))


def scheduled(group: Mapping[str, Any]) -> dict[str, Any]:
    """What a group's schedule, if it has one, makes of it for the coming step."""
    schedule = group.get("schedule")
    if schedule is None:
        return {}
    if not isinstance(schedule, Schedule) or "initial_lr" not in group:
        raise OpregTypeError(f"schedule needs an lr and an nd.optim.Schedule, not {schedule!r:.80}")
    if group.get("capturable"):
        raise OpregValueError(
            "a schedule runs on the host, so it cannot go with capturable=True; "
            "make lr an array, and write each rate to that"
        )
    step = parsed("schedule_step", Int(0), group["schedule_step"])
    return {"lr": schedule(step, parsed("initial_lr", Float(), group["initial_lr"]))}


def _listed(items: Any) -> list[Any]:
    if isinstance(items, set | frozenset | Mapping | str) or not isinstance(items, Iterable):
        raise OpregTypeError(
            f"params must be a list or another ordered iterable, not {type(items).__name__}"
        )
    return list(items)


def _members(given: Any) -> dict[str, list[Any]]:
    items = [given] if isinstance(given, NDArray) else _listed(given)
    named = [
        isinstance(each, tuple) and len(each) == 2 and isinstance(each[0], str) for each in items
    ]
    if not any(named):
        return {"params": items}
    if not all(named):
        raise OpregValueError("either every parameter has a name or none has")
    return {"params": [each[1] for each in items], "param_names": [each[0] for each in items]}


class _Listed:
    """The parameters and names that some groups hold."""

    def __init__(self, groups: Iterable[Mapping[str, Any]] = ()) -> None:
        self._held, self._names, self._named = set[int](), set[str](), set[bool]()
        for group in groups:
            self._held.update(map(id, group["params"]))
            self._names.update(group.get("param_names", ()))
            self._named.update(["param_names" in group] if group["params"] else ())

    def check(self, group: Mapping[str, Any], number: int, recipe: Recipe) -> None:
        """Adds a group, unless it clashes with those before."""
        self._named.update(["param_names" in group] if group["params"] else ())
        if len(self._named) > 1:
            raise OpregValueError("either every parameter has a name or none has")
        for at, param in enumerate(group["params"]):
            with placed(label_of(group, number, at)):
                check_weight(spec := _ARRAYS.memory(param).spec)
                recipe.check(spec.shape)
                if id(param) in self._held:
                    raise OpregValueError("it is listed twice, or is already in a group")
                self._held.add(id(param))
        for name in group.get("param_names", ()):
            if name in self._names:
                raise OpregValueError(f"two parameters are named {name!r}")
            self._names.add(name)
