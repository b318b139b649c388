"""`fairseq-train` for translation, as of 0.12, and NVIDIA's fork of an early version."""

from __future__ import annotations

import ast
import json
import os
from dataclasses import replace
from typing import Any

from rcp_convert import REQUIRED, Conversion, Program, into, noted, only, to
from rcp_convert.flags import number

_UNTIL_STOPPED, _LAST = 1_000_000, "checkpoint_last.pt"
_BEST = {"loss": "loss", "nll_loss": "nll", "ppl": "nll", "bleu": "bleu"}
_SEARCH = {
    "beam": "beam_size",
    "lenpen": "length_penalty",
    "min_len": "min_tokens",
    "max_len_a": "max_token_ratio",
}


def _sizes(width: int, ffn: int, heads: int, **others: Any) -> dict[str, Any]:
    own = {"embed-dim": width, "ffn-embed-dim": ffn, "attention-heads": heads}
    both = {f"{stack}-{name}": v for stack in ("encoder", "decoder") for name, v in own.items()}
    return both | {name.replace("_", "-"): value for name, value in others.items()}


_BIG = _sizes(1024, 4096, 16, dropout=0.3)
_ARCHITECTURES = {
    "transformer": {},
    "transformer_wmt_en_de": {},
    "transformer_tiny": {
        **_sizes(64, 64, 2, encoder_layers=2, decoder_layers=2),
        "decoder-embed-dim": None,
        "decoder-ffn-embed-dim": None,
    },
    "transformer_iwslt_de_en": _sizes(512, 1024, 4),
    "transformer_vaswani_wmt_en_de_big": _BIG,
    "transformer_vaswani_wmt_en_fr_big": _BIG | {"dropout": 0.1},
    "transformer_wmt_en_de_big": _BIG | {"attention-dropout": 0.1},
    "transformer_wmt_en_de_big_t2t": {
        **_BIG,
        **dict.fromkeys(("attention-dropout", "activation-dropout"), 0.1),
        **dict.fromkeys(("encoder-normalize-before", "decoder-normalize-before"), True),
    },
}


def _alone(read: Any) -> Any:
    """Of a list with a value for each epoch, only one for all can be honoured."""
    return lambda text: read(text.strip("[]"))


def _betas(text: str) -> tuple[float, float]:
    first, second = ast.literal_eval(text)
    return number(first), number(second)


def _search(text: str) -> dict[str, float]:
    return {key: value + 0 for key, value in dict(json.loads(text)).items()}


