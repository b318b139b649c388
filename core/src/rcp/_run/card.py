"""The model card of an export, in the form that the Hugging Face Hub shows."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import tomli_w

from rcp._console import duration
from rcp._run.stored import StoredRun, weights_name
from rcp._secrets import redacted

# Another machine has no use for these paths, and they name the user.
_LOCAL_FOLDER = re.compile(r"^(\w+://)?(/|[A-Za-z]:\\).*[/\\]")


def model_card(run: StoredRun, parameters: int, contents: str) -> str:
    """`contents` says what the folder holds and how it was checked."""
    recipe, state = run.recipe, run.checkpoints[-1].state
    lines = [
        "---",
        f"tags: {json.dumps(['rcp', recipe.name])}",
        "---",
        "",
        f"# {recipe.name} ({recipe.profile})",
        "",
        f"{parameters:,} parameters, from the rcp recipe `{recipe.name}`"
        + (f": {recipe.description.rstrip('.')}." if recipe.description else "."),
    ]
    if recipe.published and recipe.profile != "paper":
        lines += ["", f"**This is the `{recipe.profile}` profile, not the paper's model or data.**"]
    lines += ["", f"Export: {contents}", "", "## Training", ""]
    if state.step:
        lines += [
            f"- Weights: {weights_name(run.checkpoints)}"
            + (", as a moving average" if run.stage.train.ema_decay else ""),
            f"- {state.step:,} updates on {state.tokens:,} target tokens,"
            f" in {duration(state.seconds)}",
            *_provenance(run),
        ]
    else:
        lines.append("The weights were imported from another project, not trained with rcp.")
    lines += ["", "## Scores", "", *_scores(run)]
    document = tomli_w.dumps(_without_local_folders(recipe.document()))
    lines += ["", "## Recipe", "", "````toml", f"{document}````", ""]
    lines += ["The licences of the training data and of any pretrained weights apply.", ""]
    return redacted("\n".join(lines))


def _provenance(run: StoredRun) -> Iterator[str]:
    result = run.folder.result()
    if choices := result.get("choices"):
        device = result["environment"]["device"]
        yield f"- Hardware: {choices['processes']} x {device}, {choices['precision']}"
    for split, fingerprint in run.checkpoints[-1].state.fingerprints.items():
        yield f"- Fingerprint of the {split} data: `{fingerprint}`"
    for entry in run.folder.record().get("changes", ()):
        key = entry["change"].partition(":")[0]  # Its values may hold local paths.
        yield f"- Changed after update {entry['step']:,}: `{key}`"
    if versions := result.get("versions"):
        yield f"- Software: {', '.join(f'{name} {number}' for name, number in versions.items())}"


def _scores(run: StoredRun) -> Iterator[str]:
    result = run.folder.result()
    if not result.get("metrics") or result.get("checkpoint") != weights_name(run.checkpoints):
        yield "The run holds no scores of exactly these weights. `rcp eval` measures them."
        return
    yield from ["Measured by rcp on these weights, before the export.", ""]
    yield from ["| Split | Metric | Value | Scorer |", "|---|---|---|---|"]
    for split, metrics in result["metrics"].items():
        for name, value in metrics.items():
            scorer = result.get("scorer", {}).get(name, "").replace("|", "\\|")
            yield f"| {split} | {name} | {'nan' if value is None else f'{value:.5g}'} | {scorer} |"


def _without_local_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_local_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_local_folders(item) for item in value]
    return _LOCAL_FOLDER.sub(r"\1path/to/", value) if isinstance(value, str) else value
