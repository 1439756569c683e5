"""`Group.total`, as a function."""

from graphmill.distributed.group import Group

total = Group.total
