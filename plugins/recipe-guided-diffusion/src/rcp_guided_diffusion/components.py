"""The settings of the model, the data and the optimizer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import rcp
from rcp_guided_diffusion import SPECIALS
from rcp_guided_diffusion.corpus import Part, find_parts
from rcp_text.reading import Column, Reading
from rcp_text.settings import TextSettings, require_sizes
from rcp_torch.optimizers import AdamSettings

if TYPE_CHECKING:
    from rcp_guided_diffusion.data import PairData
    from rcp_guided_diffusion.model import Denoiser
    from rcp_torch.ops import Ops


@dataclass(frozen=True)
class ParaGuide:
    """RoBERTa with a time layer, which restores a text from its paraphrase and a noised copy."""

    pretrained: rcp.NameOrPath | None = rcp.setting(None, affects="weights", role="start")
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
    noise_schedule: Literal["sqrt", "cosine", "faint"] = "sqrt"
    """How the signal fades from level to level, in training and in sampling.
    `"faint"` is the cosine at 0.3 of its amplitude. Wide embeddings are otherwise legible at most
    levels, which teach nothing, and leave the sampler too sure to be steered."""
    noise_levels: int = 200
    """The paper's T."""
    noise_std: float = 1.0
    """Of the noise, in training and in sampling. Less leaves a pretrained model less to learn."""
    aligned_start: bool = False
    """Start a plain pretrained RoBERTa with the same positions in both halves, and with pure noise
    looking like its mask token. It then learns to copy within minutes."""
    guide_layers: int = 0
    """Above 0, the run also trains a separate classifier of `data.styles`, to steer with."""
    guide_hidden_size: int = 64
    """The width of that classifier: a multiple of 32."""

    needs: ClassVar = {"data": "paraphrases"}
    provides: ClassVar = ("a ParaGuide model",)

    def __post_init__(self) -> None:
        require_sizes(self)
        sizes = ("hidden_size", "ffn_size", "heads", "layers", "max_positions", "noise_levels")
        rcp.require_range(self, *sizes, "guide_hidden_size", "noise_std", above=0)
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
        from rcp_text.vocabulary import keep_tokenizer

        if self.pretrained and has_tokenizer(self.pretrained):
            keep_tokenizer(self.pretrained, context)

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
class ParaphrasePairs(TextSettings):
    """Texts with their paraphrases, or the authors' tokenised folders; each side padded alike."""

    source: Column = "paraphrase"
    """The paraphrase's field or column."""
    target: Column = "text"
    """The original text's field or column."""
    style: Column | None = None
    """The field or column that names the text's style or author, if there is one."""
    styles: tuple[str, ...] = ()
    """The styles that the run's own guide tells apart. A label may be one, hold it as a word, as a
    file's name may, or be its number from 0."""
    parallel: bool = False
    """Instead of those three fields, a record has one for each of `styles`, with the same text in
    that style. Each serves as the paraphrase of all, itself included, so it hides the style."""
    style_word_ratio: float | None = None
    """Do without paraphrases: in their place is the text, with each token masked that is this many
    times as frequent in one of `styles` as in another. Inputs to rewrite are masked alike."""
    vocab_size: int = 50265
    """Rows of the word table, and the most BPE pieces to learn."""
    sequence_tokens: int = 50
    """Tokens on each side, `<s>` and `</s>` included. A pair with a longer side gives no loss."""
    batch_size: int = 384
    """Pairs in one update, on any number of processes."""
    alternate: bool = False
    """Take each update from one of the training files or folders, in turn, instead of mixing."""

    columns: ClassVar = ("source", "target", "style")
    # Unset, as in the bundled profiles, it is refused only when a run asks for the data.
    needs_train: ClassVar = False
    provides: ClassVar = ("paraphrases",)

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "batch_size", above=0)
        rcp.require_range(self, "sequence_tokens", at_least=6)
        rcp.require_range(self, "vocab_size", above=len(SPECIALS))
        if len(set(self.styles)) != len(self.styles):
            raise rcp.SettingError("styles", "names a style twice", "Remove one.")
        rcp.require_range(self, "style_word_ratio", above=1)
        if self.style_word_ratio and (self.parallel or len(self.styles) < 2):
            raise rcp.SettingError(
                "style_word_ratio",
                "is for single texts in two or more styles",
                'List them in styles. For pairs, set it to "none" or use --profile scratch.',
            )
        if self.parallel and len(self.styles) < 2:
            raise rcp.SettingError("parallel", "needs two styles", "List their fields in styles.")

    def style_of(self, label: str, styles: Sequence[str] = ()) -> str:
        """The style that a record's label or a file's name means; or else the label."""
        styles = styles or self.styles
        if label in styles:
            return label
        numbered = {str(number): style for number, style in enumerate(self.styles)}
        if label in numbered and not any(map(str.isdecimal, self.styles)):
            return numbered[label]
        named = set(styles).intersection(re.split(r"[\W_]+", label.lower()))
        return named.pop() if len(named) == 1 else label

    def find(self, split: str, reading: Reading) -> list[Part]:
        return find_parts(split, self, reading)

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