_FLAGS = {
    "data": into("data.train, data.valid", REQUIRED),
    "task": only("translation"),
    "source-lang": into("data.source", None),
    "target-lang": into("data.target", None),
    "train-subset": into("data.train", "train"),
    "valid-subset": into("data.valid", "valid"),
    "disable-validation": into("data.valid", False),
    "dataset-impl": only("mmap", "cached", "lazy"),
    "max-tokens": into("data.batch_tokens", None, int),
    "batch-size": to("data.batch_size", None, int),
    "update-freq": into("data.batches_per_step", 1, _alone(int)),
    "distributed-world-size": into("data.batches_per_step", None, int),
    "cpu": into("data.batches_per_step", False),
    "required-batch-size-multiple": to("data.batch_multiple", 8),
    "max-source-positions": to("data.max_tokens", 1024),
    "max-target-positions": into("data.max_tokens", 1024),
    "upsample-primary": only(-1, 1),
    "skip-invalid-size-inputs-valid-test": noted("a longer validation source is refused instead."),
    "arch": into("the presets of [model]", REQUIRED, values=_ARCHITECTURES),
    "encoder-embed-dim": to("model.hidden_size", 512),
    "encoder-ffn-embed-dim": to("model.ffn_size", 2048),
    "encoder-attention-heads": to("model.heads", 8),
    "encoder-layers": to("model.encoder_layers", 6),
    "decoder-layers": to("model.decoder_layers", 6),
    "encoder-normalize-before": to("model.norm", False, values={False: "post", True: "pre"}),
    "encoder-learned-pos": to("model.learnt_positions", False),
    "decoder-embed-dim": into("must be the encoder's", None, int),
    "decoder-ffn-embed-dim": into("must be the encoder's", None, int),
    "decoder-attention-heads": into("must be the encoder's", 8),
    "decoder-normalize-before": into("must be the encoder's", False),
    "decoder-learned-pos": into("must be the encoder's", False),
    "activation-fn": to("model.activation", "relu", values={"relu": "relu", "gelu": "gelu"}),
    "dropout": to("model.dropout", 0.1),
    "attention-dropout": to("model.attention_dropout", 0.0),
    "activation-dropout": to("model.activation_dropout", 0.0),
    "share-all-embeddings": into("model.tied", False),
    "share-decoder-input-output-embed": into("model.tied", False),
    "encoder-layerdrop": only(0.0),
    "decoder-layerdrop": only(0.0),
    "criterion": into(
        "loss.smoothing",
        "cross_entropy",
        values={"cross_entropy": False, "label_smoothed_cross_entropy": True},
    ),
    "label-smoothing": into("loss.smoothing", 0.0),
    "optimizer": to("optimizer.use", REQUIRED, values={"adam": "adamw", "sgd": "sgd"}),
    "lr": to("optimizer.lr", 0.25, _alone(number)),
    "adam-betas": into("optimizer.betas", (0.9, 0.999), _betas),
    "adam-eps": into("optimizer.eps", 1e-8),
    "momentum": into("optimizer.momentum", 0.0),
    "weight-decay": to("optimizer.weight_decay", 0.0),
    "clip-norm": to("train.max_grad_norm", 0.0),
    "lr-scheduler": to(
        "schedule.use",
        "fixed",
        values={"fixed": "constant", "inverse_sqrt": "inverse_sqrt", "polynomial_decay": "linear"},
    ),
    "warmup-updates": into("schedule.warmup_steps", None, int),
    "warmup-init-lr": into("schedule.initial_lr", -1.0),
    "total-num-update": into("must be --max-update", None, lambda text: int(number(text))),
    "end-learning-rate": into("schedule.min_lr", 0.0),
    "power": only(1.0),
    "stop-min-lr": into("must be too low to matter", -1.0),
    "max-epoch": into("train.max_epochs", 0),
    "max-update": into("train.max_steps", 0),
    "stop-time-hours": into("train.exit_seconds", 0.0),
    "patience": into("train.patience", -1),
    "seed": to("seed", 1),
    "fp16": into("train.precision", False),
    "amp": into("train.precision", False),
    "bf16": into("train.precision", False),
    "checkpoint-activations": into("engine.activation_checkpointing", False),
    "log-interval": to("train.log_every", 100),
    "validate-interval": into("train.eval_every", 1),
    "validate-interval-updates": into("train.eval_every", 0),
    "save-dir": into("none: give `rcp run` an --out", "checkpoints"),
    "restore-file": into("must be the run's own last checkpoint", _LAST),
    "save-interval": into("train.save_every", 1),
    "save-interval-updates": into("train.save_every, train.eval_every", 0),
    "keep-last-epochs": into("train.keep_checkpoints", -1),
    "keep-interval-updates": into("train.keep_checkpoints", -1),
    "best-checkpoint-metric": into("train.best", "loss", values=_BEST),
    "maximize-best-checkpoint-metric": into("train.best", False),
    "eval-bleu": into("evaluate.valid_examples", False),
    "eval-bleu-args": into("[generate]", None, _search),
}
_BOTH_STACKS = "embed-dim ffn-embed-dim attention-heads normalize-before learned-pos"


def _finish(c: Conversion) -> None:
    for name in _BOTH_STACKS.split():
        own, encoders = c[f"decoder-{name}"], c[f"encoder-{name}"]
        if own is not None and own != {"pre": True, "post": False}.get(encoders, encoders):
            at_fault = "decoder" if c.given(f"decoder-{name}") else "encoder"
            c.refuse(f"{at_fault}-{name}", "rcp needs the same in the encoder and the decoder")
    sharing = "share-all-embeddings", "share-decoder-input-output-embed"
    c.set("model.tied", "all" if c[sharing[0]] else "output" if c[sharing[1]] else "none", *sharing)
    smoothing = c["label-smoothing"] if c["criterion"] else 0.0
    c.set("loss.smoothing", smoothing, "label-smoothing", "criterion")
    precision = "bf16" if c["bf16"] else "fp16" if c["fp16"] or c["amp"] else "fp32"
    c.set("train.precision", precision, "fp16", "amp", "bf16")
    c.set(
        "engine.activation_checkpointing",
        c["checkpoint-activations"] or None,
        "checkpoint-activations",
    )
    c.idle += [c.written[name] for name in ("save-dir", "restore-file") if c.given(name)]
    if os.path.normpath(c["restore-file"]) not in (
        _LAST,
        os.path.normpath(f"{c['save-dir']}/{_LAST}"),
    ):
        c.refuse("restore-file", "`rcp import wmt_big` it, and name that run in train.init_from")
    for step in (_data, _optimizer, _schedule, _limits, _validation):
        step(c)


