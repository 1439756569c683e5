"""The speed of implicit ALS and of serving, beside implicit and irspack, and on two ranks.

All sides minimise one loss: the squared score of every pair, the penalty times every vector's
squared norm, and for each click (1 + confidence) (1 - score)^2 in place of its squared score.
Each takes its default number of conjugate-gradient steps: we 2, and the peers 3.
"""

import itertools
from time import perf_counter

import numpy as np

from benchmarks.factorization import movielens_10m
from benchmarks.harness import THREADS, WORKLOADS, Side, compare, main, peak_memory, verify
from benchmarks.ranks import on_ranks

ITERATIONS, PENALTY, CONFIDENCE = 6, 100, 4
SERVED_RANK, SINGLE_USERS = 64, 2000


def clicks_file():
    """MovieLens-10M as a CSR of clicks, with no empty row or column."""
    path = WORKLOADS / "movielens-clicks.npz"
    if not path.exists():
        import graphmill as gm

        matrix = gm.read_ratings(movielens_10m()["train"]).to_scipy()
        np.savez(path, indptr=matrix.indptr.astype(np.int32), indices=matrix.indices.astype("i4"))
    return path


def load_clicks(path, value=1):
    from scipy.sparse import csr_matrix

    with np.load(path) as saved:
        indptr, indices = saved["indptr"], saved["indices"]
    return csr_matrix((np.full(len(indices), value, np.float32), indices, indptr))


def loss_of(users, items, clicks):
    """For each click, by the same NumPy for every side."""
    users, items = np.asarray(users, np.float64), np.asarray(items, np.float64)
    total = np.sum((users.T @ users) * (items.T @ items))
    total += PENALTY * (np.square(users).sum() + np.square(items).sum())
    for user, (start, stop) in enumerate(itertools.pairwise(clicks.indptr)):
        scores = items[clicks.indices[start:stop]] @ users[user]
        total += ((1 + CONFIDENCE) * (1 - scores) ** 2 - scores**2).sum()
    return total / clicks.nnz


def trainer(rank, epochs=ITERATIONS, **more):
    import graphmill as gm

    settings = {"regularization": PENALTY, "confidence": CONFIDENCE, "threads": THREADS} | more
    return gm.ALS(rank=rank, epochs=epochs, **settings)


def implicit_model(rank, iterations=ITERATIONS):
    from implicit.cpu.als import AlternatingLeastSquares

    return AlternatingLeastSquares(
        rank, PENALTY, iterations=iterations, num_threads=THREADS, random_state=0
    )


def blas_threads(count):
    """implicit asks for one, beside its own threads."""
    import scipy.linalg  # noqa: F401  # its BLAS must be loaded, to be limited
    from threadpoolctl import threadpool_limits

    return threadpool_limits(count, "blas")


# An iteration


def iteration_figures(seconds, users, items, clicks):
    figures = {"seconds": np.median(seconds), "work": clicks.nnz, "peak_bytes": peak_memory()}
    return figures | {"loss": loss_of(users, items, clicks)}


def our_iterations(path, rank, text=None):
    """From the peers' matrix, or from the `text` that it was made of."""
    if text is None:
        model = trainer(rank).fit(clicks := load_clicks(path))
    else:
        model = trainer(rank).fit(text, columns="user,item")
    seconds, peak = [epoch["seconds"] for epoch in model.history], peak_memory()
    clicks = clicks if text is None else load_clicks(path)
    figures = iteration_figures(seconds, model.user_factors, model.item_factors, clicks)
    verify(abs(model.history[-1]["loss"] / figures["loss"] - 1) < 1e-3, "the reported loss is true")
    return figures | {"peak_bytes": peak}


def implicit_iterations(path, rank):
    clicks, seconds = load_clicks(path, 1 + CONFIDENCE), []
    with blas_threads(1):
        model = implicit_model(rank)
        model.fit(clicks, False, lambda iteration, spent, loss: seconds.append(spent))
    return iteration_figures(seconds, model.user_factors, model.item_factors, clicks)


def irspack_iterations(path, rank):
    from irspack import IALSRecommender

    clicks, seconds = load_clicks(path, CONFIDENCE), []
    same_loss = {"alpha0": 1, "nu": 0, "reg": PENALTY, "loss_type": "ORIGINAL"}
    model = IALSRecommender(clicks, rank, solver_type="CG", n_threads=THREADS, **same_loss)
    with blas_threads(1):
        model.start_learning()
        for _ in range(ITERATIONS):
            started = perf_counter()
            model.run_epoch()
            seconds.append(perf_counter() - started)
    return iteration_figures(
        seconds, model.get_user_embedding(), model.get_item_embedding(), clicks
    )


def iterations_at(rank, rounds):
    work = {"path": clicks_file(), "rank": rank}
    sides = [
        Side("graphmill", our_iterations, work | {"text": movielens_10m()["train"]}),
        Side("graphmill, from a matrix", our_iterations, work),
        Side("implicit", implicit_iterations, work, "implicit"),
        Side("irspack", irspack_iterations, work, "implicit"),
    ]
    found = compare(f"An ALS iteration on MovieLens-10M, rank {rank}", "clicks", sides, rounds)
    ours, *theirs = (figures["loss"] for figures in found.values())
    verify(
        all(0.95 < ours / each < 1.0001 for each in theirs), "our loss is theirs, or a little less"
    )


