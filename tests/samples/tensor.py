"""Sample calls of the tensor ops, the dense layers and the losses."""

import math

import numpy as np

UNARY = {
    (-2, 2): "negative abs sign square relu floor ceil trunc fix round rint cbrt rcbrt expm1 sin "
    "cos sinh cosh tanh arctan arcsinh degrees radians reciprocal exp erf sigmoid softsign "
    "logical_not hard_sigmoid _copy BlockGrad make_loss zeros_like ones_like shape_array "
    "size_array Flatten argmax_channel all_finite _contrib_isnan _contrib_isinf "
    "_contrib_isfinite",
    (1.1, 3): "sqrt rsqrt log log2 log10 log1p arccosh gamma gammaln _digamma",
    (-0.8, 0.8): "tan arcsin arccos arctanh erfinv",
}
TESTS = (
    "equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or logical_xor"
)


def spaced(rng, *shape, low=-2, high=2):
    """Distinct values, none of them near another or near a multiple of a half."""
    grid = np.arange(low, high, 0.01)
    grid = grid[np.abs(grid * 2 - np.round(grid * 2)) > 0.2]
    chosen = grid[np.linspace(0, len(grid) - 1, math.prod(shape)).astype(int)]
    return rng.permutation(chosen).reshape(shape).astype("float32")


def elementwise(rng):
    for (low, high), names in UNARY.items():
        for name in names.split():
            yield name, [spaced(rng, 2, 3, low=low, high=high)], {}
    lhs = np.array([[0.7, 2.9, 1.3], [2.3, 0.9, 1.9]], "float32")
    rhs = np.array([[1.1, 0.8, 1.7], [0.5, 2.1, 1.5]], "float32")
    stems = {"plus": "add", "minus": "sub", "mul": "mul", "div": "div"}
    for stem in [*stems, "mod", "power", "maximum", "minimum", "hypot", *TESTS.split()]:
        yield f"elemwise_{stems[stem]}" if stem in stems else f"_{stem}", [lhs, rhs], {}
        yield f"broadcast_{stems.get(stem, stem)}", [lhs, rhs[0]], {}
        yield f"_{stem}_scalar", [lhs], {"scalar": 1.6}
    for stem in ("minus", "div", "mod", "power"):
        yield f"_r{stem}_scalar", [lhs], {"scalar": 1.6}
    yield "broadcast_mul", [spaced(rng, 2, 1, 3), spaced(rng, 4, 1)], {}
    yield "broadcast_sub", [spaced(rng, 1), spaced(rng, 2, 3)], {}
    yield "add_n", [lhs, rhs, spaced(rng, 2, 3)], {}
    yield "clip", [spaced(rng, 2, 3)], {"a_min": -1, "a_max": 1.5}
    yield "smooth_l1", [spaced(rng, 2, 4)], {"scalar": 1.0}


def creation(rng):
    yield "_zeros", [], {"shape": (2, 3)}
    yield "_ones", [], {"shape": (2,), "dtype": "int32"}
    yield "_full", [], {"shape": (2, 3), "value": 1.5}
    yield "_arange", [], {"start": 1, "stop": 3, "step": 0.5, "repeat": 2}
    yield "_linspace", [], {"start": 1, "stop": 3, "num": 4}
    yield "_eye", [], {"N": 2, "M": 3, "k": 1}
    yield "Cast", [spaced(rng, 2, 3)], {"dtype": "float64"}
    yield "_number_like", [spaced(rng, 2, 3)], {"value": 3}
    yield "_cast_like", [spaced(rng, 2, 3), spaced(rng, 2, 3)], {}
    for stype in ("default", "row_sparse", "csr"):
        yield "cast_storage", [spaced(rng, 2, 3)], {"stype": stype}
    yield "_sparse_retain", [spaced(rng, 4, 2), np.array([0, 3])], {}


