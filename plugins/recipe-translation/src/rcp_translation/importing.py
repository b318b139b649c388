"""The original's checkpoints, under this model's names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rcp
from rcp_torch.foreign import load_foreign
from rcp_translation import SPECIALS
from rcp_translation.vocabulary import CODES_FILE, DICTIONARY_FILE, read_symbols

_EMBEDDING = "encoder.embed_tokens.weight"
_COPIES = ("decoder.embed_tokens.weight", "decoder.embed_out")
_INERT = (
    "fairseq.data.dictionary.Dictionary",
    *(f"fairseq.meters.{kind}Meter" for kind in ("Average", "Time", "Stopwatch")),
)
_RENAMES = (
    (r"^encoder\.embed_tokens\.", "embedding."),
    (r"^(encoder|decoder)\.layer_norm\.", r"\1_norm."),
    (r"\.layers\.", "."),
    (r"\.(maybe_ln1|self_attn_layer_norm)\.ln\.", ".attention_norm."),
    (r"\.encoder_attn_layer_norm\.ln\.", ".cross_norm."),
    (r"\.(maybe_ln2|final_layer_norm)\.ln\.", ".ffn_norm."),
    (r"\.self_attn\.in_proj_weight_[qkv]$", ".attention.query_key_value.weight"),
    (r"\.encoder_attn\.in_proj_weight_q$", ".cross.query.weight"),
    (r"\.encoder_attn\.in_proj_weight_[kv]$", ".cross.key_value.weight"),
    (r"\.self_attn\.out_proj\.", ".attention.out."),
    (r"\.encoder_attn\.out_proj\.", ".cross.out."),
    (r"\.fc1\.", ".ffn.up."),
    (r"\.fc2\.", ".ffn.down."),
)
# What this model is; a checkpoint that says otherwise computes something else.
_FIXED = {
    "encoder_normalize_before": True,
    "decoder_normalize_before": True,
    "encoder_learned_pos": False,
    "decoder_learned_pos": False,
    "no_token_positional_embeddings": False,
}


def our_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def convert_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The original keeps queries, keys and values apart, and as `[in, out]`."""
    parts: dict[str, list[Tensor]] = {}
    for name in sorted(tensors, key=lambda name: "qkv".find(name[-1])):
        if (
            name not in _COPIES
            and ".embed_positions." not in name
            and not name.endswith(".version")
        ):
            tensor = tensors[name].T if "in_proj_weight" in name else tensors[name]
            parts.setdefault(our_name(name), []).append(tensor)
    return {name: torch.cat(pieces) for name, pieces in parts.items()}


def import_checkpoint(path: Path, context: rcp.Context) -> rcp.Imported:
    content = load_foreign(path, _INERT)
    content = content if isinstance(content, dict) else {}
    tensors = {k.removeprefix("module."): v for k, v in content.get("model", content).items()}
    if _EMBEDDING not in tensors or "encoder.layers.0.fc1.weight" not in tensors:
        raise rcp.InputError(
            f"{path} holds no Transformer", "Give the original's checkpoint_best.pt."
        )
    arguments = vars(content["args"]) if "args" in content else {}
    faults = [key for key, value in _FIXED.items() if arguments.get(key, value) != value]
    faults += [
        name for name in _COPIES if name in tensors and not tensors[name].equal(tensors[_EMBEDDING])
    ]
    if faults:
        raise rcp.InputError(
            f"{path} is another architecture: see its {faults[0]}",
            "rcp imports pre-norm models with sinusoidal positions and one shared embedding.",
        )
    vocab_size, hidden_size = tensors[_EMBEDDING].shape
    settings: dict[str, Any] = {
        "model.hidden_size": hidden_size,
        "model.ffn_size": len(tensors["encoder.layers.0.fc1.weight"]),
    }
    for stack in ("encoder", "decoder"):
        layers = {name.split(".")[2] for name in tensors if name.startswith(f"{stack}.layers.")}
        settings[f"model.{stack}_layers"] = len(layers)
    known = {
        "encoder_attention_heads": "model.heads",
        "source_lang": "data.source",
        "target_lang": "data.target",
    }
    settings |= {key: arguments[name] for name, key in known.items() if arguments.get(name)}
    if "model.heads" not in settings:
        context.log(
            f"{path} does not record its number of heads: the recipe's model.heads is used."
        )
    _keep_vocabulary(path, content.get("extra_state") or {}, vocab_size, context)
    return rcp.Imported(convert_weights(tensors), settings)


def _keep_vocabulary(path: Path, extra: Mapping[str, Any], size: int, context: rcp.Context) -> None:
    def nearby(pattern: str) -> list[Path]:
        return [*sorted(path.parent.glob(pattern)), *sorted(path.parent.glob(f"*/{pattern}"))]

    states = (getattr(value, "state", None) for value in extra.values())
    stored = [
        state["symbols"] for state in states if isinstance(state, dict) and "symbols" in state
    ]
    candidates = {tuple(symbols) for symbols in stored or map(read_symbols, nearby("dict.*.txt"))}
    fitting = [symbols for symbols in candidates if len(symbols) == size]
    if len(fitting) != 1:
        raise rcp.InputError(
            f"found {len(fitting)} different dictionaries of {size:,} ids in or beside {path}",
            "Put its own dict.en.txt, and no other, in the same folder.",
        )
    lines = "".join(f"{symbol} 0\n" for symbol in fitting[0][len(SPECIALS) :])
    rcp.write_whole(context.assets / DICTIONARY_FILE, lines.encode())
    if len(codes := [file for file in nearby("code") if file.is_file()]) == 1:
        context.log(f"Taking the BPE merges from {codes[0]}.")
        rcp.write_whole(context.assets / CODES_FILE, codes[0].read_bytes())
