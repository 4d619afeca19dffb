"""Trains a factorization machine on sparse features, with autograd and lazy Adam.

Each example names a user and an item, and its label says whether the user liked the item. That
depends on how their hidden tastes agree, which no linear model can see.
"""

import argparse

import numpy as np
import scipy.sparse

from opreg import autograd, nd

USERS, ITEMS, RANK, BATCH = 300, 200, 4, 256


def make_examples(count: int) -> tuple[nd.NDArray, nd.NDArray]:
    """A csr matrix with two ones in each row, and a column of labels."""
    rng = np.random.default_rng(0)
    tastes = rng.normal(size=(USERS + ITEMS, 2))
    pairs = rng.integers([0, USERS], [USERS, USERS + ITEMS], (count, 2))
    liked = tastes[pairs].prod(axis=1).sum(axis=1, keepdims=True) > 0
    parts = np.ones(2 * count, "float32"), pairs.ravel(), np.arange(0, 2 * count + 1, 2)
    return nd.array(scipy.sparse.csr_array(parts, shape=(count, USERS + ITEMS))), nd.array(liked)


def score(features: nd.NDArray, linear: nd.NDArray, factors: nd.NDArray) -> nd.NDArray:
    """A linear term, plus the dot products of the factors of every pair of features."""
    pairs = nd.square(nd.dot(features, factors)) - nd.dot(nd.square(features), nd.square(factors))
    return nd.dot(features, linear) + 0.5 * pairs.sum(axis=1, keepdims=True)


def log_loss(scores: nd.NDArray, labels: nd.NDArray) -> nd.NDArray:
    return (nd.Activation(scores, act_type="softrelu") - labels * scores).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs

    features, labels = make_examples(24_000)
    split = 80 * BATCH
    nd.random.seed(0)
    weights = [nd.zeros((USERS + ITEMS, 1)), nd.random.normal(0, 0.1, (USERS + ITEMS, RANK))]
    states = [(nd.zeros_like(weight), nd.zeros_like(weight)) for weight in weights]
    for weight in weights:
        weight.attach_grad(stype="row_sparse")  # So an update visits only the batch's rows.

    for epoch in range(1, epochs + 1):
        for start in range(0, split, BATCH):
            batch = slice(start, start + BATCH)
            with autograd.record():
                loss = log_loss(score(features[batch], *weights), labels[batch])
            loss.backward()
            for weight, (mean, var) in zip(weights, states, strict=True):
                nd.adam_update(weight, weight.grad, mean, var, lr=0.01, out=weight)
        scores = score(features[split:], *weights)
        loss, accuracy = log_loss(scores, labels[split:]), ((scores > 0) == labels[split:]).mean()
        print(f"epoch {epoch}: held-out loss {float(loss):.3f}, accuracy {float(accuracy):.3f}")


if __name__ == "__main__":
    main()
