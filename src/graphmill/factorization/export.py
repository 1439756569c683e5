"""Writes a recommender for other tools: Harp's W-n, H-n and evaluation, or the items' vectors."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphmill.base.errors import InputError, option, quote
from graphmill.base.threads import spans
from graphmill.io import output
from graphmill.io.vector_files import FORMATS, ExportOptions, write_vectors
from graphmill.io.vector_lines import refuse_ids, write_vector_lines

if TYPE_CHECKING:
    from graphmill.factorization.model import Recommender

_VALUES_AT_ONCE = 1 << 24


def export(
    model: "Recommender", path: Path, format: str | None, settings: ExportOptions
) -> list[Path]:
    if format not in (None, "harp", *FORMATS):
        choices = ", ".join(["harp", *FORMATS])
        raise InputError(f"{option('format')} is {quote(format)}, but must be one of {choices}.")
    if settings.node_type not in (None, "user", "item"):
        raise InputError(
            f"{option('node_type')} is {quote(settings.node_type)}, but must be user or item."
        )
    if format == "harp" or (format is None and not path.suffix and path.name != "-"):
        for name in ("node_type", "replace_spaces"):
            if getattr(settings, name) is not None:
                raise InputError(f"{option(name)} does not apply to Harp's files. Leave it out.")
        return _write_harp(model, path, settings.slices or 1, settings.threads)
    options = {name: getattr(settings, name) for name in ("replace_spaces", "slices", "threads")}
    if settings.node_type == "user":
        return write_vectors(path, format, model._users.to_arrow(), model.user_factors, **options)
    return write_vectors(path, format, model._items.to_arrow(), model.item_factors, **options)


def _write_harp(model: "Recommender", path: Path, slices: int, threads: int | None) -> list[Path]:
    """Harp has no biases, so they become two more columns, and a product is still a prediction."""
    user_terms = model.user_biases + np.float32(model._factors.offset)
    sides = {
        "W": (model._users.to_arrow(), model.user_factors, (user_terms, np.ones_like(user_terms))),
        "H": (
            model._items.to_arrow(),
            model.item_factors,
            (np.ones_like(model.item_biases), model.item_biases),
        ),
    }
    for ids, _, _ in sides.values():
        refuse_ids(
            ids,
            r"^$|[\x00-\x20:]",
            "has a blank or a colon, which Harp's files cannot hold. "
            f"Pass {option('format', 'parquet')}.",
        )
    names = []
    with output.writing_folder(path) as folder:
        for side, (ids, factors, terms) in sides.items():
            parts = (factors, *terms) if model._rule.biases else (factors,)
            for number, rows in enumerate(np.array_split(np.arange(len(ids)), slices)):
                names.append(f"{side}-{number}")
                with output.writing(folder / names[-1]) as file:
                    for span in spans(len(rows), _VALUES_AT_ONCE // factors.shape[1]):
                        chosen = rows[slice(*span)]
                        vectors = np.column_stack([part[chosen] for part in parts])
                        lines = ids.take(chosen), vectors
                        write_vector_lines(file, *lines, separator=" : ", threads=threads)
        # As in Harp, pairs with an unseen user or item do not count.
        if not math.isnan(rmse := model.scores.get("test_rmse_warm", math.nan)):
            names.append("evaluation")
            with output.writing(folder / names[-1]) as file:
                file.write(f"{rmse!r}\n".encode())
    return [path / name for name in names]
