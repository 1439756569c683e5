"""Columns by role, from files as people save and type them."""

import bz2
import csv
import gzip
import io
import logging
import lzma
import tarfile
import zipfile
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphmill import InputError, generate_graph
from graphmill.base.arrow import BLANKS
from graphmill.base.errors import GraphmillWarning
from graphmill.io import parts, reader, sources
from graphmill.io.options import Field, ReadOptions, Role

ROLES = (
    Role("user", "id"),
    Role("item", "id", "movie"),
    Role("rating", "float32", required=False, guess=True),
)
ROWS = [("zoé", "007", 4.5), ("bob", "NA", 3.0), ("zoé", "12", 0.5), ("al", "12", 2.0)] * 3
CLEAN = "user,item,rating\n" + "".join(f"{u},{i},{r}\n" for u, i, r in ROWS)
BODY = CLEAN.partition("\n")[2]


def as_rows(columns):
    lists = [
        column.tolist() if isinstance(column, np.ndarray) else column.to_pylist()
        for column in columns.values()
    ]
    return [(*map(str, row[:2]), *row[2:]) for row in zip(*lists, strict=True)]


def rows_of(source, roles=ROLES, threads=None, **settings):
    if isinstance(source, bytes) or (isinstance(source, str) and "\n" in source):
        source = io.BytesIO(source.encode() if isinstance(source, str) else source)
    return as_rows(reader.read(source, roles, ReadOptions(**settings), threads))


def archive(kind, members):
    out = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as file:
            for name, data in members.items():
                file.writestr(name, data)
    else:
        with tarfile.open(fileobj=out, mode="w:gz") as file:
            for name, data in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                file.addfile(member, io.BytesIO(data))
    return out.getvalue()


def saved(write):
    write(pd.DataFrame(ROWS, columns=["user", "item", "rating"]), out := io.BytesIO())
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


