"""The loss. Its noise comes with the batch, so it draws nothing itself."""

from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class FlowMatching:
    """The squared error of the velocity on the straight line from noise to image, per pixel."""

    @rcp.hookimpl
    def loss(self, model, batch):
        image, noise, time = batch["image"], batch["noise"], batch["time"]
        velocity = model(noise.lerp(image, time), time, batch["label"])
        return rcp.Loss((velocity.float() - (image - noise)).square().sum())

    @rcp.hookimpl
    def loss_count(self, batch):
        return batch["image"].numel()
