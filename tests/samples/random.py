"""Sample calls of the random ops."""


def samples(rng):
    yield "_random_uniform", [], {"low": -1.0, "high": 2.0, "shape": (3, 4)}
    yield "_random_uniform", [], {"shape": (5,), "dtype": "float16"}
    yield "_random_normal", [], {"loc": 1.0, "scale": 0.5, "shape": (3, 4)}
    yield "_random_randint", [], {"low": -3, "high": 9, "shape": (3, 4)}
