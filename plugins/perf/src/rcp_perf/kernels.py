"""The `[kernels]` components."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from rcp import Context, InputError, RunError, hookimpl

if TYPE_CHECKING:
    from rcp_torch.ops import Ops

_SHORT = "cpp on short rows"
_OR_AUTO = 'With `[kernels] use = "auto"`, the plain ops stand in for kernels that cannot run.'


@dataclass(frozen=True)
class _Kernels:
    backend: ClassVar[str]
    device: ClassVar[str]
    precisions: ClassVar[tuple[str, ...]]

    @hookimpl
    def build_ops(self, device: str, precision: str, context: Context) -> Ops:
        from rcp_torch.ops import Ops

        if device == "meta":
            return Ops()
        if device != self.device or precision not in self.precisions:
            raise InputError(
                f"the {self.backend} kernels are for {' or '.join(self.precisions)} on"
                f" {self.device}, and this run is in {precision} on {device}",
                _OR_AUTO,
            )
        ops, faults = self._checked(Ops(), precision, None, False, context)
        if faults:
            raise RunError("\n".join(faults), _OR_AUTO)
        return ops

    @hookimpl
    def offer_ops(
        self,
        ops: Ops,
        device: str,
        precision: str,
        recorded: Mapping[str, str] | None,
        is_deterministic: bool,
        context: Context,
    ) -> Ops:
        """For `auto`: `ops`, overlaid with the kernels that pass their check and are no slower."""
        if device != self.device or precision not in self.precisions:
            return ops
        if recorded is not None and self.backend not in recorded.values():
            return ops
        try:
            by_speed = recorded is None and not is_deterministic
            ops, faults = self._checked(ops, precision, recorded, by_speed, context)
        except RunError as error:
            context.log(f"{error.cause} Running the plain ops, which are slower. {error.remedy}")
            return ops
        for fault in faults:
            context.log(f"{fault} Running the plain op in its place.")
        return ops

    def _checked(
        self,
        ops: Ops,
        precision: str,
        recorded: Mapping[str, str] | None,
        by_speed: bool,
        context: Context,
    ) -> tuple[Ops, list[str]]:
        from rcp_perf.cpp.attention import short_attention
        from rcp_perf.selection.verdicts import SLOWER, SLOWER_IF_LONG, faults, tried_at_first_use
        from rcp_perf.tables import table

        functions = {
            op: function
            for op, function in table(self.backend).items()
            if op not in ops.replaced
            and (recorded is None or recorded.get(op) in (self.backend, _SHORT))
        }
        trial = partial(faults, self.backend, self.device, precision, log=context.log)
        # Flex attention takes minutes to compile, and most models never call it.
        later = {op for op in functions if (self.backend, op) == ("triton", "span_attention")}
        failed = trial([op for op in functions if op not in later])
        for op in later:
            functions[op] = tried_at_first_use(op, functions[op], trial, context.log)
        reports = []
        for op, function in functions.items():
            why = failed.get(op)
            if why not in (None, SLOWER, SLOWER_IF_LONG):
                reports.append(f"The {self.backend} kernel for {op} fails: {why}.")
            elif (by_speed and why == SLOWER_IF_LONG) or (recorded or {}).get(op) == _SHORT:
                ops = ops.overlay(_SHORT, attention=short_attention)
            elif not (by_speed and why == SLOWER):
                ops = ops.overlay(self.backend, **{op: function})
        return ops, reports


@dataclass(frozen=True)
class Cpp(_Kernels):
    """Vectorised, threaded C++ kernels for a CPU, compiled at first use."""

    backend: ClassVar[str] = "cpp"
    device: ClassVar[str] = "cpu"
    precisions: ClassVar[tuple[str, ...]] = ("fp32", "bf16")


@dataclass(frozen=True)
class Triton(_Kernels):
    """Fused Triton kernels and attention without padding, for an NVIDIA GPU."""

    backend: ClassVar[str] = "triton"
    device: ClassVar[str] = "cuda"
    precisions: ClassVar[tuple[str, ...]] = ("fp32", "bf16", "fp16")
