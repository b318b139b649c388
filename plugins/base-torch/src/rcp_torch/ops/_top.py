"""The likeliest next tokens, for beam search."""

from __future__ import annotations

import torch
from torch import Tensor

_GROUP = 32


def top_log_softmax(logits: Tensor, count: int, banned: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's `count` largest log-probabilities, best first and in fp32, and their ids.

    `logits` is `[rows, vocabulary]`. The int64 ids in `banned` count in the softmax, and then get
    minus infinity. Ties may come in any order.
    """
    log_p = logits.log_softmax(1, dtype=torch.float32).index_fill_(1, banned, -torch.inf)
    size = log_p.shape[1]
    groups = size // _GROUP
    if groups < 4 * count:
        return log_p.topk(count)
    # `topk` is slow, and the largest values lie in the groups with the largest maxima.
    ids = torch.arange(size, device=log_p.device)
    grouped, rest = ids[: _GROUP * groups].view(_GROUP, groups), ids[_GROUP * groups :]
    maxima = log_p[:, : _GROUP * groups].unflatten(1, grouped.shape).amax(1)
    members = grouped.T[maxima.topk(count, sorted=False).indices].flatten(1)
    candidates = torch.cat([members, rest.expand(len(members), -1)], dim=1)
    best, places = log_p.gather(1, candidates).topk(count)
    return best, candidates.gather(1, places)
