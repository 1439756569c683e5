"""Keeps the ranks' epochs in step, as DDP needs: equal numbers of batches, and one way out."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from graphmill.base.errors import GroupError
from graphmill.base.messages import warn
from graphmill.distributed.group import Group

Item = TypeVar("Item")


def in_step(group: Group, items: Iterator[Item]) -> Iterator[Item]:
    """Yields the items, of which all ranks have as many. When one rank leaves the loop, or fails
    to make an item, it ends on all."""
    try:
        for item in items:
            yield item
            del item
            if leaver := int(group.all_reduce(0, "max")):
                break
        else:
            return
    except GroupError:
        raise
    except (GeneratorExit, Exception):
        with contextlib.suppress(GroupError, ValueError):  # the group may be gone by now
            group.all_reduce(group.rank + 1, "max")
        raise
    warn(f"Rank {leaver - 1} left the loop over batches, so this epoch ends on all ranks.")
