"""The settings of the model, the data and the optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import rcp
from rcp_guided_diffusion import SPECIALS
from rcp_text.locations import Locations
from rcp_torch.optimizers import AdamSettings

if TYPE_CHECKING:
    from rcp_guided_diffusion.data import PairData
    from rcp_guided_diffusion.model import Denoiser
    from rcp_torch.ops import Ops

GIVE_PAIRS = (
    "Set data.train to a table of texts and their paraphrases, which `rcp paraphrase` makes, or"
    " with data.parallel to one with a column for each of data.styles. --profile demo needs none."
)


@dataclass(frozen=True)
class ParaGuide:
    """RoBERTa with a time layer, which restores a text from its paraphrase and a noised copy."""

    pretrained: rcp.NameOrPath | None = None
    """The first weights and the tokenizer: RoBERTa, SSD-LM or a ParaGuide checkpoint of these
    sizes, on the Hub or in a folder. Without it, the model is trained from scratch."""
    hidden_size: int = 1024
    """The width of the model."""
    ffn_size: int = 4096
    """The width inside a feed-forward layer."""
    heads: int = 16
    """Attention heads."""
    layers: int = 24
    """Transformer layers."""
    max_positions: int = 514
    """Rows of the position table: at least twice `data.sequence_tokens`, plus 2."""
    dropout: float = 0.1
    """On the embeddings and on each sublayer's output."""
    attention_dropout: float = 0.1
    """On the attention weights."""
    noise_schedule: Literal["sqrt", "cosine"] = "sqrt"
    """How the signal fades from level to level, in training and in sampling."""
    noise_levels: int = 200
    """The paper's T."""
    guide_layers: int = 0
    """Above 0, the run also trains a separate classifier of `data.styles`, to steer with."""
    guide_hidden_size: int = 64
    """The width of that classifier: a multiple of 32."""

    def __post_init__(self) -> None:
        sizes = ("hidden_size", "ffn_size", "heads", "layers", "max_positions", "noise_levels")
        rcp.require_range(self, *sizes, "guide_hidden_size", above=0)
        rcp.require_range(self, "guide_layers", at_least=0)
        rcp.require_range(self, "dropout", "attention_dropout", at_least=0, below=1)
        for key, divisor in (("hidden_size", self.heads), ("guide_hidden_size", 32)):
            if getattr(self, key) % divisor:
                raise rcp.SettingError(
                    key,
                    f"{getattr(self, key)} cannot be shared among the attention heads",
                    f"Give a multiple of {divisor}.",
                )

    @rcp.hookimpl
    def keep_assets(self, context: rcp.Context) -> None:
        from rcp_text.pretrained import has_tokenizer
        from rcp_text.vocabulary import Vocabulary

        if self.pretrained and has_tokenizer(self.pretrained):
            Vocabulary.named(self.pretrained, context)

    @rcp.hookimpl
    def build_model(self, data: PairData, ops: Ops, context: rcp.Context, fresh: bool) -> Denoiser:
        from rcp_guided_diffusion.weights import build_model

        return build_model(self, data, ops, context, fresh)

    @rcp.hookimpl
    def import_checkpoint(self, path: Path, context: rcp.Context) -> rcp.Imported:
        from rcp_guided_diffusion.convert import import_checkpoint

        return import_checkpoint(self, path, context)

    @rcp.hookimpl
    def export(self, model: Denoiser, data: PairData, format: str | None, folder: Path) -> str:
        from rcp_guided_diffusion.convert import export

        return export(model, data, format, folder)


@dataclass(frozen=True)
class ParaphrasePairs:
    """Texts with their paraphrases, each side padded to one length."""

    train: Locations | None = None
    """JSONL, TSV, CSV or Parquet files, `hf://OWNER/NAME:SPLIT`, the authors' files of author,
    paraphrase and text, or their tokenised folders: one, a glob or a list."""
    valid: Locations | None = None
    """Validation pairs, given like `train`."""
    test: Locations | None = None
    """Test pairs, given like `train`."""
    source: str = "paraphrase"
    """The paraphrase's field or column."""
    target: str = "text"
    """The original text's field or column."""
    style: str | None = None
    """The field or column that names the text's style or author, if there is one."""
    styles: tuple[str, ...] = ()
    """The styles that the run's own guide tells apart."""
    parallel: bool = False
    """Instead of those three fields, a record has one for each of `styles`, with the same text in
    that style. Each serves as the paraphrase of all, itself included, so it hides the style."""
    tokenizer: rcp.NameOrPath | None = None
    """A RoBERTa tokenizer, on the Hub or in a folder. Without it, the pretrained model's, or else
    BPE learnt from the data."""
    vocab_size: int = 50265
    """Rows of the word table, and the most BPE pieces to learn."""
    sequence_tokens: int = 50
    """Tokens on each side, `<s>` and `</s>` included. A pair with a longer side is skipped."""
    batch_size: int = 384
    """Pairs in one update, on any number of processes."""
    alternate: bool = False
    """Take each update from one of the training files or folders, in turn, instead of mixing."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "batch_size", above=0)
        rcp.require_range(self, "sequence_tokens", at_least=6)
        rcp.require_range(self, "vocab_size", above=len(SPECIALS))
        if self.source == self.target:
            raise rcp.SettingError("target", "is the same as source", "Name the other side.")
        if len(set(self.styles)) != len(self.styles):
            raise rcp.SettingError("styles", "names a style twice", "Remove one.")
        if self.parallel and len(self.styles) < 2:
            raise rcp.SettingError("parallel", "needs two styles", "List their fields in styles.")

    @rcp.hookimpl
    def check_inputs(self) -> None:
        from rcp_guided_diffusion.corpus import find_parts

        # Unset, as in the bundled profiles, it is refused only when a run asks for the data.
        if self.train is not None and not self.train:
            raise rcp.SettingError("train", "is empty", GIVE_PAIRS)
        for split in ("train", "valid", "test"):
            find_parts(split, self)

    @rcp.hookimpl
    def build_data(self, context: rcp.Context) -> PairData:
        from rcp_guided_diffusion.data import PairData

        return PairData(self, context)


@dataclass(frozen=True)
class TransformersAdamW(AdamSettings):
    """The AdamW of Transformers 4.26, whose `eps` weighs more than torch's in early updates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr * self.weight_decay >= 1:
            raise rcp.SettingError("weight_decay", "would erase the weights", "Lower it, or lr.")

    @rcp.hookimpl
    def build_optimizer(self, parameters: Mapping[str, Any]) -> Any:
        from rcp_guided_diffusion.optimizer import OldAdamW

        return OldAdamW(self.groups(parameters), self.lr, self.betas, self.eps, fused=True)
