"""Reads a .cu file: its text with headers and constants in place, and its kernels' signatures.

A file names the constants that it is compiled per, with values that it is known to compile for:

    // Compiled per: INDEX=i32|i64 WIDTH=16|128

A kernel is declared `KERNEL name(const INDEX* indices, i64 count)`, in the types of `NUMBERS`.
"""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parent

NUMBERS = {
    "bool": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
}

_INCLUDE = re.compile(r'#include "(\w+\.cuh)"')
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(r"^KERNEL\s+(\w+)\s*\(([^)]*)\)", re.M)
_PARAMETER = re.compile(r"(const\s+)?(\w+)(\s*\*\s*(?:__restrict__\s+)?|\s+)(\w+)")


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    is_pointer: bool
    is_const: bool


@dataclass(frozen=True, eq=False)
class CudaSource:
    name: str
    # Complete: it includes nothing.
    text: str
    kernels: dict[str, tuple[Parameter, ...]]


def dtype_name(dtype: Any) -> str:
    """The same name for a NumPy type and a torch type: "float32"."""
    written = str(dtype)
    return written[6:] if written.startswith("torch.") else np.dtype(dtype).name


def spelled(value: Any) -> str:
    """A number, a truth value, or a NumPy or torch type, in C++."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | np.integer):
        return str(int(value))
    if isinstance(value, float | np.floating) and math.isfinite(value):
        return f"({float(value)!r})"
    return {long: short for short, long in NUMBERS.items()}[dtype_name(value)]


def files() -> list[Path]:
    return sorted(FOLDER.glob("*.cu"))


def _declared_constants(path: Path) -> dict[str, list[str]]:
    lines = re.findall(r"^// Compiled per: (.*)", path.read_text(encoding="utf-8"), re.M)
    pairs = (word.split("=") for line in lines for word in line.split())
    return {name: values.split("|") for name, values in pairs}


def examples(path: Path) -> list[dict[str, str]]:
    """A few sets of constants that, together, hold every value that the file lists."""
    declared = _declared_constants(path)
    turns = {name: itertools.cycle(values) for name, values in declared.items()}
    count = max(map(len, declared.values()), default=1)
    return [{name: next(values) for name, values in turns.items()} for _ in range(count)]


def read(path: Path, constants: Mapping[str, str]) -> CudaSource:
    if (declared := _declared_constants(path).keys()) != constants.keys():
        raise TypeError(f"{path.name} is compiled per {sorted(declared)}, not {sorted(constants)}.")
    defines = "".join(f"#define {name} {constants[name]}\n" for name in sorted(constants))
    text = defines + _with_headers(path, set())
    kernels = {
        name: tuple(_parameter(each, constants, name) for each in listed.split(",") if each.strip())
        for name, listed in _KERNEL.findall(_COMMENT.sub("", text))
    }
    return CudaSource(path.name, text, kernels)


def _with_headers(path: Path, seen: set[str]) -> str:
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        header = _INCLUDE.match(line)
        if header and header[1] not in seen:
            seen.add(header[1])
            lines += [_with_headers(FOLDER / header[1], seen), f'#line {number + 1} "{path.name}"']
        else:
            lines.append("" if header or line == "#pragma once" else line)
    return "\n".join(lines) + "\n"


def _parameter(written: str, constants: Mapping[str, str], kernel: str) -> Parameter:
    if match := _PARAMETER.fullmatch(written.strip()):
        kind, is_pointer = constants.get(match[2], match[2]), "*" in match[3]
        if kind in (NUMBERS.keys() | {"void"} if is_pointer else NUMBERS.keys() - {"f16"}):
            return Parameter(match[4], kind, is_pointer, bool(match[1]))
    raise TypeError(f"The launcher cannot check `{written.strip()}`, a parameter of {kernel}.")
