"""MXNet's older name for an Embedding with a sparse gradient."""

import dataclasses

from opreg import Param, get_op, parsers, register

_DENSE = get_op("Embedding")

register(
    dataclasses.replace(
        _DENSE,
        name="_contrib_SparseEmbedding",
        doc="Embedding with sparse_grad=True.",
        params=(
            *(param for param in _DENSE.params if param.name != "sparse_grad"),
            Param("deterministic", parsers.Bool(), False, "No effect: sums have a fixed order."),
            dataclasses.replace(_DENSE.params_by_name["sparse_grad"], default=True),
        ),
    )
)
