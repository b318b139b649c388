"""Rows, masks, the learnt tokenizer and shards."""

import json
import shutil
from collections import Counter
from itertools import islice

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rcp
from rcp_masked_lm.components import MaskedText
from rcp_masked_lm.masking import Masking
from rcp_masked_lm.rows import Cutting
from rcp_text.sequences import Sequences

CLS, SEP, MASK = 2, 3, 4
MASKING = Masking(0.15, CLS, SEP, MASK, 10_000)
ARTICLES = [["The river runs.", "A bird waits by the river."], ["Rain falls on the old road."]]


@pytest.fixture
def split(tmp_path):
    def prepare(name="train", **settings):
        settings = {key: str(v) if key in ("train", "valid") else v for key, v in settings.items()}
        context = rcp.Context(1, tmp_path / "assets", lambda line: None)
        return MaskedText(**{"vocab_size": 300, **settings}).build_data(context).split(name)

    return prepare


def corrupt(sizes, seeds):
    text = np.concatenate([np.arange(10, 10 + size) for size in sizes])
    return MASKING.corrupt(text, np.array(sizes), seeds)


def write_shard(path, marks, **changes):
    """Rows `[CLS] mark [MASK] [SEP]`, whose target is 9."""
    tables = {
        "input_ids": [[CLS, mark, MASK, SEP, 0] for mark in marks],
        "input_mask": [[1, 1, 1, 1, 0]] * len(marks),
        "segment_ids": [[0] * 5] * len(marks),
        "masked_lm_positions": [[2, 0, 1]] * len(marks),
        "masked_lm_ids": [[9, 0, 0]] * len(marks),
    }
    with h5py.File(path, "w") as file:
        for name, rows in (tables | changes).items():
            if rows is not None:
                file[name] = np.array(rows)
    return path


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 2**63 - 1)), min_size=1, max_size=5))
def test_a_row_is_masked_by_berts_rule_and_by_its_own_seed_alone(rows):
    alone = [corrupt([size], [seed]) for size, seed in rows]
    for (size, _), row in zip(rows, alone, strict=True):
        assert len(row.places) == max(1, round(0.15 * (size + 2)))
        assert 0 < row.places.min() <= row.places.max() <= size
        restored = row.ids.copy()
        restored[row.places] = row.targets
        assert restored.tolist() == [CLS, *range(10, 10 + size), SEP]
    together = corrupt(*zip(*rows, strict=True))
    assert together.ids.tolist() == [token for row in alone for token in row.ids]
    assert together.targets.tolist() == [token for row in alone for token in row.targets]


def test_targets_fall_evenly_and_are_masked_kept_and_replaced_80_10_10():
    rows = corrupt([126] * 2000, range(2000))
    shown = rows.ids[rows.places]
    assert len(shown) == 19 * 2000
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == rows.targets).mean() == pytest.approx(0.1, abs=0.01)
    assert shown[(shown != MASK) & (shown != rows.targets)].mean() == pytest.approx(5000, rel=0.05)
    assert np.bincount(rows.places % 128)[1:] == pytest.approx(19 * 2000 / 126, rel=0.25)


@given(
    st.lists(st.lists(st.integers(0, 4), max_size=60), min_size=1, max_size=6),
    st.integers(2, 12),
    st.sampled_from([0, 0.5, 1]),
)
def test_rows_tile_the_documents_and_end_early_only_at_sentences(texts, longest, short):
    documents, is_stop = Sequences.of(texts), np.arange(5) == 0
    ends = Cutting(longest, short).ends(documents, np.arange(len(texts)), is_stop).tolist()
    assert set(documents.offsets) <= {0, *ends}
    for start, end in zip([0, *ends], ends, strict=False):
        assert 0 < end - start <= longest
        if end - start < longest and end not in documents.offsets:
            assert short
            assert is_stop[documents.ids[end - 1]]


