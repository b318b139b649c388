"""The settings of the model, the pretraining data and mask filling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import rcp
from rcp_masked_lm.sources import Source
from rcp_text.origin import OriginSettings
from rcp_text.reading import Field, Reading
from rcp_text.settings import TextSettings, require_sizes

if TYPE_CHECKING:
    from torch import nn

    from rcp_masked_lm.data import MaskedData
    from rcp_masked_lm.model import MaskedLm
    from rcp_torch.ops import Ops


@dataclass(frozen=True)
class Bert:
    """A BERT encoder from scratch. On labelled data it gets a classification head."""

    hidden_size: int = 1024
    """The width of the model."""
    ffn_size: int = 4096
    """The width inside a feed-forward layer."""
    heads: int = 16
    """Attention heads."""
    layers: int = 24
    """Transformer layers."""
    dropout: float = 0.1
    """On the embeddings and on each sublayer's output."""
    attention_dropout: float = 0.1
    """On the attention weights."""
    max_positions: int = 512
    """Learnt positions: the longest row that the model can read."""
    norm: Literal["pre", "post"] = "pre"
    """Whether a layer norm comes before each sublayer, or after its residual sum."""
    embedding_norm: bool = False
    """Normalise the embeddings, as the first BERT does."""
    output_bias: bool = False
    """Add a bias to the logits of masked tokens."""
    init_std: float = 0.02
    """The standard deviation of the initial weights."""
    neighbour_init: bool = False
    """Start each attention head looking at a neighbouring token, and each layer adding nothing.
    That skips the first phase, in which a masked model stays at the unigram loss."""

    needs: ClassVar = {"data": "rows for an encoder"}
    provides: ClassVar = ("an encoder", "logits")

    def __post_init__(self) -> None:
        require_sizes(self)
        rcp.require_range(self, "hidden_size", "ffn_size", "heads", "layers", "init_std", above=0)
        rcp.require_range(self, "max_positions", at_least=3, at_most=1 << 24)
        rcp.require_range(self, "dropout", "attention_dropout", at_least=0, below=1)
        if self.hidden_size % self.heads:
            raise rcp.SettingError(
                "hidden_size",
                f"{self.hidden_size} is not a multiple of the {self.heads} heads",
                "Change hidden_size or heads.",
            )

    @rcp.hookimpl
    def build_model(self, data: Any, ops: Ops) -> nn.Module:
        from rcp_masked_lm.model import Classifier, MaskedLm
        from rcp_torch.linear import route_linears

        data.require_positions(self.max_positions)
        if hasattr(data, "outputs"):
            return route_linears(Classifier(self, data.vocab_size, data.outputs(), ops), ops)
        return route_linears(MaskedLm(self, data.vocab_size, ops), ops)

    @rcp.hookimpl
    def import_checkpoint(self, path: Path, context: rcp.Context) -> rcp.Imported:
        from rcp_masked_lm.importing import import_checkpoint

        return import_checkpoint(Bert(), path, context)

    @rcp.hookimpl
    def export(self, model: nn.Module, data: Any, format: str | None, folder: Path) -> str:
        from rcp_masked_lm.exporting import export

        return export(model, data, format, folder)


@dataclass(frozen=True, kw_only=True)
class StockMaskedLm(OriginSettings):
    """Any masked language model of `transformers`, with its tokenizer."""

    needs: ClassVar = {"data": "masked rows"}
    provides: ClassVar = ("logits",)

    @rcp.hookimpl
    def build_model(self, data: MaskedData, ops: Ops, fresh: bool) -> nn.Module:
        from rcp_masked_lm.stock import Masked, require_positions
        from rcp_torch.linear import route_linears

        network = self.stock_model("AutoModelForMaskedLM", data, fresh)
        require_positions(network, data)
        return route_linears(Masked(network), ops).train()

    @rcp.hookimpl
    def export(self, model: nn.Module, data: Any, format: str | None, folder: Path) -> str:
        from rcp_masked_lm.exporting import export

        return export(model, data, format, folder)


@dataclass(frozen=True)
class MaskedText(TextSettings):
    """Documents cut into rows and masked afresh at each visit, or ExtremeBERT's HDF5 shards.

    A folder of shards stands for those with `train` in the name, or in evaluation with `test`.
    """

    text: Field = "text"
    """The field that holds a document; of a list, all that the record has, a line apart."""
    vocab_size: int = 30522
    """The most pieces to learn; rounded up to a multiple of 8, the rows of the embedding."""
    sequence_tokens: int = 128
    """The longest row, `[CLS]` and `[SEP]` included."""
    batch_size: int = 4096
    """Rows in one update, on any number of processes."""
    mask_fraction: float = 0.15
    """The share of a row that is predicted. Shards come masked already."""
    train_mask_fraction: float | None = None
    """That share in training alone, so that scores stay comparable."""
    rows: Literal["documents", "packed", "lines"] = "documents"
    """The other two are those of `run_mlm.py`. Each line or record is framed by the tokenizer, and
    laid end to end or cut to one row. Each ordinary token then has that chance of being chosen."""
    short_fraction: float = 0.1
    """The share of documents that are cut into shorter rows, at the ends of sentences."""
    valid_examples: int | None = None
    """Validate on this many rows: spread evenly over text, or the first ones of shards."""

    columns: ClassVar = ("text",)
    provides: ClassVar = ("rows for an encoder", "masked rows")

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "batch_size", "valid_examples", above=0)
        rcp.require_range(self, "vocab_size", at_least=16)
        rcp.require_range(self, "sequence_tokens", at_least=4)
        rcp.require_range(self, "mask_fraction", "train_mask_fraction", above=0, at_most=1)
        rcp.require_range(self, "short_fraction", at_least=0, at_most=1)

    def find(self, split: str, reading: Reading) -> Source:
        return Source.find(split, self.locations(split), reading)

    @rcp.hookimpl
    def build_data(self, context: rcp.Context) -> MaskedData:
        from rcp_masked_lm.data import MaskedData

        return MaskedData(self, context)


@dataclass(frozen=True)
class FillMask:
    """Replaces each `[MASK]` in a line with the likeliest token."""

    top_k: int = 1
    """Above 1, show this many tokens with their probabilities, as `[paris 0.71|lyon 0.08]`."""

    needs: ClassVar = {"data": "masked rows"}

    def __post_init__(self) -> None:
        rcp.require_range(self, "top_k", above=0)

    @rcp.hookimpl
    def generate(self, model: MaskedLm, data: MaskedData, prompts: Sequence[str]) -> list[str]:
        from rcp_masked_lm.sampler import fill_masks

        return fill_masks(model, data, prompts, self.top_k)
