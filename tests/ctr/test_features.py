"""What a table's columns give the model: numbers, ids, dates and tags, however they are written."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import graphmill as gm
from graphmill.base import arrow
from graphmill.ctr import cells
from graphmill.ctr.columns import ClickReadOptions, LogColumns
from graphmill.ctr.features import ColumnRule, FeatureMaker
from graphmill.ctr.kinds import quantile_edges
from graphmill.ctr.log import ClickLog, open_click_source
from graphmill.ctr.rows import NO_WORDS, CodedChunk
from graphmill.distributed.group import Group
from graphmill.io import delimited
from graphmill.io.options import Field
from graphmill.kernels import cpu
from graphmill.scoring.metrics import auc

N = 6000
LR = gm.ClickTrainer(method="lr", epochs=3, learning_rate=1.0)


def log_of(logit, **columns):
    random = np.random.default_rng(1)
    clicked = random.random(len(logit)) < 1 / (1 + np.exp(-logit))
    return pd.DataFrame(
        {"clicked": clicked * 1, **columns, "noise": random.choice([*"abc"], len(logit))}
    )


def rising(values):
    return 2.5 * (values - np.nanmean(values)) / np.nanstd(values)


def as_file(frame, **options):
    return io.BytesIO(frame.to_csv(index=False, **options).encode())


def assert_finds(logit, log, trainer=LR, slack=0.015):
    model, test = trainer.fit(as_file(log[:-2000])), log[-2000:]
    assert model.evaluate(as_file(test))["auc"] > auc(test["clicked"], logit[-2000:]) - slack
    return model


def codes_of(column, **spelling):
    column = arrow.from_strings(column) if isinstance(column, list) else column
    return cells.encode(column, np.empty(len(column), np.uint64), cells.Spelling(**spelling)).codes


@pytest.mark.parametrize(
    "draw",
    [
        lambda random: random.uniform(40.5, 41, N).round(5),
        lambda random: random.uniform(4, 5, N).round(1),
        lambda random: random.normal(293, 3, N).round(2),
        lambda random: random.integers(1950, 2024, N),
        lambda random: random.integers(100, 20_000, N),
        lambda random: random.integers(100, 600, N),
    ],
    ids=["latitude", "stars", "kelvin", "year", "cents", "cents that repeat"],
)
def test_a_number_gives_the_auc_of_its_raw_value_without_a_telling_name(draw):
    values = draw(np.random.default_rng(0))
    model = assert_finds(rising(values), log_of(rising(values), x=values), gm.ClickTrainer())
    assert model.columns.numeric == ("x",)
    assert next(iter(model.importance)) == "x" and abs(model.importance["noise"]) < 0.02


def test_a_price_that_is_empty_at_first_is_a_number_with_a_bin_for_the_missing():
    price = np.random.default_rng(0).uniform(1, 90, N).round(2)
    price[:1200] = price[::9] = np.nan
    logit = np.nan_to_num(rising(price), nan=2.0)
    assert assert_finds(logit, log_of(logit, x=price)).columns.numeric == ("x",)


def test_a_dominant_value_has_its_own_bin_and_the_rest_share_the_others():
    numbers = np.append(np.arange(1000.0), np.full(9000, 500.0))
    bins = np.searchsorted(quantile_edges(numbers, 11), numbers)
    assert np.bincount(bins)[bins[-1]] == 9001
    assert np.bincount(bins[numbers != 500]).max() == 100 and bins.max() <= 11


@pytest.mark.parametrize("spread", ["even", "by rank", "scattered"])
@pytest.mark.parametrize("written", ["{}", "{:,}"])
def test_whole_numbers_that_are_ids_are_told_by_their_distribution(spread, written):
    random = np.random.default_rng(0)
    which = (
        (150 ** random.random(N)).astype(int)
        if spread == "by rank"
        else random.integers(150, size=N)
    )
    ids = random.integers(1001, 10**6, 150)[which] if spread == "scattered" else 1001 + which
    logit = random.normal(0, 2.5, 150)[which]
    log = log_of(logit, x=[written.format(each).replace(",", ".") for each in ids])
    assert "x" in assert_finds(logit, log, slack=0.025).columns.categorical


def test_a_row_number_is_left_out_and_cannot_leak_a_sorted_label():
    log = log_of(np.zeros(N)).sort_values("clicked").assign(n=np.arange(N))
    model = LR.fit(log)
    assert model.describe()["unused_columns"] == ["n"]
    assert np.ptp(model.predict(log.drop(columns="n"))) < 0.1


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        (["$19.99", "1,299.00", "-$5", "(7.50)"], [19.99, 1299, -5, -7.5]),
        (["12 €", "1\u00a0299", "1\u202f299.50", "USD 3", "15%"], [12, 1299, 1299.5, 3, 0.15]),
        (["1e-05", "2.5E3", "+4", " 7.0 ", "-0"], [1e-5, 2500, 4, 7, 0]),
        (["12345678", "0.30000000000000004"], [12345678, 0.3]),
        (["", "NA", "null", "NaN", "True", "false", "inf"], [None, None, None, None, 1, 0, np.inf]),
        (["18446744073709551615", "9007199254740993"], pa.array([2**64 - 1, 2**53 + 1], "uint64")),
        (["New\u00a0York", "\u00a0a", "shoes123"], pa.array(["New York", "a", " shoes123"])),
    ],
)
@pytest.mark.kernels
def test_a_value_has_one_code_however_it_is_written(written, plain):
    plain = pa.array(plain, pa.float64()) if isinstance(plain, list) else plain
    assert codes_of(written).tolist() == codes_of(plain).tolist()


@pytest.mark.kernels
def test_cells_coded_in_their_block_equal_those_coded_one_by_one():
    random = np.random.default_rng(0)
    letters = [random.choice([*"0123456789aeZ"], size) for size in random.integers(11, size=9000)]
    words = [
        *map("".join, letters),
        *map(str, range(2994)),
        "null",
        "-1",
        "2.5",
        "07",
        "a_b",
        "true",
    ]
    words = np.array(words)[random.permutation(len(words))].reshape(-1, 3)
    data = "".join(f'1,{a},"{b}",{c}\n' for a, b, c in words).encode()
    fields = [Field(at, "any") for at in (1, 2, 3)]
    cut = delimited._plain_cells(data, delimited.Dialect(",", 4), fields).columns
    found = np.empty(words.T.shape, np.uint64)
    assert cells.encode_in_place([*cut.values()], [cells.Spelling()] * 3, found).min() >= 0
    # A blank before a cell sends it the long way round.
    assert found.tolist() == [codes_of([f" {each}" for each in own]).tolist() for own in words.T]


def test_distinct_ids_have_distinct_codes():
    big = [str(1_700_000_000_000_000_000 + i) for i in range(5000)]
    odd = ["7", "07", "007", "12e345", "12e346", "1e5", "100000", "10.0.0.1", "10.0.0.2", "a", "A"]
    assert len({*codes_of(big + odd).tolist()}) == len(big + odd)


@pytest.mark.parametrize("form", ["${:,.2f}", "{:,.2f}", "european"])
def test_prices_and_spaces_as_people_write_them_give_the_same_model(form):
    random = np.random.default_rng(0)
    price, city = random.lognormal(6, 1.5, N).round(2), random.choice(["New York", "Oslo"], N)
    log = log_of(rising(np.log(price)), price=price, city=city, shop=random.integers(900, 1200, N))
    written = log.assign(
        city=[each.replace(" ", "\u00a0") if i % 2 else each for i, each in enumerate(city)]
    )
    if form == "european":
        swapped = str.maketrans(",.", ".,")
        written["price"] = [f"{each:,.2f}\u00a0€".translate(swapped) for each in price]
        written["shop"] = [f"{each:,}".translate(swapped) for each in log["shop"]]
    else:
        written["price"] = list(map(form.format, price))
    file = as_file(written, sep=";" if form == "european" else ",")
    np.testing.assert_array_equal(LR.fit(file).predict(log), LR.fit(log).predict(log))


DAYS = pd.Timestamp("2023-01-01") + pd.to_timedelta(
    np.random.default_rng(0).integers(600, size=N), "D"
)
TIMES = DAYS + pd.to_timedelta(np.random.default_rng(1).integers(86400, size=N), "s")
EXCEL = pd.Timestamp("1899-12-30")


@pytest.mark.parametrize(
    "written",
    [
        DAYS.strftime("%Y-%m-%d"),
        DAYS.strftime("%d/%m/%Y"),
        DAYS.strftime("%b %d, %Y"),
        DAYS.strftime("%Y%m%d"),
        (DAYS - EXCEL).days,
        DAYS.as_unit("ms").astype("int64"),
    ],
    ids=["iso", "day first", "in words", "compact", "excel", "unix"],
)
def test_a_date_trained_from_csv_scores_the_same_in_a_dataframe(written):
    logit = np.where(DAYS.day_of_week >= 5, 2.0, -2.0)
    log = log_of(logit, date=written)
    model = assert_finds(logit, log, slack=0.025)
    assert model.describe()["date_columns"] == ["date"]
    for typed in (DAYS, DAYS.date):
        np.testing.assert_array_equal(
            model.predict(log.assign(date=typed)), model.predict(as_file(log))
        )


@pytest.mark.parametrize(
    "written", [TIMES, TIMES.strftime("%H:%M"), (TIMES - EXCEL) / pd.Timedelta(days=1)]
)
def test_the_hour_of_a_time_is_a_feature(written):
    logit = np.where(TIMES.hour % 2, 2.0, -2.0)
    assert_finds(logit, log_of(logit, shown_at=written), slack=0.025)


@pytest.mark.kernels
@pytest.mark.parametrize("part", ["hour", "weekday", "day", "month"])
def test_parts_of_the_calendar_agree_with_pandas(part):
    times = pd.to_datetime(np.random.default_rng(0).integers(-(2**32), 2**32, 3000), unit="s")
    ones, no_pairs = np.ones(3000, np.float32), (np.zeros(3001, np.int64), NO_WORDS)
    rows = CodedChunk(
        ones, ones, codes_of(pa.array(times))[None], *no_pairs, np.arange(3000)
    ).packed()
    keys = FeatureMaker([ColumnRule("t", "time", time_parts=(part,))])(rows).keys.tolist()
    expected = getattr(times, part.replace("weekday", "day_of_week")).tolist()
    assert len({*zip(keys, expected, strict=True)}) == len({*keys}) == len({*expected})
    compact, seconds = codes_of(list(times[times.year > 1900].strftime("%Y%m%d"))), np.empty(3000)
    cpu.click_cells.fill_seconds(compact, seconds)
    assert (
        pd.to_datetime(seconds[: len(compact)], unit="s") == times[times.year > 1900].floor("D")
    ).all()


def test_dates_that_could_be_read_two_ways_get_a_question():
    text = b"label,date\n1,01/02/2024\n0,03/02/2024\n"
    with pytest.raises(gm.InputError, match=r"line 2.*day-first"):
        LR.fit(io.BytesIO(text))
    assert LR.fit(io.BytesIO(text), dates="day-first").describe()["date_columns"] == ["date"]


@pytest.mark.parametrize("join", [list, str, "|".join, ", ".join, ";".join])
@pytest.mark.parametrize("word", ["sci fi {}", "{}"])
def test_each_tag_is_a_feature(join, word):
    random = np.random.default_rng(0)
    has, effects = random.random((N, 30)) < 0.12, random.normal(0, 1.5, 30)
    lists = [[word.format(tag) for tag in np.flatnonzero(row)] for row in has]
    log = log_of(has @ effects, genres=[join(each) for each in lists])
    model = assert_finds(has @ effects, log, slack=0.025)
    assert model.describe()["tag_columns"] == ["genres"] and len(model.table) == 30 + 1 + 3
    typed = pa.table({"genres": pa.array(lists), "noise": log["noise"].tolist()})
    for form in (typed, log.assign(genres=lists)):
        np.testing.assert_array_equal(model.predict(form), model.predict(as_file(log)))


def test_lists_in_a_dataframe_and_in_the_file_it_wrote_give_one_model():
    tags = [[f"t{i % 5}", f"u{i % 7}"][: i % 3] for i in range(600)]
    log = log_of(np.arange(600) % 5 - 2.0, tags=tags)
    np.testing.assert_array_equal(LR.fit(log).predict(log), LR.fit(as_file(log)).predict(log))


def test_a_comma_in_a_name_makes_no_list():
    city = np.random.default_rng(0).integers(60, size=N)
    model = LR.fit(log_of(np.zeros(N), place=[f"Town {each}, State {each % 5}" for each in city]))
    assert model.columns.categorical == ("place", "noise")


def test_a_word_among_numbers_is_a_feature_if_training_had_any():
    age = np.random.default_rng(0).integers(18, 90, N)
    logit = np.where(age % 20 == 0, 3.0, rising(age) - 1)
    log = log_of(logit, age=np.where(age % 20 == 0, "refused", age.astype(str)))
    assert assert_finds(logit, log).columns.numeric == ("age",)
    with pytest.raises(
        gm.InputError, match='row 1: the value in column "age", "old", is not a number'
    ):
        LR.fit(log.assign(age=age)).predict({"age": ["old"], "noise": ["a"]})


def test_a_warm_start_learns_a_new_column_and_keeps_its_bins(tmp_path):
    x, z = np.random.default_rng(0).random((2, N))
    log = log_of(logit := rising(x) + rising(z), x=x, z=z, secret=x)
    LR.fit(log.drop(columns="z"), ignore="secret").save(tmp_path)
    newer = LR.fit(log[:4000], init=tmp_path)
    assert newer.columns.numeric == ("x", "z")
    assert newer.columns.rules[0] == gm.load(tmp_path).columns.rules[0]
    assert newer.evaluate(log[4000:])["auc"] > auc(log["clicked"][4000:], logit[4000:]) - 0.015


@pytest.mark.parametrize("given", [{}, {"numeric": "x"}])
@pytest.mark.parametrize("at_first", [np.nan, 0])
def test_a_warm_start_judges_afresh_a_column_that_never_changed(at_first, given):
    x = np.random.default_rng(0).random(N)
    log = log_of(logit := rising(x), x=x)
    older = LR.fit(log.assign(x=at_first), **given)
    assert older.describe()["unused_columns"] == ["x"]
    assert LR.fit(log, init=older).evaluate(log)["auc"] > auc(log["clicked"], logit) - 0.015


def sentences(count):
    random = np.random.default_rng(0)
    effects, words = random.normal(0, 1, 200), random.integers(200, size=(count, 6))
    lengths, forms = random.integers(1, 7, count), ["w{}", "W{}", "w{},", "“w{}”!"]
    rows = [row[:length] for row, length in zip(words, lengths, strict=True)]
    texts = [" ".join(forms[random.integers(4)].format(word) for word in row) for row in rows]
    return texts, np.array([effects[row].sum() for row in rows])


def features_of(file, rules, columns=None):
    """The keys of a file's rows under `rules`, when it is coded for `columns` or as in training."""
    reading = ClickReadOptions()
    with open_click_source(file, reading, columns, 1, Group.of(None)) as source:
        log = ClickLog(source, reading, columns or LogColumns.of(source, reading), True, 1)
        return np.concatenate([FeatureMaker(rules)(each.packed()).keys for each in log.chunks])


