"""The parameters of a prepared call, whose run-time numbers may change between its runs."""

import array
from collections.abc import Mapping

import numpy as np

from opreg.core.errors import OpregError
from opreg.core.params import Params
from opreg.core.parsers import Tuple
from opreg.core.record import Op

REALS = frozenset({float, int, np.float32, np.float64})


class Numbers:
    """Kernels read `params.scalars` at each run, so a schedule only has to write there."""

    __slots__ = ("_op", "_places", "keywords", "params")

    def __init__(self, op: Op, keywords: Mapping[str, object], params: Params) -> None:
        """params is what keywords parse to. It is copied."""
        runtime = op.runtime_params
        self._op, self.params = op, params.with_numbers({}, runtime)
        self.keywords = {
            name: tuple(value) if type(value) is list else value for name, value in keywords.items()
        }
        self._places = {
            name: (params.place_of(name, runtime), op.params_by_name[name].parser)
            for name in runtime
            if name in keywords and not op.check  # An op's own check may read any number.
        }

    def update(self, keywords: Mapping[str, object]) -> bool:
        """Takes a call's keywords, unless more than run-time numbers differ, or any is bad."""
        known = self.keywords
        if len(keywords) != len(known):
            return False
        for name, value in keywords.items():
            if value is not known.get(name, known) and not self.take(name, value):
                return False
        return True

    def follow(self, other: "Numbers") -> bool:
        """Takes the numbers of another of the same op, unless they make another kernel."""
        if self.params.static != other.params.static:
            return False
        self.params.scalars[:], self.keywords = other.params.scalars, other.keywords.copy()
        return True

    def take(self, name: str, value: object) -> bool:
        """The same for one keyword."""
        old = self.keywords.get(name)
        if name not in self._places:
            return type(value) is type(old) and type(old) in (int, float, str) and value == old
        at, parser = self._places[name]
        try:
            if type(value) in REALS and type(old) in REALS:
                self.params.scalars[at] = parser(value)
            elif isinstance(value, tuple | list) and type(old) is tuple and len(value) == len(old):
                if not REALS.issuperset(map(type, value := tuple(value))):
                    return False
                # The rates of many weights are mostly equal, so each is checked once.
                parser(tuple(set(value)) if type(parser) is Tuple else value)
                self.params.scalars[at : at + len(value)] = array.array("d", value)
            else:
                return False
        except OpregError:  # Whoever parses the call anew says what is wrong.
            return False
        self.keywords[name] = value
        return True
