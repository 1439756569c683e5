"""The rules of docs/architecture.md that import-linter does not hold."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import graphmill

PACKAGE = Path(graphmill.__file__).parent
BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def modules(root):
    names = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in root.rglob("*.py")
    }
    return {name: ast.parse(path.read_text("utf-8")) for name, path in names.items()}


SOURCE = modules(PACKAGE)


@pytest.mark.parametrize("trees", [SOURCE, modules(BENCHMARKS)], ids=["source", "benchmarks"])
def test_no_imports_form_a_cycle_even_late_or_for_types(trees):
    imports = {name: set() for name in trees}
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                named = {node.module, *(f"{node.module}.{each.name}" for each in node.names)}
                imports[name] |= named & trees.keys()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(trees)


def test_a_class_name_means_one_thing():
    places = defaultdict(list)
    for name, tree in SOURCE.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(name)
    # Each is a public class of ours, and the stand-in for torch's or PyG's of that name.
    twice = {name for name, found in places.items() if len(found) > 1}
    assert twice == {"Embedding", "NeighborSampler", "Node2Vec"}


def private_names(tree):
    """Those that the module defines, and those that it uses on some object or imports."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used |= {each.name for each in node.names}
    return ({n for n in each if n[0] == "_" and n[:2] != "__"} for each in (defined, used))


def test_no_folder_uses_anothers_private_members():
    defined, used = defaultdict(set), defaultdict(set)
    for name, tree in SOURCE.items():
        ours, theirs = private_names(tree)
        defined[name.split(".")[1]] |= ours
        used[name.split(".")[1]] |= theirs
    everywhere = set().union(*defined.values())
    foreign = {folder: names & everywhere - defined[folder] for folder, names in used.items()}
    # These are torch's and Numba's, and only share a name with ours.
    foreign["interop"] -= {"_parameters", "_version"}
    foreign["kernels"] -= {"_cache", "_reduce"}
    assert not {folder: names for folder, names in foreign.items() if names}


def test_the_benchmarks_import_names_that_exist():
    """They import inside their functions, and CI runs hardly any of those."""
    pytest.importorskip("torch_geometric")
    for tree in modules(BENCHMARKS).values():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("graphmill"):
                exec(ast.unparse(node), {})
