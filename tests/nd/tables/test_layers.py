"""The layers' outputs and gradients, against PyTorch's."""

import copy
import inspect
import itertools

import pytest
import torch

import opreg
from opreg import torch_nn
from tests.nd.tables.pairs import distance, layer_pair, matrix

IDS = torch.tensor([4, 29, 4, 0, 7, 4, 2, 7, 11, 29, 3, 3])
OFFSETS = torch.tensor([0, 0, 3, 4, 4, 9, 12])
TOLERANCES = {torch.float64: 1e-14, torch.float32: 1e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def assert_alike(layers, *inputs, wanted=()):
    results = []
    for layer in layers:
        out = layer(*inputs)
        head = matrix(2, *out.shape, dtype=out.dtype)
        results.append(
            [out, *torch.autograd.grad(out, [layer.weight, *wanted], head), layer.weight]
        )
    assert type(results[0][0]) is torch.Tensor
    for found, expected in zip(*results, strict=True):
        assert (found.dtype, found.is_sparse) == (expected.dtype, expected.is_sparse)
        assert distance(found, expected) <= TOLERANCES[expected.dtype]
        if expected.is_sparse:
            assert torch.equal(found.coalesce().indices(), expected.coalesce().indices())


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_they_are_pytorchs_classes(kind):
    ours, theirs = getattr(torch_nn, kind), getattr(torch.nn, kind)
    expected = [(p.name, p.default) for p in inspect.signature(theirs).parameters.values()]
    found = [(p.name, p.default) for p in inspect.signature(ours).parameters.values()]
    assert issubclass(ours, theirs)
    assert found[: len(expected)] == expected
    layers = [torch.manual_seed(0) and each(9, 3, padding_idx=-2) for each in (ours, theirs)]
    assert isinstance(layers[0].weight, torch.nn.Parameter)
    for view in (repr, lambda layer: repr(layer.weight), lambda layer: repr(layer.state_dict())):
        assert view(layers[0]) == view(layers[1])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sparse": True},
        {"padding_idx": 4},
        {"padding_idx": -1, "sparse": True},
        {"max_norm": 1.5, "norm_type": 1.0},
        {"scale_grad_by_freq": True, "padding_idx": 7},
    ],
    ids=str,
)
def test_embedding(options, dtype):
    single = (
        IDS[:1] if options.get("sparse") else IDS[0]
    )  # PyTorch fails on a padded sparse scalar.
    for ids in (IDS, IDS.view(2, 3, 2).int(), IDS.view(3, 4).T, single, IDS[:0]):
        assert_alike(layer_pair(dtype=dtype, **options), ids)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_bags(mode, dtype):
    extras = [{}, {"max_norm": 1.0}]
    extras += [] if mode == "max" else [{"sparse": True}, {"scale_grad_by_freq": True}]
    for extra, padding, last in itertools.product(extras, (None, 4, 5), (False, True)):
        options = {"mode": mode, "padding_idx": padding, "include_last_offset": last, **extra}
        for inputs in ((IDS, OFFSETS), (IDS.int(), OFFSETS.int()), (IDS.view(4, 3),)):
            assert_alike(layer_pair("EmbeddingBag", dtype=dtype, **options), *inputs)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"padding_idx": 4}], ids=str)
def test_per_sample_weights(options, learned):
    for ids, offsets in ((IDS, OFFSETS), (IDS.view(4, 3), None)):
        factors = matrix(3, *ids.shape).requires_grad_(learned)
        layers = layer_pair("EmbeddingBag", mode="sum", **options)
        assert_alike(layers, ids, offsets, factors, wanted=[factors] * learned)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_bag():
    assert_alike(list(map(torch.jit.script, layer_pair("EmbeddingBag"))), IDS, OFFSETS)


