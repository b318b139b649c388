"""From lines of text to batches for the sampler, and back."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import rcp
from rcp_guided_diffusion import EOS
from rcp_guided_diffusion.data import PairData
from rcp_guided_diffusion.guides import ClassifierGuide, Guide
from rcp_guided_diffusion.loading import frozen, load_guide
from rcp_guided_diffusion.model import Denoiser
from rcp_guided_diffusion.noise import Draws
from rcp_guided_diffusion.paraphraser import Paraphraser
from rcp_guided_diffusion.sampler import denoise
from rcp_guided_diffusion.splits import padded
from rcp_text.batching import chunks
from rcp_text.cache import digest
from rcp_text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from rcp_guided_diffusion.generate import GuidedDiffusion

Watch = Callable[[Sequence[str]], None] | None

_BREAKS = (r"[.!?…][\"'”’)]*\s", r"[,;:]\s", r"\s")


class Request(str):
    """A prompt from the evaluator: a paraphrase already, and perhaps with a target of its own."""

    style: str | None = None


class Rewrite(str):
    """An output, with what the evaluator cannot know without the sampler's settings."""

    style: str | None = None
    guide_agrees: bool | None = None


@dataclass(frozen=True)
class _Piece:
    ids: list[int]
    seed: int
    style: str | None
    """None for no steering, and empty for all of `examples`."""


class Rewriter:
    def __init__(self, settings: GuidedDiffusion, model: Denoiser, data: PairData) -> None:
        self.settings, self._model, self._data = settings, model, data
        self._tokens, self._device = data.settings.sequence_tokens, model.words.device

    def rewrite(self, prompts: Sequence[str], seeds: Sequence[int], watch: Watch) -> list[Rewrite]:
        usual = self.settings.style or ("" if self.settings.examples else None)
        styles = [getattr(prompt, "style", None) or usual for prompt in prompts]
        pieces = [self._pieces(*line) for line in zip(prompts, seeds, styles, strict=True)]
        if long := sum(len(parts) > 1 for parts in pieces):
            self._data.context.log(
                f"{long:,} line(s) over {self._tokens} tokens are rewritten piece by piece."
            )
        flat = [piece for parts in pieces for piece in parts]
        texts = self._sample(flat, watch)
        empty = [number for number, text in enumerate(texts) if not text]
        again = [replace(flat[number], seed=_next_seed(flat[number].seed)) for number in empty]
        for number, text in zip(empty, self._sample(again, watch), strict=True):
            texts[number] = text
        done = iter(texts)
        outputs = [Rewrite(" ".join(filter(None, [next(done) for _ in parts]))) for parts in pieces]
        for output, style in zip(outputs, styles, strict=True):
            output.style = style
        self._ask_guide(
            [o for o, p in zip(outputs, prompts, strict=True) if isinstance(p, Request)]
        )
        return outputs

    def _pieces(self, prompt: str, seed: int, style: str | None) -> list[_Piece]:
        pieces = []
        for text in cut_to_fit(prompt, self._data.tokenizer, self._tokens - 2):
            parts = [text]
            if self.settings.paraphraser and not isinstance(prompt, Request):
                (paraphrase,) = self._paraphraser([text], seed)
                parts = cut_to_fit(paraphrase or text, self._data.tokenizer, self._tokens - 2)
            for ids in self._data.tokenizer.encode(parts):
                pieces.append(_Piece(ids, seed, style))
                seed = _next_seed(_next_seed(seed))
        return pieces

    def _sample(self, pieces: Sequence[_Piece], watch: Watch) -> list[str]:
        texts: list[str] = []
        for batch in chunks(pieces, self.settings.batch_size):
            context = self._data.masked(self._padded([piece.ids for piece in batch]))
            draws = Draws(torch.tensor([piece.seed for piece in batch], device=self._device))
            styles = [piece.style for piece in batch]
            steering = None if None in styles else (self._guide, self._goals(styles))
            for ids, _ in denoise(self._model, context, draws, self.settings, steering):
                if watch:
                    watch(self._decode(ids))
            texts += self._decode(ids)
        return texts

    def _ask_guide(self, outputs: Sequence[Rewrite]) -> None:
        for batch in chunks((o for o in outputs if o.style), self.settings.batch_size):
            if isinstance(self._guide, ClassifierGuide):
                rows = [ids[: self._tokens - 2] for ids in self._data.tokenizer.encode(batch)]
                verdicts = self._guide.agrees(
                    self._padded(rows), self._goals([output.style for output in batch])
                )
                for output, verdict in zip(batch, verdicts, strict=True):
                    output.guide_agrees = verdict

    def _goals(self, styles: Sequence[Any]) -> Tensor:
        return torch.stack([self._guide.goal(style) for style in styles])

    def _padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.from_numpy(padded(rows, self._tokens)).to(self._device)

    def _decode(self, ids: Tensor) -> list[str]:
        rows = [row[: row.index(EOS)] if EOS in row else row for row in ids.tolist()]
        return [text.strip() for text in self._data.tokenizer.decode(rows)]

    @cached_property
    def _guide(self) -> Guide:
        return load_guide(self.settings, self._model, self._data)

    @cached_property
    def _paraphraser(self) -> Paraphraser:
        name = str(self.settings.paraphraser)
        model, tokenizer = frozen(name, "AutoModelForSeq2SeqLM", self._device)
        return Paraphraser(model, tokenizer, self.settings.paraphrase_prompt)


def cut_to_fit(text: str, tokenizer: Tokenizer, limit: int) -> list[str]:
    """Pieces of at most `limit` tokens, cut between sentences, else clauses, else words."""
    text = text.strip()
    if len(tokenizer.encode([text])[0]) <= limit:
        return [text] if text else []
    if len(text) == 1:
        raise rcp.InputError(f"'{text}' alone is over {limit} tokens", "Remove it.")
    found = ([match.end() for match in re.finditer(pattern, text)] for pattern in _BREAKS)
    places = next(filter(None, found), [len(text) // 2])
    cut = min(places, key=lambda place: abs(2 * place - len(text)))
    return [*cut_to_fit(text[:cut], tokenizer, limit), *cut_to_fit(text[cut:], tokenizer, limit)]


def _next_seed(seed: int) -> int:
    return int(digest(seed), 16) % (1 << 63)
