"""What the `transformers` examples share: the arguments of Trainer 4 and 5, and their data."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from rcp_convert import Conversion, into, noted, only, to

_ORDER = "the order of examples is rcp's own."
_WEIGHTS = "weights stay in fp32, and train.precision sets the arithmetic."
_STRATEGIES = {name: name for name in ("no", "steps", "epoch", "best")}
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "adamw_hf")
_SCHEDULES = {
    "linear": "linear",
    "polynomial": "linear",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "inverse_sqrt": "inverse_sqrt",
}
_FLOORS = {"min_lr": "min_lr", "min_lr_rate": "final_factor", "lr_end": "min_lr"}
_METRICS = {"matthews_correlation": "matthews", "spearmanr": "spearman"}
# The Hub's oldest names had no owner.
_OWNERS = {
    r"bert-(base|large)-.*": "google-bert",
    r"(xlm-)?roberta-(base|large).*": "FacebookAI",
    r"distil(bert-.*|gpt2|roberta-base)": "distilbert",
    r"gpt2(-medium|-large|-xl)?": "openai-community",
    r"t5-(small|base|large|3b|11b)": "google-t5",
    r"wikitext": "Salesforce",
    r"wmt\d\d": "wmt",
    r"cnn_dailymail": "abisee",
    r"xsum": "EdinburghNLP",
    r"imdb|sst2|snli": "stanfordnlp",
    r"glue": "nyu-mll",
    r"openwebtext": "Skylion007",
    r"opus_books": "Helsinki-NLP",
    r"iwslt2017": "IWSLT",
    r"c4": "allenai",
}

FLAGS = {
    "do_train": into("must be given", False),
    "do_eval": into("data.valid", False),
    "do_predict": into("data.test", False),
    "per_device_train_batch_size": into("the batch in [data]", 8),
    "gradient_accumulation_steps": into("the batch in [data]", 1),
    "use_cpu": into("the batch in [data]", False),
    "num_train_epochs": into("train.max_epochs", 3.0),
    "max_steps": into("train.max_steps", -1),
    "optim": to("optimizer.use", _ADAMW[0], values=dict.fromkeys(_ADAMW, "adamw") | {"sgd": "sgd"}),
    "learning_rate": to("optimizer.lr", 5e-5),
    "weight_decay": to("optimizer.weight_decay", 0.0),
    "adam_beta1": into("optimizer.betas", 0.9),
    "adam_beta2": into("optimizer.betas", 0.999),
    "adam_epsilon": into("optimizer.eps", 1e-8),
    "max_grad_norm": to("train.max_grad_norm", 1.0),
    "lr_scheduler_type": into("schedule.use", "linear", values={name: name for name in _SCHEDULES}),
    "lr_scheduler_kwargs": into("schedule.min_lr", None, lambda text: dict(json.loads(text))),
    "warmup_steps": into("schedule.warmup_steps", 0.0),
    "warmup_ratio": into("schedule.warmup_fraction", 0.0),
    "label_smoothing_factor": only(0.0),
    "seed": to("seed", 42),
    "fp16": into("train.precision", False),
    "bf16": into("train.precision", False),
    "gradient_checkpointing": into("engine.activation_checkpointing", False),
    "logging_steps": into("train.log_every", 500.0),
    "eval_strategy": into("train.eval_every", "no", values=_STRATEGIES),
    "eval_steps": into("train.eval_every", None, float),
    "save_strategy": into("train.save_every", "steps", values=_STRATEGIES),
    "save_steps": into("train.save_every", 500.0),
    "save_total_limit": into("train.keep_checkpoints", 0),
    "load_best_model_at_end": into("train.final_weights", False),
    "metric_for_best_model": into("train.best", "loss"),
    "greater_is_better": into("train.best", None, bool),
    "group_by_length": noted(_ORDER),
    "sortish_sampler": noted(_ORDER),
    "data_seed": noted(_ORDER, None),
    "dataloader_drop_last": noted("an epoch's last examples are trained on."),
    "auto_find_batch_size": noted("the batch keeps its size, and is split if memory is short."),
    "dtype": noted(_WEIGHTS, "float32"),
    "model_name_or_path": into("model.pretrained", None),
    "config_name": into("model.pretrained", None),
    "tokenizer_name": into("data.tokenizer", None),
    "model_revision": only("main"),
    "trust_remote_code": into("model.remote_code", False),
    "dataset_name": into("data.train, data.valid", None),
    "dataset_config_name": into("data.train, data.valid", None),
    "train_file": into("data.train", None),
    "validation_file": into("data.valid", None),
}
IDLE = """output_dir overwrite_output_dir cache_dir overwrite_cache preprocessing_num_workers token
    use_auth_token use_fast_tokenizer no_use_fast_tokenizer low_cpu_mem_usage attn_implementation
    per_device_eval_batch_size per_gpu_eval_batch_size eval_accumulation_steps prediction_loss_only
    logging_dir logging_strategy logging_first_step logging_nan_inf_filter log_level disable_tqdm
    log_level_replica log_on_each_node report_to run_name project skip_memory_metrics eval_on_start
    include_tokens_per_second include_num_input_tokens_seen include_inputs_for_metrics
    save_safetensors save_only_model save_on_each_node ignore_data_skip push_to_hub hub_model_id
    hub_token hub_strategy hub_private_repo hub_always_push dataloader_num_workers
    dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    remove_unused_columns local_rank ddp_backend ddp_timeout ddp_find_unused_parameters
    ddp_bucket_cap_mb ddp_broadcast_buffers fsdp fsdp_config fsdp_transformer_layer_cls_to_wrap
    sharded_ddp tf32 fp16_opt_level fp16_backend half_precision_backend fp16_full_eval
    bf16_full_eval torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
    full_determinism torch_empty_cache_steps pad_to_max_length gradient_checkpointing_kwargs"""
ALIASES = {
    "evaluation_strategy": "eval_strategy",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "no_cuda": "use_cpu",
    "torch_dtype": "dtype",
    "activation_checkpointing": "gradient_checkpointing",
}
DIFFERENCES = ("The order of examples, initial weights and dropout masks are rcp's own.",)


def finish(c: Conversion, key: str, tokens: int = 1) -> None:
    """`key` gets the global batch, in units of which an example has `tokens`."""
    if not c["do_train"]:
        c.refuse("do_train", "is missing, so the command does not train")
    gpus = c.gpus(c["use_cpu"] and not c.launch.gpus and 1)
    sizes = "per_device_train_batch_size", "gradient_accumulation_steps"
    batch = gpus * c[sizes[0]] * c[sizes[1]] * tokens
    c.set(key, batch, f"{gpus} GPU(s)", f"{batch // tokens // gpus} examples each", *sizes)
    if gpus * c[sizes[1]] > 1:
        c.differences.append("The loss is a mean over the whole update, never of smaller means.")
    if c["max_steps"] > 0:
        c.set("train.max_steps", c["max_steps"], "max_steps")
    else:
        c.set("train.max_epochs", c["num_train_epochs"], "num_train_epochs")
    if c["optim"] == "adamw":
        c.set("optimizer.betas", (c["adam_beta1"], c["adam_beta2"]), "adam_beta1", "adam_beta2")
        c.set("optimizer.eps", c["adam_epsilon"], "adam_epsilon")
    own = next((name for name in ("bf16", "fp16") if c[name]), None)
    launched = {"no": None}.get(c.launch.precision or "no", c.launch.precision)
    c.set(
        "train.precision",
        own or launched or "fp32",
        "fp16",
        "bf16",
        *["--mixed_precision"] * bool(launched),
    )
    c.set(
        "engine.activation_checkpointing",
        c["gradient_checkpointing"] or None,
        "gradient_checkpointing",
    )
    _schedule(c)
    _intervals(c)


def validates(c: Conversion) -> bool:
    return bool(c["do_eval"] or c["eval_strategy"] != "no")


def hub_name(name: str) -> str:
    owner = next((owner for pattern, owner in _OWNERS.items() if re.fullmatch(pattern, name)), None)
    return f"{owner}/{name}" if owner else name


def named(c: Conversion, name: str) -> str | None:
    """A model's or a tokenizer's name, or its folder."""
    return c[name] and hub_name(c.name_or_path(c[name]) or "")


def pretrained(c: Conversion, may_be_new: bool = False, takes_code: bool = True) -> None:
    model, config, tokenizer = (
        named(c, n) for n in ("model_name_or_path", "config_name", "tokenizer_name")
    )
    c.set("model.pretrained", model or config, "model_name_or_path", "config_name")
    if model and config not in (None, model):
        c.refuse("config_name", "rcp takes the model's own. Change its fields in model.config")
    elif not model and not may_be_new:
        c.refuse("model_name_or_path", "is missing")
    elif not model and config:
        c.set("model.random_weights", True, "no --model_name_or_path")
    c.set("data.tokenizer", tokenizer if tokenizer != (model or config) else None, "tokenizer_name")
    if c["trust_remote_code"]:
        for table in ("data", "model")[: 1 + (takes_code and bool(model or config))]:
            c.set(f"{table}.remote_code", True, "trust_remote_code")


def location(c: Conversion, split: str) -> tuple[str | None, str]:
    """Where `"train"`, `"validation"` or `"test"` is, and the flag that says so."""
    if not c["dataset_name"]:
        return c.path(c[f"{split}_file"]), f"{split}_file"
    name = named(c, "dataset_name") or ""
    if "/" not in name:
        c.refuse("dataset_name", f"give its owner too, as in OWNER/{name[:40]}")
    config = f"/{c['dataset_config_name']}" if c["dataset_config_name"] else ""
    return f"hf://{name}{config}:{split}", "dataset_name"


def first_records(c: Conversion, where: Any = location) -> None:
    """The splits of an example whose `--max_*_samples` count records."""
    splits = {
        "train": ("train", "max_train_samples", True),
        "valid": ("validation", "max_eval_samples", validates(c)),
        "test": ("test", "max_predict_samples", c["do_predict"]),
    }
    for key, (split, limit, is_used) in splits.items():
        place, flag = where(c, split) if is_used else (None, "")
        if flag and not place:
            c.refuse(flag, "is missing")
        elif place:
            c.set(f"data.{key}", place + f"[:{c[limit]}]" * c.given(limit), flag, limit)


def _schedule(c: Conversion) -> None:
    kind = c["lr_scheduler_type"]
    c.set("schedule.use", _SCHEDULES[kind], "lr_scheduler_type")
    flags = "warmup_steps", "warmup_ratio"
    warmup = 0 if kind == "constant" else c[flags[0]] or c[flags[1]]
    if 0 < warmup < 1 and c["max_steps"] > 0:
        warmup = math.ceil(warmup * c["max_steps"])
    if 0 < warmup < 1:
        c.set("schedule.warmup_fraction", warmup, *flags)
        c.set("schedule.whole_warmup", True)
    else:
        c.set("schedule.warmup_steps", int(warmup), *flags)
    if kind == "inverse_sqrt" and warmup < 1:
        c.refuse("lr_scheduler_type", "inverse_sqrt needs --warmup_steps")
    options = {"lr_end": 1e-7} if kind == "polynomial" else {}
    for name, value in (options | (c["lr_scheduler_kwargs"] or {})).items():
        if name not in _FLOORS or not isinstance(value, int | float):
            c.refuse("lr_scheduler_kwargs", f"rcp has only numbers for {', '.join(_FLOORS)}")
        c.set(f"schedule.{_FLOORS.get(name)}", value, "lr_scheduler_type", "lr_scheduler_kwargs")


def _intervals(c: Conversion) -> None:
    def every(strategy: str, steps: float) -> int | str | None:
        if steps <= 0:
            return None
        if strategy == "steps" and steps < 1:  # A share of the run.
            is_known = c["max_steps"] > 0
            return (
                math.ceil(steps * c["max_steps"])
                if is_known
                else f"{steps * c['num_train_epochs']:g}ep"
            )
        return {"steps": int(steps), "epoch": "1ep"}.get(strategy)  # type: ignore[return-value]

    c.set("train.log_every", every("steps", c["logging_steps"]), "logging_steps")
    evaluation = every(c["eval_strategy"], c["eval_steps"] or c["logging_steps"])
    c.set("train.eval_every", evaluation, "eval_strategy", "eval_steps")
    c.set(
        "train.save_every",
        every(c["save_strategy"], c["save_steps"]),
        "save_steps",
        "save_strategy",
    )
    c.set("train.keep_checkpoints", max(c["save_total_limit"], 0) or None, "save_total_limit")
    c.set(
        "train.final_weights",
        "best" if c["load_best_model_at_end"] else "last",
        "load_best_model_at_end",
    )
    if c["load_best_model_at_end"]:
        metric = c["metric_for_best_model"].removeprefix("eval_")
        rises = (
            c["greater_is_better"] if c.given("greater_is_better") else not metric.endswith("loss")
        )
        best = f"{'max' if rises else 'min'} valid.{_METRICS.get(metric, metric)}"
        c.set("train.best", best, "metric_for_best_model", "greater_is_better")
