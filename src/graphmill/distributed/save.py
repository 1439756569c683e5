"""A save that all ranks make together: each writes its own parts, and one commit makes it valid."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from graphmill import store
from graphmill.base.arrays import Array
from graphmill.base.errors import InputError, printable
from graphmill.base.paths import as_path
from graphmill.distributed.group import Group


@contextlib.contextmanager
def distributed_save(
    group: Group, folder: store.Folder, kind: str, parent: str | None = None
) -> Iterator[store.Writer]:
    """`store.saving` for a group. Parts follow in rank order, and `meta` is rank 0's.

    The block may make collective calls. A failure to write is held back until it ends, so that
    the ranks stay in step and all raise.
    """
    with contextlib.ExitStack() as commit:
        save_id = None
        with group.raise_on_all():
            if group.rank == 0:
                leader = commit.enter_context(store.saving(folder, kind, parent))
                save_id = leader.save_id
        if group.size == 1:
            yield leader
            return
        writer = _RankWriter(as_path(folder), group.all_gather_json(save_id)[0], group.rank)
        with group.raise_on_all():
            if not writer.folder.is_dir():
                raise _not_shared(folder, group.rank)
        yield writer
        with group.raise_on_all():
            if writer.failure:
                raise writer.failure
        written = group.all_gather_json(writer.parts)
        with group.raise_on_all():
            if group.rank == 0:
                leader.meta = writer.meta
                for rank, arrays in enumerate(written):
                    for name, parts in arrays.items():
                        if not all((leader.folder / part["file"]).exists() for part in parts):
                            raise _not_shared(folder, rank)
                        leader.parts.setdefault(name, []).extend(parts)
                commit.close()


def _not_shared(folder: store.Folder, rank: int) -> InputError:
    return InputError(
        f"Ranks 0 and {rank} do not see the same {printable(folder)}. "
        "Save to a file system that all hosts share."
    )


class _RankWriter(store.Writer):
    failure: OSError | None = None

    def blocks(self, name: str, dtype: Any, shape: tuple[int, ...], rows: Iterable[Array]) -> None:
        rows = iter(rows)
        try:
            super().blocks(name, dtype, shape, rows)
        except OSError as error:
            self.failure = error
            for _ in rows:  # making them may take collective calls
                pass

    def arrow(self, name: str, values: Any) -> None:
        try:
            super().arrow(name, values)
        except OSError as error:
            self.failure = error

    def link(self, name: str, file: Path, crc: int, dtype: Any, shape: tuple[int, ...]) -> None:
        try:
            super().link(name, file, crc, dtype, shape)
        except OSError as error:
            self.failure = error
