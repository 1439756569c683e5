import graphmill as gm


def test_a_file_is_described_and_the_note_goes_to_stderr(cli, tmp_path):
    (path := tmp_path / "edges.csv").write_text("a,b,2\nb,c,1\n")
    ran = cli("info", path, "--json", "--directed")
    expected = {"nodes": 3, "edges": 2, "directed": True, "weighted": True, "sinks": 1}
    assert expected.items() <= ran.json.items()
    assert "columns source=1, target=2, weight=3" in ran.err
    assert cli("info", path, "--columns", "1,2", "--json").json["weighted"] is False


def test_a_bad_row_on_standard_input_names_the_flag(cli):
    text = "1 2\n2 3\n3\n3 4\n"
    assert "standard input, line 3" in (err := cli("info", "-", stdin=text, status=2).err)
    assert "--skip-bad-rows" in err
    ran = cli("info", "-", "--skip-bad-rows", "--json", stdin=text)
    assert (ran.json["edges"], "1 bad row skipped" in ran.err) == (3, True)


def test_verify_finds_an_altered_byte(cli, tmp_path):
    gm.Graph.from_edges([0, 1], [1, 2], directed=True, weight=[1, 2]).save(tmp_path)
    assert cli("info", tmp_path, "--verify", "--json").json["verified"] is True
    (weights,) = tmp_path.glob("outgoing.weight*")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x41")
    assert cli("info", tmp_path, "--json").json["edges"] == 2
    assert "checksum" in cli("info", tmp_path, "--verify", status=2).err


def test_a_model_gives_its_kind_and_settings(cli, tmp_path):
    graph = gm.Graph.from_edges([0, 1], [1, 2], directed=False)
    gm.DeepWalk(dim=16, walks_per_node=1, walk_length=5).fit(graph).save(tmp_path)
    described = cli("info", tmp_path, "--json").json
    assert (described["kind"], described["settings"]["walk_length"]) == ("embedding", 5)
    assert "does not apply" in cli("info", tmp_path, "--directed", status=2).err
