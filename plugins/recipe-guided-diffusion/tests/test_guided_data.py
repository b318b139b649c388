"""Reading pairs in every form, and planning updates from them."""

import json
import shutil
from dataclasses import replace
from itertools import islice, permutations

import pytest

import rcp
from rcp_guided_diffusion import BOS, EOS, PAD
from rcp_guided_diffusion.components import ParaphrasePairs
from rcp_guided_diffusion.corpus import read_examples
from rcp_guided_diffusion.rewriting import cut_to_fit

PAIRS = [
    ("ann", "Send it to me.", '"gimme" that'),
    ("bob", "I am late.", "Je suis désolé"),
    ("ann", "Thank you.", "thx <pad> lol"),
]
TOKENS = 24
HEADER = ("author", "paraphrase", "text")
NUMBERED = {"source": -2, "target": -1}


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    settings = ParaphrasePairs("demo://messages:valid", vocab_size=400)
    assert settings.build_data(rcp.Context(1, folder, print)).tokenizer.size == 400
    return folder


@pytest.fixture
def data(assets, tmp_path):
    shutil.copytree(assets, tmp_path / "assets")

    def build(train, **settings):
        train = tuple(map(str, train)) if isinstance(train, list) else str(train)
        settings = ParaphrasePairs(train, **{"sequence_tokens": TOKENS, **settings})
        return settings.build_data(rcp.Context(1, tmp_path / "assets", print))

    return build


def table(path, rows):
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


def everything(split):
    batch = split.load(range(split.summary.examples), [0] * split.summary.examples)
    return [a + b for a, b in zip(batch.source.tolist(), batch.target.tolist(), strict=True)]


def tokenised(folder, rows):
    from datasets import Dataset, DatasetDict

    part = Dataset.from_dict({"input_ids": rows, "label": [0] * len(rows)})
    DatasetDict({"train": part, "val": part.select([0])}).save_to_disk(folder)
    return folder


def test_every_form_gives_the_same_rows(data, tmp_path):
    records = [json.dumps(dict(zip(HEADER, pair, strict=True))) for pair in PAIRS]
    (tmp_path / "pairs.jsonl").write_text("\n".join(records))
    source = data(tmp_path / "pairs.jsonl", style="author")
    rows = everything(source.split("train"))
    assert [(e.style, e.source, e.target) for e in source.examples("train")] == PAIRS
    for row, pair in zip(rows, PAIRS, strict=True):
        sides = [[BOS, *ids, EOS] for ids in source.tokenizer.encode(pair[1:])]
        assert row == [token for side in sides for token in side + [PAD] * (TOKENS - len(side))]
    for path in (
        table(tmp_path / "authors.tsv", PAIRS),
        table(tmp_path / "authors.txt", PAIRS),
        table(tmp_path / "one_author.tsv", [pair[1:] for pair in PAIRS]),
    ):
        assert everything(data(path, **NUMBERED).split("train")) == rows, path
    for path in (
        table(tmp_path / "headed.tsv", [row[::-1] for row in [HEADER, *PAIRS]]),
        tokenised(tmp_path / "folder", rows),
    ):
        assert everything(data(path).split("train")) == rows, path
    folder = str(tmp_path / "folder")
    assert everything(data(folder, valid=folder).split("valid")) == rows[:1]


def test_a_run_of_format_1_reads_the_authors_files_as_it_did(data, tmp_path):
    path = table(tmp_path / "a.tsv", PAIRS)
    old = ParaphrasePairs(str(path)).build_data(rcp.Context(1, tmp_path / "assets", print, 1))
    assert [(e.style, e.source, e.target) for e in old.examples("train")] == PAIRS


def test_unusable_pairs_are_skipped_and_counted(data, tmp_path):
    path = table(tmp_path / "a.tsv", [*PAIRS, ("ann", "Hi.", "ha " * 30), ("ann", " ", "Hi.")])
    split = data(path, styles=("bob",), style=1, **NUMBERED).split("train")
    assert split.summary.examples == 3
    assert split.summary.counts == {
        f"skipped for over {TOKENS} tokens": 1,
        "skipped for an empty side": 1,
        "in none of data.styles": 2,
    }
    assert split.load([0, 1], [0, 0]).style.tolist() == [-1, 0]


def test_a_parallel_record_gives_every_pairing_and_is_evaluated_once_in_each_style(data, tmp_path):
    rows = [("id", "old", "new"), ("1", "thou art", "you are"), ("2", "lo " * 30, "look")]
    source = data(table(tmp_path / "a.tsv", rows), styles=("old", "new"), parallel=True)
    split, versions = source.split("train"), ("thou art", "you are")
    spelt = [tuple(text.strip() for text, _ in split.spell(n, 0)) for n in range(4)]
    assert spelt == [(a, b) for a in versions for b in versions]
    assert split.styles.tolist() == [0, 1, 0, 1]
    assert [*source.examples("train")] == [
        ("thou art",) * 2 + ("old",),
        ("you are",) * 2 + ("new",),
        (rows[2][1].strip(),) * 2 + ("old",),
        ("look",) * 2 + ("new",),
    ]


