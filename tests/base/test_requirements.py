import importlib.metadata
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
ALLOWED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


def test_the_pyarrow_that_cannot_read_newer_parquet_files_is_left_out():
    assert "19.0.0" not in ALLOWED["pyarrow"]
    assert "19.0.1" in ALLOWED["pyarrow"]


def test_numba_is_bounded_from_above():
    assert importlib.metadata.version("numba") in ALLOWED["numba"]
    assert "0.999" not in ALLOWED["numba"]