def _data(c: Conversion) -> None:
    if ":" in c["data"]:
        c.refuse("data", "rcp reads one folder, not a shard for each epoch")
    for split in ("train", "valid")[: 2 - c["disable-validation"]]:
        if "," in (subset := c[f"{split}-subset"]):
            c.refuse(f"{split}-subset", "rcp reads one")
        c.set(f"data.{split}", c.path(os.path.join(c["data"], subset)), "data", f"{split}-subset")
    if c["source-lang"] and c["target-lang"]:
        for side in ("source", "target"):
            c.set(f"data.{side}", c[f"{side}-lang"], f"{side}-lang")
    else:
        c.set("data.languages_from_files", True, "source-lang")
    if c["max-source-positions"] != c["max-target-positions"]:
        c.refuse("max-target-positions", "rcp has one limit for both sides")
    if not (tokens := c["max-tokens"] or (c["batch-size"] or 0) * c["max-source-positions"]):
        c.refuse("max-tokens", "is missing")
    c.set("data.batch_tokens", tokens, "max-tokens", "batch-size")
    gpus = c.gpus(c["distributed-world-size"] or (c["cpu"] and not c.launch.gpus and 1))
    c.set("data.batches_per_step", gpus * c["update-freq"], f"{gpus} GPU(s)", "update-freq")


def _optimizer(c: Conversion) -> None:
    own = (
        {"momentum": "momentum"}
        if c["optimizer"] == "sgd"
        else {"betas": "adam-betas", "eps": "adam-eps"}
    )
    for key, name in own.items():
        c.set(f"optimizer.{key}", c[name], name)
    if c["optimizer"] == "adamw":
        c.set("optimizer.eps_before_correction", True, "as in its own Adam, and unlike Apex's")
    if c["weight-decay"]:
        c.set("optimizer.use", "sgd" if c["optimizer"] == "sgd" else "adamw", "optimizer")
        c.set("optimizer.decay_vectors", True, "it decays biases and norms too")


def _schedule(c: Conversion) -> None:
    kind = c["lr-scheduler"]
    warmup = c["warmup-updates"] if c.given("warmup-updates") else 4000 * (kind == "inverse_sqrt")
    c.set("schedule.warmup_steps", warmup, "warmup-updates")
    if kind == "inverse_sqrt":
        c.set("schedule.initial_lr", max(c["warmup-init-lr"], 0) or None, "warmup-init-lr")
    elif kind == "constant" and warmup:
        c.differences.append("The warm-up starts from 0, one update behind fairseq's.")
    elif kind == "linear":
        c.set("schedule.min_lr", c["end-learning-rate"], "end-learning-rate")
        if c["max-update"] not in (0, c["total-num-update"]) or c["max-epoch"]:
            c.refuse("total-num-update", "a schedule spans the run: make it the only limit")
    if c["stop-min-lr"] > c["lr"] / 100:
        c.refuse("stop-min-lr", "rcp does not stop at a learning rate")


def _limits(c: Conversion) -> None:
    steps = c["max-update"] or c["total-num-update"]
    c.set("train.max_steps", steps or None, "max-update", "total-num-update")
    c.set("train.max_epochs", c["max-epoch"] or None, "max-epoch")
    if not (steps or c["max-epoch"]):
        c.set("train.max_epochs", _UNTIL_STOPPED, "no --max-epoch: it trains until it is stopped")
    c.set("train.exit_seconds", 3600 * c["stop-time-hours"] or None, "stop-time-hours")
    c.set("train.patience", max(c["patience"], 0) or None, "patience")


