"""Learns skip-gram word vectors from text files, or from Python's own documentation.

The whole training step is one symbol graph: the loss, its row_sparse gradients, the step counter,
the learning rate and the update of both tables. It is bound once, and run with one call.
Under mpiexec the ranks split each batch, and sum their gradients between two halves of that graph.
"""

import argparse
import json
import re
import sys
import time
import unicodedata
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import trange

import opreg as mx
from opreg import nd, sym

WINDOW, BATCH, HELD_OUT = 2, 4096, 32768
TABLES = ["vectors", "contexts"]
OPTIMIZERS = {  # the update op, its states, its options and its highest rate
    "signum": (sym.signum_update, ["mom"], {"momentum": 0.9}, 0.005),
    "signsgd": (sym.signsgd_update, [], {}, 0.008),
    "adam": (sym.adam_update, ["mean", "var"], {}, 0.004),
}


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path}: byte {error.start} is not {error.encoding} text; save it as UTF-8")
    if "\0" in text or not re.search(r"\w", text):
        sys.exit(f"{path}: " + ("it is not UTF-8 text" if "\0" in text else "it holds no words"))
    return unicodedata.normalize("NFC", text)


def words_in(text: str) -> list[str]:
    """In lower case. Combining marks and joiners belong to their word, though not to re's \\w."""
    text = text.lower()
    marks = "".join(each for each in set(text) if unicodedata.category(each).startswith("M"))
    return re.findall(rf"\w[\w{marks}\N{{ZWNJ}}\N{{ZWJ}}]*", text)


def draw_examples(rng, ids, positions, noise, count):
    """Pairs of words: label 1 if they were seen near each other, 0 if the second is from noise."""
    at = rng.choice(positions, count)
    near = at + rng.integers(1, WINDOW + 1, count) * rng.choice([-1, 1], count)
    label = np.arange(count) % 2 == 0
    other = np.where(label, ids[near % len(ids)], rng.choice(noise, count))
    return {"word": ids[at], "context": other, "label": label.astype("float32")}


def build_model(words: int, size: int):
    """The chance that two words were seen together, with the logistic loss as its gradient."""
    table = {"input_dim": words, "output_dim": size, "sparse_grad": True}
    word = sym.Embedding(sym.var("word", dtype="int64"), sym.var("vectors"), **table)
    context = sym.Embedding(sym.var("context", dtype="int64"), sym.var("contexts"), **table)
    return sym.LogisticRegressionOutput(sym.sum(word * context, axis=1), sym.var("label"))


def build_updates(grads, optimizer: str, steps: int):
    """The schedule and the updates, in one graph with whatever computes the gradients."""
    update, states, options, peak = OPTIMIZERS[optimizer]
    counter = sym.var("step", shape=(1,), dtype="int64")
    rate = sym.learning_rate(
        sym.elemwise_add(counter, sym.ones_like(counter), out=counter),
        base_lr=peak,
        policy="compositeCosine",
        constant_warmup_num_iter=0,
        linear_warmup_num_iter=steps // 10,
        cosine_period=steps + 1 - steps // 10,
        cosine_min_lr=0,
        cosine_max_lr=1,
    )
    updates = []
    for name, grad in zip(TABLES, grads, strict=True):
        table, own = sym.var(name), [sym.var(f"{name}_{state}") for state in states]
        updates.append(update(table, grad, *own, lr=rate, out=table, **options))
    return sym.Group(updates)


def bind_beside(trainer, graph, examples, ctx):
    """A second executor, which reads the same tables."""
    arrays = {name: nd.array(values, ctx, values.dtype) for name, values in examples.items()}
    return graph.bind(ctx, {**trainer.arg_dict, **arrays})


def bind_step(model, shape, args, ctx, kv):
    """The executor that holds the tables, and a function that takes one step on a batch."""
    grads = sym.grad(model, TABLES)
    if kv.num_workers == 1:
        graph = build_updates(grads, args.optimizer, args.steps)
        trainer = graph.simple_bind(ctx, "null", word=(BATCH,), context=(BATCH,))
        return trainer, lambda batch: trainer.forward(**batch)

    inputs = [sym.var(f"{name}_grad", shape=shape, stype="row_sparse") for name in TABLES]
    trainer = build_updates(inputs, args.optimizer, args.steps).simple_bind(ctx, "null")
    sums = [trainer.arg_dict[each.name] for each in inputs]
    kv.init(TABLES, sums)
    own = np.arange(kv.rank, BATCH, kv.num_workers)
    blank = {"word": 0 * own, "context": 0 * own, "label": np.zeros(len(own), "float32")}
    backward = bind_beside(trainer, sym.Group(grads), blank, ctx)

    def step(batch):
        shares = backward.forward(**{name: values[own] for name, values in batch.items()})
        kv.pushpull(TABLES, shares, out=sums)  # Only the rows of this batch travel.
        trainer.forward()

    return trainer, step