FORMS = {
    "clean": CLEAN,
    "no header": BODY,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": BODY.replace(",", "|"),
    "colons": BODY.replace(",", "::"),
    "blanks": BODY.replace(",", "  \t "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and blanks": BODY.replace(",", " ").replace(".", ","),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no last newline": CLEAN[:-1],
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", " \n "),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "trailing commas below": "user,item,rating\n" + BODY.replace("\n", ",\n"),
    "comments": "# made today, by hand\n" + CLEAN.replace("\nal", "\n# a note, b, c\nal"),
    "header in a comment": "# user,item,rating\n" + BODY,
    "titles": "Ratings of 2024,,\nExported by,Ann\n\n" + CLEAN,
    "header's case": "User ID,MOVIE_ID, Rating (stars)\n" + BODY,
    "unknown header": "who,what,how much\n" + BODY,
    "two-row header": "Details,,Values\nwho,what,how much\n" + BODY,
    "joined files": "\ufeff" + "\ufeff".join(["".join(CLEAN.splitlines(True)[:5])] * 3),
    "other order": saved(lambda frame, out: frame.iloc[:, ::-1].to_csv(out, index=False)),
    "extra columns": saved(lambda frame, out: frame.assign(note='a "b",\nc').to_csv(out)),
    "all quoted": saved(lambda frame, out: frame.to_csv(out, quoting=csv.QUOTE_ALL)),
    "index and unknown names": saved(lambda frame, out: frame.to_csv(out, header=["a", "b", "c"])),
    "parquet": saved(lambda frame, out: frame.astype({"user": "category"}).to_parquet(out)),
    "feather": saved(lambda frame, out: frame.to_feather(out)),
    "xlsx": saved(lambda frame, out: frame.to_excel(out, startrow=2, startcol=1, index=False)),
    "npz": saved(
        lambda frame, out: np.savez(out, **{k: np.array(v.tolist()) for k, v in frame.items()})
    ),
    **{name: f"\ufeff{CLEAN}".encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")},
    **{
        pack.__module__: pack(CLEAN.encode())
        for pack in (gzip.compress, bz2.compress, lzma.compress)
    },
    "zstd": zstd(CLEAN.encode()),
    "zip": archive("zip", {"d/r.csv": CLEAN, "d/README": "Hello", "__MACOSX/._r.csv": "x"}),
    "tar of gz": archive("tar", {"./r.csv.gz": gzip.compress(CLEAN.encode())}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form, tmp_path):
    data = FORMS[form]
    (path := tmp_path / "misleading.mtx").write_bytes(
        data.encode() if isinstance(data, str) else data
    )
    assert rows_of(path) == ROWS
    assert rows_of(path.read_bytes()) == ROWS


@pytest.mark.parametrize(
    "source",
    [
        pd.DataFrame(ROWS, columns=["User", "Movie", "Stars"]),
        pd.DataFrame(ROWS, columns=["user", "item", "rating"]).set_index("user"),
        pd.DataFrame(ROWS),
        pa.table(list(map(list, zip(*ROWS, strict=True))), ["user", "item", "rating"]),
        dict(zip(["user", "item", "rating"], zip(*ROWS, strict=True), strict=True)),
        tuple(map(np.array, zip(*ROWS, strict=True))),
        ROWS,
        [{"rating": r, "item": i, "user": u} for u, i, r in ROWS],
        pd.DataFrame(ROWS, columns=["user", "item", "rating"]).iloc[:, ::-1].itertuples(),
    ],
)
def test_objects_give_the_same_rows(source):
    assert rows_of(source) == ROWS


ODDITIES = {
    "007,1,2": ("007", "1", 2.0),
    f"{2**64},{2**53 + 1},2": (str(2**64), str(2**53 + 1), 2.0),
    "NA,null,2": ("NA", "null", 2.0),
    "#tag,1,2": ("#tag", "1", 2.0),
    "%C3%89,1,2": ("%C3%89", "1", 2.0),
    '"a,""b""",東京,"2,5"': ('a,"b"', "東京", 2.5),
    '5" disk, 1 ,−1e1': ('5" disk', "1", -10.0),
    "1,2,3,": ("1", "2", 3.0),
}
FAULTS = {
    "1,2": "has 2 columns, but the others have 3",
    "1,2,3,4": "has 4 columns",
    "1,,3": "the item is empty",
    "1,2,four": 'the rating "four" is not a number',
    "1,2,nan": "is not a number",
    "1,2,-inf": "is not finite",
    "1,2,1e39": "too large for a 32-bit float",
    '1,2,"1,234"': "decimal comma or a thousands comma",
    '1,"2,3': "a quote opens here and never closes",
    f"1,{'x' * 70_000},3": "the limit is 65,536",
}


@pytest.fixture
def small_blocks(monkeypatch):
    """Many blocks, all but the first few beyond what the layout is guessed from."""
    monkeypatch.setattr(sources, "BLOCK_BYTES", 700)
    monkeypatch.setattr("graphmill.io.layout.SAMPLE_ROWS", 30)


def with_line(line, at):
    lines = [f"{row % 17},{row},{row % 5}" for row in range(400)]
    plain = [(*each.split(",")[:2], float(each[-1])) for each in lines]
    return "\n".join([*lines[:at], line, *lines[at:]]) + "\n", plain


@pytest.mark.parametrize("at", [0, 3, 333, 400])
@pytest.mark.parametrize("line", ODDITIES)
def test_an_oddity_reads_the_same_on_any_line(line, at, small_blocks):
    text, plain = with_line(line, at)
    assert rows_of(text, threads=3) == [*plain[:at], ODDITIES[line], *plain[at:]]


@pytest.mark.parametrize("at", [0, 3, 333, 400])
@pytest.mark.parametrize("line", FAULTS, ids=range(len(FAULTS)))
def test_a_bad_row_is_named_or_skipped_on_any_line(line, at, small_blocks):
    text, plain = with_line(line, at)
    with pytest.raises(InputError, match=f"line {at + 1}: .*{FAULTS[line]}.*skip_bad_rows"):
        rows_of(text)
    rows = reader.read(io.StringIO(text), ROLES, ReadOptions(skip_bad_rows=True))
    assert as_rows(rows) == plain
    assert np.concatenate(rows.table.tally.gaps).tolist() == [at]
    with pytest.warns(GraphmillWarning, match=rf"1 bad row skipped \(first: .*, line {at + 1}"):
        rows.table.say("done")


def test_skipped_rows_leave_their_places():
    text = "user,item,rating\n1,2,x\n1,2,3\n1,,3\n1\n1,2,3\n1,2,\n"
    for source in (io.StringIO(text), pd.read_csv(io.StringIO(text))):
        rows = reader.read(source, ROLES, ReadOptions(skip_bad_rows=True))
        assert np.concatenate(rows.table.tally.gaps).tolist() == [0, 1, 1, 2]


IDS = st.text(
    st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="\ufeff"),
    min_size=1,
    max_size=6,
).filter(lambda text: text == text.strip(BLANKS) and not text.endswith(".0"))


@given(
    st.lists(
        st.tuples(
            IDS | st.integers().map(str),
            IDS,
            st.floats(-1e6, 1e6, width=32),
            st.text('a,\n"', max_size=40),
        ),
        min_size=1,
        max_size=40,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(16, 300),
)
def test_any_table_reads_back_wherever_blocks_are_cut(table, separator, newline, encoding, block):
    text = io.StringIO()
    writer = csv.writer(
        text, delimiter=separator, lineterminator=newline, quoting=csv.QUOTE_NONNUMERIC
    )
    writer.writerows([("user", "item", "rating", "note"), *table])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "BLOCK_BYTES", block)
        patch.setattr("graphmill.io.layout.SAMPLE_ROWS", 40)
        assert rows_of(text.getvalue().encode(encoding), threads=2) == [row[:3] for row in table]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("New York,Los Angeles\nSan Jose,New York\n", ("New York", "Los Angeles")),
        ("std::map std::less\nstd::set std::map\n", ("std::map", "std::less")),
        ("Doe, J;Roe, K\nRoe, K;Poe, E\n", ("Doe, J", "Roe, K")),
        ("user1,item1\nuser2,item2\n", ("user1", "item1")),
        ("from to\nto from\nto be\n", ("from", "to")),
        ("#a #b\n#b #c\n", ("#a", "#b")),
        ("1\t2\n3\t4\n5\t6\n7 8\n", ("1", "2")),
        ("gene1,gene2\nTP53,MDM2\n", ("TP53", "MDM2")),
        ("A list of pairs\n1,2\n3,4\n", ("1", "2")),
        ("1 2 # the first\n3 4\n#5 6\n", ("1", "2")),
        (",0,1\n0,5,6\n1,7,8\n", ("5", "6")),
        ("1,2,978300760\n3,4,978300761\n", ("1", "2")),
    ],
)
def test_layouts_that_could_be_taken_for_others(text, first):
    assert rows_of(text)[0] == first


