import gzip
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import graphmill as gm
from graphmill.embedding.corpus import Corpus, _split
from graphmill.embedding.cpu import CpuEmbedding

KEY = np.uint64(1)


def trained_words(text, **settings):
    """How often each word is the centre of an example in one epoch."""
    with closing(Corpus(text, gm.Word2Vec(**settings), CpuEmbedding(1), None, None)) as corpus:
        centres = [corpus.examples(KEY, chunk).targets[:, 0] for chunk in range(corpus.chunks)]
        return Counter(corpus.id_map.take(np.concatenate(centres)))


@pytest.mark.kernels
@given(st.text("ab é語\x00\t\n\x0b\xa0", max_size=60))
def test_text_is_split_at_ascii_spaces(text):
    block, lines = (
        _split(text.encode() + b"\n"),
        [line.split() for line in text.encode().split(b"\n")],
    )
    wanted = [word.decode() for line in lines if line for word in [*line, b"\n"]]
    assert [[*block.words, "\n"][token] for token in block.tokens] == wanted
    assert len(set(block.words)) == len(block.words)


@pytest.mark.kernels
def test_a_block_with_more_words_than_the_first_table_holds():
    words = [f"w{number}" for number in range(70_000)]
    block = _split(" ".join(words * 2).encode())
    assert block.words == words
    assert np.array_equal(block.tokens, np.tile(np.arange(70_000), 2))


