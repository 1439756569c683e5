"""A table as a whole: its contents under one lock, and how they are saved, loaded and copied."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from graphmill import store
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError
from graphmill.distributed.group import Group
from graphmill.distributed.save import distributed_save
from graphmill.table import storage
from graphmill.table.contents import Contents
from graphmill.table.locks import ReadWriteLock
from graphmill.table.optimizers import Optimizer
from graphmill.table.resharding import RankState, reshard
from graphmill.table.settings import TableSettings


class TableState:
    """The part of `EmbeddingTable` that takes no keys."""

    def __init__(self, optimizer: Optimizer, **settings: Any) -> None:
        self._settings = TableSettings(**settings)
        self._settings._check_optimizer(optimizer)
        self._group, self._process = Group.of(self._settings.group), os.getpid()
        self._open(optimizer)

    def _open(self, optimizer: Optimizer) -> None:
        self._lock = ReadWriteLock()
        self._adopt(self._new_contents(optimizer))

    def _new_contents(self, optimizer: Optimizer) -> Contents:
        return Contents(self._settings, optimizer)

    def _adopt(self, contents: Contents) -> None:
        self._contents = contents

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Contents]:
        self._check_process()
        with self._lock.shared():
            yield self._contents

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Contents]:
        self._check_process()
        with self._lock.exclusive():
            yield self._contents

    def _check_process(self) -> None:
        if self._settings.mapped_in is not None and os.getpid() != self._process:
            raise InputError(
                "A mapped table cannot be used after a fork: both processes would write one file. "
                "Save it, and load it in the child."
            )

    def save(self, folder: store.Folder, *, delta: bool = False) -> None:
        """Saves rows and optimiser state.

        With `delta=True` only what changed is added to `folder`, which must hold the save that
        this table last wrote or was loaded from.
        """
        with self._changing() as contents:
            with self._group.raise_on_all():
                delta = delta and storage.delta_will_do(contents, folder)
            parent = contents.save_id if delta else None
            with distributed_save(self._group, folder, storage.KIND, parent) as writer:
                storage.write(contents, writer, delta)
            contents.mark_saved(writer.save_id)

    def _write(self, writer: store.Writer) -> None:
        """Adds the table to someone else's save."""
        with self._reading() as contents:
            storage.write(contents, writer)

    @classmethod
    def from_store(cls, stored: store.Stored, **changes: Any) -> Self:
        with stored.understood():
            settings, optimizer = storage.configuration(stored.meta["table"], changes)
        table = cls(optimizer=optimizer, **vars(settings))
        table._fill(stored)
        return table

    def _fill(self, stored: store.Stored) -> None:
        with self._changing() as contents:
            storage.read(contents, stored)

    def _whole(self) -> Any:
        """All of the table, in this process."""
        return self

    def _empty_copy(self) -> Self:
        return type(self)(optimizer=self._contents.rows.optimizer, **vars(self._settings))

    def _to_arrays(self) -> dict[str, Array]:
        with self._reading() as contents:
            return storage.to_arrays(contents)

    def _from_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Replaces the contents; if the arrays do not fit, nothing changes."""
        with self._changing():
            with self._group.raise_on_all():
                fresh = self._new_contents(self._contents.rows.optimizer)
                storage.from_arrays(fresh, arrays)
            fresh.trim()
            self._adopt(fresh)

    def _from_rank_states(self, states: Sequence[RankState]) -> None:
        """`_from_arrays`, for a table that was on any number of ranks."""
        self._from_arrays(reshard(self._new_contents(self._contents.rows.optimizer), states))

    def __getstate__(self) -> tuple[Optimizer, dict[str, Any], dict[str, Array]]:
        return self._contents.rows.optimizer, vars(self._settings), self._to_arrays()

    def __setstate__(self, state: tuple[Optimizer, dict[str, Any], dict[str, Array]]) -> None:
        optimizer, settings, arrays = state
        TableState.__init__(self, optimizer, **settings)
        self._from_arrays(arrays)
