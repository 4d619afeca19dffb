"""Methods that one module has in place of its class's, since shard() leaves its class as it is."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import nn

from nd.torch_bridge.memory import never_compiled
from opreg.core.errors import OpregValueError


class Override:
    def __init__(self, module: nn.Module, method: Callable[..., Any]) -> None:
        self._module, self._method = weakref.ref(module), method

    @never_compiled
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._method(self._module(), *args, **keywords)

    def __reduce__(self) -> NoReturn:
        refuse_copy()


def refuse_copy(*_: object, **__: object) -> NoReturn:
    raise OpregValueError(
        "a copy, a file or a script of a sharded layer would have this rank's rows alone; save "
        "the model with torch.distributed.checkpoint, or gather it with to_torch()"
    )


def override(module: nn.Module, **methods: Callable[..., Any]) -> None:
    vars(module).update({name: Override(module, method) for name, method in methods.items()})


def overrides_in(model: nn.Module) -> Iterator[Override]:
    for module in model.modules():
        yield from (each for each in vars(module).values() if isinstance(each, Override))


def drop_overrides(module: nn.Module) -> None:
    for name in [name for name, each in vars(module).items() if isinstance(each, Override)]:
        del vars(module)[name]
