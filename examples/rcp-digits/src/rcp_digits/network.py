"""The network: plain PyTorch, with nothing of rcp in it."""

import torch
from torch import nn

FREQUENCIES = 8


class Velocity(nn.Module):
    def __init__(self, pixels, classes, hidden_size, layers):
        super().__init__()
        self.input = nn.Linear(pixels + FREQUENCIES, hidden_size)
        self.label = nn.Embedding(classes, hidden_size)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(hidden_size),
                nn.Linear(hidden_size, hidden_size),
                nn.GELU(),
                nn.Linear(hidden_size, hidden_size),
            )
            for _ in range(layers)
        )
        self.output = nn.Linear(hidden_size, pixels)

    def forward(self, image, time, label):
        """`[rows, pixels]`, `[rows, 1]` and `[rows]`, to a velocity `[rows, pixels]`."""
        waves = torch.cos(torch.pi * time * torch.arange(1, FREQUENCIES + 1, device=time.device))
        x = self.input(torch.cat([image, waves], dim=1)) + self.label(label)
        for block in self.blocks:
            x = x + block(x)
        return self.output(x)
