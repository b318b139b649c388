"""The model's settings. torch is imported in methods only, which keeps `rcp check` quick."""

from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideModel:
    """Predicts a label for each token, from it and the token before."""

    hidden_size: int = 64
    """The width of the model."""
    dropout: float = 0.1
    """On the hidden layer."""

    def __post_init__(self):
        rcp.require_range(self, "hidden_size", above=0)
        rcp.require_range(self, "dropout", at_least=0, below=1)

    @rcp.hookimpl
    def build_model(self, data, ops):
        from rcp_outside.network import Network

        return Network(data.vocab_size, self.hidden_size, self.dropout, ops)
