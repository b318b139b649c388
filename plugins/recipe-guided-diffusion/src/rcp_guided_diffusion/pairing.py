"""Writing each text with its paraphrase, in a way that survives an interruption."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import rcp
from rcp_guided_diffusion.components import ParaphrasePairs
from rcp_guided_diffusion.paraphraser import Paraphraser
from rcp_text.batching import chunks
from rcp_text.cache import digest
from rcp_text.records import Records

_NAMES = (ParaphrasePairs.source, ParaphrasePairs.target)
_REPORT_SECONDS = 30


@dataclass(frozen=True)
class Pairing:
    """The options of `rcp paraphrase`."""

    model: str
    prompt: str
    field: str
    keep: tuple[str, ...]
    temperature: float
    top_p: float
    max_tokens: int
    batch_size: int
    seed: int

    def write(self, texts: Sequence[str], out: Path, log: Callable[[str], None]) -> None:
        from filelock import FileLock, Timeout

        self._check(out)
        files = Records.find("TEXTS", texts)
        # Reading everything first finds a bad record before hours are spent.
        if not (total := sum(1 for row in self._rows(files) if row[0])):
            raise rcp.InputError(f"there is no text in {', '.join(texts)}", "Check the files.")
        # Other options or texts get another name, and so never continue this file.
        key = digest([asdict(self), [file.fingerprint for file in files]])[:8]
        partial = out.with_name(f"{out.name}.{key}.partial")
        paraphraser, counts, lock = self._paraphraser(), Counter[str](), Path(f"{partial}.lock")
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock, timeout=0), partial.open("a+b") as file:
                batches = chunks(self._usable(files, paraphraser, counts), self.batch_size)
                written = self._fill(file, batches, paraphraser, total, log)
                os.fsync(file.fileno())
            partial.replace(out)
            lock.unlink(missing_ok=True)
        except Timeout:
            raise rcp.InputError(f"another command is writing {partial}", "Wait for it.") from None
        except OSError as error:
            raise rcp.RunError(
                f"cannot write {partial}: {error.strerror}", "Mend that, and run the same command."
            ) from None
        skipped = "".join(f"; skipped {count:,} {why}" for why, count in counts.items())
        log(f"Wrote {written:,} pairs to {out}{skipped}.")

    def _fill(
        self,
        file: IO[bytes],
        batches: Iterator[list[tuple[str, ...]]],
        paraphraser: Paraphraser,
        total: int,
        log: Callable[[str], None],
    ) -> int:
        """Keeps the whole batches that the file has. Returns its pairs once it is complete."""
        done, end, shown = 0, 0, time.monotonic()
        file.seek(0)
        while lines := list(islice(file, self.batch_size)):
            if len(lines) == self.batch_size and lines[-1].endswith(b"\n"):
                done, end = done + len(lines), file.tell()
        file.truncate(end)
        if done:
            log(f"Going on after {done:,} texts.")
        for rows in islice(batches, done // self.batch_size, None):
            made = paraphraser([row[0] for row in rows], int(digest([self.seed, done])[:8], 16))
            for paraphrase, row in zip(made, rows, strict=True):
                record = dict(zip((*_NAMES, *self.keep), (paraphrase, *row), strict=True))
                file.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
            file.flush()
            done += len(rows)
            if time.monotonic() > shown + _REPORT_SECONDS:
                log(f"{done:,} of {total:,} texts")
                shown = time.monotonic()
        return done

    def _check(self, out: Path) -> None:
        if out.suffix.lower() != ".jsonl" or out.exists():
            fault = "already exists" if out.exists() else "does not end in .jsonl"
            raise rcp.InputError(f"{out} {fault}", "Choose another --out.")
        if "{}" not in self.prompt:
            raise rcp.InputError("--prompt has no {}", "Put {} where the text goes.")
        if taken := set(self.keep) & set(_NAMES):
            raise rcp.InputError(f"--keep {min(taken)} would overwrite that field", "Drop it.")

    def _rows(self, files: Sequence[Records]) -> Iterator[tuple[str, ...]]:
        for file in files:
            for text, *kept in file.read([self.field, *self.keep]):
                yield " ".join(text.split()), *kept

    def _usable(
        self, files: Sequence[Records], paraphraser: Paraphraser, counts: Counter[str]
    ) -> Iterator[tuple[str, ...]]:
        for row in self._rows(files):
            if row[0] and paraphraser.fits(row[0]):
                yield row
            else:
                counts[f"over {self.max_tokens} tokens" if row[0] else "empty"] += 1

    def _paraphraser(self) -> Paraphraser:
        from rcp_guided_diffusion.loading import load_frozen
        from rcp_torch.device import choose_device

        model, tokenizer = load_frozen(self.model, "AutoModelForSeq2SeqLM", choose_device("auto"))
        return Paraphraser(
            model, tokenizer, self.prompt, self.temperature, self.top_p, self.max_tokens
        )
