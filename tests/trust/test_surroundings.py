"""The answers do not depend on the processor, the back end or the locale."""

import shutil
import subprocess

import pytest

from tests.needs import needs
from tests.trust.processes import output_of


@pytest.mark.parametrize("setting", [{"OPREG_CPU": "baseline"}, {"OPREG_BACKEND": "numpy"}])
def test_special_values_and_float16_without_help_from_the_processor(setting):
    code = """
        print(*nd.signsgd_update(nd.ones(3), nd.array([np.nan, 0, 2]), lr=0.1).asnumpy())
        weight = nd.array([1, 60_000] * 9, dtype="float16")
        nd.sgd_update(weight, nd.array([-0.5, -10_000] * 9, dtype="float16"), lr=1, out=weight)
        print(*weight.asnumpy())
    """
    assert output_of(code, **setting) == ["1.0", "1.0", "0.9", *["1.5", "inf"] * 9]


def test_scalars_survive_json_under_a_decimal_comma(tmp_path):
    source = 'LC_NUMERIC\ndecimal_point ","\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n'
    # The least that localedef accepts, so that no locale or character map need be installed.
    codes = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
    (tmp_path / "map").write_text(f"<code_set_name> ASCII\nCHARMAP\n{codes}END CHARMAP\n")
    if shutil.which("localedef"):
        command = ["localedef", "-c", "-f", tmp_path / "map", tmp_path / "comma"]
        subprocess.run(command, input=source, text=True, capture_output=True)
    needs("glibc's localedef", (tmp_path / "comma" / "LC_NUMERIC").exists())
    code = """
        import locale, sym
        locale.setlocale(locale.LC_NUMERIC, "comma")
        print(locale.str(0.25))
        for scalar in (0.25, 1e-7, np.inf):
            loaded = sym.load_json(sym.maximum(sym.var("x") * scalar, 2**-30).tojson())
            print(float(loaded.eval(x=nd.ones(1, dtype="float64"))[0]))
    """
    assert output_of(code, LOCPATH=str(tmp_path)) == ["0,25", "0.25", "1e-07", "inf"]
