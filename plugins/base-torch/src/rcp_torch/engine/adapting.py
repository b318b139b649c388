"""What add-ons change: a model's modules, and the optimizer's groups."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import rcp
from rcp_torch._muon import Muon
from rcp_torch.tensor_files import assign, distinct_state

BuildOptimizer = Callable[[Mapping[str, Tensor]], Optimizer]


def adapt(
    model: nn.Module, change: Callable[[], object], weights: Mapping[str, Any] | None, source: str
) -> list[str]:
    """See `rcp.Engine.adapt`. An add-on may rename a tensor, so they are followed by identity."""
    own, stored = distinct_state(model), weights or {}
    first = {name: tensor for name, tensor in own.items() if name in stored}
    assign(first, {name: stored[name] for name in first}, source)
    change()
    if weights is None:
        return []
    loaded = {id(tensor) for tensor in first.values()}
    left = {n: tensor for n, tensor in distinct_state(model).items() if id(tensor) not in loaded}
    second = {name: tensor for name, tensor in left.items() if name in weights}
    assign(second, {name: weights[name] for name in second}, source)
    new = left.keys() - second.keys()
    if lacking := [n for n, tensor in own.items() if any(tensor is left[name] for name in new)]:
        raise rcp.InputError(
            f"{source} does not fit the model: it lacks {_listed(lacking)}",
            "Use the [model] settings that it was trained with. If it has add-ons of someone"
            " else's, pass --trust-code.",
        )
    known = {id(weights[name]) for name in (*first, *second)} if type(weights) is dict else ()
    unused = [n for n in weights.keys() - {*first, *second} if id(weights[n]) not in known]
    notes = [f"Not in {source}, and so new: {_listed(new)}"] if new else []
    return notes + ([f"Not loaded from {source}: {_listed(unused)}"] if unused else [])


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


class Regrouping:
    """Builds the recipe's optimizer, then groups its parameters by their edited options."""

    def __init__(
        self, build: BuildOptimizer, edit: Callable[..., object] | None, precision: str
    ) -> None:
        self._build, self._edit, self._precision = build, edit, precision
        self.peak_lr = 0.0
        """The recipe's own, which an edit does not change."""

    def __call__(self, parameters: Mapping[str, Tensor]) -> Optimizer:
        if not parameters:
            raise rcp.InputError("no parameter is left to train", "Freeze less.")
        optimizer = self._build(parameters)
        if isinstance(optimizer, Muon):
            optimizer.precision = self._precision
        self.peak_lr = float(optimizer.param_groups[0]["lr"])
        if not self._edit:
            return optimizer
        group_of = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        options = {
            name: {k: v for k, v in group_of[id(p)].items() if k not in ("params", "param_names")}
            for name, p in parameters.items()
            if id(p) in group_of
        }
        self._edit(groups=options)
        groups: dict[str, dict[str, Any]] = {}
        for name, own in options.items():
            group = groups.setdefault(repr(sorted(own.items())), {**own, "params": []})
            group["params"].append(parameters[name])
        optimizer.param_groups = list(groups.values())
        return optimizer
