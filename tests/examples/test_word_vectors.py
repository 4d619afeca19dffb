"""The demo, run as a user runs it."""

import codecs
import re
import runpy
import sys
import unicodedata

import numpy as np
import pytest

from tests.nd.distributed.launching import ROOT, launch

SCRIPT = ROOT / "examples" / "word_vectors.py"
TEXT = "The cat sat on the mat.\nA café dog lay on the rug.\n" * 20


@pytest.fixture
def demo(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", [str(SCRIPT), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        output, errors = capsys.readouterr()
        assert not errors  # Nor is a progress bar drawn, as this is no terminal.
        return output

    monkeypatch.chdir(tmp_path)
    return run


def losses(output):
    ((before, after),) = re.findall(r"held-out loss: (\S+) before, (\S+) after", output)
    return float(before), float(after)


def saved_vectors(path):
    header, *lines = path.read_text("utf-8").splitlines()
    vectors = {word: [*map(float, row)] for word, *row in (line.split(" ") for line in lines)}
    assert header == "{} {}".format(*np.shape([*vectors.values()]))
    return vectors


@pytest.mark.parametrize("optimizer", ["signum", "signsgd", "adam"])
def test_held_out_loss_falls(optimizer, demo):
    before, after = losses(demo("--optimizer", optimizer, "--steps", "250", "--size", "32"))
    assert before == pytest.approx(np.log(2), abs=0.001)
    assert after < 0.65


def test_output_is_in_word2vecs_text_format(demo, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    demo("text", "--steps", "2", "--size", "5", "--output", "vectors")
    vectors = saved_vectors(tmp_path / "vectors")
    assert list(vectors) == ["the", "on", "cat", "sat", "mat", "a", "café", "dog", "lay", "rug"]
    assert len(vectors["the"]) == 5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["text", "vectors"]


def test_words_keep_their_combining_marks(demo, tmp_path):
    words = ["हिन्दी", "भाषा", "தமிழ்", "שָׁלוֹם", "می\N{ZWNJ}روم"]
    (tmp_path / "text").write_text((" ".join(words) + "। ") * 20, "utf-8")
    demo("text", "--steps", "2", "--size", "4", "--output", "vectors")
    found = list(saved_vectors(tmp_path / "vectors"))
    assert found == [unicodedata.normalize("NFC", word) for word in words]


def test_a_bom_or_crlf_changes_nothing(demo, tmp_path):
    plain, windows = TEXT.encode(), TEXT.replace("\n", "\r\n")
    results = set()
    for data in (plain, codecs.BOM_UTF8 + plain, windows.encode(), windows.encode("utf-16")):
        (tmp_path / "text").write_bytes(data)
        demo("text", "--steps", "2", "--size", "4", "--output", "vectors")
        results.add((tmp_path / "vectors").read_bytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "text: No such file or directory"),
        (b"", "text: it holds no words"),
        (TEXT.encode("latin-1"), "text: byte 29 is not utf-8 text; save it as UTF-8"),
        (b"PK\3\4\0\0 a zip file", "text: it is not UTF-8 text"),
        (b"one word each", "too little text: at least two words must occur three times each"),
    ],
    ids=["missing", "empty", "undecodable", "binary", "short"],
)
def test_a_bad_file_gives_one_line(data, message, demo, tmp_path, capsys):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit) as stop:
        demo("text", "--output", "vectors")
    assert (stop.value.code, *capsys.readouterr()) == (message, "", "")
    assert not (tmp_path / "vectors").exists()


def test_two_ranks_train_the_model_that_one_process_does_without_mpi(demo, tmp_path, monkeypatch):
    options = ["--optimizer", "adam", "--steps", "40", "--size", "16", "--output"]
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)  # Importing it now fails.
    expected = losses(demo(*options, "alone"))
    status, output = launch(2, SCRIPT, *options, tmp_path / "together")
    assert status == 0, output
    assert losses(output) == pytest.approx(expected, abs=0.0011)
    alone, together = (saved_vectors(tmp_path / name) for name in ("alone", "together"))
    np.testing.assert_allclose([together[word] for word in alone], [*alone.values()], atol=1e-4)
