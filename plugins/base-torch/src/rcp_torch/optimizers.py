"""The `[optimizer]` components."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import rcp
from rcp_torch.addons.parameters import layer_of, matching

__all__ = ["Adam", "AdamSettings", "AdamW", "Dummy", "OptimizerSettings", "Sgd"]

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


@dataclass(frozen=True)
class OptimizerSettings:
    """What every optimizer has."""

    lr: float
    """The peak learning rate, which the schedule scales."""
    weight_decay: float = 0.0
    """Applies to matrices and embeddings."""
    decay_vectors: bool = False
    """Decay biases and norm gains too."""
    no_decay: tuple[str, ...] = ()
    """Patterns such as `"time.*"` for the names of further parameters to leave undecayed."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "lr", "weight_decay", at_least=0)

    def groups(self, parameters: Mapping[str, Tensor]) -> list[dict[str, Any]]:
        """The decayed parameters, then the others."""
        exempt = {n for n, p in parameters.items() if p.dim() < 2 and not self.decay_vectors}
        for pattern in self.no_decay:
            if not (matched := {name for name in parameters if fnmatchcase(name, pattern)}):
                raise rcp.SettingError(
                    "no_decay",
                    f"'{pattern}' matches no parameter",
                    f"Their names look like {next(reversed(list(parameters)))}.",
                )
            exempt |= matched
        decayed = [p for name, p in parameters.items() if name not in exempt]
        others = [p for name, p in parameters.items() if name in exempt]
        pairs = (decayed, self.weight_decay), (others, 0.0)
        return [{"params": params, "weight_decay": decay} for params, decay in pairs if params]


@dataclass(frozen=True)
class AdamSettings(OptimizerSettings):
    """What every kind of Adam has."""

    betas: tuple[float, float] = (0.9, 0.999)
    """The decay of the first and of the second moment."""
    eps: float = 1e-8
    """Added to the root of the second moment."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "betas", at_least=0, below=1)
        rcp.require_range(self, "eps", above=0)


@dataclass(frozen=True)
class Adam(AdamSettings):
    """Adam, with any weight decay added to the gradient."""

    @rcp.hookimpl
    def build_optimizer(self, parameters: Mapping[str, Tensor]) -> Optimizer:
        import torch

        return torch.optim.Adam(self.groups(parameters), self.lr, self.betas, self.eps, fused=True)


@dataclass(frozen=True)
class AdamW(AdamSettings):
    """Adam with decoupled weight decay, scaled by the learning rate."""

    eps_before_correction: bool = False
    """Add `eps` before the second moment's bias is corrected, as fairseq does."""

    @rcp.hookimpl
    def build_optimizer(self, parameters: Mapping[str, Tensor]) -> Optimizer:
        import torch

        made = torch.optim.AdamW(self.groups(parameters), self.lr, self.betas, self.eps, fused=True)
        if self.eps_before_correction:
            made.register_step_pre_hook(self._scale_eps)
        return made

    def _scale_eps(self, optimizer: Optimizer, *_: Any) -> None:
        steps = (state["step"] for state in optimizer.state.values() if "step" in state)
        correction = 1 - self.betas[1] ** (1 + float(next(steps, 0)))
        for group in optimizer.param_groups:
            group["eps"] = self.eps / correction**0.5


@dataclass(frozen=True)
class Muon(AdamSettings):
    """Muon for the hidden matrices and AdamW for the rest, at a learning rate that suits AdamW."""

    momentum: float = 0.95
    """The decay of Muon's average gradient."""
    iterations: int = 5
    """Newton-Schulz iterations. Fewer cost less, and leave weak directions smaller."""
    matrices: tuple[str, ...] = ()
    """Patterns for the matrices that Muon steps. By default, all those in numbered layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "momentum", at_least=0, below=1)
        rcp.require_range(self, "iterations", above=0, at_most=6)

    @rcp.hookimpl
    def build_optimizer(self, parameters: Mapping[str, Tensor]) -> Optimizer:
        from rcp_torch import _muon

        names = [name for name, p in parameters.items() if p.dim() > 1]
        chosen = matching("matrices", self.matrices, names)
        if not (chosen := chosen or [name for name in names if layer_of(name)[-1].isdecimal()]):
            raise rcp.SettingError(
                "matrices", "no numbered layer has a matrix to train", "Name the hidden matrices."
            )
        hidden = {id(parameters[name]) for name in chosen}
        groups = [
            {**group, "params": members, "orthogonal": is_hidden}
            for group in self.groups(parameters)
            for is_hidden in (True, False)
            if (members := [p for p in group["params"] if (id(p) in hidden) == is_hidden])
        ]
        keys = "lr", "betas", "eps", "momentum", "iterations"
        return _muon.Muon(groups, {key: getattr(self, key) for key in keys})


@dataclass(frozen=True)
class Sgd(OptimizerSettings):
    """Gradient descent with momentum, and any weight decay added to the gradient."""

    momentum: float = 0.0
    """The share of the last update that is kept."""
    nesterov: bool = False
    """Look ahead along the momentum."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rcp.require_range(self, "momentum", at_least=0, at_most=1)
        if self.nesterov and not self.momentum:
            raise rcp.SettingError("nesterov", "needs momentum", "Set momentum, such as 0.9.")

    @rcp.hookimpl
    def build_optimizer(self, parameters: Mapping[str, Tensor]) -> Optimizer:
        import torch

        groups = self.groups(parameters)
        return torch.optim.SGD(groups, self.lr, self.momentum, nesterov=self.nesterov, fused=True)


@dataclass(frozen=True)
class Dummy(OptimizerSettings):
    """Changes nothing, for timing or checking the rest of a recipe."""

    @rcp.hookimpl
    def build_optimizer(self, parameters: Mapping[str, Tensor]) -> Optimizer:
        import torch

        class Idle(torch.optim.Optimizer):
            def step(self, closure: Any = None) -> Any:
                return None

        return Idle(self.groups(parameters), {"lr": self.lr})
