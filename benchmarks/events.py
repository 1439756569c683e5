"""The default command on real event logs, beside implicit's ALS. One NumPy scorer judges both.

graphmill gets no option but those that name columns or skip rows.
"""

import functools
import gzip
import itertools
import json
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.als import blas_threads
from benchmarks.commands import command
from benchmarks.harness import DATA, THREADS, WORKLOADS, Side, compare, main, peak_memory, run

# Those of the best Recall@20 that were found for it.
GOWALLA_SETTINGS = {"factors": 256, "regularization": 100, "alpha": 100}
LADDERS = {
    "scale": ("none", "log"),
    "regularization": (3, 10, 30, 100, 300, 1000, 3000),
    "alpha": (1, 3, 10, 30, 100, 300),
    "factors": (16, 32, 64, 128, 256, 512),
}
FIRST = {"scale": "log", "regularization": 100, "alpha": 10, "factors": 64}
RETAIL_COLUMNS = "user=CustomerID,item=StockCode,count=Quantity,time=InvoiceDate"


def matrix_of(users, items, values, shape):
    from scipy.sparse import csr_matrix

    return csr_matrix((np.asarray(values, np.float32), (users, items)), shape)


def scores_of(lists, test):
    """Recall and NDCG of a list for each row of `test` that is not empty."""
    counts, users = np.diff(test.indptr), np.flatnonzero(np.diff(test.indptr))
    hits = (test[users[:, None], np.asarray(lists)].toarray() > 0) & (np.asarray(lists) >= 0)
    gains = 1 / np.log2(np.arange(2, 2 + hits.shape[1]))
    ideal = gains.cumsum()[np.minimum(counts[users], len(gains)) - 1]
    return {"recall": np.mean(hits.sum(1) / counts[users]), "ndcg": np.mean(hits @ gains / ideal)}


def saved_split(name):
    """Training and test matrices, and the ids of their rows and columns."""
    from scipy.sparse import load_npz

    folder = WORKLOADS / name
    matrices = [load_npz(folder / f"{part}.npz") for part in ("train", "test")]
    return *matrices, np.load(folder / "users.npy"), np.load(folder / "items.npy")


def save_split(name, train, test):
    """Of frames with user, item and count. The test keeps new pairs of known users and items."""
    from scipy.sparse import save_npz

    folder = WORKLOADS / name
    folder.mkdir(exist_ok=True)
    users, items = (np.unique(train[side].tolist()) for side in ("user", "item"))
    test = test[test.user.isin(users) & test.item.isin(items)]
    train, test = (
        matrix_of(
            users.searchsorted(part.user.tolist()),
            items.searchsorted(part.item.tolist()),
            part["count"],
            (len(users), len(items)),
        )
        for part in (train, test)
    )
    save_npz(folder / "train.npz", train)
    save_npz(folder / "test.npz", (test > 0) > (train > 0))
    np.save(folder / "users.npy", users)
    np.save(folder / "items.npy", items)
    return folder


def ours(name, path, k, options=()):
    import graphmill as gm

    train, test, users, items = saved_split(name)
    with tempfile.TemporaryDirectory() as folder:
        result, figures = command("factorize", path, *options, "-o", Path(folder, "model"))
        lists = gm.load(Path(folder, "model")).recommend(users[np.diff(test.indptr) > 0], k)
    columns = {item: column for column, item in enumerate(items.tolist())}
    lists = [[columns.get(item, -1) for item, _ in best] for best in lists]
    return figures | {"work": train.nnz} | scores_of(lists, test) | result["chosen"]


def implicit_fit(train, test, k, scale="none", **settings):
    from implicit.cpu.als import AlternatingLeastSquares

    train = train.copy()
    train.data = 1 + np.log1p(train.data) if scale == "log" else np.ones_like(train.data)
    with blas_threads(1):
        model = AlternatingLeastSquares(**settings, num_threads=THREADS, random_state=0)
        started = perf_counter()
        model.fit(train, show_progress=False)
        figures = {"seconds": perf_counter() - started, "peak_bytes": peak_memory()}
        users = np.flatnonzero(np.diff(test.indptr))
        lists = model.recommend(users, train[users], N=k)[0]
    return figures | {"work": train.nnz} | scores_of(lists, test)


