"""The authors' checkpoint folders in, and folders that `transformers` loads out."""

from __future__ import annotations

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file

import rcp
from rcp_guided_diffusion import BOS, EOS, style_words
from rcp_guided_diffusion.data import PairData
from rcp_guided_diffusion.model import Denoiser
from rcp_guided_diffusion.noise import Draws
from rcp_guided_diffusion.weights import (
    TIME_FILES,
    pretrained_model,
    read_config,
    sizes_of,
    time_file,
)
from rcp_text.exporting import chosen_format, export_tokenizer, require_close, save_model
from rcp_text.pretrained import has_tokenizer, load_model
from rcp_text.vocabulary import keep_tokenizer
from rcp_torch.ops import Ops

if TYPE_CHECKING:
    from rcp_guided_diffusion.components import ParaGuide

_SETTINGS_FILE = "diffusion.json"
_RECORDED = "model.noise_schedule", "model.noise_levels", "model.noise_std", "data.sequence_tokens"


def import_checkpoint(settings: ParaGuide, path: Path, context: rcp.Context) -> rcp.Imported:
    folder = path if path.is_dir() else path.parent
    if (folder / "best_checkpoint").is_dir() and not (folder / "config.json").exists():
        folder /= "best_checkpoint"
    name = str(folder.absolute())
    if not (folder / "config.json").is_file() or not has_tokenizer(name):
        raise rcp.InputError(
            f"{folder} lacks config.json or a tokenizer", "Give the whole best_checkpoint folder."
        )
    if not time_file(name):
        raise rcp.InputError(
            f"{folder} has no {TIME_FILES[-1]}, so it is not a trained denoiser",
            "To train from plain RoBERTa, set model.pretrained instead.",
        )
    config = read_config(name)
    fixed: dict[str, Any] = {f"model.{key}": size for key, size in sizes_of(config).items()}
    fixed |= {"model.pretrained": "none", "model.guide_layers": 0}
    fixed |= {"data.vocab_size": config.vocab_size, **_recorded(folder, context)}
    model = pretrained_model(replace(settings, **sizes_of(config)), name, Ops(), context.log)  # type: ignore[arg-type]
    keep_tokenizer(name, context)
    _copy_style_words(folder, context.assets)
    return rcp.Imported(model.state_dict(), fixed)


def _copy_style_words(source: Path, folder: Path) -> None:
    if (source / style_words.FILE).exists():
        shutil.copy(source / style_words.FILE, folder)


def _recorded(folder: Path, context: rcp.Context) -> dict[str, Any]:
    file = folder / _SETTINGS_FILE
    if not file.exists():
        context.log(
            f"{folder} does not record {', '.join(_RECORDED)}: the recipe's are used. If it was"
            " trained with others, import it again with --set."
        )
        return {}
    try:
        content = {"noise_std": 1.0, **json.loads(file.read_bytes())}  # Format 1 has none.
        return {key: content[key.partition(".")[2]] for key in _RECORDED}
    except (ValueError, KeyError, TypeError) as error:
        raise rcp.InputError(f"{file} is damaged: {error!r}", "Export the run again.") from None


def export(model: Denoiser, data: PairData, format: str | None, folder: Path) -> str:
    chosen_format(format, "transformers")
    settings, tokens = model.settings, data.settings.sequence_tokens
    config = copy.deepcopy(model.config)
    config.architectures = ["RobertaForMaskedLM"]
    config.hidden_dropout_prob = settings.dropout
    config.attention_probs_dropout_prob = settings.attention_dropout
    config.save_pretrained(folder)
    state = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    encoder = {name: t for name, t in state.items() if name.startswith(("roberta.", "lm_head."))}
    save_file(encoder, folder / "model.safetensors", {"format": "pt"})
    time = {name: state[f"timestep_layer.{name}"] for name in ("weight", "bias")}
    save_file(time, folder / TIME_FILES[0])
    values = (settings.noise_schedule, settings.noise_levels, settings.noise_std, tokens)
    recorded = {key.partition(".")[2]: value for key, value in zip(_RECORDED, values, strict=True)}
    (folder / _SETTINGS_FILE).write_text(json.dumps(recorded, indent=2) + "\n")
    _copy_style_words(data.context.assets, folder)
    if model.guide is not None:
        save_model(model.guide, folder / "guide")
    for place in filter(Path.exists, (folder, folder / "guide")):
        export_tokenizer(
            data.tokenizer,
            place,
            lambda texts: [[BOS, *ids, EOS] for ids in data.tokenizer.encode(texts)],
        )
    guide = ", and the run's guide in guide/" if model.guide is not None else ""
    closeness = _compared(model, folder, tokens)
    return f"RobertaForMaskedLM with its time layer and tokenizer{guide}; {closeness}"


def _compared(model: Denoiser, folder: Path, tokens: int) -> str:
    stock = load_model("AutoModelForMaskedLM", str(folder))[0].to(model.words.device)
    draws = Draws(torch.arange(2, device=model.words.device))
    context, level = (draws.uniform(tokens) * len(model.words)).long(), draws.uniform(1)
    noisy = draws.normal(tokens, model.settings.hidden_size)
    target = noisy + model.timestep_layer(level).unsqueeze(1)
    vectors = torch.cat([stock.get_input_embeddings()(context), target], dim=1)
    ours = model.logits(context, noisy, level[:, 0])
    return require_close(ours, stock(inputs_embeds=vectors).logits[:, tokens:], "logits")