def rank_64(rounds):
    iterations_at(64, rounds)


def rank_128(rounds):
    iterations_at(128, rounds)


# Serving


def served_model():
    """A saved model, and its factors for the peer."""
    folder = WORKLOADS / "movielens-als"
    if not (factors := folder.with_suffix(".npz")).exists():
        model = trainer(SERVED_RANK).fit(load_clicks(clicks_file()))
        model.save(folder)
        np.savez(factors, users=model.user_factors, items=model.item_factors)
    return {"path": clicks_file(), "folder": folder, "factors": factors}


def serving_figures(clicks, factors, for_all, **for_one):
    """Each function gives lists of 10 items, which are checked. All but the first take a user."""
    with np.load(factors) as saved:
        users, items = saved["users"], saved["items"]
    some = np.linspace(0, len(users) - 1, SINGLE_USERS, dtype=int).tolist()
    scores = users[some] @ items.T
    scores[clicks[some].nonzero()] = -np.inf
    best, figures = np.argsort(-scores)[:, :10], {}

    def check(lists, least, what):
        shared = np.mean([np.isin(a, b).mean() for a, b in zip(lists, best, strict=True)])
        verify(shared > least, f"the lists for {what} hold the best unseen items")

    for name, serve in for_one.items():
        serve(0)
        started = perf_counter()
        lists = [serve(user) for user in some]
        figures[f"{name}_ms"] = (perf_counter() - started) / len(some) * 1e3
        check(lists, 0.98 if name == "one_user" else 0.9, name)
    started = perf_counter()
    lists = for_all()
    figures |= {"seconds": perf_counter() - started, "work": len(users)}
    check(
        [[each if np.isscalar(each) else each[0] for each in lists[u]] for u in some], 0.98, "all"
    )
    return figures


def our_serving(path, folder, factors):
    import graphmill as gm

    model, clicks = gm.load(folder), load_clicks(path)
    model.recommend([0, 1], threads=THREADS)

    def history(user):
        return clicks.indices[clicks.indptr[user] : clicks.indptr[user + 1]]

    def folded_in(user):
        new = model.fold_in({-1: history(user)}, keep_others=False)
        return [item for item, _ in new.recommend(-1)]

    return serving_figures(
        clicks,
        factors,
        lambda: model.recommend(model.user_ids, threads=THREADS),
        one_user=lambda user: [item for item, _ in model.recommend(user)],
        new_user=lambda user: [item for item, _ in model.recommend_for(history(user))],
        folded_in=folded_in,
    )


def implicit_serving(path, folder, factors, blas):
    """Its users' rows are cut from the matrix beforehand, which would take longer than the call."""
    clicks = load_clicks(path, 1 + CONFIDENCE)
    some = np.linspace(0, clicks.shape[0] - 1, SINGLE_USERS, dtype=int).tolist()
    rows = {user: clicks[user] for user in some}
    with blas_threads(blas), np.load(factors) as saved:
        model = implicit_model(SERVED_RANK)
        model.user_factors, model.item_factors = saved["users"], saved["items"]
        return serving_figures(
            clicks,
            factors,
            lambda: model.recommend(np.arange(clicks.shape[0]), clicks)[0],
            one_user=lambda user: model.recommend(user, rows[user])[0],
            new_user=lambda user: model.recommend(user, rows[user], recalculate_user=True)[0],
        )


def serving(rounds):
    work = served_model()
    sides = [Side("graphmill", our_serving, work)] + [
        Side(f"implicit, BLAS on {count}", implicit_serving, work | {"blas": count}, "implicit")
        for count in (1, THREADS)
    ]
    compare(f"The 10 best of 10,677 items at rank {SERVED_RANK}", "users", sides, rounds)


# Ranks


def fit_on_rank(group, path, rank, together):
    """Apart, each process trains on all of the data, and the two start at the same moment."""
    clicks = load_clicks(path)
    trainer(rank, 1, threads=1).fit(clicks[:100])
    group.total(0)
    model = trainer(rank, threads=1, group=group if together else None).fit(clicks)
    seconds = np.median([epoch["seconds"] for epoch in model.history])
    return {"seconds": seconds, "loss": loss_of(model.user_factors, model.item_factors, clicks)}


def two_processes(path, rank, together):
    found = on_ranks(2, fit_on_rank, path=path, rank=rank, together=together)
    clicks = load_clicks(path).nnz
    figures = {name: np.mean([each[name] for each in found]) for name in ("seconds", "loss")}
    return figures | {"work": clicks if together else 2 * clicks}


def ranks(rounds):
    work = {"path": clicks_file(), "rank": 128}
    sides = [
        Side("2 ranks", two_processes, work | {"together": True}),
        Side("2 independent processes", two_processes, work | {"together": False}),
    ]
    found = compare("An ALS iteration at rank 128, a thread a process", "clicks", sides, rounds)
    together, apart = (figures["loss"] for figures in found.values())
    verify(abs(together / apart - 1) < 1e-3, "ranks reach the loss of one process")


if __name__ == "__main__":
    main(rank_64, rank_128, serving, ranks)
