"""`metrics.jsonl`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from rcp._run.disk import replace_text, sync, to_json, writing


class Metrics:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, row: dict[str, Any]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(to_json(row))

    def sync(self) -> None:
        with writing(self.path):
            sync(self.path)

    def rewind(self, step: int) -> None:
        """Drop what will be written again: later rows, final scores, and a line cut by a kill."""
        kept = []
        for line in self.path.read_bytes().split(b"\n") if self.path.exists() else []:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if row["step"] <= step and not row.get("final"):
                kept.append(to_json(row))
        replace_text(self.path, "".join(kept))
