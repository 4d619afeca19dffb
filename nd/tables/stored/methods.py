"""The methods that a table has on either front, if it is keyed or in files."""

from typing import Any

from nd.tables.core import TableCore
from nd.tables.states import drop_states
from nd.tables.stored import checkpoint, opening
from nd.tables.stored.describing import stored_part
from opreg.core.errors import OpregAttributeError
from opreg.core.files import PathLike
from opreg.storage.id_map import Ids


class Storable:
    __slots__ = ()

    def _stored(self) -> TableCore:
        table: TableCore = getattr(self, "_table", None)  # type: ignore[assignment]
        stored_part(table)
        return table

    def _loaded(self) -> None:
        """Called once the rows have been replaced."""

    def _copy_of_ids(self) -> Ids:
        table: TableCore | None = getattr(self, "_table", None)
        # Tools that walk an object's attributes, as TorchScript does, pass over an AttributeError.
        if not (table and table.states):
            raise OpregAttributeError("only a table that is keyed, or has a path, has ids")
        with table.guard.lock:
            return table.states.rows.ids.copy()

    def save(self, path: PathLike, metadata: Any = None) -> None:
        """Writes a checkpoint of the rows and their optimizer's states into a folder.

        It is whole or absent. If the folder has this table's last save or load, only the rows that
        have changed since are written. metadata, such as the step number, must suit JSON.
        """
        checkpoint.save(self._stored(), path, metadata)

    def load(self, path: PathLike) -> Any:
        """Restores a checkpoint, and returns its metadata. If it does not fit, nothing changes."""
        with (table := self._stored()).guard:
            metadata = checkpoint.load(table, path)
            self._loaded()
        return metadata

    def drop_states(self) -> None:
        """Forgets the optimizer's states that the table holds, so that another can start afresh."""
        drop_states(table := self._stored(), stored_part(table))

    def flush(self) -> None:
        """Puts a table's files on disk. After a kill, they reopen as at the last flush."""
        opening.flush(self._stored())

    def close(self) -> None:
        """Flushes a table's files and gives them up, as the end of the program does too.

        If that fails, the table stays open, and it can be tried again.
        """
        opening.close(self._stored())
