import pytest


@pytest.fixture
def long_logs(monkeypatch):
    """Makes a few thousand rows a very long log with many features, streamed in many batches."""
    monkeypatch.setattr("graphmill.ctr.data._IN_MEMORY", 3000)
    monkeypatch.setattr("graphmill.ctr.data._AFFORDABLE", 0)
    monkeypatch.setattr("graphmill.ctr.data._TRIAL_CELLS", 1)
    monkeypatch.setattr("graphmill.ctr.run._MANY_FEATURES", 0)
    monkeypatch.setattr("graphmill.io.columnar._CELLS_PER_BATCH", 1600)
    monkeypatch.setattr("graphmill.ctr.spool._MOST_SLAB_ROWS", 8)
    monkeypatch.setattr("graphmill.ctr.spool._WINDOW_SLABS", 64)
