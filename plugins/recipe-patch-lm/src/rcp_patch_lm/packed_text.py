"""The settings of the `packed_text` data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import rcp
from rcp_text.locations import Locations
from rcp_text.tokenizer import BYTES

if TYPE_CHECKING:
    from rcp_patch_lm.data import PackedData

# In the order of Llama's ids.
SPECIALS = {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}


@dataclass(frozen=True)
class PackedText:
    """Documents, each opened by BOS, laid end to end and cut into rows of equal length."""

    train: Locations
    """JSONL (plain, gzip, zstd), Parquet, CSV or text files, as a name, a glob or a list; or
    `hf://OWNER/NAME/CONFIG:SPLIT`. In a text file, each line that is not blank is a document."""
    valid: Locations | None = None
    """Validation documents, given like `train`."""
    test: Locations | None = None
    """Test documents, given like `train`."""
    text: str | tuple[str, ...] = "text"
    """The field that holds a document; of a list, the first that the record has."""
    tokenizer: rcp.NameOrPath | None = None
    """A Hub model or a folder. Unset, it is a pretrained model's own, or BPE learnt on `train`."""
    vocab_size: int | None = None
    """Rows of a new model's embedding, and the most pieces to learn. Unset, the tokenizer's."""
    patch_size: int = 1
    """Tokens that are averaged into one position."""
    sequence_tokens: int = 2048
    """Tokens in a row. The model sees `sequence_tokens / patch_size` positions."""
    batch_tokens: int = 2_097_152
    """Tokens in one update, on any number of processes: a whole number of rows."""
    streaming: bool = False
    """Tokenise `train` while training, rather than once into the token cache."""
    shuffle: bool = False
    """Visit rows in a new order in each epoch; in a stream, those of each 1000 documents."""
    train_share: tuple[float, float] = (0.0, 1.0)
    """The part of `train` to use, so that stages can read different documents. With 16 shards or
    more it is rounded to whole shards; with fewer, their records are dealt out evenly."""
    max_bad_records: int = rcp.operational(0)
    """Records that may be skipped in each shard, for being broken or lacking the field."""
    remote_code: bool = False
    """Allow the tokenizer's repository to run its own code."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "patch_size", "batch_tokens", "vocab_size", above=0)
        rcp.require_range(self, "max_bad_records", at_least=0)
        rcp.require_range(self, "train_share", at_least=0, at_most=1)
        for key in ("train", "text"):
            if not getattr(self, key):
                raise rcp.SettingError(key, "is empty", "Name at least one.")
        if self.train_share[0] >= self.train_share[1]:
            raise rcp.SettingError("train_share", "is empty", "Give its start, then its end.")
        if self.sequence_tokens % self.patch_size or self.positions < 2:
            raise rcp.SettingError(
                "sequence_tokens",
                f"{self.sequence_tokens:,} is not two or more whole patches of {self.patch_size}",
                "Change sequence_tokens or patch_size.",
            )
        if self.batch_tokens % self.sequence_tokens:
            raise rcp.SettingError(
                "batch_tokens",
                f"{self.batch_tokens:,} is not a whole number of rows of {self.sequence_tokens:,}",
                f"Try {max(self.rows, 1) * self.sequence_tokens}, or change sequence_tokens.",
            )
        if not self.tokenizer:
            rcp.require_range(self, "vocab_size", at_least=BYTES + len(SPECIALS))

    @property
    def positions(self) -> int:
        return self.sequence_tokens // self.patch_size

    @property
    def rows(self) -> int:
        return self.batch_tokens // self.sequence_tokens

    def too_little(self, split: str, tokens: int) -> rcp.InputError:
        spread = ", and a row must come from 1000 documents at most"
        return rcp.InputError(
            f"data.{split} gives no row of {self.sequence_tokens:,} tokens: it has {tokens:,}"
            + spread * (tokens >= self.sequence_tokens),
            "Give more or longer documents, or lower data.sequence_tokens.",
        )

    def cannot_resume(self, fault: str) -> rcp.InputError:
        return rcp.InputError(
            f"the checkpoint's position {fault}",
            "Put data.streaming and data.train back as they were, or start a new run from these"
            " weights with train.init_from.",
        )

    @rcp.hookimpl
    def check_inputs(self) -> None:
        from rcp_text.records import Records

        for split in ("train", "valid", "test"):
            Records.find(split, getattr(self, split))

    @rcp.hookimpl
    def build_data(self, context: rcp.Context) -> PackedData:
        from rcp_patch_lm.data import PackedData

        return PackedData(self, context)
