"""The one way to take a path from a user."""

import os
from pathlib import Path


def as_path(path: str | os.PathLike[str]) -> Path:
    """With `~` as a shell reads it; otherwise a save would make a folder of that name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  # Path's raises for an unknown user
