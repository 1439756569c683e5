import csv
import errno
import gzip
import math
import os
import threading

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pyarrow import parquet

import graphmill as gm
from graphmill.io import output


def test_a_failed_write_leaves_the_old_file_and_names_it(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    with pytest.raises(OSError) as caught, output.writing(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.filename == str(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_failed_folder_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), output.writing_folder(tmp_path / "out") as folder:
        (folder / "part").write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs links, modes and named pipes")
def test_links_modes_and_pipes_are_kept(tmp_path):
    real, link, pipe = tmp_path / "real", tmp_path / "link", tmp_path / "pipe"
    real.touch(0o600)
    link.symlink_to(real)
    os.mkfifo(pipe)
    piped = []
    reader = threading.Thread(target=lambda: piped.append(pipe.read_bytes()), daemon=True)
    reader.start()
    for path in (link, pipe):
        with output.writing(path) as file:
            file.write(b"new")
    reader.join(60)
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )
    assert (pipe.is_fifo(), piped) == (True, [b"new"])


def test_a_saved_models_files_are_not_written_over(tmp_path):
    gm.Embedding([1], [[1]]).save(tmp_path)
    for path in [tmp_path / "graphmill.json", *tmp_path.glob("*.npy")]:
        with pytest.raises(gm.InputError, match="part of a saved model"):
            output.check_file(path)


def test_csv_keeps_formulas_as_text_and_parquet_keeps_ids_exactly(tmp_path):
    risky, plain = (
        ["=A1", "+a", "-1+A1", "@SUM(A1)", " =A1", "\tx"],
        ["-5", "007", 'a,"b"\nc', "a=b"],
    )
    table = pa.table({"=id": risky + plain, "score": [-0.5] * 10})
    output.write_table(tmp_path / "t.csv", table)
    with (tmp_path / "t.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=id", "score"]
    assert rows == [[id, "-0.5"] for id in [*("'" + id for id in risky), *plain]]
    output.write_table(tmp_path / "t.parquet", table)
    assert parquet.read_table(tmp_path / "t.parquet") == table


@given(st.lists(st.text("'=-+@ \t\r5.a", max_size=5), min_size=1))
@example(["@ann", "'@ann", "''@ann", "'tis", "'", "-5", "'-5", "-x9", "' =1", ""])
def test_escaping_has_an_inverse(ids):
    escaped = output.inert(pa.array(ids))
    assert output.unescaped(escaped).to_pylist() == ids
    for cell in escaped.to_pylist():
        assert not cell.lstrip().startswith(tuple("=+-@")) or math.isfinite(float(cell))


def test_a_tables_ending_is_true_to_its_content(tmp_path):
    output.write_table(tmp_path / "t.tsv.gz", pa.table({"a": [1], "b": [2]}))
    assert gzip.decompress((tmp_path / "t.tsv.gz").read_bytes()) == b'"a"\t"b"\n1\t2\n'
    with pytest.raises(gm.InputError, match="does not write"):
        output.write_table(tmp_path / "t.xlsx", pa.table({"a": [1]}))


def test_long_and_empty_tables_get_one_header(tmp_path):
    for count in (0, 70_000):
        output.write_table(tmp_path / "t.tsv", pa.table({"a": range(count), "b": range(count)}))
        assert len((tmp_path / "t.tsv").read_text().splitlines()) == count + 1


def test_a_file_system_without_locks_takes_exports(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    gm.Embedding(["a"], [[1.0]]).export(tmp_path / "v.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["v.csv"]
