"""Names that stored graphs may hold, for rules with one choice of their optional states."""

import dataclasses

from operators.optimizers.adam import adam_rule
from operators.optimizers.rmsprop import rmsprop_rule
from opreg import register
from opreg.rules.update import op_of
from opreg.rules.variants import restricted

for _name, _rule, _states, _without in (
    ("_torch_adam_update", adam_rule, (), ()),
    ("_torch_amsgrad_update", adam_rule, ("peak",), ()),
    ("_torch_rmsprop_update", rmsprop_rule, (), ("momentum",)),
    ("_torch_rmsprop_centered_update", rmsprop_rule, ("mean",), ("momentum",)),
    ("_torch_rmsprop_mom_update", rmsprop_rule, ("buffer",), ()),
    ("_torch_rmsprop_centered_mom_update", rmsprop_rule, ("mean", "buffer"), ()),
):
    register(dataclasses.replace(restricted(op_of(_rule), _states, _without), name=_name))
