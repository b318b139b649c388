"""The model's settings. torch is imported in methods only, which keeps `rcp check` quick."""

from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class VelocityMlp:
    """A residual MLP that points from a noisy image towards a clean one of a given class."""

    hidden_size: int = 192
    """The width of the model."""
    layers: int = 3
    """Residual blocks."""

    def __post_init__(self):
        rcp.require_range(self, "hidden_size", "layers", above=0)

    @rcp.hookimpl
    def build_model(self, data):
        from rcp_digits.network import Velocity

        return Velocity(data.pixels, data.classes, self.hidden_size, self.layers)
