"""Paraphrases from any seq2seq model, sampled as the authors did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

TEMPERATURE, TOP_P, MAX_TOKENS = 1.5, 0.9, 60
# The default of the Transformers release that the authors used.
_TOP_K = 50


@dataclass(frozen=True)
class Paraphraser:
    model: Any
    tokenizer: Any
    prompt: str = "{}"
    temperature: float = TEMPERATURE
    """0 decodes without sampling."""
    top_p: float = TOP_P
    max_tokens: int = MAX_TOKENS

    def fits(self, text: str) -> bool:
        """Whether the model reads the whole of this text."""
        return len(self.tokenizer(self.prompt.replace("{}", text)).input_ids) <= self.max_tokens

    def __call__(self, texts: Sequence[str], seed: int) -> list[str]:
        """Other decoding settings, such as beams, are the model's own."""
        import torch

        device = self.model.device
        inputs = self.tokenizer(
            [self.prompt.replace("{}", text) for text in texts],
            padding=True,
            truncation=True,
            max_length=self.max_tokens,
            return_token_type_ids=False,
            return_tensors="pt",
        ).to(device)
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": _TOP_K}
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
            torch.manual_seed(seed)
            ids = self.model.generate(
                **inputs,
                max_length=self.max_tokens,
                num_return_sequences=1,
                do_sample=self.temperature > 0,
                **(sampling if self.temperature else {}),
            )
        decoded = self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [" ".join(text.split()) for text in decoded]
