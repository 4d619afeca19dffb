"""What the embedding layers do differently when they are keyed, or in files."""

import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import torch

from nd.tables.core import TableCore
from nd.tables.index import WEIGHT
from nd.tables.pytorch.ddp import watch_ddp
from nd.tables.pytorch.foreign import follow_other_optimizers
from nd.tables.pytorch.views import TensorViews
from nd.tables.pytorch.watched import Watched, make_table, table_of
from nd.tables.stored import opening
from nd.tables.stored.describing import stored_part
from nd.tables.stored.entries import NEW_ROWS, entries_of, put_entries
from nd.tables.stored.methods import Storable
from nd.tables.stored.opening import Options, path_of
from nd.torch_bridge.memory import array_of, dense_of
from nd.torch_bridge.running import as_pytorch_runs
from opreg.core.errors import OpregError, OpregIndexError, OpregValueError, placed
from opreg.core.parsers import Int, parsed
from opreg.device.context import CPU, moved
from opreg.storage.keyed import IDS, LAST_USED

_SAVED = "_saved_table"


class KeyedLayer(torch.nn.Module, Storable):
    """Where the table is a plain one, each method here is the Module's."""

    weight: torch.Tensor
    num_embeddings: Any
    padding_idx: int | None
    _is_stored = False
    _unmade: Options | None = None
    """On the meta device, the options of the table that shard() is to make."""

    @property
    def _table(self) -> TableCore | None:
        return table_of(self._parameters.get(WEIGHT))

    @property
    def ids(self) -> torch.Tensor:
        """A copy of the ids that a keyed table has, in the order of the weight's rows."""
        return torch.from_numpy(self._copy_of_ids())

    def _build(
        self,
        build: Callable[[int, int | None], None],
        rows: int | None,
        padding: int | None,
        weight: torch.Tensor | None,
        options: Options,
    ) -> None:
        """build(rows, padding_idx) runs PyTorch's constructor."""
        with placed(type(self).__name__):
            if not options.needed(rows) and rows is not None:
                return build(rows, padding)
            if weight is not None:
                raise OpregValueError("_weight is not for a keyed table, or for one in files")
            if padding is not None:
                padding = parsed("padding_idx", Int(-(2**63), 2**63 - 1), padding)
                if rows is not None and not -rows <= padding < rows:
                    raise OpregIndexError(f"padding_idx {padding} is outside the {rows} rows")
            build(0, None)
            self.num_embeddings = rows
            self.padding_idx = padding if padding is None or rows is None else padding % rows
            if self.weight.is_meta:
                self._unmade = options
            else:
                self._make_table(options)
        return None

    def _make_table(
        self, options: Options, rows: int | None = None, seed: int | None = None
    ) -> TableCore:
        """Puts a new table behind the present weight, whose values are dropped.

        A rank's share has fewer rows than the layer, and in place of a random seed has rank 0's.
        """
        weight = typing.cast(Watched, self.weight)
        if not make_table(weight):
            raise OpregValueError(f"a keyed table cannot be made from a weight on {weight.device}")
        spec, padding = weight._table.weight.spec, self.padding_idx
        shape, views = (rows or self.num_embeddings, spec.width), TensorViews(spec.ctx)
        draw = drawn_seed if seed is None else lambda: seed
        with views.running():
            table = opening.make_table(views, shape, spec.dtype, spec.ctx, options, draw, padding)
        weight._table, weight._views, self._is_stored = table, views, True
        weight.requires_grad_(weight.requires_grad and not table.unwritable)
        self._loaded()
        follow_other_optimizers()
        watch_ddp()
        return table

    def _loaded(self) -> None:
        self.weight.grad = None
        typing.cast(Watched, self.weight)._take_shape()

    def _check_keyed(self) -> None:
        """Refuses a lookup that would take ids for rows, or mix the rows of different ids."""
        table = self._table
        if self._unmade:
            raise OpregValueError(
                "only torch_nn.shard() makes a keyed table, or one in files, from the meta device"
            )
        if self._is_stored and not (table and table.states):
            raise OpregValueError(
                "a keyed table, or one in files, shares a weight only with another"
            )
        if (self.num_embeddings is None) != bool(table and table.index.grows):
            raise OpregValueError("a keyed table shares a weight only with another")

    def extra_repr(self) -> str:
        """PyTorch's own would take the repr of the parameters too, and so read every row."""
        options = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        text: str = super().extra_repr.__func__(SimpleNamespace(**options))  # type: ignore[attr-defined]
        if (table := self._table) and table.states:
            capacity, path = table.states.rows.capacity, path_of(table)
            text += f", capacity={capacity}" if capacity else ""
            text += f", path={str(path)!r}" if path else ""
        return text

    def reset_parameters(self) -> None:
        """Draws the rows anew. Those of a keyed table return to their first values."""
        if self.num_embeddings is not None:
            return super().reset_parameters()  # type: ignore[misc, no-any-return]
        with (table := self._stored()).guard:
            table.check(writing=True)
            table.expose(writing=True)
            rows, new = stored_part(table).rows, stored_part(table).new_rows
            for span in rows.blocks():
                rows.columns[WEIGHT].write(span, new.drawn(rows.ids[span], 1))
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if not ((table := self._table) and table.states):
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        weight = self.weight
        probe = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
        changed = (probe.dtype, probe.device) != (weight.dtype, weight.device)
        if (probe.is_cpu and probe.untyped_storage().is_shared()) or (changed and path_of(table)):
            raise OpregValueError(
                "this table cannot be shared, and in files it cannot be converted"
            )
        if changed:
            spec, gradient = dense_of(probe).spec, weight.grad
            with as_pytorch_runs(table.index.rows.ctx, spec.ctx):
                values = array_of(fn(weight.detach()[: table.index.rows.count]))
                typing.cast(TensorViews, table.views).ctx = spec.ctx
                put_entries(table, values, entries_of(table), spec.dtype, spec.ctx)
            self._loaded()
            weight.grad = None if gradient is None else fn(gradient)
        self._parameters[WEIGHT] = None
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        finally:
            self._parameters[WEIGHT] = weight  # type: ignore[assignment]

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in memory."""
        state = {**super().__getstate__(), "_is_stored": False}  # type: ignore[no-untyped-call]
        if self.num_embeddings is None:
            states = stored_part(table := self._stored())
            state[_SAVED] = entries_of(table), states.rows.capacity, states.new_rows.init
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k != _SAVED})  # type: ignore[no-untyped-call]
        if _SAVED in state and not ((table := self._table) and table.states):
            entries, capacity, init = state[_SAVED]
            values = array_of(self.weight.detach()[: len(entries[IDS])].clone())
            put_entries(self._make_table(Options(None, capacity, 0, init)), values, entries)
            self._loaded()
        self._is_stored = _SAVED in state

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if self.num_embeddings is not None:
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        with (table := self._stored()).guard:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            if not keep_vars:  # A view would go on changing, and the ids would not.
                rows = destination[prefix + WEIGHT][: table.index.rows.count].clone()
                destination[prefix + WEIGHT] = _unwritable(rows)
            for name, values in entries_of(table).items():
                destination[prefix + name] = torch.from_numpy(values)
        return None

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if self.num_embeddings is None:
            names = WEIGHT, IDS, LAST_USED, NEW_ROWS
            given = {n: state_dict.pop(prefix + n) for n in names if prefix + n in state_dict}
            lacking = [prefix + name for name in (WEIGHT, IDS) if name not in given]
            missing_keys += lacking
            if not lacking:
                try:
                    self._put(given)
                except OpregError as error:
                    error_msgs.append(f"{prefix}{WEIGHT}: {error}")
            weight, self._parameters[WEIGHT] = self.weight, None
            try:
                lists = missing_keys, unexpected_keys, error_msgs
                return super()._load_from_state_dict(
                    state_dict, prefix, local_metadata, strict, *lists
                )
            finally:
                self._parameters[WEIGHT] = weight  # type: ignore[assignment]
        if self._is_stored:
            local_metadata = {**local_metadata, "assign_to_params_buffers": False}
        lists = missing_keys, unexpected_keys, error_msgs
        return super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *lists)

    def _put(self, given: dict[str, torch.Tensor]) -> None:
        weight = given.pop(WEIGHT).detach().to(self.weight.dtype)
        entries = {name: each.detach().cpu().numpy() for name, each in given.items()}
        with (table := self._stored()).guard:
            put_entries(table, moved(array_of(weight), CPU), entries)
            self._loaded()


def _unwritable(copy: torch.Tensor) -> torch.Tensor:
    """Averaging weights through a state_dict would otherwise change nothing, in silence."""
    with torch.inference_mode(False):
        copy = copy.clone() if copy.is_inference() else copy
    if make_table(copy):
        copy._table.unwritable = (  # type: ignore[attr-defined]
            "a keyed table's state_dict has a copy of its rows, so a write to that would not reach "
            "the table; write to a clone(), and give that to load_state_dict()"
        )
    return copy


def drawn_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))
