"""One stage's data and model on an engine: enough to train, score or generate."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from rcp._engine import Engine, Totals
from rcp._errors import InputError, RunError
from rcp._hooks import hookimpl
from rcp._recipe.resolved import Stage
from rcp._run.metrics import COLUMNS
from rcp._run.stored import StoredRun
from rcp._training.building import Addons, Builder
from rcp._training.feed import Loader, LocalBatch, MicroBatchLimit, prefetched
from rcp._training.sharing import derive_seed
from rcp._types import Context, DataSource, Loss, Progress, Scores, Split


class Task:
    def __init__(
        self,
        stage: Stage,
        data: DataSource,
        engine: Engine,
        context: Context,
        fresh: bool = False,
        recorded: Mapping[str, Any] | None = None,
        origin: StoredRun | None = None,
    ) -> None:
        """A `fresh` model keeps the weights that it is built with. Else they are `origin`'s, if
        given, once training starts. `recorded` holds the `choices` of the run being resumed.
        """
        context = replace(context, helper=self.helper)
        self.stage, self.data, self.engine, self.context = stage, data, engine, context
        self.addons = Addons(stage.addons.values(), self)
        self.helper_digests: dict[str, str] = {}
        self._helpers: dict[str, Any] = {}
        self.progress = Progress(0, None, 0.0, None, 0.0)
        """What the loss is told. Whoever trains or loads the weights keeps it up to date."""
        same_device = recorded and recorded.get("device") == engine.device
        ops = None
        # Finding the fastest kernels means compiling and checking them.
        if stage["kernels"].use != "auto" or stage["model"].takes("build_model", "ops"):
            ops = stage["kernels"].call(
                "build_ops",
                device=engine.device,
                precision=engine.precision,
                recorded=recorded["kernels"] if recorded and same_device else None,
                is_deterministic=engine.is_deterministic,
                context=context,
            )
        self._builder = builder = Builder(stage, data, ops, engine, context)
        engine.seed(derive_seed(context.seed, "weights"))
        with engine.building(fresh):
            model = builder.plain(fresh)
        # Within a run, training goes on from the weights themselves rather than their average.
        weights = origin and builder.carried(origin, origin.folder.assets != context.assets)
        self._start = weights and (weights, str(origin and origin.paths[-1]))
        if stage.addons or (origin and origin.stage.addons):
            model, self._start = builder.adapted(model, *self._start or ()), None
        self._model, self.parameters = model, engine.adopt(model, self._whole_loss)
        self.choices: dict[str, Any] = {
            "device": engine.device,
            "processes": engine.processes,
            "precision": engine.precision,
            "kernels": dict(ops.choices) if ops else {},
        }
        if engine.is_deterministic:
            self.choices["virtual_processes"] = engine.virtual_processes
        setting = stage.train.micro_batch_tokens
        self.limit = MicroBatchLimit(setting, engine, self.choices, recorded, context.log)
        # Its own, or running out of memory in validation would change training's dropout masks.
        self._evaluation_limit = MicroBatchLimit(setting, engine, {}, recorded, context.log)

    def start_training(self) -> float:
        """Returns the peak learning rate."""
        train, model = self.stage.train, vars(self).pop("_model")
        regroup = partial(self.addons.call, "adapt_groups", model=model)
        peak_lr = self.engine.start_training(
            lambda named: self.stage["optimizer"].call("build_optimizer", parameters=named),
            train.max_grad_norm,
            train.ema_decay,
            regroup if self.addons.implement("adapt_groups") else None,
        )
        # The model is sharded by now, if it is to be, so each process reads only its part.
        if start := vars(self).pop("_start"):
            self.engine.set_weights(*start)
        return peak_lr

    def load(self, run: StoredRun) -> None:
        self.engine.set_weights(self.engine.read_weights(run.paths, True), str(run.paths[-1]))
        self.progress = run.checkpoints[-1].state.progress()

    def watch(self, **tensors: Any) -> dict[str, float]:
        answers = self.addons.call("watch_update", progress=self.progress, **tensors)
        metrics = {name: float(value) for answer in answers for name, value in answer.items()}
        _check_names("an add-on", metrics)
        return metrics

    def loader(self, split: Split, limit: MicroBatchLimit | None = None) -> Loader:
        return Loader(split, self.stage["loss"], self.engine, limit or self.limit)

    def evaluate(self, name: str, split: Split) -> dict[str, Any]:
        """`metrics`, `scorer`, `samples` and `data`, as JSON. The same in every process."""
        sums: dict[str, list[float]] = {}
        evaluating = self.engine.evaluating(alone="evaluate" in self.stage.components)
        with evaluating as model, prefetched(self._local_batches(name, split)) as local_batches:
            for local in local_batches:
                (count,) = self.engine.all_reduce([local.count])
                accumulate(sums, self._evaluation_limit.fit(local, self._totals), count)
            metrics = means(sums)
            scores = Scores({})
            if "evaluate" in self.stage.components:
                scores = self.stage["evaluate"].call(
                    "evaluate",
                    model=model,
                    data=self.data,
                    split=name,
                    metrics=metrics,
                    generate=partial(self._generate_together, model),
                )
                _check_names(f"the evaluator '{self.stage['evaluate'].use}'", scores.metrics)
        evaluation = {
            "metrics": {**metrics, **{key: float(value) for key, value in scores.metrics.items()}},
            "scorer": dict(scores.scorer),
            "samples": [asdict(sample) for sample in scores.samples],
            "data": asdict(split.summary),
        }
        # Decisions hang on these figures, so every process takes the first one's.
        return self.engine.gather(evaluation)[0]

    def generate(
        self,
        model: Any,
        prompts: Sequence[str],
        numbers: Sequence[int],
        watch: Callable[[Sequence[str]], None] | None = None,
        nbest: int = 1,
        others: Sequence[Any] = (),
    ) -> list[str]:
        """A prompt's seed comes from its number, and so not from how prompts are grouped."""
        if not prompts:
            return []
        generator = self.stage["generate"]
        seeds = [derive_seed(self.context.seed, "generate", number) for number in numbers]
        offered = {"model": model, "data": self.data, "watch": watch, "context": self.context}
        for wish, is_made in (("nbest", nbest > 1), ("ensemble", others)):
            if is_made and not generator.takes("generate", wish):
                cause = f"the decoder '{generator.use}' offers no {wish}"
                raise InputError(cause, "Give one run, and no --nbest.")
        offered |= {"nbest": nbest, "ensemble": [model, *others]}
        texts = list(generator.call("generate", prompts=prompts, seeds=seeds, **offered))
        if len(texts) != len(prompts):
            raise RunError(
                f"'{generator.use}' generated {len(texts)} texts for {len(prompts)} prompts",
                "Its `generate` must return one for each.",
            )
        return texts

    def _totals(self, local: LocalBatch, recover: bool) -> Totals:
        return self.engine.totals(local.batches, bool(local.ranks), recover, local.ranks)

    def _generate_together(self, model: Any, prompts: Sequence[str]) -> list[str]:
        processes = self.engine.virtual_processes
        shares = (range(rank, len(prompts), processes) for rank in self.engine.virtual_ranks)
        mine = [self.generate(model, [prompts[i] for i in share], share) for share in shares]
        parts = [part for own in self.engine.gather(mine) for part in own]
        return [parts[i % processes][i // processes] for i in range(len(prompts))]

    def _local_batches(self, name: str, split: Split) -> Iterator[LocalBatch]:
        loader, seen = self.loader(split, self._evaluation_limit), 0
        for step in split.plan(None):
            yield loader.load(step, partial(self._evaluation_seed, name, seen))
            seen += len(step.sizes)

    def _evaluation_seed(self, name: str, seen: int, position: int) -> int:
        return derive_seed(self.context.seed, name, seen + position)

    @hookimpl
    def loss(self, model: Any, batch: Any, progress: Progress) -> Loss:
        """The recipe's own, which add-ons wrap."""
        own = self.stage["loss"]
        loss = _checked(own.call("loss", model=model, batch=batch, progress=progress), own.use)
        self._own_sum = None if model.training else loss.sum
        return loss

    def _whole_loss(self, model: Any, batch: Any) -> Loss:
        given = {"progress": self.progress, "data": self.data, "context": self.context}
        loss = _checked(self.addons.call("loss", model=model, batch=batch, **given), "an add-on")
        # A penalty in the validation loss would make it, and any perplexity, incomparable.
        return loss if model.training else replace(loss, sum=self._own_sum)

    def helper(self, path: str, checkpoint: str | None = None) -> Any:
        if path not in self._helpers:
            run = StoredRun.open(Path(path), checkpoint)
            digest = "-".join(checkpoint.digest() for checkpoint in run.checkpoints)
            if self.helper_digests.setdefault(path, digest) != digest:
                raise InputError(
                    f"the weights of {path} are not those that this run has trained with",
                    "Name the folder of that checkpoint, and pass --accept-changes.",
                )
            context = replace(self.context, assets=run.folder.assets)
            context = replace(context, run_format=run.checkpoints[-1].state.run_format)
            data = run.stage["data"].call("build_data", context=context)
            if getattr(data, "ids_digest", None) != getattr(self.data, "ids_digest", None):
                raise InputError(
                    f"{path} was trained with another tokenizer, or other labels",
                    f"Train both with one: set data.tokenizer to {path}.",
                )
            theirs = replace(self._builder, stage=run.stage, data=data, context=context)
            weights = self.engine.read_weights(run.paths, True)
            build = lambda: theirs.adapted(theirs.plain(), weights, path)  # noqa: E731
            self._helpers[path] = self.engine.helper(build)
        return self._helpers[path]


def _checked(loss: object, owner: str) -> Loss:
    if not isinstance(loss, Loss):
        cause = f"the loss '{owner}' returned {type(loss).__name__}"
        raise RunError(cause, "Its `loss` must return rcp.Loss(sum).")
    _check_names(f"the loss '{owner}'", loss.metrics)
    return loss


def _check_names(owner: str, metrics: Mapping[str, Any]) -> None:
    for name in metrics:
        if name in COLUMNS or name.startswith("rcp_"):
            raise RunError(
                f"{owner} gives a metric named '{name}'",
                f"Rename it: rcp keeps {', '.join(COLUMNS)} and rcp_* for itself.",
            )


def accumulate(sums: dict[str, list[float]], totals: Totals, count: float) -> None:
    for name, pair in {"loss": (totals.loss, count), **totals.metrics}.items():
        sums[name] = [old + new for old, new in zip(sums.get(name, (0, 0)), pair, strict=True)]


def means(sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: total / count if count else math.nan for name, (total, count) in sums.items()}
