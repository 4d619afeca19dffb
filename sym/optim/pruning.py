"""Where Adagrad's mask comes from: an array, a file, or a schedule of pruning."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import nd
from nd.files import npz
from nd.ndarray import NDArray
from opreg.core.errors import OpregError, OpregTypeError, OpregValueError, did_you_mean
from opreg.core.files import PathLike
from opreg.core.inference import Shape
from opreg.core.registry import get_op
from sym.nets.net import Blob, Net
from sym.optim.options import options_of

_FILE = ("mask_db_path", "mask_db_type", "mask_blob_name")
_SCHEDULE = ("prune_delays", "prune_ratios", "prune_block_size")


@dataclass(frozen=True)
class Pruning:
    """One source of a mask. The schedule is the parameters of _prune_update, or empty."""

    tensor: Any
    path: PathLike | None
    entry: str | None
    schedule: dict[str, Any]

    @classmethod
    def from_options(cls, pruning_options: object) -> Self | None:
        given = options_of("pruning_options", pruning_options, ("mask_tensor", *_FILE, *_SCHEDULE))
        lists = {"prune_delays": (), "prune_ratios": ()}
        parsed = get_op("_prune_update").parse(
            lists | {k: given[k] for k in _SCHEDULE if k in given}
        )
        schedule = dict(parsed) if parsed.prune_delays else {}
        if parsed.prune_block_size != 1 and not schedule:
            raise OpregValueError("prune_block_size needs prune_delays")
        tensor, (path, kind, entry) = given.get("mask_tensor"), map(given.get, _FILE)
        sources = [tensor is not None, any(key in given for key in _FILE), bool(schedule)]
        if sum(sources) > 1:
            raise OpregValueError(
                "a mask has one source: mask_tensor, mask_db_path or prune_delays"
            )
        if sources[1] and (path is None or kind != "npz"):
            raise OpregValueError("a mask from a file needs mask_db_path and mask_db_type='npz'")
        if tensor is not None and not isinstance(tensor, np.ndarray):
            raise OpregTypeError(f"mask_tensor must be a NumPy array, not {type(tensor).__name__}")
        mask = None if tensor is None else _as_mask(tensor, "mask_tensor")
        return cls(mask, path, entry, schedule) if any(sources) else None

    def build_mask(self, init: Net, param: str) -> Blob:
        """Makes init create the mask of param, with its dtype and on its device."""
        name = Blob(f"{param}_mask")

        def load_mask(weight: NDArray) -> list[NDArray]:
            try:
                entry = self.entry or str(name)
                mask = self.tensor if self.path is None else _read(self.path, entry, weight.shape)
                _check_shape(mask.shape, weight.shape)
            except OpregError as error:
                raise error.within(f"writing {name}") from None
            return [nd.array(mask, weight.context, weight.dtype)]

        if self.schedule:
            init.ones_like(param, name)
        else:
            init._call(load_mask, [param], name)
        return name


def _as_mask(array: Any, name: str) -> Any:
    if array.dtype.kind in "OSUMm" or array.dtype.names or not ((array == 0) | (array == 1)).all():
        raise OpregValueError(f"{name} must hold only zeros and ones")
    return array != 0


def _read(path: PathLike, entry: str, shape: Shape) -> Any:
    with npz.opened(path) as table:
        if entry not in table.blocks:
            raise OpregValueError(f"there is no mask {entry!r}{did_you_mean(entry, table.blocks)}")
        _check_shape(table.layout[entry][0], shape)
        return _as_mask(table.read(entry), entry)


def _check_shape(mask: Shape, weight: Shape) -> None:
    if mask != weight:
        raise OpregValueError(f"the mask has shape {mask}, but the parameter has {weight}")
