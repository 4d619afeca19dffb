"""Each weight's factors on the rate and on the decay, by index or by name."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar

from opreg.core.errors import OpregValueError, did_you_mean, warn
from opreg.core.parsers import Float, parsed

Index = Hashable


class Multipliers:
    """The part of an Optimizer that knows its weights' names."""

    _decayed: ClassVar[tuple[str, ...]] = ("_weight", "_gamma")

    def __init__(
        self,
        param_idx2name: Mapping[Any, str] | None,
        param_dict: Mapping[Any, Any] | None,
        sym: Any,
    ) -> None:
        self.idx2name, self.param_dict = dict(param_idx2name or {}), param_dict or {}
        self.sym_info = () if sym is None else (sym.attr_dict(), sym.list_arguments())
        self._unmatched: dict[str, set[str]] = {}
        """For each kind of multiplier, the names that no weight is yet known to have."""
        self._given_multipliers: dict[str, dict[Any, float]] = {}
        self.set_lr_mult({})
        self.set_wd_mult({})

    def set_lr_mult(self, args_lr_mult: Mapping[Any, float]) -> None:
        """Sets the rate's multipliers by index or name, over the symbol's __lr_mult__."""
        self.lr_mult = self._multipliers("lr_mult", args_lr_mult)

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        """Sets the decay's multipliers by index or name, over the symbol's __wd_mult__.

        The default is 0 for a name in param_idx2name that ends in neither _weight nor _gamma.
        """
        spared = (n for n in self.idx2name.values() if not n.endswith(self._decayed))
        self.wd_mult = dict.fromkeys(spared, 0.0) | self._multipliers("wd_mult", args_wd_mult)

    def _declared(self, kind: str) -> dict[str, str]:
        """The multipliers that the symbol's variables have."""
        attributes, arguments = self.sym_info or ({}, ())
        key = f"__{kind}__"
        return {n: attributes[n][key] for n in arguments if key in attributes.get(n, ())}

    def _multipliers(self, kind: str, given: Mapping[Any, float]) -> dict[Any, float]:
        found = {
            name: parsed(f"{kind} of {name!r}", Float(finite=True), value)
            for name, value in {**self._declared(kind), **given}.items()
        }
        # A symbol also has arguments that are not trained, and so are not in idx2name.
        names = {name for name in (given if self.idx2name else found) if isinstance(name, str)}
        if self.idx2name:
            _refuse_unknown(kind, names, {*self.idx2name, *self.idx2name.values()})
        self._unmatched.pop(kind, None)
        if names and not self.idx2name:
            self._unmatched[kind] = names
        self._given_multipliers[kind] = dict(given)
        return found

    def _multiplier(self, kind: str, index: Index) -> float:
        if index in self.param_dict:
            return float(getattr(self.param_dict[index], kind))
        table: Mapping[Any, float] = getattr(self, kind)
        return table[index] if index in table else table.get(self.idx2name.get(index), 1.0)

    def _take_up(self, symbol: Any, names: Sequence[str]) -> dict[str, Index]:
        """Gives each of a symbol's parameters an index, and the multipliers of its variable."""
        indices = {name: index for index, name in self.idx2name.items()}
        free = (index for index in itertools.count() if index not in self.idx2name)
        indices |= {name: next(free) for name in names if name not in indices}
        arguments = symbol.list_arguments()
        for kind, unmatched in self._unmatched.items():
            _refuse_unknown(kind, unmatched, [*indices, *arguments])
        self.idx2name |= {indices[name]: name for name in names}
        self._unmatched = {}
        if not self.sym_info:
            self.sym_info = symbol.attr_dict(), arguments
            for kind in ("lr_mult", "wd_mult"):
                given = self._given_multipliers.get(kind, ())
                for name, value in self._declared(kind).items():
                    if name not in given:
                        getattr(self, kind)[name] = parsed(kind, Float(finite=True), value)
        return {name: indices[name] for name in names}

    def _check_multipliers(self, index: Index, counts: Collection[Index]) -> None:
        """Without param_idx2name, a multiplier's name can match only an index that is a name."""
        known = [*self.idx2name.values(), *(each for each in counts if isinstance(each, str))]
        if not (known or isinstance(index, str)):
            kind, names = min(self._unmatched.items())
            raise OpregValueError(
                f"{kind} names {min(names)!r}, but the weights go by numbers; pass param_idx2name"
            )
        if index in counts:  # A second round begins. A weight may yet come, so this is no error.
            unmatched, self._unmatched = self._unmatched, {}
            for kind, names in unmatched.items():
                for name in sorted(names.difference(known)):
                    warn(
                        f"{kind} names {name!r}, which has had no update{did_you_mean(name, known)}"
                    )


def _refuse_unknown(kind: str, names: Collection[str], known: Collection[Any]) -> None:
    if unknown := set(names).difference(known):
        hint = did_you_mean(min(unknown), [name for name in known if isinstance(name, str)])
        raise OpregValueError(f"{kind} names {min(unknown)!r}, which matches no parameter{hint}")