def test_every_form_of_the_same_text_gives_the_same_vectors(tmp_path):
    sentences = np.random.default_rng(0).choice(["a", "b", "007", "7", "é"], (400, 6)).tolist()
    lines = [" ".join(sentence) for sentence in sentences]
    (tmp_path / "parts").mkdir()
    parts = [tmp_path / "parts" / name for name in ("1.txt", "2.txt")]
    parts[0].write_text("\n".join(lines[:100]), encoding="utf-8")
    parts[1].write_bytes("\r\n\r\n".join(lines[100:]).encode())
    (tmp_path / "all.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    trainer = gm.Word2Vec(dim=8, deterministic=True)
    wanted = trainer.fit(sentences)
    assert wanted.ids.tolist() == ["007", "7", "a", "b", "é"]
    for text in (iter(sentences), lines, parts, tmp_path / "parts", str(tmp_path / "all.gz")):
        assert np.array_equal(trainer.fit(text).vectors, wanted.vectors)


@pytest.mark.kernels
def test_an_epoch_trains_each_word_once_and_rare_words_never(tmp_path):
    words = np.random.default_rng(0).zipf(1.3, 900_000) % 50_000
    (tmp_path / "one-line.txt").write_text(" ".join(map("w{}".format, words.tolist())))
    wanted = {f"w{word}": count for word, count in Counter(words.tolist()).items() if count >= 7}
    assert trained_words(tmp_path / "one-line.txt", subsample=0, min_count=7) == wanted


def test_frequent_words_are_thinned_by_word2vecs_formula():
    sentence = np.repeat(["the", "cat", "rare"], [90_000, 9_500, 500])
    found = trained_words([np.random.default_rng(0).permutation(sentence)], subsample=0.01)
    for word, share in (("the", 0.9), ("cat", 0.095), ("rare", 0.005)):
        chance = min(1, (0.01 / share) ** 0.5 + 0.01 / share)
        assert found[word] == pytest.approx(100_000 * share * chance, rel=0.04)


def test_listed_words_are_taken_whole_and_exported_by_frequency(tmp_path):
    model = gm.Word2Vec(dim=4, min_count=1).fit([["new york", 3, "z"], ["z", "z", "3"]])
    assert model.ids.tolist() == ["3", "new york", "z"]
    assert model.ids[model.extras.order].tolist() == ["z", "3", "new york"]


def test_a_warm_start_keeps_old_words_however_rare_they_have_become():
    older = gm.Word2Vec(dim=4).fit(["gone rare stays"] * 10)
    newer = gm.Word2Vec(dim=4, subsample=0).fit(["new stays"] * 10 + ["rare new once"], init=older)
    assert newer.ids.tolist() == ["gone", "new", "rare", "stays"]
    assert np.array_equal(newer["gone"], older["gone"])
    assert not np.array_equal(newer["rare"], older["rare"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ([], "no words"),
        (["a b", "b c"], r'No word occurs 5 times.*"b", occurs 2.*min_count'),
        (["a", "b"] * 9, "No sentence has two words"),
        ([["a", None]], 'The word "None"'),
        ([["a", "b"], 3], "Sentence 2"),
        (7, "must be a path"),
        ("no-such-file.txt", "no-such-file.txt"),
    ],
)
def test_bad_text_is_refused(text, message, tmp_path):
    with pytest.raises(gm.InputError, match=message):
        gm.Word2Vec().fit(text, checkpoint=tmp_path / "checkpoints")
    assert not list(tmp_path.iterdir())


def test_shakespeares_pronouns_lie_together(data):
    model = gm.Word2Vec(dim=32).fit(data / "text" / "tinyshakespeare.txt")
    assert {"thy", "his", "your"} & {word for word, _ in model.most_similar("my", 10)}


def test_a_table_is_not_read_as_the_names_of_its_columns():
    with pytest.raises(gm.InputError, match="column of sentences"):
        gm.Word2Vec(min_count=1).fit({"review text": ["it was good", "it was bad"]})


WALK_FORMS = {
    "batches": iter,
    "array": np.concatenate,
    "rows": lambda batches: (walk for batch in batches for walk in batch),
    "lists": lambda batches: np.concatenate(batches).tolist(),
    "lines": lambda batches: [" ".join(map(str, walk)) for walk in np.concatenate(batches)],
    "tensors": lambda batches: map(pytest.importorskip("torch").from_numpy, batches),
}


@pytest.mark.parametrize("form", WALK_FORMS.values(), ids=WALK_FORMS)
def test_walks_with_dead_ends_train_as_if_cut_off_there(form):
    graph = gm.Graph.from_edges([0, 1, 2, 2, 4], [1, 2, 0, 3, 0], directed=True, num_nodes=6)
    batches = list(gm.random_walks(graph, walks_per_node=50, walk_length=8, batch_size=70))
    cut = [walk[walk >= 0].tolist() for walk in np.concatenate(batches)]
    assert trained_words(form(batches), subsample=0) == trained_words(cut, subsample=0)
    model = gm.Word2Vec(dim=4, subsample=0).fit(form(batches))
    assert model.ids.tolist() == [0, 1, 2, 3, 4, 5]
    assert model.trained.tolist() == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("sentences", "is_word"),
    [
        ([[1, 2, -1]], False),
        ([["a", "b", -1]], False),
        ([["1", "2", "-1"]], True),
        ([[-3, -2, -1]], True),
        ([[1, -1, -1]] * 9 + [[-1, 2]], True),
        (["the answer is -1"], True),
    ],
)
def test_minus_one_is_a_word_unless_all_the_text_shows_it_to_be_padding(
    sentences, is_word, monkeypatch
):
    monkeypatch.setattr("graphmill.embedding.corpus._WORDS_PER_BLOCK", 4)
    assert (-1 in gm.Word2Vec(dim=4, min_count=1).fit(sentences)) == is_word


def test_walks_that_never_take_a_step_are_refused():
    with pytest.raises(gm.InputError, match="No sentence has two words"):
        gm.Word2Vec().fit(np.array([[0, -1, -1], [1, -1, -1]] * 9))


def test_the_advice_for_a_word_that_subsampling_dropped_works():
    text = ["the cat sat on the mat", "a dog lay by a door"]
    model = gm.Word2Vec(dim=4, min_count=1).fit(text)
    dropped = model.ids[~model.trained][0]
    with pytest.raises(gm.InputError, match=r"never trained.*Train with subsample=0,"):
        model.most_similar(dropped)
    assert gm.Word2Vec(dim=4, min_count=1, subsample=0).fit(text).most_similar(dropped)