def test_bags_that_are_all_empty_or_nested():
    assert_alike(layer_pair("EmbeddingBag"), IDS[:0], OFFSETS[:2])
    nested = torch.nested.nested_tensor([IDS[:5], IDS[5:]], layout=torch.jagged)
    assert_alike(layer_pair("EmbeddingBag"), nested)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_second_derivatives(kind):
    ours, plain = layer_pair(kind)[0], layer_pair()[1]
    found = []
    for layer in (ours, plain):
        out = layer(IDS.view(4, 3))
        out = out.mean(1) if out.dim() == 3 else out
        (first,) = torch.autograd.grad(out.sin().sum(), layer.weight, create_graph=True)
        found += torch.autograd.grad(first.square().sum(), layer.weight)
    assert distance(*found) < 1e-14


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("bad", [30, -1, 2**40])
def test_an_id_out_of_range_changes_nothing(kind, bad):
    layer, untouched = layer_pair(kind, max_norm=0.5)
    with pytest.raises(IndexError, match=rf"{kind}: id {bad} is outside \[0, 30\)"):
        layer(torch.tensor([[1, bad]]))
    assert torch.equal(layer.weight, untouched.weight)


def test_other_mistakes_are_reported():
    bag, untouched = layer_pair("EmbeddingBag", max_norm=0.5)
    for offsets in ([1, 2], [0, 5, 3], [0, 13]):
        with pytest.raises(opreg.OpregError, match="offset"):
            bag(IDS, torch.tensor(offsets))
    assert torch.equal(bag.weight, untouched.weight)
    with pytest.raises(ValueError, match="offsets has to be"):
        bag(IDS)
    with pytest.raises(NotImplementedError, match="only supported for mode='sum'"):
        bag(IDS, OFFSETS, matrix(0, 12))
    with pytest.raises(RuntimeError, match="scalar type"):
        layer_pair()[0](IDS.float())


def test_what_backward_was_given_may_be_reused():
    layers = layer_pair("EmbeddingBag", mode="sum")
    for layer in layers:
        ids, offsets, factors, head = IDS.clone(), OFFSETS.clone(), matrix(3, 12), matrix(4, 7, 5)
        layer(ids, offsets).backward(head)
        layer(ids, offsets, factors).backward(head)
        for each in (ids, offsets, factors, head):
            each.zero_()
    assert distance(*(layer.weight.grad for layer in layers)) < 1e-14


GRADIENT_USES = {
    "norm": lambda g: g.norm(),
    "norm of rows": lambda g: g.norm(2, 1),
    "norm, kept": lambda g: torch.linalg.vector_norm(g, keepdim=True),
    "least": lambda g: torch.linalg.vector_norm(g, -torch.inf) + 1,
    "nuclear": lambda g: torch.norm(g, "nuc"),
    "data": lambda g: g.data.mul_(3),
    "times infinity": lambda g: g.mul_(torch.inf).isnan().double(),
    "by columns": lambda g: g.mul_(matrix(0, 5)),
    "divided": lambda g: g.div_(4),
    "clamped": lambda g: g.clamp_(-0.1, 0.2),
    "raised": lambda g: g.clamp_(min=0.1),
    "noise": lambda g: g.add_(matrix(0, 30, 5)),
    "doubled": lambda g: g.add_(g),
    "sum": lambda g: (g.mul_(2) + g).mul_(5),
    "row": lambda g: g[4].zero_() + 1,
    "numpy": lambda g: torch.tensor(g.numpy()),
    "list": lambda g: torch.tensor(g.tolist()),
    "copy": lambda g: copy.deepcopy(g),
}


@pytest.mark.parametrize("use", GRADIENT_USES.values(), ids=list(GRADIENT_USES))
def test_the_gradient_acts_as_a_tensor(use):
    results = []
    for layer in layer_pair():
        layer(IDS).square().sum().backward()
        result = use(layer.weight.grad).clone()
        layer(IDS[:3]).sum().backward()
        results.append([result, layer.weight.grad.nan_to_num(1, 2, 3)])
    for found, expected in zip(*results, strict=True):
        assert distance(found, expected) < 1e-14
