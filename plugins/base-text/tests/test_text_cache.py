"""The cache is keyed by content, built once, and never trusted when damaged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rcp
from rcp_text.cache import cached, content_digest
from rcp_text.documents import tokenized
from rcp_text.tokenizer import learnt_bpe


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RCP_CACHE", str(tmp_path / "cache"))


def write(folder):
    (folder / "ids").write_bytes(b"0123456789")


@pytest.mark.parametrize("damaged", [b"01234", b"0123456788", None])
def test_a_damaged_entry_is_reported_and_made_again(damaged):
    said = []
    file = cached("kind", "key", write, said.append) / "ids"
    cached("kind", "key", pytest.fail, said.append)
    assert not said
    file.write_bytes(damaged) if damaged else file.unlink()
    cached("kind", "key", write, said.append)
    assert "is damaged" in said[0]
    assert file.read_bytes() == b"0123456789"


FILLER = """
import sys, time
from rcp_text.cache import cached

def build(folder):
    print("built")
    for digit in "0123456789":
        with open(folder / "ids", "a") as file:
            file.write(digit)
        time.sleep(0.05)

print((cached("kind", "key", build, print) / "ids").read_text())
"""


def test_processes_that_fill_one_entry_at_once_build_it_once():
    command = [sys.executable, "-c", FILLER]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    said = "".join(child.communicate()[0] for child in children).split()
    assert sorted(said) == ["0123456789"] * 3 + ["built"]


def test_a_full_disk_leaves_no_entry(small_disk, monkeypatch):
    monkeypatch.setenv("RCP_CACHE", str(small_disk.path))
    with pytest.raises(rcp.RunError, match=r"(?s)No space left.*RCP_CACHE"):
        cached("kind", "key", lambda folder: (folder / "ids").write_bytes(bytes(5 << 20)), print)
    assert not [path for path in (small_disk.path / "kind").iterdir() if path.is_dir()]


def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path):
    file = tmp_path / "text"
    file.write_text("one")
    before, stat = content_digest(file), file.stat()
    file.write_text("two")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert content_digest(file) != before


def test_two_tokenizers_of_one_name_share_no_tokens(tmp_path):
    context, found = rcp.Context(1, tmp_path / "assets", print), []
    for corpus in ("banana banana", "cherry cherry"):
        shutil.rmtree(context.assets, ignore_errors=True)
        tokenizer = learnt_bpe(lambda corpus=corpus: [corpus], corpus, 300, ["<s>"], context)
        ids = tokenized(lambda _: ["banana"], "same", tokenizer, "text", print).sequences[0]
        assert tokenizer.decode([ids.tolist()]) == [" banana"]
        found.append(len(ids))
    assert found == [1, 7]


def test_a_special_tokens_name_in_a_text_is_only_text(tmp_path):
    context = rcp.Context(1, Path(tmp_path), print)
    tokenizer = learnt_bpe(lambda: ["a b"], "key", 300, ["</s>"], context)
    (ids,) = tokenizer.encode(["a </s> 日本"])
    assert tokenizer.id_of("</s>") not in ids
    assert tokenizer.decode([ids]) == [" a </s> 日本"]
