"""The sampler, behind `rcp generate` and the evaluator's `generate`."""

import re
from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideSampler:
    """Draws a label for each digit of a prompt."""

    temperature: float = 0.1
    """Divides the logits."""

    def __post_init__(self):
        rcp.require_range(self, "temperature", above=0)

    @rcp.hookimpl
    def generate(self, model, prompts, seeds):
        import torch

        device = next(model.parameters()).device
        texts = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            if not re.fullmatch("[0-9]+", prompt):
                raise rcp.InputError(f"{prompt!r} is not a row of digits", "Write it like 31415.")
            logits = model(torch.tensor([[int(digit) for digit in prompt]], device=device))[0]
            chances = (logits.float().cpu() / self.temperature).softmax(-1)
            # One generator for each prompt: its text is then the same in any company.
            labels = torch.multinomial(chances, 1, generator=torch.Generator().manual_seed(seed))
            texts.append("".join(map(str, labels.flatten().tolist())))
        return texts
