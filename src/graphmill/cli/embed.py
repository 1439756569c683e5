from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from graphmill.base.errors import InputError, option, printable, quote
from graphmill.cli.command import Result
from graphmill.cli.options import From, Given, Init, Output, Resume, build
from graphmill.embedding.embedding import KIND
from graphmill.embedding.fitting import Method
from graphmill.embedding.methods import LINE, DeepWalk, Node2Vec
from graphmill.graph.spread import read_replicated
from graphmill.graph.stream import GraphReading
from graphmill.io import store

_METHODS: dict[str, type[Method]] = {
    "deepwalk": DeepWalk,
    "node2vec": Node2Vec,
    "line": LINE,
}


def run(
    graph: Annotated[
        str, typer.Argument(help="An edge file, a folder or glob of them, or a saved graph.")
    ],
    output: Output,
    settings: Annotated[Given, From(*_METHODS.values())],
    reading: Annotated[Given, From(GraphReading, without=("threads", "edge_ids"))],
    method: Annotated[
        str, typer.Option(metavar="|".join(_METHODS), help="How to learn.")
    ] = "deepwalk",
    resume: Resume = False,
    init: Init = None,
) -> Result:
    """Example: graphmill embed edges.csv -o vectors"""
    started = perf_counter()
    if method.lower() not in _METHODS:
        raise InputError(
            f"{option('method')} is {quote(method)}, but must be one of {', '.join(_METHODS)}."
        )
    trainer = build(_METHODS[method.lower()], settings)
    store.check_destination(output, KIND)
    read = read_replicated(graph, trainer.group, threads=trainer.threads, edge_ids=False, **reading)
    return fitted(trainer, read, output, resume, init, started)


def fitted(
    trainer: Method, data: Any, output: Path, resume: bool, init: Path | None, started: float
) -> Result:
    """Trains and saves a model, and describes a run that began at the time `started`."""
    history = trainer.fit(data, output / store.CHECKPOINTS, resume, init, save_to=output)
    vectors = store.open_store(output).meta["ids"]["count"]
    loss, seconds = history[-1]["loss"], perf_counter() - started
    fields = {
        "method": type(trainer).__name__.lower(),
        "vectors": vectors,
        "dim": trainer.dim,
        "loss": loss,
        "samples": sum(epoch["samples"] for epoch in history),
        "training_seconds": sum(epoch["seconds"] for epoch in history),
        "seconds": seconds,
        "output": output,
    }
    summary = f"Saved {vectors:,} vectors of length {trainer.dim} to {printable(output)}"
    return Result(fields, [f"{summary}: loss {loss:.4f}, {seconds:.1f} s."])