def held_out_loss(evaluator, label) -> float:
    chance = evaluator.forward()[0].asnumpy()
    return float(-np.log(np.where(label, chance, 1 - chance).clip(1e-7)).mean())


def show_neighbours(words, vectors) -> None:
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    wanted = [word for word in ("integer", "tuple", "exception", "left") if word in words]
    for word in wanted or words[len(words) // 20 :][:4]:
        nearest = np.argsort(-unit @ unit[words.index(word)])[1:6]
        print(f"  {word}: {', '.join(words[at] for at in nearest)}")


def save_vectors(path: Path, words, vectors) -> None:
    """word2vec's text format. A rename keeps any old file whole until the new one is."""
    rows = (" ".join([word, *map(str, row)]) for word, row in zip(words, vectors, strict=True))
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_text("\n".join([f"{len(words)} {vectors.shape[1]}", *rows, ""]), "utf-8")
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        sys.exit(f"{path}: {error.strerror}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, help="text, in UTF-8 or UTF-16")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="signum")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--size", type=int, default=64, help="the length of a vector")
    parser.add_argument("--output", type=Path, help="save the vectors in word2vec's text format")
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    if min(args.steps, args.size) < 1:
        parser.error("--steps and --size must be at least 1")
    if args.output and (args.output.is_dir() or not args.output.parent.is_dir()):
        sys.exit(f"{args.output}: cannot be written; name a file in a folder that exists")
    return args


def main() -> None:
    kv = mx.kv.create("auto")  # MPI under mpiexec, and otherwise this process alone
    args = parse_arguments()
    text = "\n".join(map(read_text, args.files) if args.files else topics.values())
    tokens = words_in(text)
    words = [word for word, count in Counter(tokens).most_common() if count >= 3]
    if len(words) < 2:
        sys.exit("too little text: at least two words must occur three times each")
    numbers = {word: number for number, word in enumerate(words)}
    ids = np.array([numbers[token] for token in tokens if token in numbers])
    # Every tenth stretch of the text is held out.
    unseen = np.arange(len(ids)) // min(100, len(ids) // 10 or 1) % 10 == 5
    # All ranks draw the same numbers, so they start alike and see the same batches.
    rng, training = np.random.default_rng(0), np.flatnonzero(~unseen)
    # As in word2vec, noise is a long list in which a word's share follows its count ** 0.75.
    weights = np.bincount(ids[training]) ** 0.75
    noise = rng.choice(len(weights), max(len(ids), 1 << 20), p=weights / weights.sum())
    held_out = draw_examples(rng, ids, np.flatnonzero(unseen), noise, HELD_OUT)

    ctx = mx.gpu(kv.local_rank % max(1, mx.num_gpus())) if args.gpu else mx.cpu()
    shape = len(words), args.size
    model = build_model(*shape)
    trainer, step = bind_step(model, shape, args, ctx, kv)
    vectors = trainer.arg_dict["vectors"]
    vectors[:] = rng.normal(0, 0.1, shape)
    evaluator = bind_beside(trainer, model, held_out, ctx)

    if kv.rank == 0:
        print(f"{len(ids):,} words of text, {len(words):,} distinct; training by {args.optimizer}")
    before, start = held_out_loss(evaluator, held_out["label"]), time.perf_counter()
    # With disable=None, the bar is drawn only on a terminal.
    for _ in trange(args.steps, unit="step", leave=False, disable=kv.rank > 0 or None):
        step(draw_examples(rng, ids, training, noise, BATCH))
    if kv.rank > 0:
        return
    nd.waitall()
    speed = args.steps * BATCH / (time.perf_counter() - start)
    after = held_out_loss(evaluator, held_out["label"])
    print(f"held-out loss: {before:.3f} before, {after:.3f} after; {speed:,.0f} examples a second")
    show_neighbours(words, vectors.asnumpy())
    if args.output:
        save_vectors(args.output, words, vectors.asnumpy())


if __name__ == "__main__":
    try:
        main()
    except mx.OpregError as error:
        sys.exit(str(error))
