"""What MXNet's programs train with: metrics, readers of files, Module and CustomOp."""

import tempfile
from pathlib import Path

import numpy as np

from . import _nd
from ._nd import holey, integer, uniform, whole

PEER = "legacy"

OF_CLASSES = {
    2: [("f1", {}), ("f1", {"average": "micro"}), ("mcc", {}), ("mcc", {"average": "micro"})],
    5: [
        *((name, {}) for name in ("acc", "ce", "nll_loss", "pcc")),
        ("top_k_accuracy", {"top_k": 3}),
        ("perplexity", {"ignore_label": None}),
        ("perplexity", {"ignore_label": 1}),
    ],
}
OF_NUMBERS = [(name, {}) for name in ("mae", "mse", "rmse", "pearsonr", "loss")]


def metrics(rng):
    for classes, choices in OF_CLASSES.items():
        for name, options in choices:
            labels = whole(rng, (3, 12), 0, classes - 1)
            preds = rng.dirichlet(np.ones(classes), (3, 12)).astype("float32")
            yield name, {"name": name, "options": options, "labels": labels, "preds": preds}
    for name, options in OF_NUMBERS:
        labels, preds = uniform(rng, (2, 3, 12, 2))
        yield name, {"name": name, "options": options, "labels": labels, "preds": labels + preds}
    micro = {"name": "pearsonr", "options": {"average": "micro"}, "whole": True}
    yield "pearsonr", {**micro, "labels": labels + 500, "preds": labels + preds}


def run_metric(mx, case):
    """A case is marked "whole" if MXNet cannot reset its metric in part."""
    metric, seen = mx.metric.create(case["name"], **case["options"]), []
    for number, (label, pred) in enumerate(zip(case["labels"], case["preds"])):
        metric.update([mx.nd.array(label)], [mx.nd.array(pred)])
        pairs = [metric.get()] + ([] if case.get("whole") else [metric.get_global()])
        seen.append([[name, float(value)] for name, value in pairs])
        if number == 0 and not case.get("whole"):
            metric.reset_local()
    return seen


def libsvm(labels, rows):
    features = ("".join(f" {at}:{row[at]:.3g}" for at in np.flatnonzero(row)) for row in rows)
    return "".join(f"{label:g}{text}\n" for label, text in zip(labels, features))


def csv(rows):
    return "".join(",".join(f"{value:.3g}" for value in row) + "\n" for row in rows)


def readers(rng):
    count = integer(rng, 7, 11)
    x, y, labels = holey(rng, (count, 6)), holey(rng, (count, 2)), whole(rng, count, -1, 1)
    sparse = {"data_libsvm": libsvm(labels, x)}
    annotated = "1:0.5 qid:3 0:2 # a remark\r\n\r\n+1 2:1e-3\t4:-.5 \r\n-1\r\n2.5 5:1"
    integers = {"data_csv": csv(whole(rng, (count, 6), -99, 99))}
    for name, files, options in (
        ("LibSVMIter", sparse, {}),
        ("LibSVMIter", {"data_libsvm": annotated}, {"data_name": "x", "label_name": "y"}),
        ("LibSVMIter", {**sparse, "label_libsvm": libsvm(labels, y)}, {"label_shape": [2]}),
        ("CSVIter", {"data_csv": csv(x)}, {"data_shape": [2, 3]}),
        ("CSVIter", {"data_csv": csv(x), "label_csv": csv(y)}, {"label_shape": [2]}),
        ("CSVIter", {"data_csv": csv(x), "label_csv": csv(labels[:, None])}, {}),
        ("CSVIter", integers, {"dtype": "int64", "round_batch": False}),
    ):
        options = {"data_shape": [6], "batch_size": 3, **options}
        yield name, {"name": name, "files": files, "options": options, "wrap": "it"}
    for wrap in (
        "mx.io.PrefetchingIter(it, [{'data': 'x'}], [{'softmax_label': 'y'}])",
        "mx.io.ResizeIter(it, 5, reset_internal=False)",
    ):
        options = {"data_shape": [6], "batch_size": 4}
        yield "wrapped", {"name": "LibSVMIter", "files": sparse, "options": options, "wrap": wrap}


