"""Tiny random `transformers` models in folders, which stand in for those on the Hub."""

import shutil
from pathlib import Path

import torch
import transformers

TINY = Path(__file__).with_name("tiny.toml")
ROWS = 500


def roberta(kind, folder, tokenizer, **fields):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 80, "vocab_size": ROWS}
    fixed = {"type_vocab_size": 1, "layer_norm_eps": 1e-5, "initializer_range": 0.3}
    config = transformers.RobertaConfig(**{**sizes, **fixed, **fields})
    return saved(f"Roberta{kind}", config, folder, tokenizer)


def gpt2(folder, tokenizer):
    config = transformers.GPT2Config(
        vocab_size=ROWS, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=2
    )
    return saved("GPT2LMHeadModel", config, folder, tokenizer)


def pegasus(folder, tokenizer):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.PegasusConfig(
        vocab_size=ROWS,
        d_model=16,
        pad_token_id=1,
        eos_token_id=2,
        forced_eos_token_id=2,
        **{f"{stack}_{key}": n for stack in ("encoder", "decoder") for key, n in sizes.items()},
    )
    return saved("PegasusForConditionalGeneration", config, folder, tokenizer)


def saved(kind, config, folder, tokenizer):
    torch.manual_seed(0)
    getattr(transformers, kind)(config).save_pretrained(folder)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    return folder
