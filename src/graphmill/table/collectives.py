"""Sums a count over ranks, and keeps ranks in lockstep. A group of one makes no exchange."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from graphmill.distributed.group import Group

Item = TypeVar("Item")


def total(group: Group, count: int) -> int:
    return int(group.all_reduce(count)) if group.size > 1 else int(count)


def pad_to_longest_rank(group: Group, items: Iterable[Item], filler: Item) -> Iterator[Item]:
    """This rank's items, then `filler` for as long as any rank has more."""
    remaining = iter(items)
    while True:
        with group.raise_on_all():
            item = next(remaining, None)
        if not total(group, item is not None):
            return
        yield filler if item is None else item
