"""A Module's optimizer states in a file, tied to the parameters that were saved with them."""

import zlib

import numpy as np

from nd.ndarray import storage_of
from nd.optimizer.saving import Saved, decode
from opreg.core.errors import OpregValueError
from opreg.core.files import PathLike, reading
from opreg.device.context import CPU, moved
from sym.model import Arrays

_PICKLE = b"\x80"


def read_states(path: PathLike) -> Saved:
    with reading(path) as file:
        states = file.read()
        # Our files start with a length, whose low byte may be pickle's mark too, and then JSON.
        if states[:1] == _PICKLE and states[4:9] != b"\0\0\0\0{":
            raise OpregValueError(
                "this is a pickle, as MXNet's .states files are. Reading one can run any code, "
                "so opreg never does; load the parameters alone, and the optimizer starts afresh"
            )
        return decode(states)


def checksum_of(params: Arrays) -> int:
    """Tells the parameters of one step from those of another."""
    checksum = 0
    for name in sorted(params):
        values = np.ascontiguousarray(moved(storage_of(params[name]).buffer(), CPU))
        checksum = zlib.crc32(values.reshape(-1).view(np.uint8).data, checksum)
    return checksum
