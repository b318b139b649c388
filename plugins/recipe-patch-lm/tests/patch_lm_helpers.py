"""What the tests of this plugin share."""

import json
from dataclasses import dataclass
from pathlib import Path

import rcp
from rcp_patch_lm.data import PackedData
from rcp_patch_lm.packed_text import PackedText

TINY = Path(__file__).with_name("tiny.toml")
DEMO = (TINY, "--profile", "demo")


def context(folder, log=lambda line: None):
    return rcp.Context(1, Path(folder, "assets"), log)


def word_tokenizer(folder, size):
    """A tokenizer folder in which the word "17" has the id 17, and BOS is 1."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2} | {str(n): n for n in range(3, size)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def as_jsonl(documents):
    lines = (json.dumps({"text": " ".join(map(str, ids))}) + "\n" for ids in documents)
    return "".join(lines).encode()


@dataclass(frozen=True)
class GivenRows(PackedText):
    """Trains on the updates in the JSON file `train`, each a list of rows of ids."""

    @rcp.hookimpl
    def build_data(self, context):
        return _Given(self, context)


class _Given(PackedData):
    summary = rcp.Summary("given")

    def split(self, name):
        return self if name == "train" else None

    def plan(self, state):
        updates = json.loads(Path(self.settings.train).read_bytes())
        while True:
            yield from (rcp.Step(rows, [self.settings.positions] * len(rows)) for rows in updates)

    def load(self, examples, seeds):
        from rcp_patch_lm.batch import Batch

        return Batch.of(examples, self.settings.patch_size)
