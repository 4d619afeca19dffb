"""The dicts and lists in which an executor shows its arrays.

Its kernels hold the arrays' addresses, so they would never see another array put in one's place.
"""

from typing import Any, NoReturn, TypeVar

from opreg.core.errors import OpregTypeError

T = TypeVar("T")


def _refuse(*args: object, **keywords: object) -> NoReturn:
    raise OpregTypeError(
        "an executor's arrays cannot be replaced; write into them, as in "
        "arg_dict[name][:] = value, or bind again"
    )


class BoundDict(dict[str, T]):
    def __setitem__(self, name: str, array: T) -> None:
        if name not in self or array is not self[name]:  # `arrays[name] += 1` puts the same back.
            _refuse()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


class BoundList(list[T]):
    def __setitem__(self, place: Any, array: Any) -> None:
        if array is not self[place]:
            _refuse()
