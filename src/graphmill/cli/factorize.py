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
    shard = trainer.fit_shard(ratings, test, checkpoints, resume, init, output, reading)
    model, seconds = shard.model, perf_counter() - started
    fields = {
        **shard.sizes,
        **training_fields(model.history, seconds),
        "train_rmse": None,
        "test_rmse": None,
        **model.scores,
    }
    saved = f"Saved a recommender of rank {trainer.rank} to {printable(output)}"
    lines = [f"{saved}: {counted(len(model.history), 'epoch')}, {seconds:.1f} s."]
    lines += _score_lines(model)
    if (workers := shard.group.size) > 1:
        # After a resume, earlier epochs may have had another number of processes.
        timings = [epoch.get("phases_by_rank", []) for epoch in model.history]
        epochs = [phases for phases in timings if len(phases) == workers]
        for name, phase in (("compute", "train"), ("wait", "wait")):
            spent = [sum(epoch[n].get(phase, 0) for epoch in epochs) for n in range(workers)]
            fields[f"{name}_seconds"] = spent
            lines.append(f"{name.title()} time per process: {min(spent):.1f} to {max(spent):.1f} s")
    return Result(fields, lines)


def _score_lines(model: Recommender) -> list[str]:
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
