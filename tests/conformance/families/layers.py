"""Network layers through a bound symbol, forward and backward, and training with Module."""

import tempfile

import numpy as np

from . import _sym
from ._sym import bound, coin, dims, indices, node, normal, number, pick, size

PEER = "legacy"


def batch(rng, rank=2, channels=None, low=4, high=7):
    """The shape of a batch with rank spatial axes."""
    return [size(rng, 1, 3), channels or size(rng, 2, 4), *dims(rng, rank, low, high)]


def layer(rng, label, op, shapes, attrs=None, **more):
    """A case of one op; shapes holds the shape of each of its data inputs."""
    given = {f"x{i}": shape for i, shape in enumerate(shapes)}
    return bound(rng, f"{op}-{label}", [node("op", op, *given, **attrs or {})], given, **more)


def convolutions(rng):
    options = {"stride": (2, 3), "pad": (1, 2), "dilate": (2, 2)}
    forms = ["plain", "stride", "pad", "dilate", "groups", "depthwise", "stride-pad-dilate-groups"]
    plan = [
        ("Convolution", 1, forms),
        ("Convolution", 2, forms),
        (
            "Convolution",
            2,
            [
                "pointwise",
                "pointwise-stride",
                "depthwise-stride-pad",
                "multiplier-pad",
                "pad-add",
                "stride-groups-add",
            ],
        ),
        ("Deconvolution", 1, ["plain", "stride-pad"]),
        ("Deconvolution", 2, [*forms[:-1], "stride-adj", "stride-pad-groups"]),
    ]
    for op, rank, labels in plan:
        for label in labels:
            words = label.split("-")
            groups = size(rng, 2, 3) if {"groups", "depthwise", "multiplier"} & set(words) else 1
            fan_in, fan_out = dims(rng, 2, 2, 3)
            if "depthwise" in words or "multiplier" in words:
                fan_in, fan_out = 1, 1 if "depthwise" in words else 2
            attrs = {
                "kernel": [1] * rank if "pointwise" in words else dims(rng, rank, 2, 3),
                "num_filter": groups * fan_out,
                "num_group": groups,
            }
            attrs.update({key: dims(rng, rank, *options[key]) for key in options if key in words})
            if "adj" in words:
                attrs["adj"] = [size(rng, 1, stride - 1) for stride in attrs["stride"]]
            if label != "plain":
                attrs["no_bias"] = coin(rng)
            shape = batch(rng, rank, groups * fan_in, 5, 8 if op == "Convolution" else 6)
            yield layer(
                rng,
                f"{rank}d-{label}",
                op,
                [shape],
                attrs,
                req="add" if "add" in words else "write",
                atol=1e-4,
            )


def poolings(rng):
    for kind in ("max", "avg"):
        for rank in (1, 2):
            yield layer(
                rng,
                f"{kind}-{rank}d-global",
                "Pooling",
                [batch(rng, rank)],
                {"pool_type": kind, "global_pool": True, "kernel": dims(rng, rank, 1, 3)},
            )
            yield layer(
                rng,
                f"{kind}-{rank}d-overlapping",
                "Pooling",
                [batch(rng, rank)],
                {"pool_type": kind, "kernel": dims(rng, rank, 2, 3)},
            )
        for convention in ("valid", "full"):
            for pad in (0, 1):
                attrs = {
                    "pool_type": kind,
                    "kernel": [3, size(rng, 2 + pad, 3)],
                    "pad": [pad] * 2,
                    "stride": [2, size(rng, 1, 2)],
                    "pooling_convention": convention,
                }
                shape = batch(rng)
                shape[2] = 2 * size(rng, 2, 4)  # the two conventions differ on this axis
                disputed = (kind, convention) == ("avg", "full")  # MXNet's backends differ backward
                yield layer(
                    rng,
                    f"{kind}-{convention}-pad{pad}",
                    "Pooling",
                    [shape],
                    attrs,
                    req="null" if disputed else "write",
                )
    yield layer(
        rng,
        "avg-without-padding",
        "Pooling",
        [batch(rng)],
        {"pool_type": "avg", "kernel": [3, 3], "pad": [1, 1], "count_include_pad": False},
    )
    yield layer(
        rng,
        "max-ties",
        "Pooling",
        [indices(rng, batch(rng), 2)],
        {"kernel": [2, 2], "stride": [2, 2]},
    )


