"""The tracker. It runs in a thread, and an error in it never stops the training."""

import csv
from dataclasses import dataclass

import rcp


@dataclass(frozen=True)
class OutsideTracker:
    """Keeps a CSV file of the run's figures in its folder."""

    columns: tuple[str, ...] = ("split", "step", "loss", "lr")
    """The keys of `metrics.jsonl` to keep."""

    @rcp.hookimpl
    def track(self, folder, rows):
        # `rows` starts with those of before a resume, so the file is simply written anew.
        with open(folder / "outside.csv", "w", newline="", buffering=1) as file:
            writer = csv.DictWriter(file, self.columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
