"""What the embedding layers do differently when they are keyed, or in files."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch.nn.parallel import DistributedDataParallel

from nd.optim.pytorch import tensors
from nd.tables.keyed.entries import NEW_ROWS, entries_of, put_entries
from nd.tables.keyed.files import Options, Storable, make_table
from nd.tables.keyed.head import WEIGHT
from nd.tables.pytorch.growing import KeyedTensorTable
from nd.tables.pytorch.memory import dense_of
from nd.tables.pytorch.watched import TensorTable, Watched, unwatched, watch_in_place
from opreg.core.errors import OpregError, OpregIndexError, OpregValueError, placed
from opreg.core.parsers import Int, parsed
from opreg.device.context import CPU, moved
from opreg.storage.folder import Folder
from opreg.storage.keyed import IDS, LAST_USED

_SAVED = "_saved_table"


class KeyedLayer(Storable, torch.nn.Module):
    """Where the table is a plain one, each method here is the Module's."""

    weight: torch.Tensor
    num_embeddings: Any
    padding_idx: int | None
    _has_keys = False

    @property
    def _table(self) -> TensorTable | None:
        weight = self._parameters.get(WEIGHT)
        return weight._table if isinstance(weight, Watched) else None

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
            self.weight = torch.nn.Parameter(unwatched(self.weight), self.weight.requires_grad)
            self._make_table(options)
        return None

    def _make_table(self, options: Options) -> KeyedTensorTable:
        """Puts a new table behind the present weight, whose values are dropped."""
        weight = self.weight
        if not (watch_in_place(weight) and isinstance(weight, Watched)):
            raise OpregValueError(f"a keyed table cannot be made from a weight on {weight.device}")
        spec = dense_of(unwatched(weight)).spec
        shape, padding = (self.num_embeddings, spec.width), self.padding_idx
        table = make_table(KeyedTensorTable, shape, spec.dtype, spec.ctx, options, _seed, padding)
        weight._table, self._has_keys = table, True
        table.tickets.add(weight._ticket)
        table.attach(weight)
        return table

    def _check_keyed(self) -> None:
        """Refuses a lookup that would take ids for rows, or mix the rows of different ids."""
        if self._has_keys != isinstance(self._table, KeyedTensorTable):
            raise OpregValueError(
                "a keyed table, or one in files, shares a weight only with another"
            )
        ddp = DistributedDataParallel._active_ddp_module if self.num_embeddings is None else None
        if ddp is not None and any(self.weight is each for each in ddp._module_parameters):
            raise OpregValueError(
                "under DistributedDataParallel each rank would give an id another row; "
                "use a ShardedTable"
            )

    def extra_repr(self) -> str:
        """PyTorch's own would take the repr of the parameters too, and so read every row."""
        options = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        text: str = super().extra_repr.__func__(SimpleNamespace(**options))  # type: ignore[attr-defined]
        if isinstance(table := self._table, KeyedTensorTable):
            text += f", capacity={table.capacity}" if table.capacity else ""
            text += f", path={str(table.home.path)!r}" if isinstance(table.home, Folder) else ""
        return text

    def __prepare_scriptable__(self) -> Self:
        if self.num_embeddings is None:
            raise OpregValueError("a keyed table cannot be scripted")
        return self

    def reset_parameters(self) -> None:
        """Draws the rows anew. Those of a keyed table return to their first values."""
        if self.num_embeddings is not None:
            return super().reset_parameters()  # type: ignore[misc, no-any-return]
        table = self._keyed()
        table.settle()
        for span in table.rows.blocks():
            table.rows.columns[WEIGHT].write(span, table.drawn(table.rows.ids[span], 1))
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if not isinstance(table := self._table, KeyedTensorTable):
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        weight = self.weight
        probe = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
        changed = (probe.dtype, probe.device) != (weight.dtype, weight.device)
        if (probe.is_cpu and probe.untyped_storage().is_shared()) or (
            changed and isinstance(table.home, Folder)
        ):
            raise OpregValueError(
                "this table cannot be shared, and in files it cannot be converted"
            )
        if changed:
            spec, gradient = tensors.Tensors().storage(probe).spec, weight.grad
            values = dense_of(fn(weight.detach()[: table.count]))
            put_entries(table, values.array, entries_of(table), spec.dtype, spec.ctx)
            weight.grad = None if gradient is None else fn(gradient)
        self._parameters[WEIGHT] = None
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        finally:
            self._parameters[WEIGHT] = weight  # type: ignore[assignment]

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in memory."""
        state = {**super().__getstate__(), "_has_keys": False}  # type: ignore[no-untyped-call]
        if self.num_embeddings is None:
            table = self._keyed()
            state[_SAVED] = entries_of(table), table.capacity, table.origin.init
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k != _SAVED})  # type: ignore[no-untyped-call]
        if _SAVED in state and not isinstance(self._table, KeyedTensorTable):
            entries, capacity, init = state[_SAVED]
            values = dense_of(unwatched(self.weight)[: len(entries[IDS])])
            put_entries(self._make_table(Options(None, capacity, 0, init)), values.array, entries)
        self._has_keys = _SAVED in state

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.num_embeddings is None:
            table = self._keyed()
            if not keep_vars:  # A view would go on changing, and the ids would not.
                destination[prefix + WEIGHT] = destination[prefix + WEIGHT][: table.count].clone()
            for name, values in entries_of(table).items():
                destination[prefix + name] = torch.from_numpy(values)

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
            state_dict[prefix + WEIGHT] = self.weight
        if self._has_keys:
            local_metadata = {**local_metadata, "assign_to_params_buffers": False}
        lists = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *lists)

    def _put(self, given: dict[str, torch.Tensor]) -> None:
        weight = given.pop(WEIGHT).detach().to(self.weight.dtype)
        entries = {name: each.detach().cpu().numpy() for name, each in given.items()}
        put_entries(self._keyed(), moved(dense_of(weight).array, CPU), entries)


def _seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))
