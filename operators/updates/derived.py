"""MXNet's mp_ ops, which keep a float32 master weight, and its multi_ ops, which take many."""

import dataclasses
from typing import Any

from operators.updates import adam, lamb, sgd  # noqa: F401 - sgd registers its ops
from opreg import Op, State, Tensor, get_op, register
from opreg.kernel import where
from opreg.rules import variant_of
from opreg.rules.multi import multi_of

_RATES = {"lr": "lrs", "wd": "wds"}


def _with_master(op: Op, name: str, aliases: tuple[str, ...] = ()) -> Op:
    doc = f"{op.name} for a 16-bit weight, with float32 states and master weight.\n\n{op.doc}"
    return dataclasses.replace(variant_of(op, name, master=True), doc=doc, aliases=aliases)


def _adamw_on_master(
    weight: Tensor, grad: Tensor, mean: State, var: State, weight32: State, **params: Any
) -> Tensor:
    """A skipped step leaves the 16-bit weight alone too, rather than rounding the master anew."""
    weight32[...] = adam.adamw_update(weight32[...], grad, mean, var, **params)
    return where(adam.is_usable(params["rescale_grad"]), weight32, weight)


def _register_sgd() -> None:
    register(_with_master(get_op("nag_mom_update"), "mp_nag_mom_update"))
    for name in ("sgd_update", "sgd_mom_update"):
        plain = get_op(name)
        for op in (plain, register(_with_master(plain, f"mp_{name}"))):
            register(multi_of(op, f"multi_{op.name}", _RATES))


def _register_adamw() -> None:
    plain = get_op("adamw_update")
    mixed = _with_master(plain, "_mp_adamw_update", ("mp_adamw_update", "_contrib_mp_adamw_update"))
    rule = dataclasses.replace(mixed.rule, function=_adamw_on_master, master=False)
    for op in (plain, register(dataclasses.replace(mixed, rule=rule))):
        each = {**_RATES, "eta": "etas"}
        register(multi_of(op, f"_multi{op.name}", each, aliases=(f"multi{op.name}",)))


def _register_lamb() -> None:
    for op in (lamb.lamb_update, register(_with_master(lamb.lamb_update, "mp_lamb_update"))):
        name, each = f"multi_{op.name}", {"lr": "learning_rates", "wd": "wds", "t": "step_count"}
        register(multi_of(op, f"_{name}", each, count="num_tensors", aliases=(name,)))


_register_sgd()
_register_adamw()
_register_lamb()
