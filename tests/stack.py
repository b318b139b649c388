"""A tiny model for testing engines and launchers, on the data of toy.py: see stack.toml.

Its sizes divide by no number of processes. It has blocks, a weight shared by two of them, a frozen
weight, a buffer, and a head that the loss uses from outside its module.
"""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import rcp

# Set by the loss for the blocks, so that a fault can strike between two collectives.
strike = {}


@dataclass(frozen=True)
class Stack:
    """Residual blocks."""

    hidden_size: int = 7
    layers: int = 4
    dropout: float = 0.0
    note: str = ""
    """Any text. It is kept in the assets, beside the variable STACK_NOTE."""

    @rcp.hookimpl
    def build_model(self, context):
        import torch
        from torch import nn

        width, dropout = self.hidden_size, self.dropout

        class Block(nn.Module):
            def __init__(self, number):
                super().__init__()
                self.number, self.norm = number, nn.LayerNorm(width)
                self.up, self.down = nn.Linear(width, width + 4), nn.Linear(width + 4, width)

            def forward(self, x):
                inner = nn.functional.linear(self.norm(x), self.up.weight, self.up.bias).tanh()
                if self.number == 1 and "forward" in strike:
                    strike["forward"]()
                if self.number == 1 and "backward" in strike and inner.requires_grad:
                    inner.register_hook(strike["backward"])
                return x + self.down(nn.functional.dropout(inner, dropout, self.training))

        class Model(nn.Module):
            def __init__(self, layers):
                super().__init__()
                self.embed, self.head = nn.Linear(1, width), nn.Linear(width, 1)
                self.blocks = nn.ModuleList(Block(number) for number in range(layers))
                self.blocks[-1].down = self.blocks[-2].down
                self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)
                self.register_buffer("offset", torch.randn(width))

            def forward(self, x):
                x = self.embed(x) * self.frozen + self.offset
                for block in self.blocks:
                    x = block(x)
                return x

        if self.note:
            context.assets.mkdir(exist_ok=True)
            notes = f"{self.note}|{os.environ.get('STACK_NOTE')}"
            (context.assets / f"note-{os.environ.get('RANK', 0)}").write_text(notes)
        return Model(self.layers)


@dataclass(frozen=True)
class Faulty:
    """The squared error. One process meets the `fault` in micro-batches of over `points`."""

    fault: Literal["", "memory", "memory_backward", "nan", "raise", "kill"] = rcp.operational("")
    rank: int = rcp.operational(1)
    points: int = rcp.operational(0)
    once_saved: str = rcp.operational("")
    """A run folder: the fault comes only once, after that has a checkpoint."""
    hold_file: str = rcp.operational("")
    """While this file exists, each micro-batch takes a second."""

    @rcp.hookimpl
    def loss(self, model, batch):
        x, y = batch
        if self.hold_file and os.path.exists(self.hold_file):
            time.sleep(1)
        strike.clear()
        due = self.fault and self.rank == int(os.environ.get("RANK", 0)) and len(x) > self.points
        if due and self.fault != "nan" and self._is_time():
            strike["backward" if self.fault == "memory_backward" else "forward"] = self._strike
        error = (model(x) @ model.head.weight.T + model.head.bias).float() - y
        # Added, so that the gradient stays finite.
        spoiler = float("nan") if due and self.fault == "nan" and model.training else 0.0
        return rcp.Loss(error.square().sum() + spoiler, {"error": (error.abs().sum(), len(x))})

    @rcp.hookimpl
    def loss_count(self, batch):
        return len(batch[0])

    def _is_time(self):
        if not self.once_saved:
            return True
        mark = Path(self.once_saved, "struck")
        if mark.exists() or not any(Path(self.once_saved).glob("checkpoints/step-*")):
            return False
        mark.touch()
        return True

    def _strike(self, *_):
        import torch

        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "raise":
            raise ValueError("the third block is on fire")
        torch.empty(1 << 60, dtype=torch.uint8)


@dataclass(frozen=True)
class Alone:
    """Runs the model a different number of times in each process, as generating does."""

    @rcp.hookimpl
    def evaluate(self, model):
        import torch

        for _ in range(1 + int(os.environ.get("RANK", 0))):
            size = model(torch.ones(1, 1)).norm()
        return rcp.Scores({"size": size})
