"""Sample calls of the random ops."""


def samples(rng):
    yield "_random_uniform", [], {"low": -1.0, "high": 2.0, "shape": (3, 4)}
    yield "_random_uniform", [], {"shape": (5,), "dtype": "float16"}
    yield "_random_normal", [], {"loc": 1.0, "scale": 0.5, "shape": (3, 4)}
    yield "_random_randint", [], {"low": -3, "high": 9, "shape": (3, 4)}
    yield "_random_exponential", [], {"lam": 2.0, "shape": (3, 4)}
    yield "_random_gamma", [], {"alpha": 2.0, "beta": 0.5, "shape": (3, 4)}
    yield "_random_poisson", [], {"lam": 3.0, "shape": (3, 4)}
    chances = rng.dirichlet([9, 9, 9], 2).astype("float32")
    yield "_shuffle", [chances.T.copy()], {}
    yield "_sample_multinomial", [chances], {"shape": (4,), "get_prob": True}
    yield "_sample_multinomial", [chances[0]], {}
    yield "_multinomial_backward", [chances[0, :2].copy(), rng.integers(0, 3, 2), chances], {}
