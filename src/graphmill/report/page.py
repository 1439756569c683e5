"""One HTML page about any trained model. It runs no script and loads nothing from elsewhere."""

import math
import re
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, Literal

import numpy as np

from graphmill.base.errors import InputError, option
from graphmill.base.mapped import take_rows
from graphmill.base.settings import setting, takes
from graphmill.base.version import VERSION
from graphmill.ctr.model import ClickModel
from graphmill.evaluation.classification import classify_nodes
from graphmill.evaluation.evaluate import VectorModel, extras_of
from graphmill.evaluation.labels import LabelReadOptions, Labels, read_labels
from graphmill.factorization.model import Recommender
from graphmill.io import output
from graphmill.report import charts, clicks, projection
from graphmill.training.model import History

_NOT_SCORES = {"epoch", "loss", "samples", "seconds", "overfit", "penalty"}
_WORDS = {"auc": "AUC", "rmse": "RMSE", "mae": "MAE", "ndcg": "NDCG", "f1": "F1"}
_WORDS |= {"logloss": "log loss", "mrr": "MRR", "adamic-adar": "Adamic-Adar"}
# A baseline's score: the rows that it was scored on, its name, and the measure.
_BASELINE = re.compile(
    r"(test_|validation_|)"
    r"(biases|(?:recent_)?popularity|degree_product|adamic_adar|commonest|base_rate)"
    r"_(rmse|logloss|recall|ndcg|mrr|hits_at_10|auc|micro_f1|macro_f1)"
)


@dataclass(frozen=True, kw_only=True, eq=False)
class ReportOptions(LabelReadOptions):
    title: str | None = setting(None, "The page's heading. By default, the model's name.")
    layout: Literal["tsne", "pca"] | None = setting(
        None,
        "How the map is projected. By default t-SNE, or PCA, which is instant, without the eval "
        "extra.",
    )
    points: int = setting(
        2000,
        "Vectors on the 2-D map: a random sample, or the most frequent words. 0 leaves the map "
        "out.",
        at_least=0,
        at_most=100_000,
    )
    seed: int = setting(0, "Seed of the map and the scores.", at_least=0, at_most=2**64 - 1)


@takes(ReportOptions)
def write_report(model: Any, path: output.File, *, labels: Any = None, **options: Any) -> None:
    """Writes a page with the model's settings, curves, time by phase, scores and a map.

    `labels`, as for `evaluate`, colour the map and add classification scores.

    >>> vectors = gm.Embedding(["ann", "bob", "cy"], np.eye(3))
    >>> gm.write_report(vectors, "report.html", labels={"ann": "staff", "bob": "staff"})
    """
    settings = ReportOptions(**options)
    if not isinstance(model, VectorModel | ClickModel):
        raise InputError(
            f"A report is about a trained model, and this is a {type(model).__name__}. "
            "Name an embedding, a recommender or a click model."
        )
    output.check_file(path)
    scores, pictures, shown = dict(model.scores), [], model.settings
    if isinstance(model, VectorModel):
        (id_map, vectors), extras = model.vectors_by_id(), extras_of(model)
        if isinstance(model, Recommender):  # people can judge the items that they know
            extras = replace(extras, order=np.argsort(-model.support, kind="stable"))
        known = None if labels is None else read_labels(labels, id_map, settings, extras.trained)
        seed = settings.seed
        scores |= _label_scores(vectors, known, seed)
        rows = projection.sample_rows(len(vectors), known, extras, settings.points, seed)
        if len(rows) > 1:
            picture = projection.map_html(id_map, vectors, rows, known, settings.layout, seed)
            nearest = projection.neighbours_html(model, rows)
            pictures = [_row(_section("Map", picture)), _row(_section("Neighbours", nearest))]
    elif labels is not None:
        raise InputError(f"This model has no vectors to colour. Leave out {option('labels')}.")
    if isinstance(model, ClickModel):
        pictures = [_row(*(_section(*each) for each in clicks.sections(model)))]
        shown = clicks.settings_as_run(model)
    said = {"settings", "scores", *model.settings, *scores}
    sizes = {_spoken(name): size for name, size in model.describe().items() if name not in said}
    # A count of the rows that were scored is no score.
    counts = {name: value for name, value in scores.items() if name.endswith(("pairs", "edges"))}
    sizes |= {_spoken(name): count for name, count in counts.items()}
    parts = [
        _tiles({name: x for name, x in scores.items() if name not in counts}, model.history),
        *pictures,
        _row(*_curves(model.history), _time(model.history)),
        _row(_section("Settings", charts.facts(shown))),
        _row(_section("Size", charts.facts(sizes))),
        _row(_epochs(model.history)),
    ]
    page = _page(settings.title or type(model).__name__, repr(model).strip("<>"), parts)
    with output.writing(path) as file:
        file.write(page.encode())


def _label_scores(vectors: Any, labels: Labels | None, seed: int) -> dict[str, float]:
    if labels is None or len(labels.names) < 2 or len(labels.rows) < 2:
        return {}
    return classify_nodes(take_rows(vectors, labels.rows), labels.membership, seed=seed)


