from time import perf_counter
from typing import Annotated

import typer

from graphmill import store
from graphmill.base.errors import printable
from graphmill.base.messages import counted
from graphmill.cli.options import From, Given, Init, Output, Resume, file_option
from graphmill.cli.result import Result, training_fields
from graphmill.factorization.model import Recommender
from graphmill.factorization.trainer import MatrixFactorization
from graphmill.io.options import ReadOptions


def run(
    ratings: Annotated[
        str,
        typer.Argument(help="A file, folder or glob of user, item and, unless clicks, rating."),
    ],
    output: Output,
    settings: Annotated[Given, From(MatrixFactorization)],
    reading: Annotated[Given, From(ReadOptions)],
    test: Annotated[str | None, file_option("Ratings to score, and never to learn from.")] = None,
    resume: Resume = False,
    init: Init = None,
) -> Result:
    """Example: graphmill factorize ratings.csv --test held-out.csv -o model"""
    started, trainer = perf_counter(), MatrixFactorization(**settings)
    checkpoints = output / store.CHECKPOINTS
    trained = trainer.fit_shard(ratings, test, checkpoints, resume, init, output, reading)
    model, seconds = trained.own, perf_counter() - started
    fields = {
        **trained.sizes,
        **training_fields(model.history, seconds),
        "train_rmse": None,
        "test_rmse": None,
        **model.scores,
    }
    saved = f"Saved a recommender of rank {trainer.rank} to {printable(output)}"
    lines = [f"{saved}: {counted(len(model.history), 'epoch')}, {seconds:.1f} s.", *_said(model)]
    if (ranks := trained.split.group.size) > 1:
        # After a resume, earlier epochs may have had other ranks.
        by_rank = [epoch.get("phases_by_rank", []) for epoch in model.history]
        epochs = [phases for phases in by_rank if len(phases) == ranks]
        for name, phase in (("compute", "train"), ("wait", "wait")):
            spent = [sum(epoch[rank].get(phase, 0) for epoch in epochs) for rank in range(ranks)]
            fields[f"{name}_seconds"] = spent
            lines.append(f"{name.title()} time of a rank: {min(spent):.1f} to {max(spent):.1f} s")
    return Result(fields, lines)


def _said(model: Recommender) -> list[str]:
    scores, k, lines = model.scores, model.settings["k"], []
    for name in ("train", "validation", "test"):
        if f"{name}_rmse" in scores:
            lines.append(f"{name.title()} RMSE {scores[f'{name}_rmse']:.4f}")
        elif f"{name}_ndcg" in scores:
            recall, ndcg = scores[f"{name}_recall"], scores[f"{name}_ndcg"]
            lines.append(f"{name.title()} recall at {k} {recall:.4f}, NDCG at {k} {ndcg:.4f}")
    if cold := scores.get("test_cold_pairs"):
        lines[-1] += f"; {cold:,} of {scores['test_pairs']:,} pairs have an unseen user or item"
        if "test_rmse_warm" in scores and cold < scores["test_pairs"]:
            lines[-1] += f" ({scores['test_rmse_warm']:.4f} without them)"
    return lines