def reductions(rng):
    for name in ("sum", "mean", "prod", "nansum", "nanprod", "max", "min"):
        yield name, [spaced(rng, 2, 3)], {}
        yield name, [spaced(rng, 2, 3, 2)], {"axis": 1, "keepdims": True}
        yield name, [spaced(rng, 2, 3, 2)], {"axis": (0,), "exclude": True}
    for name in ("argmax", "argmin"):
        yield name, [spaced(rng, 2, 3)], {"axis": -1}
    yield "norm", [spaced(rng, 2, 3)], {}
    yield "norm", [spaced(rng, 2, 3)], {"ord": 1, "axis": 0, "keepdims": True}
    yield "norm", [spaced(rng, 2, 3)], {"axis": 1, "out_dtype": "float64"}
    yield "moments", [spaced(rng, 2, 3, 2)], {"axes": (0, 2)}
    yield "cumsum", [spaced(rng, 2, 3)], {"axis": -1}
    yield "cumsum", [spaced(rng, 2, 3)], {"dtype": "float64"}
    yield "_unreduce", [spaced(rng, 2), spaced(rng, 2, 3)], {"axis": 1, "average": True}
    yield "_sum_like", [spaced(rng, 2, 3), spaced(rng, 3)], {}


def shapes(rng):
    block = spaced(rng, 2, 3, 4)
    yield "Reshape", [block], {"shape": (0, -1)}
    yield "Reshape", [block], {"shape": (-3, -4, 2, 2)}
    yield "Reshape", [block], {"target_shape": (1, 0, 2), "keep_highest": True}
    yield "reshape_like", [block, spaced(rng, 6, 4)], {}
    yield "reshape_like", [block, spaced(rng, 5, 6)], {"lhs_end": 2, "rhs_begin": -1}
    yield "expand_dims", [block], {"axis": -2}
    yield "squeeze", [spaced(rng, 1, 3, 1)], {}
    yield "transpose", [block], {"axes": (1, 2, 0)}
    yield "transpose", [block], {}
    yield "SwapAxis", [block], {"dim1": 0, "dim2": 2}
    yield "depth_to_space", [spaced(rng, 1, 8, 1, 3)], {"block_size": 2}
    yield "space_to_depth", [spaced(rng, 1, 3, 2, 4)], {"block_size": 2}
    yield "diag", [block], {"k": 1, "axis1": 2, "axis2": 1}
    yield "diag", [spaced(rng, 3)], {"k": -1}
    yield "_diag_backward", [spaced(rng, 2), spaced(rng, 2, 3)], {"k": 1}
    yield "reverse", [block], {"axis": (0, 2)}
    yield "broadcast_to", [spaced(rng, 2, 1)], {"shape": (0, 3)}
    yield "broadcast_axis", [spaced(rng, 1, 2, 1)], {"axis": (0, 2), "size": (2, 3)}
    yield "broadcast_like", [spaced(rng, 2, 1), spaced(rng, 2, 3)], {}
    axes = {"lhs_axes": (1,), "rhs_axes": (2,)}
    yield "broadcast_like", [spaced(rng, 2, 1), block], axes
    yield "tile", [spaced(rng, 2, 3)], {"reps": (2, 1, 2)}
    yield "_tile_backward", [spaced(rng, 2, 6), spaced(rng, 2, 3)], {"reps": (2,)}
    yield "repeat", [spaced(rng, 2, 3)], {"repeats": 2, "axis": 0}
    yield "repeat", [spaced(rng, 2, 3)], {"repeats": 2}
    yield "_repeat_backward", [spaced(rng, 2, 6), spaced(rng, 2, 3)], {"repeats": 2, "axis": 1}