def test_a_tenth_of_the_documents_have_short_rows():
    documents = Sequences.of([[0] * 400] * 1000)
    ends = Cutting(200, 0.1).ends(documents, np.arange(1000), np.array([True]))
    assert 70 < len(set(ends[ends % 200 > 0] // 400)) < 130


def test_the_same_text_always_gives_the_same_pieces(split, tmp_path, monkeypatch):
    # Every pair of letters is equally frequent, so only the tie-breaks decide.
    words = [f"{a}{b}{c}" for a in "ABC" for b in "defgh" for c in "ijklm"] * 2
    (file := tmp_path / "a.txt").write_text(" ".join(words))
    found = set()
    for attempt in range(5):
        monkeypatch.setenv("RCP_CACHE", str(tmp_path / str(attempt)))
        found.add(split(train=file).tokenizer.fingerprint)
        shutil.rmtree(tmp_path / "assets")
    assert len(found) == 1


def test_articles_in_plain_text_equal_json_documents(split, tmp_path):
    (plain := tmp_path / "a.txt").write_text("\n \n\n".join("\n".join(a) for a in ARTICLES))
    lines = [json.dumps({"text": " ".join(article)}) for article in [*ARTICLES, []]]
    (records := tmp_path / "a.jsonl").write_text("\n".join(lines))
    first, second = split(train=plain), split(train=records)
    assert list(first.inputs()) == list(second.inputs())
    assert first.summary.counts["documents"] == 2
    assert second.summary.counts["empty documents skipped"] == 1


def test_of_several_fields_a_record_gives_all_that_it_has(split, tmp_path):
    (mixed := tmp_path / "a.jsonl").write_text('{"page": "a b"}\n{"page": "c", "text": "b a a"}\n')
    (plain := tmp_path / "b.jsonl").write_text('{"text": "a b"}\n{"text": "b a a\\nc"}\n')
    first, second = split(train=mixed, text=("text", "page")), split(train=plain)
    assert list(first.inputs()) == list(second.inputs())


def test_bad_records_are_refused_or_counted(split, tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"text": "a b a b"}\n{"text": null}\n')
    with pytest.raises(rcp.InputError, match=r"a\.jsonl:2"):
        split(train=file)
    lenient = split(train=file, max_bad_records=1).summary
    assert lenient.counts["bad records skipped"] == 1
    assert split(train=file, max_bad_records=5).summary == lenient
    with pytest.raises(rcp.InputError, match=r"a\.jsonl:2"):
        split(train=file)


def test_two_tokenizers_of_one_name_share_no_ids(split, tmp_path):
    (text := tmp_path / "a.txt").write_text("a")
    for pieces, expected in (("a\nb", 5), ("b\na", 6)):
        (file := tmp_path / "vocab.txt").write_text(f"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n{pieces}")
        assert split(train=text, tokenizer=str(file)).rows[0].tolist() == [expected]
        shutil.rmtree(tmp_path / "assets")


def test_the_unigram_loss_comes_from_the_training_counts(split, tmp_path):
    (train := tmp_path / "train.txt").write_text("aba")
    (valid := tmp_path / "valid.txt").write_text("a")
    size = split(train=train).tokenizer.size
    batch = split("valid", train=train, valid=valid).load([0], [1])
    assert batch.unigram_nll.tolist() == pytest.approx([-np.log((2 + 1) / (3 + size))])


def test_the_training_counts_outlive_the_cache(split, tmp_path, monkeypatch):
    monkeypatch.setenv("RCP_CACHE", str(tmp_path / "cache"))
    (text := tmp_path / "a.txt").write_text("a a a b")
    split(train=text)
    shutil.rmtree(tmp_path / "cache")
    assert split("valid", train=text, valid=text).load([0], [1]).unigram_nll is not None


def test_an_epoch_visits_every_row_of_every_shard_and_resumes_anywhere(split, tmp_path):
    for number, marks in enumerate([range(10, 17), range(17, 18), range(18, 23)]):
        write_shard(tmp_path / f"train_shard_{number}.hdf5", marks)
    write_shard(tmp_path / "test_shard_0.hdf5", [99])
    train = split(train=tmp_path, batch_size=4)

    def marks(steps):
        return [[int(row.ids[1]) for row in step.examples] for step in steps]

    steps = list(islice(train.plan(None), 8))
    assert [len(step.examples) for step in steps] == [4, 4, 4, 1] * 2
    assert [step.epochs for step in steps[3::4]] == [1, 2]
    for epoch in (steps[:4], steps[4:]):
        assert Counter(mark for step in marks(epoch) for mark in step) == Counter(range(10, 23))
    assert marks(steps[:4]) != marks(steps[4:])
    for done, step in enumerate(steps, 1):
        assert marks(islice(train.plan(step.state), 8 - done)) == marks(steps[done:])
    batch = train.load(steps[0].examples, [0] * 4)
    assert batch.places.tolist() == [2, 6, 10, 14]
    assert marks(split("valid", train=tmp_path, valid=tmp_path).plan(None)) == [[99]]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"masked_lm_ids": None}, "no table masked_lm_ids"),
        ({"masked_lm_ids": [[9, 0]]}, "differ in shape"),
        ({"masked_lm_ids": [[9.5, 0, 0]]}, "holds float64"),
        ({"masked_lm_ids": [[300, 0, 0]]}, "row 0: an id is not below 300"),
        ({"masked_lm_positions": [[4, 0, 0]]}, "not in the row"),
        ({"masked_lm_positions": [[0, 0, 0]]}, "no masked position"),
        ({"input_mask": [[0, 1, 1, 1, 1]]}, "ones, then zeros"),
        ({"segment_ids": [[0, 2, 0, 0, 0]]}, "not 0 or 1"),
    ],
)
def test_a_wrong_shard_is_refused_before_training(changes, cause, split, tmp_path):
    with pytest.raises(rcp.InputError, match=cause):
        split(train=write_shard(tmp_path / "train.hdf5", [10], **changes))


def test_shards_of_another_tokenizer_are_refused(split, tmp_path):
    pieces = ["[CLS]", "[PAD]", "[UNK]", "[SEP]", "[MASK]", *"abcdefgh"]
    (file := tmp_path / "vocab.txt").write_text("\n".join(pieces))
    with pytest.raises(rcp.InputError, match="does not start with the tokenizer's"):
        split(train=write_shard(tmp_path / "train.hdf5", [10]), tokenizer=str(file))


def test_a_shard_that_was_cut_off_is_refused(split, tmp_path):
    file = write_shard(tmp_path / "train.hdf5", range(10, 90))
    assert split(train=file).summary.examples == 80
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(rcp.InputError, match="not a valid HDF5 file"):
        split(train=file)


def test_a_mask_fraction_for_training_leaves_validation_as_it_is(split, tmp_path):
    (file := tmp_path / "text.txt").write_text("The river runs by the old road. " * 200)

    def targets(name, **settings):
        rows = split(name, train=file, valid=file, sequence_tokens=40, short_fraction=0, **settings)
        return len(rows.load([0], [1]).labels)

    assert targets("train", train_mask_fraction=0.3) == 2 * targets("train") > 0
    assert targets("valid", train_mask_fraction=0.3) == targets("valid")
