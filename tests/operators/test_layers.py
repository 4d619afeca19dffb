"""The layers and their gradients, against PyTorch and against formulas."""

import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import nd
import sym
from opreg import OpregError, random
from opreg.testing import check_op


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def exact(values):
    return nd.array(values, dtype=values.dtype)


def agree(name, params, inputs, oracle, *, states=(), train=True):
    """Checks the output and every input's gradient, in float64."""
    arrays, tensors = [exact(x) for x in inputs], [torch.tensor(x).requires_grad_() for x in inputs]
    for array in arrays:
        array.attach_grad()
    with nd.autograd.record(train_mode=train):
        found = getattr(nd.op, name)(*arrays, *states, **params)
    wanted = oracle(*tensors)
    np.testing.assert_allclose(found.asnumpy(), wanted.detach(), atol=1e-10, strict=False)
    assert found.shape == wanted.shape
    head = normal(*found.shape, seed=1)
    found.backward(exact(head), train_mode=train)
    wanted.backward(torch.tensor(head))
    for array, tensor in zip(arrays, tensors, strict=True):
        gradient = 0 if tensor.grad is None else tensor.grad
        np.testing.assert_allclose(array.grad.asnumpy(), gradient, atol=1e-9)


CONVOLUTIONS = [  # the data's shape, filters, groups, kernel, stride, pad, dilate
    ((2, 4, 9), 6, 2, (3,), (2,), (1,), (2,)),
    ((2, 3, 7, 6), 4, 1, (3, 2), (1, 1), (1, 0), (1, 1)),
    ((3, 4, 5, 5), 2, 1, (1, 1), (1, 1), (0, 0), (1, 1)),
    ((1, 4, 5, 6), 2, 2, (1, 1), (2, 3), (2, 0), (1, 1)),
    ((2, 2, 4, 5, 6), 3, 1, (2, 3, 2), (2, 1, 2), (1, 1, 0), (1, 1, 2)),
    ((2, 3, 7, 6), 6, 3, (3, 3), (2, 1), (1, 1), (1, 1)),
    # depthwise
    ((2, 3, 11), 3, 3, (4,), (3,), (2,), (2,)),
    ((2, 3, 7, 8), 3, 3, (3, 3), (2, 2), (1, 1), (1, 1)),
    ((1, 2, 7, 8), 2, 2, (3, 2), (1, 3), (3, 0), (3, 1)),
    ((1, 2, 4, 4, 5), 2, 2, (2, 2, 2), (1, 2, 1), (1, 0, 1), (1, 1, 2)),
    ((1, 2, 9, 9), 2, 2, (8, 8), (1, 1), (1, 1), (1, 1)),
    # several blocks: of rows, of images, and of planes
    ((1, 8, 131, 120), 2, 1, (3, 3), (1, 1), (1, 1), (1, 1)),
    ((7, 8, 50, 50), 2, 2, (3, 3), (1, 1), (0, 0), (1, 1)),
    ((3, 5, 150, 150), 5, 5, (3, 3), (2, 2), (1, 1), (1, 1)),
    ((1, 2, 400, 400), 2, 2, (2, 2), (1, 1), (0, 0), (1, 1)),
]


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_convolution_and_deconvolution(case):
    shape, filters, groups, kernel, stride, pad, dilate = case
    params = {"kernel": kernel, "stride": stride, "pad": pad, "dilate": dilate, "num_group": groups}
    theirs = {"stride": stride, "padding": pad, "dilation": dilate, "groups": groups}
    weight, rank = normal(filters, shape[1] // groups, *kernel), len(kernel)
    forward, adjoint = getattr(F, f"conv{rank}d"), getattr(F, f"conv_transpose{rank}d")
    agree(
        "Convolution",
        {**params, "num_filter": filters},
        [normal(*shape), weight, normal(filters)],
        lambda *x: forward(*x, **theirs),
    )
    response = forward(torch.zeros(shape), torch.zeros(weight.shape), **theirs).shape
    adj = [step - 1 for step in stride]
    agree(
        "Deconvolution",
        {**params, "num_filter": shape[1], "adj": adj, "no_bias": False},
        [normal(*response), weight, normal(shape[1])],
        lambda *x: adjoint(*x, output_padding=adj, **theirs),
    )


@pytest.mark.parametrize("groups", [1, 4])
def test_convolution_with_channels_last(groups):
    def oracle(data, weight, bias):
        found = F.conv2d(data.movedim(-1, 1), weight.movedim(-1, 1), bias, padding=1, groups=groups)
        return found.movedim(1, -1)

    params = {"kernel": (3, 2), "pad": (1, 1), "num_filter": 4, "num_group": groups}
    inputs = [normal(2, 5, 6, 4), normal(4, 3, 2, 4 // groups), normal(4)]
    agree("Convolution", {**params, "layout": "NHWC"}, inputs, oracle)


def test_target_shape_overrides_the_padding():
    params = {"kernel": (3, 4), "stride": (2, 2), "pad": (9, 9), "target_shape": (8, 8)}
    agree(
        "Deconvolution",
        {**params, "num_filter": 3},
        [normal(1, 2, 4, 4), normal(2, 3, 3, 4)],
        lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=(1, 0)),
    )


def depthwise(data, weight):
    channels = len(weight)
    window = {"kernel": (3, 3), "pad": (1, 1), "no_bias": True}
    return nd.Convolution(data, weight, num_filter=channels, num_group=channels, **window)


def test_a_nan_stays_in_its_own_windows_and_its_own_call():
    data, weight = np.ones((1, 2, 4, 4)), nd.ones((2, 1, 3, 3))
    clean = depthwise(nd.array(data), weight).asnumpy()
    data[0, 0, 3, 3] = np.nan
    spoilt = np.isnan(depthwise(nd.array(data), weight).asnumpy())
    assert spoilt.sum() == spoilt[0, 0, 2:, 2:].sum() == 4
    np.testing.assert_array_equal(depthwise(nd.ones(data.shape), weight).asnumpy(), clean)


def test_threads_do_not_share_scratch():
    results, weight = {}, nd.ones((8, 1, 3, 3))

    def work(value):
        data = nd.full((1, 8, 60, 60), value)
        results[value] = {depthwise(data, weight).asnumpy()[0, 7, 5, 5] for _ in range(50)}

    threads = [threading.Thread(target=work, args=(value,)) for value in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {1: {9}, 2: {18}, 3: {27}}


def test_scratch_memory_is_bounded():
    data, weight = nd.ones((2, 16, 256, 256)), nd.ones((1, 16, 5, 5))
    tracemalloc.start()
    nd.Convolution(data, weight, kernel=(5, 5), num_filter=1, no_bias=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # All the patches would take 200 MB.


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("convention", ["valid", "full"])
@pytest.mark.parametrize("kind", ["max", "avg", "avg without padding"])
def test_pooling(rank, convention, kind):
    window = {"kernel": (3,) * rank, "stride": (2,) * rank, "pad": (1,) * rank}
    counts = {} if kind == "max" else {"count_include_pad": kind == "avg"}
    function = getattr(F, f"{kind[:3]}_pool{rank}d")
    agree(
        "Pooling",
        {**window, **counts, "pool_type": kind[:3], "pooling_convention": convention},
        [normal(2, 2, *(6, 5, 4)[:rank]).round()],  # Ties go to the first, in both.
        lambda x: function(x, 3, 2, 1, ceil_mode=convention == "full", **counts),
    )


@pytest.mark.parametrize(
    ("name", "params", "oracle"),
    [
        (
            "Pooling",
            {"kernel": (2, 3), "pool_type": "sum"},
            lambda x: 6 * F.avg_pool2d(x, (2, 3), 1),
        ),
        (
            "Pooling",
            {"kernel": (2, 3), "pool_type": "lp", "p_value": 2},
            lambda x: F.lp_pool2d(x, 2, (2, 3), 1),
        ),
        ("Pooling", {"global_pool": True, "kernel": (9, 9)}, lambda x: x.amax((2, 3), True)),
        (
            "Pooling",
            {"global_pool": True, "pool_type": "avg", "layout": "NHWC"},
            lambda x: x.mean((1, 2), True),
        ),
        (
            "Pooling_v1",
            {"kernel": (2, 2), "pad": (1, 1)},
            lambda x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 2, 1),
        ),
        (
            "LRN",
            {"nsize": 3, "alpha": 0.7, "beta": 0.6, "knorm": 1.5},
            lambda x: F.local_response_norm(x, 3, 0.7, 0.6, 1.5),
        ),
        ("L2Normalization", {"eps": 0}, lambda x: F.normalize(x, dim=(1, 2, 3))),
        ("L2Normalization", {"eps": 0, "mode": "channel"}, lambda x: F.normalize(x, dim=1)),
        ("L2Normalization", {"eps": 0, "mode": "spatial"}, lambda x: F.normalize(x, dim=(2, 3))),
        *(
            (
                "Pad",
                {"mode": ours, "pad_width": (0, 0, 0, 0, 4, 3, 0, 2), "constant_value": value or 0},
                lambda x, mode=theirs, value=value: F.pad(x, (0, 2, 4, 3), mode, value),
            )
            for ours, theirs, value in [
                ("constant", "constant", -1.5),
                ("edge", "replicate", None),
                ("reflect", "reflect", None),
            ]
        ),
        ("LeakyReLU", {"act_type": "selu"}, F.selu),
        ("LeakyReLU", {"act_type": "gelu"}, F.gelu),
        ("SoftmaxActivation", {}, lambda x: x.softmax(-1)),
        ("SoftmaxActivation", {"mode": "channel"}, lambda x: x.softmax(1)),
        (
            "_contrib_BilinearResize2D",
            {"height": 3, "width": 4},
            lambda x: F.interpolate(x, (3, 4), None, "bilinear", True),
        ),
        ("Crop", {"h_w": (2, 3), "offset": (3, 1)}, lambda x: x[..., 3:5, 1:4]),
        ("Crop", {"h_w": (2, 3), "center_crop": True}, lambda x: x[..., 1:3, 1:4]),
        (
            "UpSampling",
            {"scale": 3, "sample_type": "nearest"},
            lambda x: F.interpolate(x, (15, 18)),
        ),
        *(
            (
                "_contrib_BilinearResize2D",
                {"scale_height": 1.7, "scale_width": 0.7, "align_corners": align},
                lambda x, align=align: F.interpolate(x, (8, 4), None, "bilinear", align),
            )
            for align in (True, False)
        ),
        (
            "_contrib_AdaptiveAvgPooling2D",
            {"output_size": (3, 4)},
            lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
        ),
    ],
)
def test_layers_without_weights(name, params, oracle):
    agree(name, params, [normal(2, 4, 5, 6)], oracle)


def test_same_pooling_rounds_up():
    data = nd.array([[[1, 5, 2, 0, 3]]])
    found = nd.Pooling(data, kernel=3, stride=2, pooling_convention="same")
    assert found.asnumpy().tolist() == [[[5, 3, 3]]]


@pytest.mark.parametrize("mode", ["concat", "sum"])
def test_upsampling_joins_its_inputs(mode):
    def oracle(*inputs):
        parts = [F.interpolate(each, (4, 8)) for each in inputs]
        return torch.cat(parts, 1) if mode == "concat" else sum(parts)

    inputs = [normal(2, 3, 2, 4), normal(2, 3, 1, 2), normal(2, 3, 4, 8)]
    params = {"scale": 2, "sample_type": "nearest", "multi_input_mode": mode}
    agree("UpSampling", params, inputs, oracle)


@pytest.mark.parametrize(("scale", "side"), [(2, 4), (3, 5)])
def test_bilinear_upsampling_is_a_deconvolution(scale, side):
    agree(
        "UpSampling",
        {"scale": scale, "sample_type": "bilinear", "num_filter": 2},
        [normal(2, 2, 3, 4), normal(2, 1, side, side)],
        lambda x, w: F.conv_transpose2d(x, w, stride=scale, padding=1, groups=2),
    )


@pytest.mark.parametrize(("shape", "axis"), [((6, 3), 1), ((2, 3, 4, 5), 1), ((2, 5, 3), -1)])
@pytest.mark.parametrize("mode", ["train", "predict", "global"])
@pytest.mark.parametrize("fix_gamma", [True, False])
def test_batch_norm(shape, axis, mode, fix_gamma):
    data, before = normal(*shape), [normal(3, seed=2), np.exp(normal(3, seed=3))]
    states = [exact(each) for each in before]

    def oracle(data, gamma, beta):
        gamma = torch.ones_like(gamma) if fix_gamma else gamma
        moving = map(torch.tensor, before)
        found = F.batch_norm(data.movedim(axis, 1), *moving, gamma, beta, mode == "train", eps=1e-3)
        return found.movedim(1, axis)

    params = {"axis": axis, "fix_gamma": fix_gamma, "use_global_stats": mode == "global"}
    inputs = [data, normal(3), normal(3, seed=1)]
    agree("BatchNorm", params, inputs, oracle, states=states, train=mode != "predict")
    channels, share = np.moveaxis(data, axis, 0).reshape(3, -1), 0.1 * (mode == "train")
    for state, old, new in zip(states, before, (channels.mean(1), channels.var(1)), strict=True):
        np.testing.assert_allclose(state.asnumpy(), old + share * (new - old))


@pytest.mark.parametrize("train", [True, False])
def test_batch_norm_with_relu(train):
    def oracle(data, gamma, beta):
        moving = torch.zeros_like(beta), torch.ones_like(beta)
        return F.batch_norm(data, *moving, gamma, beta, train, eps=1e-3).relu()

    inputs = [normal(2, 3, 20), normal(3), normal(3, seed=1)]
    states = exact(np.zeros(3)), exact(np.ones(3))
    name = "_contrib_BatchNormWithReLU"
    agree(name, {"fix_gamma": False}, inputs, oracle, states=states, train=train)


def test_inference_reads_the_present_statistics():
    net = sym.relu(sym.BatchNorm(sym.Variable("data"), eps=0, fix_gamma=False, name="norm"))
    executor = net.simple_bind(grad_req="null", data=(1, 2, 8))
    for value in (1, 4):
        executor.copy_params_from({"norm_gamma": [1, value]}, {"norm_moving_var": [value, 1]})
        found = executor.forward(data=nd.ones((1, 2, 8)))[0].asnumpy()
        assert found[0, :, 0].tolist() == [value**-0.5, value]


def test_normalizations_of_single_items():
    data, vectors = normal(2, 4, 3, 4), [normal(4), normal(4, seed=1)]
    agree("LayerNorm", {}, [data, *vectors], lambda x, g, b: F.layer_norm(x, (4,), g, b))
    agree(
        "LayerNorm",
        {"axis": 1, "eps": 0.1},
        [data, *vectors],
        lambda x, g, b: F.layer_norm(x.movedim(1, -1), (4,), g, b, 0.1).movedim(-1, 1),
    )
    agree(
        "InstanceNorm",
        {},
        [data, *vectors],
        lambda x, g, b: F.instance_norm(x, weight=g, bias=b, eps=1e-3),
    )
    agree(
        "GroupNorm",
        {"num_groups": 2},
        [data, normal(2), normal(2, seed=1)],
        lambda x, g, b: F.group_norm(x, 2, g.repeat_interleave(2), b.repeat_interleave(2)),
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_are_summed_in_float32(dtype):
    data = nd.ones((1, 1, 64, 64), dtype=dtype)
    vectors = [nd.ones(1), nd.ones(1), nd.zeros(1), nd.ones(1)]
    with nd.autograd.train_mode():
        normalized = nd.BatchNorm(data * 256, *vectors)
    results = [
        nd.Convolution(data, data, kernel=(64, 64), num_filter=1, no_bias=True) / 4096,
        nd.Pooling(data * 256, kernel=(64, 63), pool_type="avg") / 256,
        normalized,
    ]
    for result in results:
        assert result.dtype == data.dtype
        assert (result.asnumpy() == 1).all()


def test_dropout():
    data = nd.ones((200, 100))
    data.attach_grad()
    assert (nd.Dropout(data).asnumpy() == 1).all()
    random.seed(5)
    with nd.autograd.record():
        dropped = nd.Dropout(data, p=0.2)
    dropped.backward()
    assert set(dropped.asnumpy().flat) == {0, 1.25}
    assert dropped.asnumpy().mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_array_equal(data.grad.asnumpy(), dropped.asnumpy())
    random.seed(5)
    np.testing.assert_array_equal(nd.Dropout(data, 0.2, "always").asnumpy(), dropped.asnumpy())
    rows = nd.Dropout(data, mode="always", axes=(1,)).asnumpy()
    assert set(rows.mean(1)) == {0, 2}
    assert not nd.Dropout(data, p=1, mode="always").asnumpy().any()


@pytest.mark.parametrize("multi_output", [False, True])
@pytest.mark.parametrize("label", [[1, 1], [[[0], [1], [0]]] * 2], ids=["classes", "probabilities"])
def test_every_kind_of_label_is_smoothed_and_normalized(multi_output, label):
    data = nd.zeros((2, 3, 1))
    data.attach_grad()
    options = {"smooth_alpha": 0.2, "multi_output": multi_output, "normalization": "batch"}
    with nd.autograd.record():
        out = nd.SoftmaxOutput(data, nd.array(label), **options)
    out.backward()
    np.testing.assert_allclose(1 / 3 - 2 * data.grad.asnumpy()[0, :, 0], [0.1, 0.8, 0.1], atol=1e-6)


def test_a_resize_takes_a_scale_for_the_width_alone():
    resized = nd.contrib.BilinearResize2D(nd.ones((1, 1, 2, 3)), height=5, scale_width=2)
    assert resized.shape == (1, 1, 5, 6)


def test_rrelu_gives_its_slopes_too():
    out, slopes = nd.LeakyReLU(-nd.ones((1, 2)), act_type="rrelu", lower_bound=0, upper_bound=1)
    assert (out.asnumpy().tolist(), slopes.asnumpy().tolist()) == ([[-0.5, -0.5]], [[0.5, 0.5]])


@pytest.mark.parametrize("as_symbol", [False, True], ids=["backward", "sym.grad"])
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("BatchNorm", {"fix_gamma": False}),
        ("_contrib_BatchNormWithReLU", {}),
        ("Dropout", {}),
        ("LeakyReLU", {"act_type": "rrelu"}),
    ],
)
def test_a_graphs_gradient_follows_the_mode_of_each_pass(name, params, as_symbol):
    net = getattr(sym, name)(sym.Variable("data"), **params)[0]
    if as_symbol:
        net = sym.grad(net * sym.Variable("head"), "data")
    data, head = nd.array(normal(4, 3, 5)), nd.array(normal(4, 3, 5, seed=1))
    executor = net.simple_bind(grad_req="null" if as_symbol else "write", data=data.shape)
    vectors = [a for n, a in {**executor.arg_dict, **executor.aux_dict}.items() if "_" in n]
    for vector in vectors:
        vector[:] = 2
    data.attach_grad()
    seen = []
    for train in (True, False, True):
        random.seed(1)
        with nd.autograd.record(train_mode=train):
            out = getattr(nd.op, name)(data, *(vector.copy() for vector in vectors), **params)
        (out[0] if isinstance(out, list) else out).backward(head)
        random.seed(1)
        if as_symbol:
            (found,) = executor.forward(train, data=data, head=head)
        else:
            executor.forward(train, data=data)
            executor.backward(head)
            found = executor.grad_dict["data"]
        seen.append(found.asnumpy())
        np.testing.assert_allclose(seen[-1], data.grad.asnumpy(), atol=1e-6)
    assert not np.allclose(seen[0], seen[1], atol=1e-3)


def layer(name, shape, **params):
    return getattr(sym, name)(sym.Variable("data"), **params).simple_bind(data=shape)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("Convolution", {"kernel": (3, 3), "num_filter": 2}),
        ("Deconvolution", {"kernel": (3, 3), "num_filter": 2}),
        ("Pooling", {"kernel": (2, 2)}),
        ("BatchNorm", {}),
        ("InstanceNorm", {}),
        ("UpSampling", {"scale": 2, "sample_type": "nearest"}),
        ("_contrib_AdaptiveAvgPooling2D", {}),
    ],
)
def test_an_empty_batch_gives_zero_gradients(name, params):
    shapes = layer(name, (1, 2, 4, 4), **params)
    net = getattr(sym, name)(sym.Variable("data"), name="layer", **params)
    arrays = [nd.ones((0, 2, 4, 4)), *(nd.ones(a.shape) for a in shapes.arg_arrays[1:])]
    states = [nd.ones(a.shape) for a in shapes.aux_arrays]
    executor = net.bind(None, arrays, [nd.ones(a.shape) for a in arrays], aux_states=states)
    (out,) = executor.forward(is_train=True)
    executor.backward(out)
    assert out.shape == (0, *shapes.outputs[0].shape[1:])
    assert not any(grad.asnumpy().any() for grad in executor.grad_arrays)
    assert all((state.asnumpy() == 1).all() for state in states)


