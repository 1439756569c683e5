"""The examples of each page and docstring run as written, and the pages' links lead somewhere."""

import doctest
import importlib
import logging
import re
from pathlib import Path

import numpy as np
import pytest

import graphmill as gm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGE = Path(gm.__file__).parent
MODULES_WITH_EXAMPLES = [
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(PACKAGE.rglob("*.py"))
    if re.search(r"^ *>>> ", file.read_text("utf-8"), re.MULTILINE)
]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(logging, "basicConfig", lambda **options: None)
    names = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.stem != "gpu"], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)


def test_gpu_examples_run(card, tmp_path, monkeypatch):
    run_examples(ROOT / "docs" / "gpu.md", tmp_path, monkeypatch)


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_docstring_examples_run(module, tmp_path_factory, monkeypatch):
    found = doctest.DocTestFinder().find(
        importlib.import_module(module), globs={"gm": gm, "np": np}
    )
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for docstring in found:
        if docstring.examples:
            monkeypatch.chdir(tmp_path_factory.mktemp("docstring"))
            runner.run(docstring)
    assert runner.tries > 0
    assert runner.failures == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]