def test_settings_overrule_what_is_guessed():
    assert rows_of("a,b\n1,2\n", header=False) == [("a", "b"), ("1", "2")]
    assert rows_of("a,b\nc,d\n", header=True) == [("c", "d")]
    assert rows_of("a,b c\n", separator="space") == [("a,b", "c")]
    assert rows_of("a\tb\t1,234\n", decimal="comma") == [("a", "b", pytest.approx(1.234))]
    assert rows_of("a\tb\t1,234\n", decimal="point") == [("a", "b", 1234)]
    assert rows_of("я,ты\n".encode("cp1251"), encoding="cp1251") == [("я", "ты")]


@pytest.mark.parametrize(
    "columns",
    [
        "c,a,d",
        "3,1,4",
        [3, "A", 4],
        "item,-,user,rating",
        "rating=d,user=c,item=1",
        {"user": "c", "item": "a", "rating": 4},
    ],
)
def test_columns_can_be_given_in_each_way(columns):
    assert rows_of("a,b,c,d\n1,2,3,4\n", columns=columns) == [("3", "1", 4.0)]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("a,b\n1,2\n", {"columns": "a,z"}, 'no column "z": it has the columns "a", "b"'),
        ("a,b\n1,2\n", {"columns": [0, 1]}, "a number from 1 to 2"),
        ("a,b\n1,2\n", {"columns": "a,a"}, "one column two roles"),
        ("a,b\n1,2\n", {"columns": "a"}, "gives no item"),
        ("user,user,item\n1,2,3\n", {}, "not clear which is the user"),
        ("n,who,whom\n1,a,b\n2,c,d\n", {}, "not clear which is the user"),
        ("1\n2\n", {}, "has 1 column"),
        ("a,b," + "9" * 200_000 + "x\nc,d,1\nc,a,2\n", {"header": False}, "is not a number"),
        ("\n# nothing\n", {}, "is empty"),
        ("user,item\n", {}, "a header but no rows"),
        ("a;b;1.5\nc;d;2,5\n", {}, "line 2.*decimal point"),
        ("a,b\nc\n", {"separator": "ab"}, "separator is"),
        ("a,b\nc\n", {"encoding": "rot13"}, "encoding is"),
        ('[{"user": 1, "item": 2}]\n', {}, "is JSON"),
        ("1 3:1 7:1\n-1 2:1 9:1\n", {}, "libSVM"),
        (bytes(range(256)), {}, "is not text"),
        (b"1,2\n" * 500 + b"3,4\0\0\n", {}, "line 501: it holds zero bytes"),
        (CLEAN.encode("utf-16")[:-1], {}, "not valid utf-16"),
        (
            gzip.compress(gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"1,2"))))),
            {},
            "packed more than",
        ),
        (pd.DataFrame({"user": [1, None], "item": [1, 2]}), {}, "row 2: the user is missing"),
        (pd.DataFrame({"user": [2.0**60], "item": [1]}), {}, "may have been rounded"),
        (3, {}, "cannot be read"),
        ("no/such/file", {}, "does not exist"),
        ("no/such/*.csv", {}, "matches no file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_says_why(source, settings, message):
    with pytest.raises(InputError, match=message):
        rows_of(source, **settings)


@pytest.mark.parametrize(
    "form", ["gzip", "bz2", "lzma", "zstd", "zip", "tar of gz", "parquet", "feather", "xlsx", "npz"]
)
def test_a_file_cut_short_is_never_read_in_part(form):
    data = FORMS[form]
    for size in (len(data) // 2, len(data) - 3):
        with pytest.raises(InputError, match="cut short"):
            rows_of(data[:size])


def test_limits_are_refused_with_the_figure(monkeypatch):
    monkeypatch.setattr(parts, "ALWAYS_UNPACKED", 1000)
    for bomb in (bz2.compress(b"1,2\n" * 100_000), archive("zip", {"a": b"1,2\n" * 1_000_000})):
        with pytest.raises(InputError, match="the limit is 500 times its size"):
            rows_of(bomb)
    with pytest.raises(InputError, match=r"a line of over 67\.1 MB"):
        rows_of(b"1" * 70_000_000)


def test_parts_are_read_in_order_without_what_lies_beside_them(tmp_path):
    (tmp_path / "part-10.csv").write_text("item,user\n6,5\n")
    (tmp_path / "part-1.csv").write_text("")
    (tmp_path / "part-2.csv.gz").write_bytes(gzip.compress(b"user,item\n1,2\n"))
    (tmp_path / "part-3.csv").write_text("3,x")
    (tmp_path / "_SUCCESS").write_text("")
    (tmp_path / ".part-2.csv.crc").write_bytes(b"crc\0")
    expected = [("1", "2"), ("3", "x"), ("5", "6")]
    assert rows_of(tmp_path) == rows_of(tmp_path / "*") == expected
    assert rows_of([tmp_path / "part-10.csv", tmp_path / "part-3.csv"])[0] == expected[2]
    (tmp_path / "part-11.csv").write_text("1,2,3\n")
    with pytest.raises(InputError, match="not parts of one table"):
        rows_of(tmp_path)


def test_a_wildcard_passes_over_unfinished_parts(tmp_path):
    (tmp_path / "_temporary").mkdir()
    (tmp_path / "_temporary" / "part-0.csv").write_text("3,4\n")
    (tmp_path / "part-0.csv").write_text("1,2\n")
    assert rows_of(tmp_path / "**" / "*.csv") == [("1", "2")]
    assert rows_of(tmp_path / "_temporary" / "*.csv") == [("3", "4")]


def test_saves_within_a_folder_are_not_parts_of_a_table(tmp_path):
    generate_graph(5, 5).save(tmp_path / "train")
    with pytest.raises(InputError, match=r"as in .*/train\.$"):
        rows_of(tmp_path)
    (tmp_path / "log.csv").write_text("1,2\n")
    assert rows_of(tmp_path) == [("1", "2")]


def test_test_rows_are_not_taken_for_training(tmp_path, caplog):
    (path := tmp_path / "all.zip").write_bytes(
        archive("zip", {"d/test.txt": "3 4", "d/train.txt": "1 2"})
    )
    rows = reader.read(path, ROLES)
    with caplog.at_level(logging.INFO, "graphmill"):
        rows.table.say("1 row")
    assert as_rows(rows) == [("1", "2")]
    assert 'left out: "d/test.txt"' in caplog.text
    assert rows_of(path / "test.txt") == [("3", "4")]
    with pytest.raises(InputError, match='holds no "other"'):
        rows_of(path / "other")


def test_netflix_items_carry_over_blocks(small_blocks):
    expected = [(str(user), str(item), float(user % 5)) for item in (3, 4, 9) for user in range(90)]
    lines = [
        f"{item}:\n" * (user == "0") + f"{user},{rating:g},2005-09-06\n"
        for user, item, rating in expected
    ]
    assert rows_of("".join(lines)) == expected
    with pytest.raises(InputError, match="line 274:"):
        rows_of("".join(lines) + "5,x,2005-09-06\n")


@pytest.mark.parametrize(
    "written",
    [
        "2024-01-31T13:30:00",
        "2024-01-31 14:30+01:00",
        "2024/1/31 13:30",
        "31.01.2024 13:30:00",
        "31/01/2024 13:30",
        "1/31/24 1:30 PM",
        "31 Jan 2024 13:30 UTC",
        "January 31, 2024 13:30",
    ],
)
def test_dates_become_nanoseconds(written):
    moment = int(datetime(2024, 1, 31, 13, 30, tzinfo=UTC).timestamp()) * 10**9
    assert rows_of(f"a\tb\t{written}\n", (*ROLES[:2], Role("time", "time"))) == [("a", "b", moment)]


def test_a_date_that_may_be_either_way_round_is_not_guessed():
    roles = (*ROLES[:2], Role("time", "time"))
    with pytest.raises(InputError, match="dates='day-first'"):
        rows_of("a,b,02/01/1970\n", roles)
    assert rows_of("a,b,02/01/1970\n", roles, dates="day-first")[0][2] == 86_400 * 10**9


def test_all_columns_stream_with_their_gaps():
    with reader.open_source(io.StringIO("1\t\t\n0\t5\tab\n\n1\t\t\n")) as table:
        fields = {
            "y": Field(0, "float32"),
            "n": Field(1, "float64", True),
            "c": Field(2, "text", True),
        }
        (batch,) = table.batches(fields)
    assert (table.names, table.kinds) == (None, ["integer", "integer", "text"])
    assert np.array_equal(batch["n"], [np.nan, 5, np.nan], equal_nan=True)
    assert (batch["c"].to_pylist(), batch.where(2)) == (["", "ab", ""], "the stream, line 4")


def test_a_stream_is_not_read_far_ahead(small_blocks):
    stream = io.BytesIO(b"1,2\n" * 100_000)
    with reader.open_source(stream, threads=2) as table:
        next(table.batches(table.choose(ROLES)))
        assert stream.tell() < 10_000


def test_lines_come_whole_and_numbered(tmp_path, small_blocks):
    (path := tmp_path / "text").write_bytes(("déjà vu\r\n" * 300).encode("utf-16"))
    blocks = list(sources.line_blocks(path))
    assert b"".join(block.data for block in blocks).decode() == "déjà vu\n" * 300
    assert blocks[1].line == 1 + blocks[0].data.count(b"\n")
    path.write_text("word " * 1000)
    blocks = list(sources.line_blocks(path, long_lines=True))
    assert len(blocks) > 2
    assert [word for block in blocks for word in block.data.split()] == [b"word"] * 1000


@pytest.mark.parametrize("form", ["plain", "crlf", "gzip", "quoted", "files", "parquet", "frame"])
def test_the_shares_of_all_processes_make_up_the_whole(form, tmp_path, small_blocks):
    frame = pd.DataFrame({"user": np.arange(999) % 7, "item": np.arange(999)})
    source = frame if form == "frame" else tmp_path / "data"
    if form == "parquet":
        pq.write_table(pa.table(frame), source, row_group_size=100)
    elif form == "files":
        source.mkdir()
        for at in range(20):
            frame[50 * at : 50 * at + 50].to_csv(source / f"part-{at}.csv")
    elif form != "frame":
        frame.assign(note="a\nb" if form == "quoted" else "").to_csv(
            source,
            compression="gzip" if form == "gzip" else None,
            lineterminator="\r\n" if form == "crlf" else "\n",
        )
    shares = [reader.read(source, ROLES, part=(rank, 3)) for rank in range(3)]
    order = np.concatenate(
        [np.repeat(*np.array(each.runs, int).reshape(-1, 2).T) for each in shares]
    )
    items = np.concatenate([each["item"] for each in shares])
    assert items[order.argsort(kind="stable")].tolist() == list(range(999))
    assert form == "frame" or min(map(len, shares)) > 200


def test_a_share_names_the_line_of_its_bad_row(tmp_path, small_blocks):
    (path := tmp_path / "data").write_text(with_line("1,2,x", 333)[0])
    with pytest.raises(InputError, match="line 334:"):
        [reader.read(path, ROLES, part=(rank, 3)) for rank in range(3)]
    with pytest.raises(InputError, match="cannot share"):
        reader.read("-", ROLES, part=(0, 2))
