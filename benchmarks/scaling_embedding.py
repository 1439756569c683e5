"""Embeddings and links on several ranks: `python -m benchmarks.scaling_embedding`.

Two ranks of one thread are set against two independent processes, which each do the whole job at
the same time. That is what the machine's two cores can give.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import links
from benchmarks.embedding import blogcatalog, generated, graph_of
from benchmarks.harness import Side, compare, main, verify
from benchmarks.ranks import on_ranks
from benchmarks.triples import files_of, mrr_of_model

SIZE = (20_000, 200_000)
# Distinct words, and all words. The longer has the size of text8.
TEXTS = {"short text": (20_000, 2_000_000), "long text": (71_000, 17_000_000)}


def _text(words, tokens):
    shares = np.cumsum(1 / np.arange(1, words + 1))
    return np.searchsorted(shares, np.random.default_rng(0).random((tokens // 20, 20)) * shares[-1])


def _data(name):
    import graphmill as gm

    if name in TEXTS:
        return _text(*TEXTS[name])
    if name == "fb15k-237":
        return gm.read_graph(files_of(name)[0])
    return graph_of(name) if name == "blogcatalog" else gm.load(generated(*SIZE))


def train(group, method, data, folder, together, **settings):
    import graphmill as gm

    make, small = getattr(gm, method), gm.generate_graph(100, 500)
    settings |= {"threads": 1, "group": group if together else None}
    # A small fit loads the kernels.
    make(**settings | {"epochs": 1}).fit(_text(50, 1000) if data in TEXTS else small)
    data, sent = _data(data), group.bytes_sent
    group.all_reduce(0)
    trainer = make(**settings)
    history = trainer.fit(data, save_to=Path(folder) / ("model" if together else str(group.rank)))
    verify(history[-1]["trace"][-1] < history[0]["trace"][0], "the loss fell")
    seconds = sum(epoch["seconds"] for epoch in history)
    return {
        "work": sum(epoch["samples"] for epoch in history),
        "seconds": seconds,
        "loss": history[-1]["loss"],
        **{
            f"{name}_share": sum(epoch["phases"].get(name, 0) for epoch in history) / seconds
            for name in ("merge", "wait", "sample")
        },
        "sent_MB": (group.bytes_sent - sent) / 1e6,
    }


def pair(together, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        both = on_ranks(2, train, folder=folder, together=together, **arguments)
    seconds = [each["seconds"] for each in both]
    return both[0] | {"seconds": max(seconds) if together else 1 / sum(1 / x for x in seconds)}


def _speed(rounds, unit, **work):
    _data(work["data"])  # so that the ranks do not make its files at once
    sides = [
        Side("2 ranks", pair, {"together": True, **work}),
        Side("2 independent processes", pair, {"together": False, **work}),
    ]
    compare(f"{work['method']} on {work['data']}, a thread a process", unit, sides, rounds)


def deepwalk(rounds):
    _speed(rounds, "pairs", method="DeepWalk", data="generated")


def line(rounds):
    _speed(rounds, "samples", method="LINE", data="generated")


def word2vec(rounds):
    _speed(rounds, "pairs", method="Word2Vec", data="short text")


def word2vec_long(rounds):
    _speed(rounds, "pairs", method="Word2Vec", data="long text")


def link_prediction(rounds):
    _speed(rounds, "triples", method="LinkPredictor", data="fb15k-237", epochs=6, **links.EQUAL)


def quality(rounds):
    import graphmill as gm
    from graphmill.evaluation.classification import classify_nodes

    cases = [("DeepWalk", "blogcatalog", {}), ("LINE", "blogcatalog", {})]
    cases += [("LinkPredictor", "fb15k-237", {"epochs": 6, **links.EQUAL})]
    for method, data, settings in cases:
        _data(data)
        for count in (4, 1):
            scores = []
            for seed in range(rounds):
                with tempfile.TemporaryDirectory() as folder:
                    given = {"method": method, "data": data, "together": True, "seed": seed}
                    on_ranks(count, train, folder=folder, **given, **settings)
                    model = gm.load(Path(folder) / "model")
                    scores.append(
                        classify_nodes(model.vectors, blogcatalog()[1])["micro_f1"]
                        if data == "blogcatalog"
                        else mrr_of_model(data, model)
                    )
            print(f"{method} on {data}, {count} ranks: {np.mean(scores):.4f}", flush=True)


if __name__ == "__main__":
    main(deepwalk, line, word2vec, word2vec_long, link_prediction, quality)
