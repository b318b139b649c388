"""The network. It calls the ops table where it can, so that installed kernels speed it up."""

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, vocab_size, hidden_size, dropout, ops):
        super().__init__()
        self.ops, self.dropout = ops, dropout
        self.embedding = nn.Embedding(vocab_size, hidden_size)
        self.hidden = nn.Linear(2 * hidden_size, hidden_size)
        self.gain = nn.Parameter(torch.ones(hidden_size))
        self.output = nn.Linear(hidden_size, vocab_size)

    def forward(self, tokens):
        """`[rows, length]` tokens to `[rows, length, vocab_size]` logits."""
        before = nn.functional.pad(tokens, (1, 0))[:, :-1]
        x = self.hidden(torch.cat([self.embedding(before), self.embedding(tokens)], dim=-1))
        x = self.ops.rms_norm(x.relu(), self.gain, 1e-6)
        return self.output(self.ops.dropout(x, self.dropout if self.training else 0.0))
