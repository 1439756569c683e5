"""Writes a recommender's factors in Harp's files."""

import math
from pathlib import Path

import numpy as np

from graphmill.base.errors import InputError, option
from graphmill.base.threads import spans
from graphmill.factorization.factors import Factors
from graphmill.factorization.ratings import Ratings
from graphmill.io import output
from graphmill.io.vector_files import ExportOptions, refuse_ids, write_vector_lines

_VALUES_AT_ONCE = 1 << 24


def write_harp(
    path: Path, factors: Factors, seen: Ratings, biases: bool, rmse: float, options: ExportOptions
) -> list[Path]:
    """Writes the users in W-n, the items in H-n, and `evaluation`, as Harp's SGD does. Harp has no
    biases, so they become two more columns, and a product is still a prediction."""
    for name in ("node_type", "replace_spaces"):
        if getattr(options, name) is not None:
            raise InputError(f"{option(name)} does not apply to Harp's files. Leave it out.")
    w, h = [factors.users[:, : factors.dim]], [factors.items[:, : factors.dim]]
    if biases:
        w += [factors.user_biases + np.float32(factors.offset), np.ones_like(factors.user_biases)]
        h += [np.ones_like(factors.item_biases), factors.item_biases]
    sides = {"W": (seen.user_map.to_arrow(), w), "H": (seen.item_map.to_arrow(), h)}
    refusal = "has a blank or a colon, which Harp's files cannot hold."
    for ids, _ in sides.values():
        refuse_ids(ids, r"^$|[\x00-\x20:]", f"{refusal} Pass {option('format', 'parquet')}.")
    names, threads = [], options.threads
    with output.writing_folder(path) as folder:
        for side, (ids, columns) in sides.items():
            for number, rows in enumerate(np.array_split(np.arange(len(ids)), options.slices or 1)):
                names.append(f"{side}-{number}")
                with output.writing(folder / names[-1]) as file:
                    for start, stop in spans(len(rows), _VALUES_AT_ONCE // factors.dim):
                        some = rows[start:stop]
                        lines = ids.take(some), np.column_stack([each[some] for each in columns])
                        write_vector_lines(file, *lines, separator=" : ", threads=threads)
        if not math.isnan(rmse):
            names.append("evaluation")
            with output.writing(folder / names[-1]) as file:
                file.write(f"{rmse!r}\n".encode())
    return [path / name for name in names]
