import numpy as np

import graphmill as gm


def test_a_tilde_is_the_home_folder_wherever_a_path_is_taken(tmp_path, monkeypatch):
    home, elsewhere = tmp_path / "home", tmp_path / "elsewhere"
    home.mkdir()
    elsewhere.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(elsewhere)
    (home / "edges.csv").write_text("1,2\n2,3\n")
    np.save(home / "rows.npy", np.eye(3, dtype=np.float32))

    gm.convert_graph("~/edges.csv", "~/graph", memory="1G")
    graph = gm.load("~/graph")
    gm.DeepWalk(dim=4).fit(graph, checkpoint="~/run", save_to="~/model")
    gm.load("~/model").export("~/vectors.txt")
    gm.write_report(gm.load("~/model"), "~/report.html", layout="pca")
    gm.save_batches(gm.NeighborSampler(graph, [1]).batches(), "~/batches")
    gm.EmbeddingTable(4, mapped_in="~").save("~/table")

    assert len(gm.read_vectors("~/vectors.txt").ids) == 3
    assert len(list(gm.read_batches("~/batches"))) == 1
    assert gm.FeatureStore("~/rows.npy").shape == (3, 3)
    assert {"graph", "run", "model", "report.html", "table"} < {p.name for p in home.iterdir()}
    assert not list(elsewhere.iterdir())