def parts(rng):
    block, row = spaced(rng, 2, 3, 4), spaced(rng, 1, 3, 4)
    bounds = {"begin": (None, 2), "end": (1, None), "step": (1, -2)}
    yield "slice", [block], bounds
    yield "slice_axis", [block], {"axis": -1, "begin": 1, "end": -1}
    yield "slice_like", [block, spaced(rng, 1, 2, 3)], {"axes": (0, -1)}
    yield "_unslice", [spaced(rng, 1, 2, 4), block], bounds
    yield "_unslice", [spaced(rng, 2, 3, 2), block], {"begin": (1,), "end": (3,), "axis": -1}
    yield "Concat", [block, row], {"dim": 0}
    yield "Concat", [block], {}
    yield "_unconcat", [spaced(rng, 3, 3, 4), block, row], {"dim": 0}
    yield "stack", [spaced(rng, 2, 3), spaced(rng, 2, 3)], {"axis": -1}
    yield "SliceChannel", [block], {"num_outputs": 2, "axis": -1}
    yield "SliceChannel", [block], {"num_outputs": 3, "squeeze_axis": True}


def selections(rng):
    table, ids, picks = spaced(rng, 3, 4), np.array([[0, 5], [-1, 2]]), np.array([3, 0, 3])
    yield "take", [table, ids], {}
    yield "take", [table, ids], {"axis": 1, "mode": "wrap"}
    yield "_take_backward", [spaced(rng, 2, 2, 4), ids, table], {}
    yield "_take_backward_rows", [spaced(rng, 2, 2, 4), ids, table], {}
    yield "pick", [table, picks], {"keepdims": True}
    yield "_pick_backward", [spaced(rng, 3), picks, table], {}
    yield "batch_take", [table, picks.astype("int32")], {}
    yield "one_hot", [ids], {"depth": 3, "on_value": 2, "off_value": -1}
    cells = np.array([[0, 2, 1], [3, 1, 1]])
    yield "gather_nd", [table, cells], {}
    yield "gather_nd", [table, cells[:1]], {}
    yield "_gather_nd_backward", [spaced(rng, 3), cells, table], {}
    yield "scatter_nd", [spaced(rng, 3), cells], {"shape": (3, 4)}
    yield "where", [(table > 0).astype("int32"), table, spaced(rng, 3, 4)], {}
    yield "where", [picks, table, spaced(rng, 3, 4)], {}
    yield "sort", [table], {"axis": 0, "is_ascend": False}
    yield "argsort", [table], {"axis": None, "dtype": "int32"}
    for kind in ("value", "indices", "mask", "both"):
        yield "topk", [spaced(rng, 9, 2)], {"axis": 0, "k": 2, "ret_typ": kind}
    yield "_unsort", [spaced(rng, 3, 2), table], {"k": 2}


def sequences(rng):
    steps, lengths, ragged = spaced(rng, 4, 2, 3), np.array([1, 3]), {"use_sequence_length": True}
    for name in ("SequenceMask", "SequenceReverse", "SequenceLast"):
        yield name, [steps, lengths], ragged
        yield name, [steps], {"axis": 1}
    yield "SequenceMask", [spaced(rng, 2, 4), lengths], {**ragged, "axis": 1, "value": -1}
    yield "_sequence_last_backward", [spaced(rng, 2, 3), steps, lengths], ragged


def products(rng):
    for a in (False, True):
        for b in (False, True):
            lhs, rhs = spaced(rng, 2, *(4, 3)[:: a or -1]), spaced(rng, 2, *(2, 4)[:: b or -1])
            flags = {"transpose_a": a, "transpose_b": b}
            yield "dot", [lhs[0], rhs[0]], flags
            yield "batch_dot", [lhs, rhs], flags
            yield "_linalg_gemm2", [lhs[0], rhs[0]], {"alpha": 0.5, **flags}
            yield "_dot_backward", [spaced(rng, 3, 2), rhs[0], lhs[0]], {"side": "lhs", **flags}
    yield "dot", [spaced(rng, 3), spaced(rng, 3)], {}
    yield "dot", [spaced(rng, 2, 3), spaced(rng, 3)], {}
    yield "dot", [spaced(rng, 2, 2, 3), spaced(rng, 3, 2, 2)], {}
    data, bias = spaced(rng, 2, 3, 2), spaced(rng, 4)
    yield "FullyConnected", [data, spaced(rng, 4, 6), bias], {"num_hidden": 4}
    options = {"num_hidden": 4, "no_bias": True, "flatten": False}
    yield "FullyConnected", [data, spaced(rng, 4, 2)], options
    flags = {"side": "rhs", "transpose_b": True, "flatten": True}
    yield "_dot_backward", [spaced(rng, 2, 4), data, spaced(rng, 4, 6)], flags


