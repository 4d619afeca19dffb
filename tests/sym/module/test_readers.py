"""Iterators over files and over other iterators. The recorded cases compare them with MXNet's."""

import os
import signal
import tracemalloc

import numpy as np
import pytest

import opreg as mx


@pytest.fixture
def saved(tmp_path):
    def save(text, name="items"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def rows(batches):
    return [row for batch in batches for row in batch.data[0].asnumpy().tolist()]


@pytest.mark.parametrize(
    "text",
    [
        "1,2\n3,4",
        "\ufeff1,2\r\n3,4\r\n",
        "1,2\r3,4\r",
        '"1", 2 ,\n,,\n\n+3.0,4e0\n',
        "1\t2\n3\t4\n",
        "  1   2\n  3   4\n",
        "sep=;\n1,0;2\n;\n3;4,00\n",
        '"1,0",2\n3,"4,0"\n',
        "Sales 2024\n\nx,y\n(kg),%\n1,2\nx,y\n3,4\n",
        "# 2 columns\n1 2\n\N{FULLWIDTH DIGIT THREE}\N{FULLWIDTH FULL STOP}0 4\n",
    ],
)
def test_csv_as_people_save_it(saved, text):
    assert rows(mx.io.CSVIter(saved(text), (2,), batch_size=1)) == [[1, 2], [3, 4]]


def test_csv_keeps_large_integers(saved):
    batches = mx.io.CSVIter(saved(f"{2**60 + 1}"), (1,), batch_size=1, dtype="int64")
    assert rows(batches) == [[2**60 + 1]]


@pytest.mark.parametrize(
    "bad", ["a,b", "#N/A,2", "1", "1,2,3", "1;2", ",2", '"1,2', "1_0,2", "1,2\0"]
)
def test_a_bad_csv_line_is_named(saved, bad):
    with pytest.raises(mx.OpregError, match="items: line 5: expected 2 numbers"):
        rows(mx.io.CSVIter(saved(f"1,2\n\n3,4\n5,6\n{bad}\n7,8\n"), (2,), batch_size=3))


@pytest.mark.parametrize(
    "bad", ["1 3:1", "1 -1:1", "1 1", "1 1:", "1 1.5:1", "1 1:2:3", "1 1:0,5", "x 1:1", "0,1 1:1"]
)
def test_a_bad_libsvm_line_is_named(saved, bad):
    with pytest.raises(mx.OpregError, match="items: line 3: "):
        mx.io.LibSVMIter(saved(f"1 0:1\n\n{bad}\n0 2:1\n"), (3,), batch_size=3)


def test_libsvm_columns_may_come_in_any_order(saved):
    assert rows(mx.io.LibSVMIter(saved("1 2:5 0:1"), (3,), batch_size=2)) == [[1, 0, 5]] * 2


def test_parts_share_out_the_files_of_a_folder(saved):
    saved("3 0:3\n4 0:4\n", "b")
    saved("?", ".hidden")
    folder = saved("0 0:0\n1 0:1\n2 0:2", "a").parent
    parts = [
        mx.io.LibSVMIter(folder, (1,), num_parts=2, part_index=k, batch_size=1) for k in (0, 1)
    ]
    assert [*map(rows, parts)] == [[[0], [2], [4]], [[1], [3]]]


def test_files_that_cannot_serve(saved, tmp_path):
    for data, labels, message in [
        (tmp_path / "absent", None, "absent: No such file"),
        (saved("\n", "blank"), None, "blank: there are no items"),
        (saved("1\n2\n"), saved("1\n", "labels"), "items: line 2: the other file has ended"),
        (saved("1\n2\n"), saved("1\n2\n3", "more"), "more: line 3: the other file has ended"),
    ]:
        with pytest.raises(mx.OpregError, match=message):
            rows(mx.io.CSVIter(data, (1,), labels, batch_size=1))
    with pytest.raises(mx.OpregError, match="no option 'label_cvs'; did you mean 'label_csv'"):
        mx.io.CSVIter(saved("1"), (1,), batch_size=1, label_cvs="labels")


@pytest.mark.parametrize("first", ["#N/A,2", "x,2", "NA,NA", "$1,$2", "1,234;5", "1.234,5;6"])
def test_a_damaged_first_item_is_not_taken_for_a_header(saved, first):
    rest = "3;4\n" if ";" in first else "3,4\n"
    with pytest.raises(mx.OpregError, match="line 1: expected 2 numbers"):
        mx.io.CSVIter(saved(f"{first}\n{rest}"), (2,), batch_size=1)


def test_each_file_of_a_folder_has_its_own_layout_but_one_order_of_columns(saved):
    folder = saved("x,y\n1,2\n", "a").parent
    (folder / "b").write_text("x\ty\n3\t4\n", "utf-16")
    assert rows(mx.io.CSVIter(folder, (2,), batch_size=2)) == [[1, 2], [3, 4]]
    assert rows(mx.io.CSVIter(folder, (2,), batch_size=1, num_parts=2, part_index=1)) == [[3, 4]]
    saved("y,x\n6,5\n", "c")
    with pytest.raises(mx.OpregError, match="c: its columns are not in the order"):
        rows(mx.io.CSVIter(folder, (2,), batch_size=2))


def test_empty_rows_never_shift_the_labels(saved):
    def pairs(data, labels):
        batches = mx.io.CSVIter(saved(data), (1,), saved(labels, "labels"), batch_size=1)
        return [(float(batch.data[0]), float(batch.label[0])) for batch in batches]

    assert pairs("x\n1\n\n3\n", "1\n\n3\n\n") == pairs("1\n\n3\n", "1\n3") == [(1, 1), (3, 3)]
    with pytest.raises(mx.OpregError, match="empty row before .*items: line 3, .*labels: line 4"):
        pairs("1\n\n3\n4\n", "1\n2\n\n4\n")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and named pipes")
class TestProcesses:
    @staticmethod
    def in_child(check):
        if not (child := os.fork()):
            signal.alarm(20)
            try:
                check()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def test_a_pipe_is_refused(self, tmp_path):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(mx.OpregError, match="save it as a file"):
            mx.io.LibSVMIter(tmp_path / "pipe", (1,), batch_size=1)

    def test_parent_and_child_each_read_the_rest(self, saved):
        batches = mx.io.CSVIter(saved("\n".join(map(str, range(9000)))), (1,), batch_size=1000)
        next(batches)

        def check():
            assert rows(batches) == [[number] for number in range(1000, 9000)]

        self.in_child(check)
        check()

    def test_prefetching_starts_again_in_a_child(self):
        batches = mx.io.PrefetchingIter(mx.io.NDArrayIter(np.arange(4), batch_size=2))

        def check():
            with pytest.raises(mx.OpregError, match=r"call reset\(\)"):
                next(batches)
            batches.reset()
            assert rows(batches) == [0, 1, 2, 3]

        self.in_child(check)


def test_memory_does_not_grow_with_the_file(saved):
    path = saved(f"1 0:1 # {'x' * 5000}\n" * 2000)
    tracemalloc.start()
    count = sum(len(batch.label[0]) for batch in mx.io.LibSVMIter(path, (1,), batch_size=100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 10


def test_predict_gives_every_row_each_time(saved):
    batches = mx.io.PrefetchingIter(mx.io.CSVIter(saved("1\n2\n3\n"), (1,), batch_size=2))
    module = mx.mod.Module(mx.sym.var("data") * 2, label_names=None)
    module.bind(batches.provide_data, for_training=False)
    module.init_params()
    for _ in range(2):
        assert module.predict(batches).asnumpy().tolist() == [[2], [4], [6]]


def test_prefetching_joins_batches_and_passes_errors_on(saved):
    class Counting(mx.io.DataIter):
        provide_data, provide_label, count = (("n", (1,)),), None, 0

        def iter_next(self):
            self.count += 1
            return self.count < 3

        def getdata(self):
            return [mx.nd.array([self.count])]

    both = mx.io.PrefetchingIter([Counting(), mx.io.NDArrayIter(np.array([7, 8, 9]))])
    assert [each.name for each in both.provide_data] == ["n", "data"]
    for expected in ([1, 7], [2, 8]):
        assert both.iter_next()
        assert [array.asscalar() for array in both.getdata()] == expected
    with pytest.raises(mx.OpregError, match="different numbers of items"):
        both.next()
    with pytest.raises(mx.OpregError, match="line 2"):
        rows(mx.io.PrefetchingIter(mx.io.CSVIter(saved("1\nx\n"), (1,), batch_size=1)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("form", ["%.18e", "%r", "%.3f", "%+.9g", " %.0f", "%.15E"])
def test_numbers_are_rounded_as_python_rounds_them(saved, dtype, form):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 5)) * 10.0 ** rng.integers(-9, 9, (400, 5))
    values[-1] = 2**24 + 1, 1 + 2.0**-24, 1e-40, 1e38, -0.0  # ties, and the ends of float32
    cells = [[form % value for value in row] for row in values.tolist()]
    path = saved("\n".join(map(",".join, cells)))
    found = np.array(rows(mx.io.CSVIter(path, (5,), batch_size=50, dtype=dtype)), dtype)
    assert found.tobytes() == np.array([[*map(float, row)] for row in cells], dtype).tobytes()


@pytest.mark.parametrize(
    "bad",
    ["1,2,", "1", "1,2,3", "1,.", "1,-", "1,2e", "1,2e+", "1,2.5.1", "1,0x1", "1,2 3", "1,2:"],
)
def test_a_bad_cell_among_many_plain_ones_is_named(saved, bad):
    text = "10,20\n" * 150 + bad.replace("2,", "2,,4") + "\n" + "30,40\n" * 49
    with pytest.raises(mx.OpregError, match="line 151: expected 2 numbers"):
        mx.io.CSVIter(saved(text), (2,), batch_size=200)


@pytest.mark.parametrize("bad", ["1 1", "1 1: 2", "1 1.0:1", "1 1:2:3 0", "1 1:1,2:1", "1 9:1"])
def test_a_bad_feature_among_many_plain_ones_is_named(saved, bad):
    with pytest.raises(mx.OpregError, match="line 100: "):
        mx.io.LibSVMIter(saved("1 0:1 2:.5\n" * 99 + bad), (3,), batch_size=100)


@pytest.mark.parametrize("query", [False, True])
def test_a_long_libsvm_file_in_parts(saved, query):
    rng = np.random.default_rng(0)
    table = rng.integers(-9, 9, (3000, 20)) / 4 * (rng.random((3000, 20)) < 0.3)
    lines = [
        " ".join(
            [str(at), *[f"qid:{at // 7}"] * query, *(f"{k}:{row[k]}" for k in row.nonzero()[0])]
        )
        for at, row in enumerate(table)
    ]
    path = saved("\n".join(lines))
    batches = list(mx.io.LibSVMIter(path, (20,), num_parts=3, part_index=2, batch_size=250))
    assert rows(batches) == table[2::3].tolist()
    assert np.concatenate([each.label[0] for each in batches]).tolist() == [*range(2, 3000, 3)]
