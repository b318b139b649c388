"""ExtremeBERT's HDF5 shards, whose rows are masked already."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import count
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

import rcp
from rcp_masked_lm.masking import Corrupted
from rcp_text.cache import cached, content_digest

_DATASETS = ("input_ids", "input_mask", "segment_ids", "masked_lm_positions", "masked_lm_ids")
_REMEDY = "Make the shard again, or leave it out."


@dataclass(frozen=True)
class Expected:
    """What every row must fit."""

    vocab_size: int
    sequence_tokens: int
    cls_id: int | None
    """None if the tokenizer is not known."""


@dataclass(frozen=True)
class Shard:
    ids: NDArray[Any]
    """`[rows, width]`, like `real` and `types`."""
    real: NDArray[Any]
    types: NDArray[Any]
    positions: NDArray[Any]
    """`[rows, predictions]`, like `targets`. A row's list ends at the first position 0."""
    targets: NDArray[Any]

    @classmethod
    def read(cls, path: Path) -> Shard:
        try:
            with h5py.File(path, "r", locking=False) as file:
                for name in _DATASETS:
                    item = file.get(name)
                    if not isinstance(item, h5py.Dataset) or item.ndim != 2:
                        raise rcp.InputError(f"{path} has no table {name}", _REMEDY)
                    if item.dtype.kind not in "iub":
                        raise rcp.InputError(f"{path}: {name} holds {item.dtype}", _REMEDY)
                return cls(*(file[name][()] for name in _DATASETS))
        except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
            raise rcp.InputError(f"{path} is not a valid HDF5 file: {error}", _REMEDY) from None

    def check(self, path: Path, expected: Expected) -> None:
        vocab_size, sequence_tokens, cls_id = astuple(expected)
        if not (self.ids.shape == self.real.shape == self.types.shape) or not (
            self.positions.shape == self.targets.shape and len(self.targets) == len(self.ids)
        ):
            raise rcp.InputError(f"{path}: its tables differ in shape", _REMEDY)
        lengths, listed = self.real.sum(1, keepdims=True), _listed(self.positions)
        ids = np.concatenate([self.ids, self.targets * listed], axis=1)
        right_padded = self.real == (np.arange(self.ids.shape[1]) < lengths)
        outside = listed & ((self.positions < 0) | (self.positions >= lengths))
        unopened = (self.ids[:, :1] != cls_id) & (cls_id is not None)
        tokenizer = "Set data.tokenizer and data.vocab_size to those that made the shards."
        for wrong, fault, remedy in (
            (~right_padded | (lengths == 0), "input_mask is not ones, then zeros", _REMEDY),
            (lengths > sequence_tokens, "it is over data.sequence_tokens long", "Raise that."),
            ((ids < 0) | (ids >= vocab_size), f"an id is not below {vocab_size:,}", tokenizer),
            (unopened, "it does not start with the tokenizer's [CLS]", tokenizer),
            ((self.types < 0) | (self.types > 1), "a segment id is not 0 or 1", _REMEDY),
            (outside, "a masked position is not in the row", _REMEDY),
        ):
            if len(rows := np.flatnonzero(wrong.any(1))):
                raise rcp.InputError(f"{path}, row {rows[0]}: {fault}", remedy)

    def row(self, number: int) -> Corrupted:
        length, listed = int(self.real[number].sum()), _listed(self.positions[number])
        return Corrupted(
            self.ids[number, :length],
            np.array([length]),
            self.positions[number][listed],
            self.targets[number][listed],
            self.types[number, :length],
        )


@dataclass(frozen=True)
class Shards:
    paths: Sequence[Path]
    rows: Sequence[int]
    """Rows in each file."""
    digests: Sequence[str]
    counts: Mapping[str, int]

    @classmethod
    def checked(
        cls, paths: Sequence[Path], expected: Expected, log: Callable[[str], None]
    ) -> Shards:
        """Every row is checked before training, and again only when a file is touched."""

        def build(folder: Path) -> None:
            log(f"Checking {len(paths):,} shard(s) ...")
            rows, counts = [], {"tokens": 0, "rows without a target": 0}
            for path in paths:
                (shard := Shard.read(path)).check(path, expected)
                rows.append(len(shard.ids))
                counts["tokens"] += int(shard.real.sum())
                counts["rows without a target"] += int((~_listed(shard.positions).any(1)).sum())
            index = {"rows": rows, "digests": list(map(content_digest, paths)), "counts": counts}
            (folder / "index.json").write_text(json.dumps(index))

        stats = [(str(path), path.stat()) for path in paths]
        key = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
        folder = cached("masked-shards-1", [key, vars(expected)], build, log)
        return cls(paths, **json.loads((folder / "index.json").read_bytes()))

    def in_order(self) -> Iterator[Corrupted]:
        for path in self.paths:
            shard = Shard.read(path)
            yield from map(shard.row, range(len(shard.ids)))

    def shuffled(
        self, batch_size: int, seed: int, state: Mapping[str, Any] | None
    ) -> Iterator[rcp.Step]:
        """Each epoch shuffles the files, and the rows in each. One file is in memory at a time.

        An update carries on into the next file, and an epoch's last one takes what is left.
        """
        first, done = (state["epoch"], state["done"]) if state else (1, 0)
        total = sum(self.rows)
        for epoch in count(first):
            examples: list[Corrupted] = []
            end = 0
            for number in np.random.RandomState([seed, epoch]).permutation(len(self.paths)):
                start, end = end, end + self.rows[number]
                if done >= end:
                    continue
                shard = Shard.read(self.paths[number])
                order = np.random.RandomState([seed, epoch, number + 1]).permutation(end - start)
                for row in order[done - start :]:
                    examples.append(shard.row(row))
                    if (done := done + 1) == total or len(examples) == batch_size:
                        epochs = epoch - 1 + -(-done // batch_size) / -(-total // batch_size)
                        sizes = [len(example.ids) for example in examples]
                        yield rcp.Step(examples, sizes, {"epoch": epoch, "done": done}, epochs)
                        examples = []
            done = 0


def joined(rows: Sequence[Corrupted]) -> Corrupted:
    def end_to_end(name: str) -> NDArray[np.int64]:
        return np.concatenate([getattr(row, name) for row in rows]).astype(np.int64)

    lengths = end_to_end("lengths")
    shifts = np.repeat(np.cumsum(lengths) - lengths, [len(row.places) for row in rows])
    places = end_to_end("places") + shifts
    return Corrupted(end_to_end("ids"), lengths, places, end_to_end("targets"), end_to_end("types"))


def _listed(positions: NDArray[Any]) -> NDArray[np.bool_]:
    return np.logical_and.accumulate(positions != 0, axis=-1)
