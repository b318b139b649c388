"""The paper's scores. Each is found for every rewrite, and then averaged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING

import torch

import rcp
from rcp_guided_diffusion import judges
from rcp_guided_diffusion.corpus import Pair, read_examples
from rcp_guided_diffusion.data import PairData
from rcp_guided_diffusion.rewriting import Request
from rcp_text.scoring import limit_note

if TYPE_CHECKING:
    from rcp_guided_diffusion.evaluate import StyleTransfer


def score(
    settings: StyleTransfer,
    data: PairData,
    split: str,
    generate: Callable[[Sequence[str]], list[str]],
    device: torch.device,
) -> rcp.Scores:
    chosen = list(
        islice(data.examples(split), settings.valid_examples if split == "valid" else None)
    )
    if not chosen:
        return rcp.Scores({})
    styles = data.settings.styles if settings.styles == "auto" else settings.styles
    chosen = [pair._replace(style=data.settings.style_of(pair.style, styles)) for pair in chosen]
    chosen = _with_styles(chosen, styles, settings, device)
    examples, requests = _transfers(chosen, styles, settings.from_original)
    outputs = generate(requests)
    targets = [getattr(o, "style", r.style) for o, r in zip(outputs, requests, strict=True)]
    originals = [example.target for example in examples]

    found: dict[str, judges.Verdicts] = {}
    agreed = [getattr(output, "guide_agrees", None) for output in outputs]
    if None not in agreed:
        found["internal_accuracy"] = judges.Verdicts([float(bool(a)) for a in agreed], "the guide")
    with torch.autocast(device.type, enabled=False):
        if all(targets) and settings.examples:
            groups = read_examples(settings.examples, data.settings, data.context)
            moves = [(e.style, str(target)) for e, target in zip(examples, targets, strict=True)]
            found["confusion"] = judges.confusion(
                str(settings.encoder), device, outputs, moves, groups
            )
        elif all(targets) and settings.classifier:
            found["accuracy"] = judges.accuracy(
                settings.classifier, device, outputs, [*map(str, targets)], settings.labels
            )
        elif settings.examples or settings.classifier:
            data.context.log("No style is judged: set evaluate.styles or generate.style.")
        found["similarity"] = judges.similarity(settings.similarity, device, outputs, originals)
        if settings.fluency:
            found["fluency"] = judges.fluency(settings.fluency, device, outputs)

    metrics = {name: fmean(verdicts.values) for name, verdicts in found.items()}
    if (style := found.get("confusion") or found.get("accuracy")) and settings.fluency:
        metrics["joint"] = joint(style.values, found["similarity"].values, found["fluency"].values)
    samples = [
        rcp.Sample(f"[to {target}] {request}" if target else str(request), str(output), original)
        for request, target, output, original in zip(
            requests, targets, outputs, originals, strict=True
        )
    ]
    note = limit_note(split, settings.valid_examples, len(chosen))
    scorers = {name: verdicts.judge + note for name, verdicts in found.items()}
    return rcp.Scores(metrics, scorers, samples)


def joint(style: Sequence[float], similarity: Sequence[float], fluency: Sequence[float]) -> float:
    rewrites = zip(style, similarity, fluency, strict=True)
    return fmean((a * b * c) ** (1 / 3) for a, b, c in rewrites)


def _with_styles(
    chosen: list[Pair], styles: Sequence[str], settings: StyleTransfer, device: torch.device
) -> list[Pair]:
    """A rewrite into a text's own style would count as a success, so each must have its style.

    If neither its record nor its file's name has one of `styles`, the judge tells.
    """
    unknown = [number for number, pair in enumerate(chosen) if pair.style not in styles]
    for style in styles if unknown and settings.classifier and not settings.examples else ():
        texts, targets = [chosen[number].target for number in unknown], [style] * len(unknown)
        judged = judges.accuracy(str(settings.classifier), device, texts, targets, settings.labels)
        for number in (n for n, agrees in zip(unknown, judged.values, strict=True) if agrees):
            chosen[number] = chosen[number]._replace(style=style)
    return chosen


def _transfers(
    chosen: Sequence[Pair], styles: Sequence[str], from_original: bool
) -> tuple[list[Pair], list[Request]]:
    examples, requests = [], []
    wanted: Sequence[str | None] = [*styles] or [None]
    for example in chosen:
        for style in wanted:
            if style != example.style:
                request = Request(example.target if from_original else example.source)
                request.style = style
                examples.append(example)
                requests.append(request)
    if not requests:
        raise rcp.SettingError("styles", "every text has this style already", "Name another.")
    return examples, requests