def run_reader(mx, case):
    """Without round_batch, MXNet's padding holds whatever was there before."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {key: str(Path(folder, key)) for key in case["files"]}
        for key, text in case["files"].items():
            Path(paths[key]).write_bytes(text.encode())
        reader = getattr(mx.io, case["name"])(**paths, **case["options"])
        reader = _nd.evaluate(mx, case["wrap"], {"it": reader})
        described = reader.provide_data + reader.provide_label
        seen = [[each.name, list(each.shape), np.dtype(each.dtype).name] for each in described]
        for _ in range(3):
            for batch in reader:
                real = len(batch.index) - batch.pad * (not case["options"].get("round_batch", 1))
                arrays = [[a.stype, a.asnumpy()[:real]] for a in batch.data + batch.label]
                seen.append([arrays, batch.pad, batch.index[:real].tolist()])
            reader.reset()
        del reader  # MXNet's threads must end before the files do.
    return seen


def register_scaled_error(mx):
    """A loss with a parameter, a state, and something kept from forward to backward."""

    class ScaledError(mx.operator.CustomOp):
        def __init__(self, scale):
            self.scale = scale

        def forward(self, is_train, req, in_data, out_data, aux):
            self.error = in_data[0] - in_data[1].reshape((-1, 1))
            aux[0][:] += int(is_train)
            self.assign(out_data[0], req[0], in_data[0])

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], self.error * self.scale / aux[0])

    @mx.operator.register("scaled_error")
    class ScaledErrorProp(mx.operator.CustomOpProp):
        def __init__(self, scale):
            super().__init__(need_top_grad=False)
            self.scale = float(scale)

        def list_arguments(self):
            return ["data", "label"]

        def list_auxiliary_states(self):
            return ["steps_beta"]

        def infer_shape(self, in_shape):
            return [in_shape[0], in_shape[0][:1]], [in_shape[0]], [[1]]

        def infer_type(self, in_type):
            return [in_type[0]] * 2, in_type[:1], in_type[:1]

        def create_operator(self, ctx, in_shapes, in_dtypes):
            return ScaledError(self.scale)


LINEAR = "sym.sparse.dot(x, w)"
PENALTY = "sym.MakeLoss(sym._internal._square_sum(w, axis=0), grad_scale=0.5)"
REGRESSION = f"sym.LinearRegressionOutput({LINEAR}, name='softmax')"
NORMALIZED = f"sym.BatchNorm({LINEAR}, fix_gamma=False, name='norm')"


def modules(rng):
    averaged = "sym.MakeLoss(sym.square({} - 1), normalization='batch')"
    for name, net, options in (
        ("pulled_rows", f"sym.Group([{REGRESSION}, {PENALTY}])", {"store": True}),
        ("own_pulls", f"sym.Group([{REGRESSION}, {PENALTY}])", {"store": True, "by_hand": True}),
        ("shared", REGRESSION, {"shared": True}),
        ("whole_rows", f"sym.Group([{REGRESSION}, {PENALTY}])", {}),
        ("devices", averaged.format(NORMALIZED), {"loads": [1, 1], "stype": "default"}),
        ("devices", REGRESSION, {"loads": [1, 3, 2], "store": True}),
        ("custom", f"sym.Custom({LINEAR}, op_type='scaled_error', scale=2, name='softmax')", {}),
        ("states", averaged.format(f"{LINEAR} + sym.var('h', shape=(6, 1))"), {"states": ["h"]}),
    ):
        data = np.stack([holey(rng, (6, 9)) for _ in range(3)])
        arrays = {"data": data, "labels": uniform(rng, (3, 6)), "w": uniform(rng, (9, 1))}
        yield name, {"net": net, **arrays, **options, "rtol": 2e-4, "atol": 2e-5}


def run_module(mx, case):
    if "Custom" in case["net"]:
        register_scaled_error(mx)
    sym, stype, loads = mx.sym, case.get("stype", "row_sparse"), case.get("loads", [1])
    x, w = sym.var("data", stype="csr"), sym.var("w", shape=(9, 1), stype=stype)
    net = _nd.evaluate(mx, case["net"], {"sym": sym, "x": x, "w": w})
    labels = [name for name in net.list_arguments() if name == "softmax_label"]
    devices = {"context": [mx.cpu(at) for at in range(len(loads))], "work_load_list": loads}
    module = mx.mod.Module(net, label_names=labels, state_names=case.get("states"), **devices)
    module.bind([("data", (6, 9))], [(name, (6,)) for name in labels] or None)
    module.init_params(arg_params={"w": mx.nd.array(case["w"]).tostype(stype)}, allow_missing=True)
    store = mx.kv.create("local") if case.get("store") else "local"
    module.init_optimizer(store, "sgd", {"learning_rate": 0.1, "momentum": 0.5})
    outputs, modules = [], [module] * 3
    if case.get("shared"):
        modules[1] = mx.mod.Module(net)
        modules[1].bind(module.data_shapes, module.label_shapes, shared_module=module)
    for module, data, label in zip(modules, case["data"], case["labels"]):
        given = [mx.nd.array(label)] * len(labels)
        batch = mx.io.DataBatch([mx.nd.array(data).tostype("csr")], given)
        if case.get("by_hand"):
            group = module._exec_group
            at = group.param_names.index("w")
            store.row_sparse_pull("w", group.param_arrays[at], row_ids=[batch.data[0].indices])
            module.forward_backward(batch)
            group.grad_arrays[at][0] *= 0.25
        else:
            module.prepare(batch, lambda batch: {"w": batch.data[0].indices})
            module.forward_backward(batch)
        module.update()
        outputs.append(_nd.observe([module.get_outputs(), module.get_outputs(False)]))
        if case.get("states"):
            module.set_states(module.get_outputs(False))
    module.prepare(None, lambda batch: {"w": mx.nd.arange(9, dtype="int64")})
    params = [{name: a.asnumpy() for name, a in group.items()} for group in module.get_params()]
    return {"outputs": outputs, "params": params}


KINDS = {"metric": (metrics, run_metric), "io": (readers, run_reader), "mod": (modules, run_module)}


def cases(rng):
    drawn = ((kind, *each) for kind, (draw, _) in KINDS.items() for each in draw(rng))
    return _nd.numbered((f"{kind}/{name}", {"kind": kind, **case}) for kind, name, case in drawn)


def run(case, peer):
    return {"seen": KINDS[case["kind"]][1](_nd.library(peer), case)}