def _validation(c: Conversion) -> None:
    by_updates = "validate-interval-updates", "save-interval-updates"
    if updates := min(filter(None, map(c.__getitem__, by_updates)), default=0):
        c.differences.append("It validates by updates alone, not at each epoch's end too.")
    if not c["disable-validation"]:
        every = updates or f"{min(c['validate-interval'], c['save-interval'])}ep"
        c.set("train.eval_every", every, "validate-interval", *by_updates)
    saves = c[by_updates[1]] or f"{c['save-interval']}ep"
    c.set("train.save_every", saves, "save-interval", by_updates[1])
    kept = "keep-last-epochs", "keep-interval-updates"
    c.set("train.keep_checkpoints", max(0, *map(c.__getitem__, kept)) or None, *kept)
    best = "best-checkpoint-metric", "maximize-best-checkpoint-metric"
    c.set("train.best", f"{'max' if c[best[1]] else 'min'} valid.{c[best[0]]}", *best)
    if c[best[0]] == "bleu" and not c["eval-bleu"]:
        c.refuse(best[0], "needs --eval-bleu")
    c.set("evaluate.valid_examples", None if c["eval-bleu"] else 0, "eval-bleu")
    search = dict(c["eval-bleu-args"] or {})
    if "max_len_b" in search:
        key = "extra_tokens" if search.get("max_len_a") else "max_tokens"
        c.set(f"generate.{key}", search.pop("max_len_b"), "eval-bleu-args")
    for name, value in search.items():
        if name not in _SEARCH:
            c.refuse("eval-bleu-args", f"rcp has no {name[:40]!r}")
        c.set(f"generate.{_SEARCH.get(name)}", value, "eval-bleu-args")


_COMPONENTS = {
    "model.use": "transformer",
    "data.use": "parallel_text",
    "loss.use": "label_smoothed",
    "generate.use": "beam_search",
    "evaluate.use": "bleu",
}
_DIFFERENCES = (
    "The order of batches, initial weights and dropout masks are rcp's own.",
    "Losses are in nats. Divide by ln 2 for the bits that fairseq logs.",
    "BLEU is sacreBLEU's, with the pieces joined and Moses' tokens undone.",
)

FAIRSEQ = Program(
    scripts=("fairseq-train", "train.py", "fairseq_cli.train"),
    requires="rcp-recipe-translation",
    flags=_FLAGS,
    always={
        **_COMPONENTS,
        "model.attention_bias": True,
        "model.init": "fairseq",
        "loss.spread": "others",
        "generate.beam_size": 5,
    },
    finish=_finish,
    idle="""log-format log-file tensorboard-logdir wandb-project aim-repo num-workers
        ddp-backend distributed-backend distributed-init-method distributed-port distributed-rank
        distributed-num-procs nprocs-per-node device-id local_rank bucket-cap-mb zero-sharding
        data-buffer-size max-tokens-valid batch-size-valid max-sentences-valid empty-cache-freq
        fp16-init-scale fp16-scale-window fp16-scale-tolerance min-loss-scale threshold-loss-scale
        keep-best-checkpoints keep-interval-updates-pattern checkpoint-suffix scoring
        all-gather-list-size left-pad-source left-pad-target fixed-validation-seed
        eval-bleu-detok eval-bleu-detok-args eval-bleu-remove-bpe""",
    idle_switches="""no-progress-bar no-epoch-checkpoints no-last-checkpoints no-save
        no-save-optimizer-state find-unused-parameters fast-stat-sync distributed-no-spawn
        fp16-no-flatten-grads eval-bleu-print-samples report-accuracy reset-logging reset-meters
        reset-optimizer reset-dataloader reset-lr-scheduler write-checkpoints-asynchronously""",
    positional="data",
    aliases={
        "a": "arch",
        "s": "source-lang",
        "t": "target-lang",
        "learning-rate": "lr",
        "wd": "weight-decay",
        "max-sentences": "batch-size",
        "relu-dropout": "activation-dropout",
        "min-lr": "stop-min-lr",
        "memory-efficient-fp16": "fp16",
        "memory-efficient-bf16": "bf16",
    },
    presets={("arch", name): defaults for name, defaults in _ARCHITECTURES.items()},
    differences=(
        *_DIFFERENCES,
        "The defaults are those of fairseq 0.12. Before 0.10, --clip-norm was 25.",
    ),
    syntax="exact",
)

NVIDIA = replace(
    FAIRSEQ,
    scripts=("train.py",),
    flags={
        **_FLAGS,
        "optimizer": to("optimizer.use", REQUIRED, values={"adam": "adam"}),
        "clip-norm": only(0.0),  # It is parsed, and never applied.
    },
    always=_COMPONENTS,
    idle=f"{FAIRSEQ.idle} stat-file amp-level",
    idle_switches=f"{FAIRSEQ.idle_switches} fuse-layer-norm",
    aliases={**FAIRSEQ.aliases, "online-eval": "eval-bleu"},
    differences=(*_DIFFERENCES, "The original's faults are mended: see docs/translation.md."),
)
