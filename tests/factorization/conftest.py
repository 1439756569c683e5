import numpy as np
import pytest

import graphmill as gm


@pytest.fixture(scope="session")
def planted():
    """(train, test) columns from a model of rank 3 with biases, and noise of 0.1."""
    random = np.random.default_rng(0)
    user, item = np.divmod(random.choice(600 * 200, 44_000, replace=False), 200)
    tastes, traits = random.normal(size=(600, 3)), random.normal(size=(200, 3))
    rating = 3 + (tastes[user] * traits[item]).sum(1) / 2 + random.normal(0, 0.1, len(user))
    rating += random.normal(0, 0.3, 600)[user] + random.normal(0, 0.3, 200)[item]
    columns = user, item, rating.astype(np.float32)
    return tuple(each[:40_000] for each in columns), tuple(each[40_000:] for each in columns)


@pytest.fixture(scope="session")
def clicks():
    """(train, test): user u clicks 20 of the 50 items whose number is u's modulo 10."""
    random = np.random.default_rng(1)
    item = np.array([random.choice(50, 20, replace=False) * 10 + u % 10 for u in range(800)])
    user = np.broadcast_to(np.arange(800)[:, None], item.shape)
    return tuple((user[:, part].ravel(), item[:, part].ravel()) for part in np.s_[:16, 16:])


@pytest.fixture(scope="session")
def model(planted):
    return gm.MatrixFactorization(rank=8, deterministic=True).fit(*planted)


@pytest.fixture(scope="session")
def click_model(clicks):
    return gm.MatrixFactorization(rank=12, deterministic=True).fit(*clicks)


@pytest.fixture(scope="session")
def plays():
    """User u plays 20 of the 50 items whose number is u's modulo 4, with log-normal counts."""
    random = np.random.default_rng(2)
    item = np.concatenate([random.choice(50, 20, replace=False) * 4 + u % 4 for u in range(400)])
    counts = np.ceil(random.lognormal(2, 1.5, len(item)))
    return {"user": np.repeat(np.arange(400), 20), "item": item, "plays": counts}


@pytest.fixture(scope="session")
def als_model(plays):
    return gm.ALS(rank=8).fit(plays)
