"""Train the laptop Llama with rcp, on tokens and on patches, and with the Hugging Face Trainer.

All get the same sizes, tokenizer, text, tokens in an update, clipping, precision and threads. The
Trainer gets rows that are packed already, fused AdamW and SDPA. Speeds count target tokens.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import tomllib
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import harness

PATCH_SIZE = 4


def trainer(run: Path, options: argparse.Namespace) -> float:
    """Sizes, tokenizer and data come from an rcp run folder."""
    import transformers

    import rcp

    recipe = tomllib.loads((run / "recipe.toml").read_text())
    sizes, settings = recipe["model"], rcp.read_recipe(run / "recipe.toml").components["data"]
    split = settings.build_data(rcp.Context(1, run / "assets", print)).split("train")
    dataset = [
        {"input_ids": row, "labels": row}
        for step in islice(split.plan(None), options.warmup + options.steps)
        for row in split.load(step.examples, []).ids.view(len(step.examples), -1)
    ]
    config = transformers.LlamaConfig(
        vocab_size=settings.vocab_size,
        hidden_size=sizes["hidden_size"],
        intermediate_size=sizes["ffn_size"],
        num_hidden_layers=sizes["layers"],
        num_attention_heads=sizes["heads"],
        use_cache=False,
    )
    return harness.trainer_speed(
        transformers.LlamaForCausalLM(config),
        dataset,
        transformers.default_data_collator,
        lambda batch: batch["labels"][:, 1:].numel(),
        options.precision,
        options.warmup,
        options.steps,
        per_device_train_batch_size=settings.rows // options.accumulate,
        gradient_accumulation_steps=options.accumulate,
        max_grad_norm=recipe["train"]["max_grad_norm"],
    )


def main() -> int:
    parser = harness.options(__doc__, steps=10)
    parser.add_argument("data", help="JSONL shards, as a glob in quotes")
    parser.add_argument("--accumulate", type=int, default=2, help="the Trainer's micro-batches")
    parser.add_argument("--fused", action="store_true", help="give the kernel rows fused_adamw")
    options = parser.parse_args()

    def rcp(more: dict[str, Any], steps: int = options.steps, keep: Path | None = None) -> Any:
        settings = {"data.train": options.data, "train.precision": options.precision, **more}
        return harness.rcp_training("patchtrain_token", settings, options.warmup, steps, keep=keep)

    with tempfile.TemporaryDirectory() as scratch:
        # This run also fills the caches of tokens and of compiled kernels.
        rcp({}, 1, run := Path(scratch, "run"))
        recipe = tomllib.loads((run / "recipe.toml").read_text())
        positions, fused = recipe["data"]["sequence_tokens"], {}
        if options.fused:
            table = recipe["optimizer"] | {"use": "fused_adamw"}
            fused = {f"optimizer.{key}": json.dumps(value) for key, value in table.items()}
        patches = {"data.patch_size": PATCH_SIZE, "data.sequence_tokens": PATCH_SIZE * positions}
        contenders = {
            "Hugging Face Trainer": partial(harness.isolated, trainer, run, options),
            "rcp, plain ops": partial(rcp, {"kernels.use": "plain"}),
            "rcp": partial(rcp, fused),
            f"rcp, patches of {PATCH_SIZE}": partial(rcp, patches | fused, 2 * options.steps),
        }
        found = harness.compare(contenders, options.rounds).values()
    peer, plain, ours, patched = (measurement.tokens_per_second for measurement in found)
    met = [
        harness.target("plain ops", plain / peer, 1.15),
        harness.target("with kernels", ours / peer, 1.7),
        harness.target("patches against tokens", patched / ours, 3.3),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
