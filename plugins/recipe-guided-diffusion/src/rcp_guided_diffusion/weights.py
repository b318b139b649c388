"""Building the model, with its first weights from scratch or from a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

import rcp
from rcp_guided_diffusion import PAD
from rcp_guided_diffusion.data import PairData
from rcp_guided_diffusion.model import (
    FIRST_POSITION,
    NORM_EPS,
    Denoiser,
    align,
    blank_guide,
    blank_roberta,
    initialise,
)
from rcp_text.pretrained import fetching, has_tokenizer, load_config, load_model
from rcp_torch.foreign import load_foreign
from rcp_torch.linear import route_linears
from rcp_torch.ops import Ops

if TYPE_CHECKING:
    from rcp_guided_diffusion.components import ParaGuide

TIME_FILES = ("timestep_layer.safetensors", "timestep_layer.pt")
SIZES = {
    "hidden_size": "hidden_size",
    "ffn_size": "intermediate_size",
    "heads": "num_attention_heads",
    "layers": "num_hidden_layers",
    "max_positions": "max_position_embeddings",
}
_FIXED = {
    "type_vocab_size": 1,
    "layer_norm_eps": NORM_EPS,
    "hidden_act": "gelu",
    "pad_token_id": PAD,
    "tie_word_embeddings": True,
}


def build_model(
    settings: ParaGuide, data: PairData, ops: Ops, context: rcp.Context, fresh: bool
) -> Denoiser:
    vocab_size, tokens = data.vocab_size, data.settings.sequence_tokens
    if settings.max_positions < (needed := FIRST_POSITION + 2 * tokens):
        raise rcp.SettingError(
            "max_positions",
            f"two sides of {tokens} tokens need {needed}",
            "Lower data.sequence_tokens, or raise this when training from scratch.",
        )
    if settings.guide_layers and len(data.settings.styles) < 2:
        raise rcp.SettingError(
            "guide_layers", "a guide needs two styles", "List them in data.styles, or set it to 0."
        )
    if fresh and settings.pretrained:
        _require_fit(settings, data)
        model = pretrained_model(settings, settings.pretrained, ops, context.log)
        if settings.aligned_start and not time_file(settings.pretrained):
            align(model, tokens, data.mask_id)
    else:
        model = Denoiser(settings, blank_roberta(settings, vocab_size), ops)
        if fresh:
            initialise(model, tokens)
    if settings.guide_layers:
        model.guide = blank_guide(settings, vocab_size, tokens, data.settings.styles)
    return route_linears(model, ops)


def read_config(name: str) -> Any:
    """The configuration of a checkpoint whose architecture is the denoiser's."""
    config = load_config(name)
    kind = "roberta" if config.model_type in ("xlm-roberta", "camembert") else config.model_type
    found = {"model_type": kind, **{key: getattr(config, key, None) for key in _FIXED}}
    for key, wanted in {"model_type": "roberta", **_FIXED}.items():
        if found[key] != wanted:
            raise rcp.InputError(
                f"{name} is another architecture: its {key} is {found[key]}, not {wanted}",
                "Give a RoBERTa, SSD-LM or ParaGuide checkpoint.",
            )
    return config


def sizes_of(config: Any) -> dict[str, int]:
    return {key: getattr(config, theirs) for key, theirs in SIZES.items()}


def pretrained_model(
    settings: ParaGuide, name: str, ops: Ops, log: Callable[[str], None]
) -> Denoiser:
    stock, report = load_model("RobertaForMaskedLM", name)
    missing = sorted(report["missing_keys"])
    if lost := [key for key in missing if not key.startswith("lm_head.")]:
        raise rcp.InputError(f"{name} lacks {lost[0]}", "Was it copied whole?")
    if missing:
        log(f"{name} has no language-model head, so a new one is trained.")
    model = Denoiser(replace(settings, **sizes_of(stock.config)), stock, ops)  # type: ignore[arg-type]
    if file := time_file(name):
        model.timestep_layer.load_state_dict(_time_layer(file, stock.config.hidden_size))
    else:
        log(f"{name} has no time layer, so a new one is trained.")
    return model


def time_file(name: str) -> Path | None:
    import huggingface_hub

    if os.path.isdir(name):
        return next((Path(name, file) for file in TIME_FILES if Path(name, file).is_file()), None)
    with fetching(name, "the time layer"):
        folder = huggingface_hub.snapshot_download(
            name, allow_patterns=["config.json", *TIME_FILES]
        )
    return time_file(str(folder))


def _time_layer(file: Path, width: int) -> dict[str, Tensor]:
    content = load_foreign(file)
    named = content.items() if isinstance(content, dict) else ()
    tensors = {str(key).removeprefix("module."): value for key, value in named}
    shapes = {key: getattr(value, "shape", None) for key, value in tensors.items()}
    if shapes != {"weight": (width, 1), "bias": (width,)}:
        raise rcp.InputError(
            f"{file} is not a time layer of width {width}", "Use the one saved with the model."
        )
    return tensors


def _require_fit(settings: ParaGuide, data: PairData) -> None:
    name = str(settings.pretrained)
    config, tokenizer = read_config(name), data.settings.tokenizer
    if not tokenizer and not has_tokenizer(name):
        raise rcp.SettingError("pretrained", f"{name} has no tokenizer", "Set data.tokenizer.")
    if tokenizer and data.tokenizer.config.get("renumbered"):
        raise rcp.SettingError(
            "pretrained", f"{name} has other ids than {tokenizer}", "Give its own."
        )
    flags = [f"model.{k}={v}" for k, v in sizes_of(config).items() if v != getattr(settings, k)]
    if config.vocab_size != data.vocab_size:
        flags.append(f"data.vocab_size={config.vocab_size}")
    if flags:
        raise rcp.SettingError(
            "pretrained",
            f"{name} does not have the recipe's sizes",
            f"Pass {' '.join(f'--set {flag}' for flag in flags)}",
        )
