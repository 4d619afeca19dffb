"""Joins generated sources into one program, since starting a compiler costs more than a kernel."""

import re

from opreg.kernel.cuda.drivers import PRELUDE


def program_of(sources):
    """The kernel of source number i becomes space_i::kernel_i. Its text stays as it is."""
    parts = [PRELUDE]
    for number, source in enumerate(sources):
        assert source.startswith(PRELUDE)
        (symbol,) = re.findall(r"^(opreg_\w+)\(", source, re.MULTILINE)
        parts += [f"#define {symbol} kernel_{number}", f"namespace space_{number} {{"]
        parts += [source.removeprefix(PRELUDE), "}", f"#undef {symbol}\n"]
    return "\n".join(parts)
