"""Turning noise into an image."""

from dataclasses import dataclass

import rcp
from rcp_digits.pictures import to_line


@dataclass(frozen=True)
class Euler:
    """Follows the velocity in equal steps. A prompt is the digit to draw."""

    steps: int = 16
    """Calls of the model for one image."""

    def __post_init__(self):
        rcp.require_range(self, "steps", above=0)

    @rcp.hookimpl
    def generate(self, model, data, prompts, seeds):
        import torch

        for prompt in prompts:
            if prompt.strip() not in map(str, range(data.classes)):
                raise rcp.InputError(f"cannot draw {prompt!r}", "Give one digit on each line.")
        device = next(model.parameters()).device
        label = torch.tensor([int(prompt) for prompt in prompts], device=device)
        draws = [torch.Generator().manual_seed(seed) for seed in seeds]
        image = torch.stack([torch.randn(data.pixels, generator=g) for g in draws]).to(device)
        for step in range(self.steps):
            time = torch.full((len(prompts), 1), step / self.steps, device=device)
            image = image + model(image, time, label) / self.steps
        return [to_line(row) for row in image.tolist()]
