"""The docstrings of the built-in classes, from their rows of the table."""

import textwrap

from operators.dialects.mxnet import Row

_OPTIONS = {
    "learning_rate": "The rate.",
    "momentum": "The share of the old momentum that each step keeps. With 0 there is none.",
    "lazy_update": "Whether a row_sparse gradient moves only the rows that it lists. By "
    "default it does where it does in MXNet.",
    "multi_precision": "Whether a 16-bit weight is updated through a float32 master copy. By "
    "default it is.",
    "beta1": "The share of the gradient's old average that each step keeps.",
    "beta2": "The same for the average of its square.",
    "epsilon": "Keeps the denominator away from zero.",
    "eps": "Keeps the denominator away from zero.",
    "wd_lh": "Weight decay that bypasses the momentum.",
    "eta": "The length of a step at a rate of 1, as a share of the weight's norm.",
    "momentum_correction": "Whether to scale the momentum when the rate changes.",
    "warmup_strategy": 'How the rate rises: "linear", "power2" or "sqrt". With "lars" it is '
    "scaled by the ratio of the weight's norm to the gradient's instead.",
    "warmup_epochs": "The length of the warm-up.",
    "batch_scale": "How many gradients make one step.",
    "updates_per_epoch": "The number of gradients in an epoch.",
    "begin_epoch": "The epoch to start counting from.",
    "num_epochs": "Has no effect, as in MXNet.",
    "lamda": "The strength of the correction.",
    "schedule_decay": "How quickly the momentum rises.",
    "lower_bound": "If given, the least value that the weight's norm counts as.",
    "upper_bound": "If given, the greatest.",
    "bias_correction": "Whether to correct the averages for having started at zero.",
    "rho": "The share of the old mean squares that each step keeps.",
    "gamma1": "The share of the old averages that each step keeps.",
    "gamma2": "The momentum of the step, if it is centered.",
    "centered": "Whether to divide by the gradient's standard deviation, not its root mean square.",
    "clip_weights": "If given, limits each weight to this size.",
    "lamda1": "The strength of the L1 penalty.",
    "beta": "Is added to the root of the summed squares.",
    "**common": "The arguments of `Optimizer`, and `lazy_update`.",
}
# Where a class gives an option another meaning.
_EXCEPTIONS = {
    ("Lion", "beta1"): "The momentum's share in the direction of a step.",
    ("Lion", "beta2"): "The share of the old momentum that each step keeps.",
    ("Adamax", "beta2"): "The factor by which the gradient's running maximum fades at each step.",
}

_DOC = """{summary}

Args:
{options}

Example:
    >>> updater = mx.optimizer.get_updater(mx.optimizer.{name}())
    >>> weight = nd.ones((4, 3))
    >>> updater(0, 2 * weight, weight)  # index, gradient, weight
"""


def docstring_of(name: str, row: Row) -> str:
    entries = (
        f"    {option}: {_EXCEPTIONS.get((name, option), _OPTIONS[option])}"
        for option in (*row.options, "**common")
    )
    options = "\n".join(textwrap.fill(each, 96, subsequent_indent=" " * 8) for each in entries)
    return _DOC.format(name=name, summary=textwrap.fill(row.doc, 96), options=options)
