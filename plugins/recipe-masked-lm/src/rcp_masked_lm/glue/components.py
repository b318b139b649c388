"""The settings of a pretrained encoder, and of labelled data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import rcp
from rcp_masked_lm.glue.tasks import TASKS, Name
from rcp_text.locations import Locations

if TYPE_CHECKING:
    from torch import nn

    from rcp_masked_lm.glue.data import LabelledData
    from rcp_masked_lm.glue.reading import Problem, Table
    from rcp_torch.ops import Ops


@dataclass(frozen=True)
class PretrainedEncoder:
    """A trained encoder and its tokenizer, under a classification head."""

    pretrained: rcp.NameOrPath
    """A run of `extreme_bert` or `glue`, or a `transformers` encoder's name or folder."""
    dropout: float | None = None
    """Replaces every dropout rate that the encoder came with."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "dropout", at_least=0, below=1)

    @rcp.hookimpl
    def keep_assets(self, context: rcp.Context) -> None:
        from rcp_masked_lm.glue.pretrained import keep_assets

        keep_assets(self.pretrained, context)

    @rcp.hookimpl
    def build_model(
        self, data: LabelledData, ops: Ops, context: rcp.Context, fresh: bool
    ) -> nn.Module:
        from rcp_masked_lm.glue.pretrained import build
        from rcp_torch.linear import route_linears

        return route_linears(build(self, data, ops, context, fresh), ops)

    @rcp.hookimpl
    def export(self, model: nn.Module, data: LabelledData, format: str | None, folder: Path) -> str:
        from rcp_masked_lm.exporting import export

        return export(model, data, format, folder)


@dataclass(frozen=True, kw_only=True)
class LabelledSettings:
    """What all labelled data has."""

    train: Locations | None = None
    """TSV, CSV, JSONL or Parquet files, globs, `hf://OWNER/NAME/CONFIG:SPLIT`, or a list."""
    valid: Locations | None = None
    """Given like `train`."""
    test: Locations | None = None
    """Given like `train`, and labelled too."""
    train_examples: int | None = None
    """Train on this many examples, drawn at random."""
    sequence_tokens: int = 128
    """Longer examples are cut to this, special tokens included; of a pair, the longer text."""
    batch_size: int = 32
    """Examples in one update, on any number of processes."""
    tokenizer: rcp.NameOrPath | None = None
    """For a model from scratch: a name, folder or `vocab.txt`. Unset, WordPiece is learnt."""
    vocab_size: int = 30522
    """For a model from scratch: the most pieces that its tokenizer may have."""

    def __post_init__(self) -> None:
        rcp.require_range(self, "train_examples", "batch_size", above=0)
        rcp.require_range(self, "sequence_tokens", at_least=8)
        rcp.require_range(self, "vocab_size", at_least=16)

    def problem(self) -> Problem:
        raise NotImplementedError

    def locations(self, split: str) -> Locations | None:
        return getattr(self, split)

    def tables(self, split: str) -> list[Table]:
        from rcp_masked_lm.glue.reading import find_tables

        return find_tables(split, self.locations(split), self.problem())

    @rcp.hookimpl
    def check_inputs(self) -> None:
        for split in ("train", "valid", "test"):
            self.tables(split)

    @rcp.hookimpl
    def build_data(self, context: rcp.Context) -> LabelledData:
        from rcp_masked_lm.glue.data import LabelledData

        return LabelledData(self, context)


@dataclass(frozen=True, kw_only=True)
class Glue(LabelledSettings):
    """One of the nine GLUE tasks, from the Hub or the TSV files."""

    task: Name
    """For `mnli`, `valid` is the matched development set and `test` the mismatched one."""
    folder: rcp.Location | None = None
    """The task's folder of TSV files, or the one above it. `train` and `valid` override it."""

    def problem(self) -> Problem:
        from rcp_masked_lm.glue.reading import Problem

        task = TASKS[self.task]
        headerless = self.task == "cola"
        return Problem(
            task.fields, task.labels, not task.labels, task.score, task.columns, headerless
        )

    def locations(self, split: str) -> Locations | None:
        if given := super().locations(split):
            return given
        stems = {"train": "train", "valid": "dev"}
        if self.task == "mnli":
            stems |= {"valid": "dev_matched", "test": "dev_mismatched"}
        # Someone who names their own files expects no download.
        if split not in stems or (self.train and not self.folder):
            return None
        if not self.folder:
            return f"hf://nyu-mll/glue/{self.task}:{stems[split].replace('dev', 'validation')}"
        name, folder = TASKS[self.task].folder, Path(self.folder)
        if (folder / name).is_dir():
            folder /= name
        elif folder.name != name and folder.name in (task.folder for task in TASKS.values()):
            raise rcp.SettingError(
                "folder", f"{folder} holds another task than {self.task}", "Set data.task."
            )
        if not (file := folder / f"{stems[split]}.tsv").is_file():
            raise rcp.SettingError(
                "folder", f"there is no {file}", f"Give the folder {name}, or the one above it."
            )
        return str(file)


@dataclass(frozen=True, kw_only=True)
class LabelledText(LabelledSettings):
    """Your own texts or pairs of texts, each with a class or a number."""

    text: str = "text"
    """The field or column that holds the text."""
    second_text: str | None = None
    """The one that holds the other text of a pair."""
    label: str = "label"
    """The one that holds the label."""
    labels: tuple[str, ...] = ()
    """The classes in order, which records give by name or number; by default those in `train`."""
    regression: bool = False
    """The label is a quantity, and the loss is the squared error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.train:
            raise rcp.SettingError("train", "is missing", "Name the training data.")
        if self.labels and self.regression:
            raise rcp.SettingError("labels", "do not go with regression", "Drop one of the two.")
        if len(self.labels) == 1 or len(set(self.labels)) < len(self.labels):
            raise rcp.SettingError("labels", "needs two names or more, each once", "Correct it.")
        if self.label in (self.text, self.second_text):
            raise rcp.SettingError("label", "is also a text", "Name the label's own field.")

    def problem(self) -> Problem:
        from rcp_masked_lm.glue.reading import Problem

        fields = (self.text, *filter(None, [self.second_text]), self.label)
        score = "pearson" if self.regression else "accuracy"
        return Problem(fields, self.labels, self.regression, score)
