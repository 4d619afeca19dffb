"""What is fuzzed: functions that take any bytes and may raise only OpregError, and their seeds."""

import contextlib
import io
import json
import shutil
import struct
import tempfile
from pathlib import Path

import nd
import opreg
import sym
from examples.ratings import read_ratings
from nd.files import formats, params, safetensors
from nd.tables.stored.entries import put_entries
from opreg.core.params import REQUIRED
from opreg.core.parsers import as_text
from sym.graph.summary import summary
from tests.nd.files.making import STORED, call, graph, variable
from tests.nd.kvstore import stored as shards
from tests.nd.tables.keyed import stored as tables
from tests.samples import all_samples


def read_params(data):
    for storage in formats.read_all(params.scan(io.BytesIO(data))):
        if storage and storage.spec.size < 10_000:
            assert storage.to_dense().shape == storage.spec.shape


def params_seeds():
    oldest = struct.pack("<QQQ3I3i2fQ", 0x112, 0, 1, 2, 1, 2, 1, 0, 0, 1.0, 2.0, 0)
    return [oldest, *(path.read_bytes() for path in sorted(STORED.glob("*.params")))]


def read_any_arrays(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_bytes(data)
        nd.load(Path(folder, "input"))


def array_seeds():
    return [path.read_bytes() for path in sorted(STORED.glob("arrays.*"))]


def read_symbol(data):
    """What loads must save, load again to the same text, and go through shape inference."""
    symbol = sym.load_json(data)
    text = symbol.tojson()
    try:
        again = sym.load_json(text).tojson()
    except opreg.OpregError as error:
        raise AssertionError("our own JSON was refused") from error
    assert again == text
    symbol.list_outputs()
    summary(symbol, {})


def symbol_seeds():
    old = {"op": "BatchNorm", "name": "b", "inputs": [[0, 0]], "param": {"eps": 0.1}}
    lacking = call("New", "n", [1, 1, 1]) | {"control_deps": [0], "subgraphs": [{}]}
    documents = [
        graph(variable("x"), old | {"attr": {"beta_lr_mult": "2"}}, lacking, version=800),
        json.loads((STORED / "step.json").read_text()),
    ]
    for name, (inputs, texts) in _one_call_of_each_op().items():
        sources = [variable(f"x{i}", __shape__=str(x.shape)) for i, x in enumerate(inputs)]
        documents.append(graph(*sources, call(name, "y", *range(len(inputs))) | {"attrs": texts}))
    return [json.dumps(document, separators=(",", ":")).encode() for document in documents]


def read_parameters(data):
    """An op's name, then a NAME=VALUE on each line. What parses must print back exactly."""
    name, *lines = data.decode(errors="replace").split("\n")
    op = opreg.get_op(name)
    given = dict(line.partition("=")[::2] for line in lines)
    parsed = op.parse(given)
    printed = {key: as_text(parsed[key]) for key in given}
    try:
        again = op.parse(printed)
    except opreg.OpregError as error:
        raise AssertionError("our own text was refused") from error
    assert {key: as_text(again[key]) for key in given} == printed
    assert op.visible_count(parsed) <= len(op.outputs_for(parsed))
    op.inputs_for(parsed)


def parameter_seeds():
    seeds = []
    for name, (_, texts) in _one_call_of_each_op().items():
        declared = opreg.get_op(name).params
        defaults = {p.name: "2" if p.default is REQUIRED else as_text(p.default) for p in declared}
        lines = [f"{key}={text}" for key, text in (defaults | texts).items()]
        seeds.append("\n".join([name, *lines]).encode())
    return seeds


def read_rating_file(data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_bytes(data)
        assert read_ratings(Path(folder, "input")).shape[1] == 2


def rating_seeds():
    return [b"1\t2\t5\t88\n3\t2\t1\t89\n", b"1::2::5::88\n", b'userId,movieId\r\n1,"a,b"\r\n']


def _one_call_of_each_op():
    return {
        name: (inputs, {key: as_text(value) for key, value in given.items()})
        for name, inputs, given in all_samples()
    }


def _text_reader(iterator):
    def read(data):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "input").write_bytes(data)
            for batch in iterator(folder, (3,), batch_size=2):
                assert batch.data[0].asnumpy().shape == (2, 3)

    return read


def _replacing_a_file(kind, use):
    """Takes a byte that picks one file of a stored folder, and then the content of that file."""
    stored = STORED / kind
    files = sorted(path for path in stored.rglob("*.*") if path.is_file())

    def read(data):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(stored, folder, dirs_exist_ok=True)
            picked = files[sum(data[:1]) % len(files)]
            Path(folder, picked.relative_to(stored)).write_bytes(data[1:])
            use(folder)

    return read, lambda: [bytes([at]) + path.read_bytes() for at, path in enumerate(files)]


def _stored(name):
    return lambda: [(STORED / name).read_bytes()]


def _optimizer_reader(kind, shapes):
    """What loads must go through a step, and then save and load again."""

    def read(data):
        params = [(name, nd.ones(shape)) for name, shape in zip("ab", shapes, strict=True)]
        optimizer = kind(params)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "input")).write_bytes(data)
            optimizer.load(path)
            for _, param in params:
                param.grad = nd.ones(param.shape)
            optimizer.step()
            try:
                optimizer.save(path)
                optimizer.load(path)
            except opreg.OpregError as error:
                raise AssertionError("our own file was refused") from error

    return read


