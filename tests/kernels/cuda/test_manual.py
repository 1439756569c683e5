import re
from pathlib import Path


def test_the_manuals_example_runs(card):
    page = (Path(__file__).parents[3] / "docs" / "gpu.md").read_text(encoding="utf-8")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert card.holds(names["batch"].features)