@pytest.mark.parametrize("rows", [600, N])
def test_training_and_prediction_make_the_same_features(rows):
    random = np.random.default_rng(0)
    odd = ["[deleted]", "[a, b]", "[]", ",", "|", "1,2", "007", "NA", "13/01/2024", "01/02/2024"]
    usual = {
        "author": random.choice(["ann", "bob"], rows),
        "price": random.random(rows).round(2),
        "tags": random.choice(["a|b", "b|c", "1,2,3"], rows),
        "day": DAYS[:rows].strftime("%d/%m/%Y"),
        "text": sentences(rows)[0],
    }
    log = log_of(np.zeros(rows), **usual).astype(object)
    log.loc[: len(odd) - 1, list(usual)] = [[each] * len(usual) for each in odd]
    columns = LR.fit(as_file(log)).columns
    kinds = [rule.kind for rule in columns.rules]
    assert kinds == ["category", "number", "tags", "time", "words", "category"]
    trained = features_of(as_file(log), columns.rules)
    np.testing.assert_array_equal(features_of(as_file(log), columns.rules, columns), trained)


def test_a_rows_prediction_does_not_depend_on_its_batch():
    random = np.random.default_rng(0)
    log = log_of(
        random.normal(0, 1, N),
        tags=random.choice(["1,2", "1,2,3", "2,3", "3,1,2", "3,1"], N),
        size=random.uniform(0, 9, N).round(3),
        code=random.choice(["1.001", "a", "b", "2,5"], N),
        day=DAYS.strftime("%d/%m/%Y"),
    ).astype(str)
    # Only dates beyond the first rows show that the day comes first.
    log = log.iloc[np.argsort(DAYS.day > 12, kind="stable")].reset_index(drop=True)
    log.loc[0, "size"] = "5"
    model = LR.fit(as_file(log))
    assert model.describe()["tag_columns"] == ["tags"]
    whole = model.predict(as_file(log))
    batches = [log[:1], log[log["tags"] == "1,2"], log[log["code"] == "2,5"]]
    batches.append(log[log["size"].str.fullmatch(r"5|[1-9]\.\d{3}")])
    for batch in batches:
        np.testing.assert_array_equal(model.predict(as_file(batch)), whole[batch.index])
    with pytest.raises(gm.InputError, match="not a date with the day first"):
        model.predict(log[:1].assign(day="01/13/2024"))
    other_way = model.predict(log[:1].assign(day="01/13/2024"), dates="month-first")
    assert other_way == model.predict(log[:1].assign(day="13/01/2024"))