def read_updater_states(data):
    updater = opreg.optimizer.get_updater(opreg.optimizer.Adam())
    updater.set_states(data)
    updater("w", nd.ones((1, 2)), nd.ones((1, 2)))
    updater.get_states(dump_optimizer=True)


def read_table_entries(data):
    """The arrays of a keyed layer's state_dict, without importing PyTorch."""
    table, optimizer = tables.make()
    arrays = safetensors.table_in(io.BytesIO(data))
    entries = {name: arrays.read(name) for name in ("ids", "last_used", "new_rows")}
    put_entries(table._table, arrays.read("weight"), entries)
    _train(table, optimizer)


def _train(table, optimizer):
    with contextlib.closing(table):
        assert tables.train(table, optimizer, tables.BATCHES[3:])([1, 3]).shape[0] == 2


def _loading_into(make):
    def use(folder):
        table, optimizer = make()
        table.load(folder)
        _train(table, optimizer)

    return use


def _load_shards(folder):
    with tempfile.TemporaryDirectory() as working:
        parts = shards.keyed_parts(opreg.kv.create(), working)
        with contextlib.closing(parts["files"].shard):
            opreg.kv.load_checkpoint(folder, parts)
            shards.keyed_steps(parts, shards.BATCHES[2:])


TARGETS = {
    "table": _replacing_a_file("table_checkpoint", _loading_into(tables.make)),
    "table_int8": _replacing_a_file(
        "table_checkpoint_int8", _loading_into(tables.make_in_eight_bits)
    ),
    "table_files": _replacing_a_file("table_files", lambda path: _train(*tables.make(path=path))),
    "sharded": _replacing_a_file("sharded_keyed", _load_shards),
    "table_entries": (read_table_entries, _stored("table_state_dict.safetensors")),
    "optimizer": (_optimizer_reader(nd.optim.AdamW, [3, 3]), _stored("optimizer.safetensors")),
    "optimizer_int8": (
        _optimizer_reader(nd.optim.Adam, [77, (5, 45)]),
        _stored("optimizer-int8.safetensors"),
    ),
    "updater": (read_updater_states, _stored("updater.states")),
    "csv": (_text_reader(opreg.io.CSVIter), lambda: [b'1,2.5,-3\n"4",5e1,6,\n7,8,9\n']),
    "libsvm": (_text_reader(opreg.io.LibSVMIter), lambda: [b"1 0:1 2:.5\n0:2 qid:1 1:3 # a\n-1\n"]),
    "params": (read_params, params_seeds),
    "arrays": (read_any_arrays, array_seeds),
    "symbol": (read_symbol, symbol_seeds),
    "ratings": (read_rating_file, rating_seeds),
    "parameters": (read_parameters, parameter_seeds),
}