def implicit(name, k, settings):
    return implicit_fit(*saved_split(name)[:2], k, **settings)


def implicit_tuned(name, k):
    """Settings that no step of one, or of penalty and alpha together, can better. They are judged
    on the test set itself, which favours the peer."""
    train, test, *_ = saved_split(name)

    @functools.cache
    def score(*values):
        return implicit_fit(train, test, k, **dict(zip(LADDERS, values, strict=True)))["ndcg"]

    def around(settings):
        yield settings
        for names, step in itertools.product([*zip(LADDERS), ("regularization", "alpha")], (-1, 1)):
            places = {name: LADDERS[name].index(settings[name]) + step for name in names}
            if all(0 <= at < len(LADDERS[name]) for name, at in places.items()):
                yield settings | {name: LADDERS[name][at] for name, at in places.items()}

    best = FIRST
    while (better := max(around(best), key=lambda each: score(*each.values()))) != best:
        best = better
    return best


def beside_implicit(name, path, k, rounds, settings=None, options=()):
    if settings is None:
        if not (best := WORKLOADS / name / "implicit.json").exists():
            found = run(Side("implicit", implicit_tuned, {"name": name, "k": k}, "implicit"))
            best.write_text(json.dumps({setting: found[setting] for setting in LADDERS}))
        settings = json.loads(best.read_text())
    work = {"name": name, "k": k}
    sides = [
        Side("graphmill factorize", ours, work | {"path": path, "options": options}),
        Side("implicit, one fit", implicit, work | {"settings": settings}, "implicit"),
    ]
    compare(f"{name}, lists of {k}; implicit with {settings}", "pairs", sides, rounds)


def gowalla(rounds):
    """LightGCN's split."""
    import pandas as pd

    def pairs(part):
        with gzip.open(DATA / "gowalla" / f"{part}.txt.gz") as file:
            rows = [list(map(int, line.split())) for line in file]
        every = [(user, item, 1) for user, *items in rows for item in items]
        return pd.DataFrame(every, columns=["user", "item", "count"])

    save_split("gowalla", pairs("train"), pairs("test"))
    beside_implicit("gowalla", DATA / "gowalla" / "train.txt.gz", 20, rounds, GOWALLA_SETTINGS)


def retail(rounds):
    """The last fifth of known customers' purchases is the test. graphmill reads the rows before it
    as they are, with returns and with rows that lack a customer."""
    import pandas as pd

    rows = pd.read_csv(DATA / "online-retail" / "retail.csv.xz", dtype={"StockCode": str})
    names = {"CustomerID": "user", "StockCode": "item", "Quantity": "count"}
    bought = rows[rows.CustomerID.notna() & (rows.Quantity > 0)].rename(columns=names)
    bought, cut = bought.astype({"user": int}), np.sort(bought.InvoiceDate)[len(bought) * 4 // 5]
    is_test = bought.InvoiceDate >= cut
    path = save_split("retail", bought[~is_test], bought[is_test]) / "train.csv"
    rows[rows.InvoiceDate < cut].to_csv(path, index=False)
    options = "--columns", RETAIL_COLUMNS, "--skip-bad-rows"
    beside_implicit("retail", path, 10, rounds, options=options)


def steam(rounds):
    """A fifth of the pairs, at random, is the test."""
    import pandas as pd

    rows = pd.read_csv(DATA / "steam" / "steam-200k.csv.gz")
    played = rows.iloc[:, :3].set_axis(["user", "item", "count"], axis=1)
    pair = played.groupby(["user", "item"]).ngroup()
    is_test = np.random.default_rng(0).random(len(rows))[pair] < 0.2
    path = save_split("steam", played[~is_test], played[is_test]) / "train.csv"
    rows[~is_test].to_csv(path, index=False)
    beside_implicit("steam", path, 10, rounds)


if __name__ == "__main__":
    main(gowalla, retail, steam)