@pytest.mark.kernels
def test_a_column_named_as_categorical_keeps_its_texts_apart():
    texts = ["1.1", "1.10", "+1.1", "$1.1", "1,1", "NA", "None", "", ",", "0.5", ".5", "7", "7."]
    texts += ["1,000", "1000", "1/13/2024", "01/13/2024"]
    assert len({*codes_of(texts, verbatim=True).tolist()}) == len(texts)
    numbers = codes_of(["1.1", "7.0", "-0.5", "1e-05", "100", "True", ""], verbatim=True)
    assert numbers.tolist() == codes_of(pa.array([1.1, 7, -0.5, 1e-5, 100, 1, None])).tolist()
    assert codes_of(["2023-01-01"], verbatim=True) == codes_of(pa.array(pd.to_datetime(["2023"])))


@pytest.mark.parametrize("repeats", [50, 5000])
def test_versions_are_told_apart_in_files_and_frames(repeats, tmp_path):
    log = pd.DataFrame({"v": ["1.1", "1.10", "NA", ""] * repeats, "label": [1, 0] * 2 * repeats})
    LR.fit(as_file(log), categorical="v").save(tmp_path)
    chances = gm.load(tmp_path).predict(log[:4])
    assert chances.round().tolist() == [1, 0, 1, 0]
    assert gm.load(tmp_path).predict({"v": [1.1, None]}).tolist() == chances[[0, 3]].tolist()


