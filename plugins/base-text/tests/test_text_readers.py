"""Files as people save them give the clean file's records, or an error that names the place."""

import bz2
import csv
import gzip
import json
import lzma
import os
import socket
import tracemalloc

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

import rcp
from rcp_text import lines
from rcp_text.lines import read_lines
from rcp_text.pairs import Corpus
from rcp_text.reading import BadRecords, Reading
from rcp_text.records import Records

PACKERS = [bytes, gzip.compress, lzma.compress, bz2.compress, zstandard.compress]
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\n\r\0\ufeff"))
PAIRS = [('Zoë said "hi", twice', "a\u2028b\u2029c\x85d"), ("0012", "NA")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("données [1]")


def read(file, fields=("en", "de"), encoding="utf-8", **named):
    (records,) = Records.find("train", str(file), Reading(encoding))
    return list(records.read(fields, **named))


def refusal(file, content, fields=("text",), **named):
    file.write_bytes(content)
    with pytest.raises(rcp.InputError) as caught:
        read(file, fields, **named)
    return str(caught.value)


@given(
    st.lists(TEXT),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(PACKERS),
    st.booleans(),
)
def test_lines_survive_any_way_of_saving(folder, texts, end, encoding, pack, closed):
    texts = [*texts, "last"]
    (folder / "any").write_bytes(pack((end.join(texts) + end * closed).encode(encoding)))
    assert list(read_lines(folder / "any")) == texts


def test_lone_carriage_returns_leave_pairs_aligned(tmp_path):
    (tmp_path / "c.en").write_bytes(b"one\rmore\ntwo\nthree\n")
    (tmp_path / "c.de").write_bytes(b"eins\nzwei\ndrei\rmehr\n")
    pairs = list(Corpus.find("train", str(tmp_path / "c"), "en", "de").pairs())
    assert pairs == [("one\rmore", "eins"), ("two", "zwei"), ("three", "drei\rmehr")]


@pytest.mark.parametrize("pack", PACKERS[1:])
def test_a_cut_off_archive_is_never_read_as_a_shorter_one(tmp_path, pack):
    whole = pack("".join(f"line {n}\n" for n in range(300)).encode())
    for size in (12, len(whole) // 2, len(whole) - 1):
        assert "damaged or cut off" in refusal(tmp_path / "a.txt", whole[:size])


@pytest.mark.parametrize("pack", PACKERS[1:])
def test_joined_archives_are_read_to_the_end(tmp_path, pack):
    (tmp_path / "a").write_bytes(pack(b"one\n") + pack(b"two\n"))
    assert list(read_lines(tmp_path / "a")) == ["one", "two"]


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_an_endless_line_is_refused_without_holding_it(tmp_path, pack):
    content = pack(b"a" * (1 << 24)) * 400
    tracemalloc.start()
    try:
        assert "a.jsonl:1: the line is over" in refusal(tmp_path / "a.jsonl", content)
        assert tracemalloc.get_traced_memory()[1] < 4 * lines.MAX_LINE_CHARACTERS
    finally:
        tracemalloc.stop()


def test_every_format_gives_the_same_records(folder):
    import pyarrow
    import pyarrow.parquet

    objects = [{"id": 1, "en": en, "de": de} for en, de in PAIRS]
    written = [json.dumps(item, ensure_ascii=False) for item in objects]
    table = "".join(f"{en}\t{de}\n" for en, de in PAIRS)
    texts = {
        "A.JSONL": "\n\n".join(written),
        "array.jsonl": json.dumps(objects, indent=2),
        "nested.jsonl": "\n".join(json.dumps({"translation": item}) for item in objects),
        "header.tsv": f"\nen\tde\n{table}\t\n\n",
        "wrapped.json": json.dumps({"version": 1, "data": objects}, indent=1),
        "columns.json": json.dumps({key: [item[key] for item in objects] for key in ("en", "de")}),
        "lines.txt": "\n".join(written),
        "table.txt": f"en\tde\n{table}",
        "titled.tsv": f"My corpus\t\n \nen\tde\n{table}   \n",
        "joined.tsv": "".join(f"en\tde\n{en}\t{de}\n" for en, de in PAIRS),
        "upper.tsv": f"EN\tDe\n{table}",
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8-sig")
    sheets = {"a.csv": ("", ","), "semicolons.csv": ("", ";"), "hint.csv": ("sep=|\r\n", "|")}
    for name, (hint, separator) in sheets.items():
        with open(folder / name, "w", newline="", encoding="utf-8") as file:
            file.write(hint)
            rows = [("de", "en"), *(pair[::-1] for pair in PAIRS)]
            csv.writer(file, delimiter=separator).writerows(rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), folder / "a.parquet")
    for name in (*texts, *sheets, "a.parquet"):
        assert read(folder / name) == PAIRS, name


def test_another_encoding_is_one_setting_away(tmp_path):
    content = "en;de\ncafé;Tür\n".encode("cp1252")
    message = refusal(tmp_path / "a.csv", content, ("en", "de"))
    assert "a.csv:2: not valid UTF-8" in message
    assert "data.encoding" in message
    assert read(tmp_path / "a.csv", encoding="cp1252") == [("café", "Tür")]


def test_a_list_of_fields_is_joined(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"title": "A", "body": "b"}\n{"body": "c"}\n')
    assert read(tmp_path / "a.jsonl", [("title", "body")]) == [("A\nb",), ("c",)]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheets_quotes_in_a_tsv_are_undone(tmp_path, quoting):
    pairs = [*PAIRS, ('"Hello"', ""), ("two\nlines", "a\ttab")]
    with open(tmp_path / "a.tsv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows([("en", "de"), *pairs])
    assert read(tmp_path / "a.tsv") == pairs


def test_a_corpus_own_quotes_in_a_tsv_are_text(tmp_path):
    pairs = [('"Go home!"', '"Geh!"'), ('"Open', '""Hi," he said""')]
    (tmp_path / "a.tsv").write_text("".join(f"{en}\t{de}\n" for en, de in pairs))
    assert read(tmp_path / "a.tsv", (1, 2)) == pairs


def test_blank_lines_are_allowed_only_where_they_shift_nothing(tmp_path):
    (tmp_path / "c.en").write_text("one\ntwo\n\n \n")
    (tmp_path / "c.de").write_text("eins\nzwei")
    corpus = Corpus.find("train", str(tmp_path / "c"), "en", "de")
    assert list(corpus.pairs()) == [("one", "eins"), ("two", "zwei")]
    (tmp_path / "c.en").write_text("one\n\ntwo\n\n")
    with pytest.raises(rcp.InputError, match=r"has 4 lines, but .* has 2"):
        list(corpus.pairs())


BAD_LINES = [
    (b'{"text": "cut o', "not valid JSON"),
    (b"7", "not an object"),
    (b'{"text": NaN}', "NaN, not text"),
    (b'{"text": -Infinity}', "Infinity, not text"),
    (b'{"text": null}', "null, not text"),
    (b'{"body": "a"}', "no field 'text' among: body"),
    (b'{"text": "\xff"}', "not valid UTF-8"),
    (rb'{"text": "\ud800"}', "not valid UTF-8"),
]


@pytest.mark.parametrize(("line", "cause"), BAD_LINES)
def test_a_bad_record_is_named_with_its_line(tmp_path, line, cause):
    message = refusal(tmp_path / "a.jsonl", b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n')
    assert "a.jsonl:3: " in message
    assert cause in message


def test_skipping_is_asked_for_counted_and_capped(tmp_path):
    file, said = tmp_path / "a.jsonl", []
    content = b"\n".join([b'{"text": "a"}', *(line for line, _ in BAD_LINES), b'{"text": "b"}'])
    message = refusal(file, content, bad=BadRecords(7, said.append))
    assert "a.jsonl:9" in message
    assert "max_bad_records" in message
    bad = BadRecords(8, said.append)
    assert read(file, ["text"], bad=bad) == [("a",), ("b",)]
    assert (bad.count, len(said)) == (8, 15)


def test_a_list_on_the_first_line_is_one_bad_record(tmp_path):
    file = tmp_path / "a.jsonl"
    assert "a.jsonl:1: not an object" in refusal(file, b'["a"]\n{"text": "b"}\n')
    assert read(file, ["text"], bad=BadRecords(1, print)) == [("b",)]


def test_a_row_of_the_wrong_width_can_be_skipped(tmp_path):
    (tmp_path / "a.tsv").write_text("en\tde\na\tb\tc\nd\te\n")
    assert read(tmp_path / "a.tsv", bad=BadRecords(1, print)) == [("d", "e")]


def test_json_lines_are_not_read_as_plain_text(tmp_path):
    (tmp_path / "a.txt").write_text('{"text": "a"}\n')
    assert read(tmp_path / "a.txt", ["text"]) == [("a",)]
    (tmp_path / "a.txt").write_text("{braces} are text\n")
    assert read(tmp_path / "a.txt", ["text"]) == [("{braces} are text",)]


def test_joined_files_may_each_have_a_byte_order_mark(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('{"text": "a"}\n'.encode("utf-8-sig") * 2)
    assert read(tmp_path / "a.jsonl", ["text"]) == [("a",)] * 2


def test_a_lone_return_in_a_csv_cell_is_text(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'en,de\r\none\rmore,"eins\rmehr"\r\r\n')
    assert read(tmp_path / "a.csv") == [("one\rmore", "eins\rmehr")]


def test_a_table_without_a_header_needs_its_columns_numbers(tmp_path):
    message = refusal(tmp_path / "a.tsv", b"dog\tHund\ncat\tKatze\n", ("en", "de"))
    assert "['dog', 'Hund']" in message
    assert "data.source=1" in message
    assert read(tmp_path / "a.tsv", (2, 1)) == [("Hund", "dog"), ("Katze", "cat")]
    assert read(tmp_path / "a.tsv", (-2, -1)) == [("dog", "Hund"), ("cat", "Katze")]


def test_a_glob_leaves_no_file_out_unseen(tmp_path):
    for name in ("a.en", "a.de", "a.fr"):
        (tmp_path / name).write_text("text\n")
    assert list(Corpus.find("train", f"{tmp_path}/*", "en", "de").pairs()) == [("text", "text")]
    (tmp_path / "b.en.txt").touch()
    with pytest.raises(rcp.SettingError, match=r"b\.en\.txt, which belongs to no corpus"):
        Corpus.find("train", f"{tmp_path}/*", "en", "de")


def test_a_demo_location_names_its_corpus_and_split():
    valid, test = (
        Corpus.find("valid", f"demo://grammar:{s}", "en", "de") for s in ("valid", "test")
    )
    assert set(valid.pairs()).isdisjoint(test.pairs())
    with pytest.raises(rcp.SettingError, match="Choose from: demo://grammar:train"):
        Corpus.find("valid", "demo://valid", "en", "de")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.tsv", "en\tger\na\tb\n", "no row is a header with en, de"),
        ("a.tsv", "en\tde\na\tb\tc\n", "a.tsv:2: 3 column(s), not 2"),
        ("a.csv", 'en,de\n"a,b\nc,d\n', "quotes"),
        ("a.csv", "en,de,en\na,b,c\n", "two columns are named en"),
        ("a.csv", "en,de\na,#N/A\n", "a.csv:2: a value is #N/A"),
        ("a.tsv", "German\tEnglish\nEin Hund.\tA dog.\n", "['German', 'English']"),
        ("a.csv", "PK\3\4 and so on", "a workbook"),
        ("a.parquet", "a\tb\n", "not a valid Parquet file"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, name, text, cause):
    assert cause in refusal(tmp_path / name, text.encode(), ("en", "de"))


PIECES = [b"\n", b"\r", b"\t", b",", b'"', b"en", b"de", b"[", b"]", b"{", b"}", b":", b"\xff\xfe"]


@given(
    st.lists(st.sampled_from(PIECES) | st.binary(max_size=3)),
    st.sampled_from(["a.jsonl", "a.tsv", "a.csv"]),
)
def test_any_bytes_give_text_or_a_clean_error(folder, pieces, name):
    (folder / name).write_bytes(b"".join(pieces))
    try:
        sound = all(isinstance(text, str) for row in read(folder / name) for text in row)
    except rcp.InputError as error:
        sound = name in str(error)
    assert sound


def test_a_data_set_folder_is_read_through_datasets(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list([{"translation": {"en": en, "de": de}} for en, de in PAIRS])
    datasets.DatasetDict({"train": rows}).save_to_disk(tmp_path / "saved")
    (tmp_path / "hub/de-en").mkdir(parents=True)
    rows.to_parquet(tmp_path / "hub/de-en/train-00000.parquet")
    card = "---\nconfigs:\n- config_name: de-en\n  data_files: de-en/train-*\n---\n"
    (tmp_path / "hub/README.md").write_text(card)
    for name in ("saved", "hub", "hub/de-en"):
        assert read(f"hf://{tmp_path / name}:train") == PAIRS
        with pytest.raises(rcp.InputError, match="splits"):
            read(f"hf://{tmp_path / name}:absent")


def test_an_unreachable_hub_is_a_clear_error(cli, tmp_path):
    # A port of our own that is bound, so no one else has it, and refuses every connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        environment |= {"HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "*", "no_proxy": "*"}
        done = cli.process("run", "wmt_big", "--profile=laptop", env=environment, status=2)
    assert "cannot load hf://bentrevett/multi30k:train from the Hugging Face Hub" in done.err
    assert "point the setting at local files" in done.err
