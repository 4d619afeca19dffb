"""MXNet's mp_ ops, which keep a float32 master weight, and its multi_ ops, which take many."""

import dataclasses
from typing import Any

from operators.updates import adam, lamb, sgd  # noqa: F401 - sgd registers its ops
from opreg import Op, State, Tensor, get_op, register
from opreg.kernel import where
from opreg.rules.multi import multi_of, preloaded_of
from opreg.rules.update_rule import Function
from opreg.rules.variants import with_master

_RATES = {"lr": "lrs", "wd": "wds"}


def _with_master(op: Op, name: str, *aliases: str, function: Function | None = None) -> Op:
    doc = f"{op.name} for a 16-bit weight, with float32 states and master weight.\n\n{op.doc}"
    return register(
        dataclasses.replace(with_master(op, None, function), name=name, doc=doc, aliases=aliases)
    )


def _adamw_on_master(
    weight: Tensor, grad: Tensor, mean: State, var: State, weight32: State, **params: Any
) -> Tensor:
    """A skipped step leaves the 16-bit weight alone too, rather than rounding the master anew."""
    weight32[...] = adam.adamw_update(weight32[...], grad, mean, var, **params)
    return where(adam.is_usable(params["rescale_grad"]), weight32, weight)


def _register_sgd() -> None:
    _with_master(get_op("nag_mom_update"), "mp_nag_mom_update")
    for name in ("sgd_update", "sgd_mom_update"):
        plain = get_op(name)
        for op in (plain, _with_master(plain, f"mp_{name}")):
            register(multi_of(op, f"multi_{op.name}", _RATES))
            register(preloaded_of(op, f"preloaded_multi_{op.name}", _RATES))


def _register_adamw() -> None:
    plain = get_op("adamw_update")
    aliases = "mp_adamw_update", "_contrib_mp_adamw_update"
    for op in (plain, _with_master(plain, "_mp_adamw_update", *aliases, function=_adamw_on_master)):
        each = {**_RATES, "eta": "etas"}
        register(multi_of(op, f"_multi{op.name}", each, aliases=(f"multi{op.name}",)))


def _register_lamb() -> None:
    plain = get_op("lamb_update")
    for op in (plain, _with_master(plain, "mp_lamb_update", function=lamb.lamb_on_master)):
        name, each = f"multi_{op.name}", {"lr": "learning_rates", "wd": "wds", "t": "step_count"}
        register(multi_of(op, f"_{name}", each, count="num_tensors", aliases=(name,)))


_register_sgd()
_register_adamw()
_register_lamb()
