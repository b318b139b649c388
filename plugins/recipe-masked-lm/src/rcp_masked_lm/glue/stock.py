"""A `transformers` sequence classifier, fed from packed rows."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

import rcp
from rcp_masked_lm.batch import Tokens
from rcp_masked_lm.components import require_positions
from rcp_masked_lm.glue.data import LabelledData
from rcp_text.pretrained import fetching, load_model

_LOADER = "AutoModelForSequenceClassification"


class StockClassifier(nn.Module):
    """The stock classes need padding: rows are padded to the longest in their micro-batch."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tokens) -> Tensor:
        """`[rows, outputs]`."""
        return self.network(**stock_inputs(self.network, tokens)).logits


def stock_inputs(network: Any, tokens: Tokens) -> dict[str, Tensor]:
    packing, config = tokens.packing, network.config
    ids = packing.pad(tokens.ids).masked_fill(~packing.mask, config.pad_token_id or 0)
    inputs = {"input_ids": ids, "attention_mask": packing.mask.long()}
    takes_types = "token_type_ids" in inspect.signature(network.forward).parameters
    if takes_types and getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = packing.pad(tokens.types)
    return inputs


def name_outputs(config: Any, labels: tuple[str, ...]) -> None:
    names = labels or ("score",)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    config.problem_type = "single_label_classification" if labels else "regression"


def build(
    config: Any, origin: str | None, dropout: float | None, data: LabelledData, context: rcp.Context
) -> StockClassifier:
    """With the encoder of `origin` under a new head, or with random weights if that is None."""
    if getattr(config, "summary_type", None) == "last" or config.pad_token_id is None:
        raise rcp.SettingError(
            "pretrained",
            f"a {config.model_type} model cannot take rows that are padded on the right",
            "Choose an encoder such as BERT, RoBERTa or DeBERTa.",
        )
    name_outputs(config, data.labels)
    for key, value in config.to_dict().items():
        if dropout is not None and "dropout" in key and isinstance(value, float):
            setattr(config, key, dropout)
    with fetching(origin or config.model_type, "a sequence classifier"):
        import transformers

        classes = getattr(transformers, _LOADER)
        network = classes.from_config(config, dtype=torch.float32, trust_remote_code=False)
        if origin:
            trained, report = load_model(
                _LOADER, origin, config=config, ignore_mismatched_sizes=True
            )
            _take_encoder(network, trained, report["missing_keys"], origin)
            context.log(f"Taking the encoder from {origin}.")
    positions = getattr(
        getattr(network.base_model, "embeddings", None), "position_embeddings", None
    )
    if isinstance(positions, nn.Embedding):
        # RoBERTa's positions start after its padding id.
        unused = 0 if positions.padding_idx is None else positions.padding_idx + 1
        require_positions(data, positions.num_embeddings - unused)
    return StockClassifier(network)


def _take_encoder(network: Any, trained: Any, missing: set[str], origin: str) -> None:
    """Any head that `origin` has stays behind, since its classes are another task's."""
    prefix = f"{network.base_model_prefix}."
    if lacking := [name for name in missing if name.startswith(prefix) and "pooler" not in name]:
        raise rcp.SettingError(
            "pretrained",
            f"{origin} lacks {min(lacking)}, so it is not the model that its config.json names",
            "If ExtremeBERT wrote it, use `rcp import extreme_bert` first.",
        )
    network.base_model.load_state_dict(trained.base_model.state_dict())
