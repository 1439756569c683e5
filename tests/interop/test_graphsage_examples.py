import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize(("name", "least"), [("graphsage_nodes", 0.8), ("graphsage_links", 0.9)])
def test_the_example_learns_what_was_planted(name, least, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    assert float(capsys.readouterr().out.split()[-1]) > least
