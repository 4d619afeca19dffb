"""The command line. Each command returns the text to print, or raises an OpregError."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import opreg
from opreg.core.errors import OpregError, OpregWarning, printable
from opreg.tools.cli import files, ops

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, like every other error."""
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def _setting(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} must look like NAME=VALUE")
    return name, value


def _parser() -> _Parser:
    parser = _Parser(prog="opreg", description="Look at operators, kernels and checkpoints.")
    parser.add_argument("--version", action="version", version=f"opreg {opreg.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, run: Any) -> Any:
        summary = run.__doc__ and run.__doc__.splitlines()[0]
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser

    either = command("ops", ops.describe).add_mutually_exclusive_group().add_argument
    either("name", nargs="?", metavar="NAME", help="an op's name or alias")
    either("--markdown", action="store_true", help="print the operator reference")

    add = command("kernel", ops.kernel_source).add_argument
    add("name", metavar="OP", help="an update op or an elementwise op")
    add("settings", nargs="*", type=_setting, metavar="NAME=VALUE", help="the op's parameters")
    add("--backend", choices=["llvm", "cuda"], default="llvm", help="default: llvm")
    add("--rows", action="store_true", help="an update's kernel for a row_sparse gradient")

    add = command("inspect", files.inspect).add_argument
    add("path", metavar="FILE", help="a .params, safetensors, npz or symbol JSON file")
    add(
        "--shape",
        dest="shapes",
        action="append",
        default=[],
        type=_setting,
        metavar="NAME=SIZES",
        help="the shape of one of a symbol's inputs, such as data=1,3,224,224",
    )

    add = command("convert", files.convert).add_argument
    add("source", metavar="SOURCE", help="a .params, safetensors or npz file")
    add("target", metavar="TARGET", help="its suffix names the format")
    add("--format", choices=["params", "safetensors", "npz"], help="whatever the suffix")
    add(
        "-f", "--force", "--overwrite", dest="overwrite", action="store_true", help="replace TARGET"
    )
    add("--drop-metadata", action="store_true", help="leave out the source's text metadata")
    return parser


def _arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse does not resume a list of positional arguments after an option.
    if "settings" in arguments and all("=" in text[1:] and text[0] != "-" for text in rest):
        arguments.settings += map(_setting, rest)
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return vars(arguments)


def _report(level: str, message: object) -> None:
    print(f"opreg: {level}: {printable(str(message))}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    arguments = _arguments(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's set.
    try:
        with warnings.catch_warnings(action="default", category=OpregWarning):
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            text = arguments.pop("run")(**arguments)
        print(text, flush=True)
    except (OpregError, MemoryError) as error:
        _report("error", str(error) or "out of memory")
        return 1
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # That is only `head` having seen enough.
            _report("error", error)
        # Python would try to flush the output again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
