"""The `[kernels]` components."""

from __future__ import annotations

import importlib.metadata
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import rcp

if TYPE_CHECKING:
    from rcp_torch.ops import Ops


@dataclass(frozen=True)
class Plain:
    """The ops as plain PyTorch."""

    @rcp.hookimpl
    def build_ops(self) -> Ops:
        from rcp_torch.ops import Ops

        return Ops()


@dataclass(frozen=True)
class Auto:
    """The installed kernels that work on this device, and the plain ops for the rest."""

    @rcp.hookimpl
    def build_ops(
        self,
        device: str,
        precision: str,
        recorded: Mapping[str, str] | None,
        is_deterministic: bool,
        context: rcp.Context,
    ) -> Ops:
        from rcp_torch.ops import Ops

        ops = Ops()
        given: dict[str, object] = {"device": device, "precision": precision, "recorded": recorded}
        given |= {"is_deterministic": is_deterministic, "context": context}
        # A bundle and one of its members may both list a component.
        points = {p.name: p for p in importlib.metadata.entry_points(group="rcp.kernels")}
        for name, point in sorted(points.items()):
            try:
                component = point.load()
                if hasattr(getattr(component, "offer_ops", None), "rcp_impl"):
                    hook, arguments = component().offer_ops, {"ops": ops, **given}
                    ops = hook(*(arguments[key] for key in inspect.signature(hook).parameters))
            except Exception as error:
                # The recipe did not ask for these, so they must not stop its run.
                context.log(f"The {name} kernels are left out: {type(error).__name__}: {error}")
        if changed := [
            op for op, now in ops.choices.items() if (recorded or {}).get(op, now) != now
        ]:
            context.log(
                f"The kernels that this run began with are not available for {', '.join(changed)}."
                " From here on, its dropout masks and rounding differ from an unbroken run's."
            )
        return ops