def test_free_text_gives_a_feature_for_each_lower_cased_word():
    texts, logit = sentences(N)
    log = log_of(logit, text=texts)
    model = assert_finds(logit, log, slack=0.03)
    assert model.describe()["text_columns"] == ["text"] and len(model.table) == 200 + 3
    np.testing.assert_array_equal(LR.fit(log[:-2000]).predict(log), model.predict(as_file(log)))
    log.loc[:1500, "text"] = None
    assert LR.fit(log).describe()["text_columns"] == ["text"]


def test_names_that_repeat_stay_a_category_and_give_one_model_in_any_order():
    shop = np.random.default_rng(0).integers(100, size=N)
    log = log_of(shop % 3 - 1.0, place=[f"Shop number {each}" for each in shop])
    model = LR.fit(log)
    assert model.columns.categorical == ("place", "noise")
    np.testing.assert_array_equal(LR.fit(log.sort_values("place")).predict(log), model.predict(log))


def test_a_name_tells_an_id_with_an_ending_and_a_length_of_time():
    random = np.random.default_rng(0)
    user = random.integers(1e7, 1e9, 3000)[random.integers(3000, size=N)].astype(float)
    days = random.geometric(0.02, N)
    days[::3] = 7 * (days[::3] // 7) + 1
    log = log_of(np.zeros(N), in_reply_to_user_id_str=user, lead_time=days)
    columns = LR.fit(as_file(log)).columns
    assert columns.numeric == ("lead_time",) and "in_reply_to_user_id_str" in columns.categorical
