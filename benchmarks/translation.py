"""Train the laptop Transformer on Multi30k with rcp and with the Hugging Face Trainer.

Both get the same sizes, dropout, tokenizer, pairs, precision and threads, and on average the same
number of pairs in an update. The Trainer's model is M2M100, which is the same pre-norm
architecture. It gets length-grouped batches, fused AdamW, SDPA and PyTorch's own smoothed loss.

The `fast` profile reaches the same BLEU. The time to that BLEU is each one's tokens over its speed,
which grants the Trainer the score that rcp gets from the same model and number of epochs.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import tomllib
from functools import partial
from pathlib import Path
from typing import Any

import harness


def trainer(run: Path, options: argparse.Namespace) -> float:
    """Sizes, tokenizer and data come from an rcp run folder."""
    import torch
    import torch.nn.functional as F
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    from rcp_text.pairs import Corpus
    from rcp_text.tokenizer import Tokenizer
    from rcp_translation import EOS, PAD

    recipe = tomllib.loads((run / "recipe.toml").read_text())
    sizes, data = recipe["model"], recipe["data"]
    tokenizer = Tokenizer.kept(run / "assets")
    pairs = Corpus.find("train", data["train"], data["source"], data["target"]).pairs()
    dataset = []
    for pair in pairs:
        source, target = ([*ids, EOS] for ids in tokenizer.encode(pair))
        dataset.append({"input_ids": source, "labels": target})

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        def padded(sequences: Any, filler: int) -> torch.Tensor:
            return pad_sequence([torch.tensor(ids) for ids in sequences], True, filler)

        source = padded((row["input_ids"] for row in rows), PAD)
        return {
            "input_ids": source,
            "attention_mask": source != PAD,
            "decoder_input_ids": padded(([EOS, *row["labels"][:-1]] for row in rows), PAD),
            "labels": padded((row["labels"] for row in rows), -100),
        }

    def loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any) -> torch.Tensor:
        logits, smoothing = outputs.logits.flatten(0, 1), recipe["loss"]["smoothing"]
        return F.cross_entropy(logits, labels.flatten(), label_smoothing=smoothing)

    stacks = {}
    for stack in ("encoder", "decoder"):
        stacks[f"{stack}_layers"] = sizes[f"{stack}_layers"]
        stacks[f"{stack}_attention_heads"] = sizes["heads"]
        stacks[f"{stack}_ffn_dim"] = sizes["ffn_size"]
        stacks[f"{stack}_layerdrop"] = 0.0
    config = transformers.M2M100Config(
        vocab_size=data["vocab_size"],
        d_model=sizes["hidden_size"],
        use_cache=False,
        **stacks,
        **{key: value for key, value in sizes.items() if key.endswith("dropout")},
    )
    steps = json.loads((run / "result.json").read_text())["data"]["train"]["steps_per_epoch"]
    return harness.trainer_speed(
        transformers.M2M100ForConditionalGeneration(config),
        dataset,
        collate,
        lambda batch: int((batch["labels"] != -100).sum()),
        options.precision,
        options.warmup,
        options.steps,
        loss,
        per_device_train_batch_size=round(len(dataset) / steps / options.accumulate),
        gradient_accumulation_steps=options.accumulate,
        train_sampling_strategy="group_by_length",
    )


def tokens_to_train(run: Path) -> int:
    epochs = tomllib.loads((run / "recipe.toml").read_text())["train"]["max_epochs"]
    counts = json.loads((run / "result.json").read_text())["data"]["train"]["counts"]
    return int(epochs * counts["target tokens"])


def main() -> int:
    # The Trainer sorts 50 batches at a time, so only a multiple of 50 sees all lengths alike.
    parser = harness.options(__doc__, steps=50)
    parser.add_argument("data", help="the Multi30k folder")
    parser.add_argument("--accumulate", type=int, default=1, help="the Trainer's micro-batches")
    parser.add_argument("--no-plain", action="store_true", help="leave out the plain ops")
    options = parser.parse_args()

    def rcp(kernels: str, profile: str = "laptop", keep: Path | None = None) -> Any:
        settings = {"data.train": options.data, "train.precision": options.precision}
        settings["kernels.use"] = kernels
        steps = 1 if keep else options.steps
        return harness.rcp_training("wmt_big", settings, options.warmup, steps, profile, keep=keep)

    with tempfile.TemporaryDirectory() as scratch:
        # These runs also fill the caches of tokens and of compiled kernels.
        for profile in ("laptop", "fast"):
            rcp("auto", profile, Path(scratch, profile))
        contenders = {
            "Hugging Face Trainer": partial(
                harness.isolated, trainer, Path(scratch, "laptop"), options
            ),
            "rcp, plain ops": partial(rcp, "plain"),
            "rcp": partial(rcp, "auto"),
            "rcp --profile fast": partial(rcp, "auto", "fast"),
        }
        if options.no_plain:
            del contenders["rcp, plain ops"]
        found, minutes = harness.compare(contenders, options.rounds), []
        for name, measured in found.items():
            tokens = tokens_to_train(Path(scratch, "fast" if "fast" in name else "laptop"))
            minutes.append(tokens / measured.tokens_per_second / 60)
            print(f"{name:<28}{minutes[-1]:>10.1f} minutes to the BLEU of laptop")
    peer, *plain, ours, _ = found.values()
    met = [
        *(
            harness.target("plain ops", m.tokens_per_second / peer.tokens_per_second, 1.5)
            for m in plain
        ),
        harness.target("speed", ours.tokens_per_second / peer.tokens_per_second, 2.2),
        harness.target("peak memory", ours.peak_bytes / peer.peak_bytes, at_most=0.6),
        harness.target("time of fast", minutes[-1] / minutes[-2], at_most=0.4),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
