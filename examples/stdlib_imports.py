"""Writes the import graph of this Python's standard library, as an edge list to try graphmill on.

    python examples/stdlib_imports.py imports.csv
    graphmill embed imports.csv -o imports
    graphmill similar imports asyncio.tasks

Each row says that one module imports another. Sources are parsed, never run.
"""

import argparse
import ast
import csv
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

# Tests and demos import everything, which says little about what belongs together.
SKIPPED = {"test", "tests", "idle_test", "idlelib", "turtledemo", "lib2to3", "__main__"}


def source_files() -> dict[str, Path]:
    root, files = Path(sysconfig.get_path("stdlib")), {}
    for top in sorted(sys.stdlib_module_names - SKIPPED):
        for path in [root / f"{top}.py", *sorted((root / top).rglob("*.py"))]:
            parts = path.relative_to(root).with_suffix("").parts
            if path.is_file() and SKIPPED.isdisjoint(parts):
                files[".".join(parts).removesuffix(".__init__")] = path
    return files


def statements(node: ast.AST) -> Iterator[ast.AST]:
    """Every statement under a node. Leaving out expressions is several times faster."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield child
            yield from statements(child)


def imports_of(module: str, path: Path, known: set[str]) -> Iterator[str]:
    package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
    for node in statements(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else []
            origin = ".".join([*parents, node.module] if node.module else parents)
            for alias in node.names:
                # `from a import b` names either a module of the package, or something inside it.
                yield f"{origin}.{alias.name}" if f"{origin}.{alias.name}" in known else origin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="the CSV file to write")
    output = parser.parse_args().output
    warnings.simplefilter("ignore")  # old escapes in old modules
    files = source_files()
    known = set(files) | sys.stdlib_module_names - SKIPPED
    edges = {
        (module, imported)
        for module, path in files.items()
        for imported in imports_of(module, path, known)
        if imported in known and imported != module
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([("source", "target"), *sorted(edges)])
    modules = {module for edge in edges for module in edge}
    print(f"Wrote {len(edges):,} imports among {len(modules):,} modules to {output}.")


if __name__ == "__main__":
    main()
