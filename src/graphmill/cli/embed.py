from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

from graphmill.base.errors import InputError, option, printable, quote
from graphmill.cli.command import Result
from graphmill.cli.options import From, Given, Init, Output, Resume, build
from graphmill.embedding.embedding import KIND, Embedding
from graphmill.embedding.methods import LINE, DeepWalk, Node2Vec
from graphmill.graph.read import GraphReading, read_graph
from graphmill.io import store

_METHODS: dict[str, type[DeepWalk | LINE]] = {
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
    read = read_graph(graph, threads=trainer.threads, edge_ids=False, **reading)
    return saved(trainer.fit(read, output / store.CHECKPOINTS, resume, init), output, started)


def saved(model: Embedding, output: Path, started: float) -> Result:
    """Saves a model that was begun at the time `started`, and describes its training."""
    model.save(output)
    loss, seconds = model.history[-1]["loss"], perf_counter() - started
    fields = {
        "method": model.settings["method"],
        "vectors": len(model),
        "dim": model.dim,
        "loss": loss,
        "samples": sum(epoch["samples"] for epoch in model.history),
        "training_seconds": sum(epoch["seconds"] for epoch in model.history),
        "seconds": seconds,
        "output": output,
    }
    summary = f"Saved {len(model):,} vectors of length {model.dim} to {printable(output)}"
    return Result(fields, [f"{summary}: loss {loss:.4f}, {seconds:.1f} s."])