def normalizations(rng):
    for rank in (0, 1, 2):
        for fix_gamma in (True, False):
            shape = [size(rng, 6, 9), *batch(rng, rank, high=5)[1:]]
            attrs = {
                "fix_gamma": fix_gamma,
                "momentum": number(rng, 0.5, 0.95),
                "eps": pick(rng, [1e-5, 1e-3, 0.1]),
            }
            label = f"{rank + 2}d-{'fixed' if fix_gamma else 'free'}-gamma"
            yield layer(
                rng,
                label,
                "BatchNorm",
                [shape],
                attrs,
                modes="ITTI",
                atol=1e-4,
                read_args=not fix_gamma,
            )
    for label, attrs, more in [
        ("defaults", {}, {"modes": "TI"}),
        ("inference", {"fix_gamma": False}, {"modes": "II", "req": "null"}),
        ("inference-fixed-gamma", {}, {"modes": "I", "req": "null"}),
        ("global-stats", {"fix_gamma": False, "use_global_stats": True}, {"modes": "TT"}),
        ("last-axis", {"fix_gamma": False, "axis": -1}, {"modes": "TI"}),
    ]:
        yield layer(rng, label, "BatchNorm", [batch(rng)], attrs, read_args=False, **more)
    for rank, axis in [(2, -1), (3, -1), (3, 1), (4, 1)]:
        yield layer(
            rng,
            f"{rank}d-axis{axis}",
            "LayerNorm",
            [dims(rng, rank, 4, 6)],
            {"axis": axis, "eps": pick(rng, [1e-5, 1e-2])},
        )
    for rank, attrs in [(1, {}), (2, {}), (3, {"eps": number(rng, 0.01, 0.1)})]:
        yield layer(rng, f"{rank}d", "InstanceNorm", [batch(rng, rank, high=5)], attrs)
    yield layer(rng, "defaults", "L2Normalization", [dims(rng, 2)])
    for mode in ("instance", "channel", "spatial"):
        yield layer(
            rng,
            mode,
            "L2Normalization",
            [batch(rng)],
            {"mode": mode, "eps": number(rng, 0.01, 0.1)},
        )
    yield layer(rng, "defaults", "LRN", [normal(rng, batch(rng, channels=6), 20)], {"nsize": 5})
    for nsize in (3, 5):
        yield layer(
            rng,
            f"size{nsize}",
            "LRN",
            [batch(rng, channels=size(rng, 5, 7))],
            {
                "nsize": nsize,
                "alpha": number(rng, 0.1, 1),
                "beta": number(rng, 0.5, 1),
                "knorm": number(rng, 1, 3),
            },
        )


def activations(rng):
    yield layer(rng, "defaults", "LeakyReLU", [batch(rng)])
    for kind in ("leaky", "elu", "selu", "gelu"):
        yield layer(
            rng,
            kind,
            "LeakyReLU",
            [batch(rng, size(rng, 0, 2))],
            {"act_type": kind, "slope": number(rng, 0.05, 0.9)},
            req="null" if kind == "selu" else "write",  # MXNet's gradient is wrong below zero.
        )
    for rank in (0, 1, 2):
        yield layer(
            rng, f"prelu-{rank + 2}d", "LeakyReLU", [batch(rng, rank)], {"act_type": "prelu"}
        )
    for mode, rank in [("instance", 0), ("instance", 2), ("channel", 1), ("channel", 2)]:
        # MXNet's gradient is wrong in instance mode beyond two axes.
        yield layer(
            rng,
            f"{mode}-{rank + 2}d",
            "SoftmaxActivation",
            [batch(rng, rank)],
            {"mode": mode},
            req="null" if (mode, rank) == ("instance", 2) else "write",
        )
    yield layer(rng, "inference", "Dropout", [batch(rng)], {"p": number(rng, 0.1, 0.9)}, modes="I")
    yield layer(rng, "never", "Dropout", [batch(rng)], {"p": 0})


