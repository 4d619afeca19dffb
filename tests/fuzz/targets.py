"""What is fuzzed: functions that take any bytes and may raise only OpregError, and their seeds."""

import io
import struct
from pathlib import Path

from nd.files import formats, params

STORED = Path(__file__).parent.parent / "stored"


def read_params(data):
    for storage in formats.read_all(params.scan(io.BytesIO(data))):
        if storage and storage.spec.size < 10_000:
            assert storage.to_dense().shape == storage.spec.shape


def params_seeds():
    oldest = struct.pack("<QQQ3I3i2fQ", 0x112, 0, 1, 2, 1, 2, 1, 0, 0, 1.0, 2.0, 0)
    return [oldest, *(path.read_bytes() for path in sorted(STORED.glob("*.params")))]


TARGETS = {
    "params": (read_params, params_seeds),
}
