"""The kernels: functions that stand in for those of `rcp_torch.ops.Ops`, with equal results."""

from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideKernels:
    """The plain ops, with an RMS norm of its own."""

    @rcp.hookimpl
    def build_ops(self):
        from rcp_torch.ops import Ops

        return Ops().overlay("outside", rms_norm=rms_norm)


def rms_norm(x, weight, eps):
    """Computed in fp32, and returned in the type of `x`."""
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)