def rearrangements(rng):
    for scale in (2, 3):
        yield layer(
            rng,
            f"x{scale}",
            "UpSampling",
            [batch(rng, low=2, high=4)],
            {"scale": scale, "sample_type": "nearest"},
        )
    n, c, h, w = batch(rng, low=2, high=3)
    yield layer(
        rng,
        "two-inputs",
        "UpSampling",
        [[n, c, 2 * h, 2 * w], [n, size(rng), h, w]],
        {"scale": 2, "sample_type": "nearest"},
    )
    big = [n, c, h + size(rng), w + size(rng)]
    for label, attrs in [
        ("corner", {}),
        ("centre", {"center_crop": True}),
        ("offset", {"offset": dims(rng, 2, 1, 2)}),
    ]:
        yield layer(rng, "like-" + label, "Crop", [big, [n, c, h, w]], attrs, fixed=["x1"])
    yield layer(rng, "size", "Crop", [big], {"h_w": [h, w], "offset": dims(rng, 2, 0, 2)})
    for mode in ("constant", "edge", "reflect"):
        for rank in (2, 3):
            attrs = {"mode": mode, "pad_width": [0] * 4 + dims(rng, 2 * rank, 0, 2)}
            if mode == "constant":
                attrs["constant_value"] = number(rng, -2, 2)
            yield layer(rng, f"{mode}-{rank}d", "Pad", [batch(rng, rank, low=3, high=4)], attrs)
    for rank in (0, 2):
        yield layer(rng, f"{rank + 2}d", "Flatten", [batch(rng, rank)])
    for axis in (1, 0, -1):
        shapes = np.tile(batch(rng, high=4), (size(rng, 2, 4), 1))
        shapes[:, axis] = dims(rng, len(shapes), 1, 3)
        yield layer(rng, f"dim{axis}", "Concat", shapes.tolist(), {"dim": axis})
    for axis, squeeze in [(1, False), (2, True), (-1, False)]:
        shape, parts = batch(rng, high=4), size(rng, 2, 4)
        shape[axis] = parts * (1 if squeeze else 2)
        yield layer(
            rng,
            f"axis{axis}",
            "SliceChannel",
            [shape],
            {"num_outputs": parts, "axis": axis, "squeeze_axis": squeeze},
        )


def conv_bn(rng, name, source, width, **attrs):
    return [
        node(
            name + "c",
            "Convolution",
            source,
            kernel=[3, 3],
            pad=[1, 1],
            num_filter=width,
            no_bias=True,
            **attrs,
        ),
        node(name + "b", "BatchNorm", name + "c", fix_gamma=False),
        node(name, "Activation", name + "b", act_type=pick(rng, ["tanh", "softrelu"])),
    ]


def blocks(rng):
    width = size(rng, 2, 4)
    residual = conv_bn(rng, "a", "data", width) + conv_bn(rng, "b", "a", width, num_group=width)
    residual.append(node("sum", "elemwise_add", "a", "b"))
    pyramid = conv_bn(rng, "a", "data", width) + conv_bn(rng, "b", "a", width, stride=[2, 2])
    pyramid += [
        node("up", "UpSampling", "b", scale=2, sample_type="nearest"),
        node("fit", "Crop", "up", "a"),
        node("all", "Concat", "fit", "a"),
    ]
    same = [
        node(
            "pad",
            "Pad",
            "data",
            mode="constant",
            constant_value=float("-inf"),
            pad_width=[0, 0, 0, 0, 0, 1, 0, 1],
        ),
        node("max", "Pooling", "pad", kernel=[2, 2]),
    ]
    for label, graph in [("residual", residual), ("pyramid", pyramid), ("same-pooling", same)]:
        yield bound(rng, "block-" + label, graph, {"data": batch(rng)}, modes="TI", atol=2e-4)


