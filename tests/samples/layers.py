"""Sample calls of the convolutions, poolings, normalizations and resizings."""

import numpy as np


def samples(rng):
    def values(*shape):
        """All different, and far enough apart that a small step leaves each maximum in place."""
        size = int(np.prod(shape))
        return ((rng.permutation(size) + 0.25) * 4 / size - 2).astype("float32").reshape(shape)

    def positive(*shape):
        return rng.uniform(0.5, 1.5, shape).astype("float32")

    image, vectors = values(2, 4, 3, 4), [positive(4) for _ in range(4)]

    window = {"kernel": (2, 3), "stride": (1, 2), "pad": (1, 1)}
    dense = {**window, "num_filter": 2}
    yield "Convolution", [image, values(2, 4, 2, 3), values(2)], dense
    depthwise = {**window, "num_filter": 4, "num_group": 4}
    yield "Convolution", [image, values(4, 1, 2, 3), values(4)], depthwise
    last = {"kernel": 2, "dilate": 2, "num_filter": 3, "layout": "NWC", "no_bias": True}
    yield "Convolution", [values(2, 5, 2), values(3, 2, 2)], last
    yield "Deconvolution", [image, values(4, 1, 2, 3)], {**dense, "num_group": 2, "adj": (0, 1)}
    operands = [values(2, 2, 2, 2), image, values(2, 4, 2, 3)]
    for of in ("data", "weight"):
        yield "_backward_convolution", operands, {"of": of}

    for name in ("Pooling", "Pooling_v1"):
        for kind in ("max", "avg"):
            yield name, [image], {**window, "pool_type": kind}
            yield f"_backward_{name}", [values(2, 4, 4, 2), image], {**window, "pool_type": kind}
    yield "Pooling", [positive(2, 2, 5)], {"kernel": 2, "pool_type": "lp", "p_value": 2}
    yield "Pooling", [image], {"global_pool": True, "pool_type": "avg"}

    yield "BatchNorm", [image, *vectors], {"fix_gamma": False}
    yield "BatchNorm", [values(5, 4), *vectors], {"use_global_stats": True}
    yield "BatchNorm_v1", [image, *vectors], {}
    yield "_contrib_SyncBatchNorm", [image, *vectors], {"key": "first"}
    either_side = [np.sign(image) * (2 + np.abs(image) / 4), vectors[0], vectors[1] / 8]
    yield "_contrib_BatchNormWithReLU", [*either_side, *vectors[2:]], {"fix_gamma": False}
    yield "_backward_normalization", [values(2, 4, 3, 4), image, *vectors[:3]], {"over": (0, 2)}
    yield "LayerNorm", [image, *vectors[:2]], {}
    yield "InstanceNorm", [image, *vectors[:2]], {}
    yield "GroupNorm", [image, positive(2), positive(2)], {"num_groups": 2}
    for mode in ("instance", "channel", "spatial"):
        yield "L2Normalization", [image], {"mode": mode}
    yield "LRN", [image], {"nsize": 3, "alpha": 0.5}
    yield "_backward_LRN", [values(2, 4, 3, 4), image], {"nsize": 3, "alpha": 0.5}
    yield "Dropout", [image], {"p": 0.3, "axes": (2,)}

    for mode in ("constant", "edge", "reflect"):
        border = {"mode": mode, "pad_width": (0, 0, 0, 0, 1, 2, 0, 1)}
        yield "Pad", [image], border
        yield "_backward_Pad", [values(1, 2, 6, 4)], border
    yield "Crop", [image], {"h_w": (2, 2), "offset": (1, 0)}
    yield "Crop", [image, values(1, 1, 2, 2)], {"center_crop": True}
    yield "_backward_Crop", [values(2, 4, 2, 2), image], {"offset": (1, 1)}

    small, nearest = values(1, 2, 2, 2), {"scale": 2, "sample_type": "nearest"}
    yield "UpSampling", [small, values(1, 1, 1, 1)], nearest
    yield "UpSampling", [small, values(1, 2, 4, 4)], {**nearest, "multi_input_mode": "sum"}
    bilinear = {"scale": 2, "sample_type": "bilinear", "num_filter": 2}
    yield "UpSampling", [small, values(2, 1, 4, 4)], bilinear
    yield "_backward_UpSampling", [values(1, 2, 4, 4), small], {}
    yield "_contrib_BilinearResize2D", [small], {"height": 3, "width": 5}
    yield "_contrib_BilinearResize2D", [image, small], {"mode": "like", "align_corners": False}
    yield "_contrib_AdaptiveAvgPooling2D", [image], {"output_size": (2, 3)}
    yield "_backward_resize", [values(1, 2, 3, 5), small], {"method": "corners"}
