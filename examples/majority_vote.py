"""The toy problems of signSGD (Bernstein et al., 2018) and of its majority vote (2019).

Both minimise half the squared norm, whose gradient is the point itself. Alone, this process casts
the votes of 27 voters. Under mpiexec each rank is one voter, and the signs really travel.
The plot needs opreg's `plot` extra.
"""

import argparse
import sys

import numpy as np
from matplotlib.figure import Figure

import opreg as mx
from opreg import nd

TARGET = 5


def descend(start, make_optimizer, gradient, steps):
    """The loss before each step, as the mean over the rows of start, which are separate runs."""
    point, losses = nd.array(start, dtype="float32"), []
    optimizer = make_optimizer([point])
    for _ in range(steps):
        values = point.asnumpy()
        losses.append(np.square(values).sum(axis=1).mean() / 2)
        point.grad = nd.array(gradient(values), dtype="float32")
        optimizer.step()
    return np.array(losses)


def one_noisy_component(make_optimizer):
    """400 runs in 100 dimensions. The noise forces a small rate on SGD, but not on signSGD."""
    rng = np.random.default_rng(0)

    def gradient(values):
        noise = np.zeros_like(values)
        noise[:, 0] = rng.normal(0, 100, len(values))
        return values + noise

    return descend(rng.standard_normal((400, 100)), make_optimizer, gradient, 1800)


def vote_with_liars(kv, voters: int, liars: int):
    """1,000 dimensions, and standard normal noise for each voter. A liar negates its signs."""
    rng = np.random.default_rng(kv.rank)
    own = np.arange(kv.rank, voters, kv.num_workers)
    honesty = np.where(own < liars, -1, 1)[:, None]

    def gradient(values):
        noisy = values + rng.standard_normal((len(own), values.size))
        return (honesty * np.sign(noisy)).sum(axis=0, keepdims=True)

    def make_optimizer(params):
        return mx.kv.DataParallel(nd.optim.SignSGD(params, lr=0.01), kv, by="vote")

    return descend(rng.standard_normal((1, 1000)), make_optimizer, gradient, 300)


def plot(path, panels) -> None:
    figure = Figure((10, 4), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for label, losses in curves.items():
            axes.plot(losses, label=label)
        axes.set(title=title, xlabel="step", ylabel="loss", yscale="log")
        axes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")


def main() -> None:
    kv = mx.kv.create("auto")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", default="majority_vote.png", help="the picture to write")
    args = parser.parse_args()

    voters = 27 if kv.num_workers == 1 else kv.num_workers
    counts = sorted({0, voters // 3, (voters - 1) // 2, voters // 2 + 1, voters - voters // 3})
    votes = {f"{liars} of {voters} lie": vote_with_liars(kv, voters, liars) for liars in counts}
    if kv.rank > 0:
        return
    races = {
        "signSGD": one_noisy_component(lambda params: nd.optim.SignSGD(params, lr=0.01)),
        "SGD": one_noisy_component(lambda params: nd.optim.SGD(params, lr=0.001)),
    }
    for name, losses in races.items():
        print(f"{name} reaches a mean loss of {TARGET} at step {np.argmax(losses <= TARGET)}")
    for name, losses in votes.items():
        print(f"{name}: the loss goes from {losses[0]:.1f} to {losses[-1]:.1f}")
    plot(args.plot, {"Noise on one component": races, "Majority vote with liars": votes})


if __name__ == "__main__":
    try:
        main()
    except mx.OpregError as error:
        sys.exit(str(error))