def test_files_take_turns_and_the_plan_resumes_anywhere(data, tmp_path):
    files = [table(tmp_path / "a.tsv", PAIRS), table(tmp_path / "b.tsv", PAIRS * 3)]
    split = data(files, alternate=True, batch_size=2, **NUMBERED).split("train")
    steps = list(islice(split.plan(None), 14))
    assert [{example < 3 for example in step.examples} for step in steps] == [{True}, {False}] * 7
    assert sorted(n for step in steps[1:10:2] for n in step.examples) == list(range(3, 12))
    for done, step in enumerate(steps, 1):
        state = json.loads(json.dumps(step.state))
        assert list(islice(split.plan(state), 14 - done)) == steps[done:]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([*PAIRS, ("only", "two")], NUMBERED, r"a\.tsv:4: 2 column\(s\), not 3"),
        ([("paraphrase", "original"), ("a", "b")], {}, "no row is a header"),
        (PAIRS, {}, r"a\.tsv:1: no row is a header with paraphrase, text"),
        ([HEADER, *PAIRS], {"sequence_tokens": 6}, "no usable example; 3 skipped for over 6"),
        (PAIRS, {"styles": ("ann", "eve"), "style": 1, **NUMBERED}, "'eve'.* has: ann, bob"),
    ],
)
def test_faults_are_named(data, tmp_path, rows, settings, message):
    with pytest.raises(rcp.InputError, match=message):
        data(table(tmp_path / "a.tsv", rows), **settings).split("train")


def test_a_plan_does_not_resume_with_other_turns(data, tmp_path):
    path = table(tmp_path / "a.tsv", [HEADER, *PAIRS])
    choices = [([path], False), ([path], True), ([path, path], True)]
    splits = [data(files, alternate=alternate).split("train") for files, alternate in choices]
    for old, new in permutations(splits, 2):
        with pytest.raises(rcp.InputError, match=r"data\.alternate"):
            new.plan(next(old.plan(None)).state)


def test_a_run_without_pairs_is_told_what_to_give(tmp_path):
    with pytest.raises(rcp.SettingError, match="is missing"):
        ParaphrasePairs(()).check_inputs()
    with pytest.raises(rcp.InputError, match="rcp paraphrase"):
        ParaphrasePairs().build_data(rcp.Context(1, tmp_path, print)).split("train")


def test_two_tokenizers_of_one_name_share_no_ids(data, tmp_path):
    path = table(tmp_path / "a.tsv", [HEADER[1:], ("a", "b")])
    first = everything(data(path).split("train"))
    shutil.rmtree(tmp_path / "assets")
    assert everything(data(path).split("train")) != first


def test_a_tokenised_folder_must_suit_the_run(data, tmp_path):
    with pytest.raises(rcp.InputError, match="rows of 100 ids, not 48"):
        data(tokenised(tmp_path / "long", [[5] * 100])).split("train")
    with pytest.raises(rcp.InputError, match="ids from 400 to 400"):
        data(tokenised(tmp_path / "other", [[400] * 48])).split("train")
    with pytest.raises(rcp.InputError, match="has no split 'test'"):
        data(tmp_path / "long", test=str(tmp_path / "long")).split("test")


def test_examples_take_their_style_from_the_record_or_else_the_file(tmp_path):
    (tmp_path / "eve.txt").write_text("one\n\n two \n")
    table(tmp_path / "authors.tsv", PAIRS)
    (tmp_path / "joe.jsonl").write_text('{"text": "three"}\n')
    context, settings = rcp.Context(1, tmp_path, print), ParaphrasePairs(style=1, **NUMBERED)
    assert read_examples(str(tmp_path / "*.jsonl"), ParaphrasePairs(), context) == {
        "joe": ["three"]
    }
    assert read_examples(str(tmp_path / "*.t*"), settings, context) == {
        "ann": [PAIRS[0][2], PAIRS[2][2]],
        "bob": [PAIRS[1][2]],
        "eve": ["one", "two"],
    }


def test_a_long_line_is_cut_between_sentences_and_nothing_is_lost(data):
    tokenizer = data("demo://messages:valid").tokenizer
    sentences = [f"Ann, send me the report by {day}." for day in ("Monday", "Friday", "Tuesday")]
    limit = max(map(len, tokenizer.encode(sentences)))
    assert cut_to_fit(" ".join(sentences), tokenizer, limit) == sentences
    for text in ("the " * 500, "日本語" * 20):
        pieces = cut_to_fit(text, tokenizer, 5)
        assert max(map(len, tokenizer.encode(pieces))) <= 5
        assert "".join(pieces).replace(" ", "") == text.replace(" ", "")


def test_without_paraphrases_the_words_that_tell_the_style_are_masked(tmp_path):
    for style, word in (("negative", "awful"), ("positive", "lovely")):
        (tmp_path / f"train.{style}.txt").write_text(f"the food was {word}\n" * 20)
    styles, context = ("negative", "positive"), rcp.Context(1, tmp_path / "assets", print)
    settings = ParaphrasePairs(
        str(tmp_path / "train.*.txt"), styles=styles, style_word_ratio=3, vocab_size=300
    )
    data = settings.build_data(context)
    batch = data.split("train").load([0, 39], [0, 0])
    assert batch.style.tolist() == [0, 1]
    assert data.tokenizer.decode(batch.target.tolist())[1] == " the food was lovely"
    assert data.tokenizer.decode(batch.source.tolist()) == [" the food was"] * 2
    # A run that only generates has the same words, and reads no training file.
    later = replace(settings, train=None).build_data(context)
    assert later.masked(batch.target).equal(batch.source)


@pytest.mark.parametrize(
    ("label", "style"),
    [("bad", "bad"), ("1", "good"), ("dev.Good", "good"), ("good_or_bad",) * 2, ("goodly",) * 2],
)
def test_a_label_names_a_style_by_itself_its_number_or_one_word(label, style):
    assert ParaphrasePairs(styles=("bad", "good")).style_of(label) == style