def _spoken(name: str) -> str:
    """`test_rmse` as "test RMSE"."""
    words = str(name).replace("adamic_adar", "adamic-adar").split("_")
    return " ".join(_WORDS.get(word, word) for word in words)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _total(history: History, name: str) -> float:
    return sum(epoch[name] for epoch in history if _is_number(epoch.get(name)))


def _tiles(scores: dict[str, float], history: History) -> str:
    """Each score above its baselines'."""
    remarks = _baselines(scores)
    tiles = [
        (_spoken(name), charts.shown(value), remarks.get(name, []))
        for name, value in scores.items()
        if not _BASELINE.fullmatch(name)
    ]
    if history:
        tiles.append(("last epoch's loss", charts.shown(history[-1].get("loss")), []))
        tiles.append(("training time", charts.duration(_total(history, "seconds")), []))
    return charts.tiles(tiles)


def _baselines(scores: dict[str, float]) -> dict[str, list[str]]:
    """Remarks, by the name of the model's own score."""
    remarks: dict[str, list[str]] = {}
    for found in filter(None, map(_BASELINE.fullmatch, scores)):
        (part, baseline, measure), theirs = found.groups(), scores[found[0]]
        ours = scores.get(part + measure, math.nan)
        is_worse = ours > theirs if measure in ("rmse", "logloss") else ours < theirs
        # Rows of one label have no AUC, and their own rate predicts them perfectly.
        is_fair = baseline != "base_rate" or not math.isnan(scores.get(f"{part}auc", math.nan))
        is_worse = is_worse and is_fair and charts.shown(ours) != charts.shown(theirs)
        remarks.setdefault(part + measure, []).append(
            f"{_spoken(baseline)}: {charts.shown(theirs)}{'; the model does worse' * is_worse}"
        )
    return remarks


def _score_names(history: History) -> list[str]:
    names = (name for epoch in history for name, value in epoch.items() if _is_number(value))
    return [name for name in dict.fromkeys(names) if name not in _NOT_SCORES]


def _loss_points(history: History) -> list[tuple[float, float]]:
    """A short run is drawn from the losses within its epochs, where the loop kept them."""
    points = []
    for before, epoch in enumerate(history):
        losses = (len(history) < 5 and epoch.get("trace")) or [epoch.get("loss")]
        points += [(before + (i + 1) / len(losses), loss) for i, loss in enumerate(losses)]
    return [(at, loss) for at, loss in points if _is_number(loss)]


def _curves(history: History) -> list[str]:
    """A chart for the loss, and one for each measure, which its train and test forms share."""
    by_measure = {"Training loss": {"loss": _loss_points(history)}}
    for name in _score_names(history):
        measure = _spoken(re.sub(r"^(train|test|validation|valid)_", "", name))
        values = [(at, epoch.get(name, math.nan)) for at, epoch in enumerate(history, 1)]
        series = by_measure.setdefault(measure[:1].upper() + measure[1:], {})
        series[_spoken(name)] = [(at, value) for at, value in values if _is_number(value)]
    return [
        _section(title, charts.curves(series, len(history)))
        for title, series in by_measure.items()
        if all(series.values())
    ]


def _time(history: History) -> str:
    seconds: dict[str, float] = {}
    for epoch in history:
        for phase, spent in epoch.get("phases", {}).items():
            seconds[phase] = seconds.get(phase, 0.0) + spent
    if not seconds:
        return ""
    samples, whole = _total(history, "samples"), sum(seconds.values())
    rates = [("epochs", len(history)), ("samples", samples)]
    rates += [("samples a second", samples / whole)] if whole else []
    return _section("Time by phase", charts.shares(seconds) + charts.table(rates, "pairs"))


def _epochs(history: History) -> str:
    if not history:
        return ""
    names = ["epoch", "loss", *_score_names(history), "samples", "seconds"]
    rows = [[epoch.get(name, "") for name in names] for epoch in history]
    figures = charts.table(rows, "figures", list(map(_spoken, names)))
    return f"<section><details><summary>Every epoch</summary>{figures}</details></section>"


def _section(title: str, body: str) -> str:
    return f"<section><h2>{charts.text(title)}</h2>{body}</section>" if body else ""


def _row(*sections: str) -> str:
    return f'<div class="row">{"".join(sections)}</div>' if any(sections) else ""


def _page(title: str, summary: str, parts: list[str]) -> str:
    style = resources.files("graphmill.report").joinpath("report.css").read_text("utf-8")
    style += "".join(
        f".map:has(li.c{colour}:hover) circle.c{colour} {{ opacity: 1; }}\n"
        for colour in range(charts.COLOURS + 1)
    )
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{charts.text(title)}</title>
<style>
{style}</style>
</head>
<body>
<header><h1>{charts.text(title)}</h1><p>{charts.text(summary)}</p></header>
{body}
<footer>Written by graphmill {VERSION}</footer>
</body>
</html>
"""
