"""Lets each rank read its own part of an input, and one of them say what all have read."""

from graphmill.distributed.group import Group
from graphmill.io.reader import Source


def part_of(group: Group) -> tuple[int, int]:
    return group.rank, group.size


def add_up_tallies(group: Group, table: Source) -> None:
    """Once every rank has read its part, makes the table's counts those of the whole input."""
    tally = table.tally
    everyone = group.all_gather_json(vars(tally) | {"gaps": None})
    for name in ("rows", "skipped", "comments"):
        setattr(tally, name, sum(each[name] for each in everyone))
    tally.first_skipped = next((each["first_skipped"] for each in everyone if each["skipped"]), "")
    tally.remarks = list(dict.fromkeys(remark for each in everyone for remark in each["remarks"]))
