"""The `prompted_text` component: its settings, and where a split's pairs are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import rcp
from rcp_text.locations import Locations, listed

if TYPE_CHECKING:
    from rcp_block_diffusion.data import PromptedData
    from rcp_block_diffusion.news import News
    from rcp_text.pairs import Corpus


@dataclass(frozen=True)
class PromptedText:
    """Pairs as one sequence each: BOS, source and EOS as the prompt, then target and EOS."""

    train: Locations
    """A JSONL, TSV, CSV or Parquet file, `corpus/train` for two aligned files, their folder, a
    glob, `hf://OWNER/NAME/CONFIG:SPLIT`, or a list."""
    valid: Locations | None = None
    """Validation pairs, given like `train`."""
    test: Locations | None = None
    """Test pairs, given like `train`."""
    source: str = "source"
    """The source's field, column or file suffix."""
    target: str = "target"
    """The target's field, column or file suffix."""
    source_prefix: str = ""
    """Opens every source, as an instruction would."""
    target_prefix: str = ""
    """Opens every target. It carries loss in training, and is given in sampling."""
    tokenizer: rcp.NameOrPath | None = None
    """A model or folder with a tokenizer. Without one, BPE is learnt from the training pairs."""
    vocab_size: int = 151_936
    """Rows of the embedding, all of which enter the softmax; and the most BPE pieces to learn."""
    mask_token: str = "<|fim_middle|>"
    """The token that stands for MASK. If the tokenizer lacks it, the next free id is taken."""
    sequence_tokens: int = 1024
    """The source and the target are each cut to half of this. Nothing is padded to it."""
    batch_size: int = 128
    """Examples in one update, on any number of processes."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "vocab_size", "batch_size", above=0)
        rcp.require_range(self, "sequence_tokens", at_least=4)
        if not self.tokenizer:
            rcp.require_range(self, "vocab_size", at_least=258)  # The bytes, EOS and MASK.
        if not self.train:
            raise rcp.SettingError("train", "is empty", "Name the training data.")
        if self.source == self.target:
            raise rcp.SettingError("target", "is the same as source", "Name the other side.")
        if not self.mask_token:
            raise rcp.SettingError("mask_token", "is empty", 'Name a token, such as "<mask>".')

    def corpus(self, split: str) -> Corpus | News | None:
        """Quick and offline."""
        from rcp_block_diffusion.news import News
        from rcp_text.pairs import Corpus

        where = listed(getattr(self, split) or None)
        if any(location.startswith(News.PREFIX) for location in where):
            return News.named(split, where)
        return Corpus.find(split, where, self.source, self.target) if where else None

    @rcp.hookimpl
    def check_inputs(self) -> None:
        from rcp_text.pairs import Corpus

        for split in ("train", "valid", "test"):
            if isinstance(corpus := self.corpus(split), Corpus):
                corpus.check_if_small()

    @rcp.hookimpl
    def build_data(self, context: rcp.Context) -> PromptedData:
        from rcp_block_diffusion.data import PromptedData

        return PromptedData(self, context)
