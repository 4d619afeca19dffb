"""The commands that work on files. They reach the fronts only when they run."""

import os
from collections.abc import Sequence
from typing import Any

from opreg.core.errors import OpregValueError, printable
from opreg.core.files import naming
from opreg.core.packages import import_own
from opreg.core.parsers import Int, Tuple
from opreg.core.text import table


def inspect(path: str, shapes: Sequence[tuple[str, str]]) -> str:
    """Show the arrays or the layers that a file holds."""
    kind = import_own("nd.files").kind_of(path)
    if kind == "symbol":
        return f"{printable(path)}: symbol JSON\n\n{_layers(path, shapes)}"
    with import_own("nd.files.formats").opened(path) as contents:
        if shapes:
            raise OpregValueError(f"--shape is for symbols, and this is a {kind} file")
        return f"{printable(path)}: {kind}\n\n{_arrays(contents)}"


def _layers(path: str, shapes: Sequence[tuple[str, str]]) -> str:
    symbol = import_own("sym").load(path)
    with naming(path):
        sizes = {name: Tuple(Int(0))(text.replace("x", ",")) for name, text in shapes}
        text: str = import_own("sym.graph.summary").summary(symbol, sizes)
    return text


def _arrays(contents: Any) -> str:
    """Made from the layout alone, so a file of any size takes no time or memory."""
    rows: list[list[Any]] = []
    for name, array in zip(
        contents.names or range(len(contents.arrays)), contents.arrays, strict=True
    ):
        if array is None:
            rows.append([str(name), "no array", "", "", 0, 0])
        else:
            spec, size = array.spec, sum(part.nbytes for part in array.parts)
            rows.append([str(name), str(spec.shape), spec.dtype.name, spec.stype, spec.size, size])
    elements, size = (sum(row[column] for row in rows) for column in (-2, -1))
    lines = [
        table(["Name", "Shape", "Type", "Storage", "Elements", "Bytes"], rows),
        "",
        f"Arrays: {len(rows):,}; elements: {elements:,}; bytes: {size:,}",
        *(
            printable(f"Metadata {key:.80}: {value:.200}")
            for key, value in contents.metadata.items()
        ),
    ]
    return "\n".join(lines)


def convert(source: str, target: str, **options: Any) -> str:
    """Convert arrays between .params, safetensors and npz, losing nothing."""
    import_own("nd.files").convert(source, target, **options)
    return printable(f"wrote {target} ({os.path.getsize(target):,} bytes)")