def test_weights_are_inferred_without_the_batch_size():
    net = sym.Convolution(sym.Variable("data"), kernel=(3, 3), num_filter=8, num_group=2)
    net = sym.BatchNorm(sym.Pooling(net, kernel=(2, 2), stride=(2, 2)))
    arguments, outputs, states = net.infer_shape_partial(data=(0, 6, 10, 0))
    assert arguments[1:] == [(8, 3, 3, 3), (8,), (8,), (8,)]
    assert (outputs, states) == ([(0, 8, 4, 0)], [(8,), (8,)])


FILTERS = {"kernel": (3, 3), "num_filter": 4}


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("Convolution", {**FILTERS, "stride": (2,)}, "stride must have 2 sizes"),
        ("Convolution", {**FILTERS, "stride": (0, 1)}, "stride: expected int >= 1"),
        ("Convolution", {**FILTERS, "num_group": 3}, "does not divide num_filter"),
        ("Convolution", {**FILTERS, "num_group": 2}, "does not divide the 3 channels"),
        ("Convolution", {**FILTERS, "dilate": (3, 1)}, "spanning 7 exceeds the padded size 5"),
        ("Convolution", {**FILTERS, "layout": "NCW"}, "layout NCW does not suit"),
        ("Convolution", {**FILTERS, "kernel": (3,)}, "data must have 3 axes"),
        ("Deconvolution", {**FILTERS, "adj": (1, 0)}, "less than stride"),
        ("Deconvolution", {**FILTERS, "pad": (4, 4)}, "leaves nothing"),
        ("Deconvolution", {**FILTERS, "target_shape": (9, 9)}, "7 is the most"),
        ("Pooling", {}, "kernel must have 1, 2 or 3 sizes"),
        ("Pooling", {"kernel": (2, 2), "pool_type": "lp", "p_value": 4}, "p_value of 1, 2 or 3"),
        ("Pooling", {"kernel": (2, 2), "pooling_convention": "same"}, "'same' is for one axis"),
        ("BatchNorm", {"axis": 4}, "has no axis 4"),
        ("BatchNorm_v1", {"output_mean_var": True}, "output_mean_var is not implemented"),
        ("GroupNorm", {"num_groups": 2}, "does not divide the 3 channels"),
        ("LRN", {"nsize": 4}, "nsize must be odd"),
        ("Dropout", {"p": 1.5}, r"p: expected float in \[0, 1\]"),
        ("Pad", {"mode": "reflect", "pad_width": (0,) * 7 + (5,)}, "cannot pad a size of 5"),
        ("Pad", {"mode": "wrap", "pad_width": (0,) * 8}, "got 'wrap'"),
        ("Crop", {"h_w": (4, 4), "offset": (2, 0)}, "does not fit"),
        ("Crop", {}, "either h_w or a second array"),
        ("UpSampling", {"scale": 2, "sample_type": "bilinear"}, "needs num_filter"),
    ],
)
def test_refusals_name_their_cause(name, params, message):
    with pytest.raises(OpregError, match=message):
        layer(name, (2, 3, 5, 5), **params)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("LayerNorm", (3, 5, 4), {"axis": 1}),
        ("GroupNorm", (3, 10, 2), {"num_groups": 5}),
        ("BatchNorm", (3, 5, 4), {"is_train": True, "fix_gamma": False}),
        ("_contrib_SyncBatchNorm", (3, 5, 4), {"is_train": True, "fix_gamma": False}),
    ],
)
def test_the_statistics_of_a_normalization_pass_their_gradients(name, shape, options):
    vectors = [np.linspace(0.5, 1, 5)] * (4 if "Batch" in name else 2)
    check_op(name, [normal(*shape), *vectors], output_mean_var=True, **options)


@pytest.mark.parametrize("shape", [(3, 1), (4, 23), (900, 23), (3, 2048), (3, 2049)])
def test_softmax_and_extremes_of_rows_of_each_length(shape):
    """Short rows keep their powers on the stack, and many of them get a kernel for their width."""
    scores = 30 * normal(*shape).astype("float32")
    scores[1, -1], scores[2, 0] = np.nan, -np.inf
    for name in ("softmax", "log_softmax"):
        wanted = getattr(torch, name)(torch.tensor(scores).double(), -1)
        found = getattr(nd, name)(nd.array(scores)).asnumpy()
        np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=1e-6)
    for name in ("max", "min"):
        found = getattr(nd, name)(nd.array(scores), axis=1).asnumpy()
        np.testing.assert_array_equal(found, getattr(np, name)(scores, axis=1))