def modules(rng):
    rate = {"learning_rate": number(rng, 0.02, 0.1), "wd": number(rng, 0.01, 0.1)}
    for label, optimizer, settings in [
        ("fit-sgd", "sgd", rate),
        ("fit-momentum", "sgd", dict(rate, momentum=0.9)),
        ("fit-adam", "adam", rate),
        ("fit-signum", "signum", dict(rate, momentum=0.8)),
        ("fit-conv", "sgd", dict(rate, momentum=0.5)),
        ("fit-regression", "sgd", rate),
        ("fit-frozen", "sgd", rate),
        ("steps", "sgd", rate),
        ("predict-conv", None, None),
    ]:
        step, classes = size(rng, 4, 6), size(rng, 3, 5)
        count = step * size(rng, 2, 3) + (0 if label == "fit-sgd" else size(rng, 1, 3))
        if label.endswith("conv"):
            shape = batch(rng, high=5)[1:]
            graph = conv_bn(rng, "hidden", "data", size(rng))
        else:
            shape = [size(rng, 3, 8)]
            graph = [
                node("fc", "FullyConnected", "data", num_hidden=size(rng, 3, 6)),
                node("hidden", "Activation", "fc", act_type="tanh"),
            ]
        regression = label == "fit-regression"
        graph += [
            node("top", "FullyConnected", "hidden", num_hidden=classes),
            node("out", "LinearRegressionOutput" if regression else "SoftmaxOutput", "top"),
        ]
        drawn = bound(rng, label, graph, {"data": [step, *shape]})
        args = {k: v for k, v in drawn["args"].items() if k not in ("data", "out_label")}
        y = normal(rng, [count, classes]) if regression else indices(rng, [count], classes)
        yield {
            "id": "Module-" + label,
            "kind": label.split("-")[0],
            "graph": graph,
            "args": args,
            "aux": drawn["aux"],
            "x": normal(rng, [count, *shape]),
            "y": y,
            "batch": step,
            "optimizer": optimizer,
            "settings": settings,
            "epochs": size(rng, 2, 3),
            "metric": "mse" if regression else "acc",
            "rtol": 1e-3,
            "atol": 1e-4,
            "frozen": ["fc_weight", "fc_bias"] if label == "fit-frozen" else None,
        }


def cases(rng):
    for group in (
        convolutions,
        poolings,
        normalizations,
        activations,
        rearrangements,
        blocks,
        modules,
    ):
        yield from group(rng)


def train_by_hand(module, data, case):
    module.init_optimizer(optimizer=case["optimizer"], optimizer_params=case["settings"])
    seen = []
    for piece in data:
        module.forward(piece, is_train=True)
        module.backward()
        seen.append(
            [piece.pad, _sym.read(module.get_outputs()[0]), _sym.read(module.get_input_grads()[0])]
        )
        module.update()
    return seen


def run_module(mx, case):
    data = mx.io.NDArrayIter(case["x"], case["y"], case["batch"], label_name="out_label")
    args, aux = _sym.to_nds(mx, case["args"]), _sym.to_nds(mx, case["aux"])
    module = mx.mod.Module(
        _sym.symbol_of(mx, case),
        label_names=["out_label"],
        context=mx.cpu(),
        fixed_param_names=case["frozen"],
    )
    result, by_hand = {}, case["kind"] == "steps"
    if case["kind"] == "fit":
        module.fit(
            data,
            eval_metric=case["metric"],
            optimizer=case["optimizer"],
            optimizer_params=case["settings"],
            arg_params=args,
            aux_params=aux,
            num_epoch=case["epochs"],
            batch_end_callback=lambda _: mx.nd.waitall(),
        )
    else:
        module.bind(
            data.provide_data, data.provide_label, for_training=by_hand, inputs_need_grad=by_hand
        )
        module.set_params(args, aux)
    if by_hand:
        result["steps"] = train_by_hand(module, data, case)
    result["params"] = [_sym.read_all(group) for group in module.get_params()]
    result["predicted"] = _sym.read(module.predict(data))
    if case["kind"] == "predict":
        with tempfile.TemporaryDirectory() as folder:
            module.save_checkpoint(folder + "/net", 1)
            again = mx.mod.Module.load(folder + "/net", 1, label_names=["out_label"])
        again.bind(data.provide_data, data.provide_label, for_training=False)
        x, y = (_sym.to_nd(mx, case[key][:2]) for key in "xy")
        again.forward(mx.io.DataBatch([x], [y]), is_train=False)
        result["smaller_batch"] = _sym.read(again.get_outputs()[0])
    return result


def run(case, peer):
    mx = _sym.library(peer)
    return _sym.execute(mx, case) if case["kind"] == "execute" else run_module(mx, case)