def activations(rng):
    data, gamma = spaced(rng, 2, 3, 2), spaced(rng, 3)
    for kind in ("relu", "sigmoid", "softrelu", "softsign", "tanh"):
        yield "Activation", [data], {"act_type": kind}
    for kind in ("leaky", "elu", "selu", "gelu", "rrelu"):
        yield "LeakyReLU", [data], {"act_type": kind, "slope": 0.3}
    yield "LeakyReLU", [data, gamma], {"act_type": "prelu"}
    yield "_prelu_backward", [spaced(rng, 2, 3, 2), data, gamma], {}
    yield "_sum_by_channel", [data, gamma], {}
    for name in ("softmax", "softmin", "log_softmax"):
        yield name, [data], {"axis": 1, "temperature": 2.0}
    yield "softmax", [data], {"dtype": "float64"}
    yield "softmax", [spaced(rng, 2, 3), np.array([2, 3], "int32")], {"use_length": True}
    for mode in ("instance", "channel"):
        yield "SoftmaxActivation", [data], {"mode": mode}


def losses(rng):
    scores, classes = spaced(rng, 4, 3), np.array([0, 2, 1, 2])
    for kind in ("Linear", "MAE", "Logistic"):
        yield f"{kind}RegressionOutput", [scores, scores[::-1] + 0.05], {"grad_scale": 2.0}
    yield "_regression_backward", [scores[:, :1].copy(), spaced(rng, 4)], {}
    ignoring = {"use_ignore": True, "ignore_label": 2, "normalization": "valid"}
    for name in ("SoftmaxOutput", "_softmax_output_backward"):
        yield name, [scores, classes], ignoring
        yield name, [scores, classes], {"smooth_alpha": 0.1, "normalization": "batch"}
        yield name, [scores, spaced(rng, 4, 3, low=0, high=1)], {"grad_scale": 0.5}
        yield name, [spaced(rng, 2, 3, 2), classes.reshape(2, 2)], {"multi_output": True}
        yield name, [spaced(rng, 2, 2, 3), classes.reshape(2, 2)], {"preserve_shape": True}
    yield "softmax_cross_entropy", [scores, classes], {}
    for name in ("MakeLoss", "_make_loss_backward"):
        for normalization in ("batch", "valid"):
            yield name, [scores], {"grad_scale": 2.0, "normalization": normalization}


def bags(rng):
    ids, table, factors = np.array([1, 4, 1, 0, 4]), spaced(rng, 6, 2), spaced(rng, 5)
    sizes, offsets, grad = {"input_dim": 6, "output_dim": 2}, np.array([0, 2, 2]), spaced(rng, 3, 2)
    yield "EmbeddingBag", [ids, np.array([0, 3]), table], {**sizes, "mode": "mean"}
    yield "EmbeddingBag", [ids, offsets, table], {**sizes, "sparse_grad": False}
    yield "EmbeddingBag", [ids, offsets, table, factors], {**sizes, "mode": "mean"}
    yield "_bag_slices", [grad, ids, offsets, table], {}
    yield "_bag_factors", [grad, ids, offsets, table], {}


def samples(rng):
    groups = elementwise, creation, reductions, shapes, parts, selections, products, activations
    for group in (*groups, losses, bags, sequences):
        for name, inputs, params in group(rng):
            yield name, [each.copy() for each in inputs], params
