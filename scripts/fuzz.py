"""Fuzz one of rcp's own parsers: python scripts/fuzz.py TARGET -max_total_time=120

It needs `pip install atheris`. Any exception but `rcp.InputError` is a finding.
"""

from __future__ import annotations

import contextlib
import gzip
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rcp", "rcp_text", "rcp_torch", "rcp_translation"]):
    import rcp
    from rcp._recipe.source import Source
    from rcp_text.records import Records
    from rcp_torch._schedules.conf import ScheduleConf
    from rcp_translation.binarized import read_sentences
    from rcp_translation.vocabulary import read_symbols

ROOT = Path(__file__).resolve().parents[1]


def recipe(file: Path) -> None:
    source = Source(file)
    for profile in source.profiles:
        source.resolve(profile).document()


def override(file: Path) -> None:
    assignments = file.read_text(errors="replace").splitlines()
    Source("wmt_big", assignments).resolve("demo").document()


def conf(file: Path) -> None:
    ScheduleConf(file=str(file))


def records(file: Path) -> None:
    list(Records(file).read(("en", "de"), headerless=True))


def binarised(file: Path) -> None:
    file.with_suffix(".bin").write_bytes(struct.pack("<3i", 6, 3, 3))
    list(read_sentences(file, 8))


JSON = b'{"en": "a", "de": "b"}\n{"t": {"en": 1, "de": "\\u00e9"}}\n'
INDEX = b"TNTIDX\0\0" + struct.pack("<13q", 1, 4, 4, 2, 2, 0, 1, 2, 0, 2, 3, 2, 1)
CONF = b"[general]\ntype=piecewise_constant\n[hyperparams]\nstarting_points = 0, 9\nfactors = 1, .1"
SETTINGS = b'train.save_every=1.5h\noptimizer.betas=[0.9, 1e-2]\nmodel={heads = "4"}\nseed=1k'
# By name: the parser, its file's suffix, and inputs to start from.
TARGETS: dict[str, tuple[Callable[[Path], object], str, list[bytes]]] = {
    "recipe": (recipe, ".toml", [path.read_bytes() for path in ROOT.glob("recipes/*.toml")]),
    "set": (override, ".txt", [SETTINGS]),
    "jsonl": (records, ".jsonl", [JSON, gzip.compress(JSON), b'[{"en": "a",\n"de": "b"}]']),
    "tsv": (records, ".tsv", [b"en\tde\na\tb\n", "a\tb\r\n".encode("utf-16")]),
    "csv": (records, ".csv", [b'de,en\n"a,""b""\nc",d\n']),
    "idx": (binarised, ".idx", [INDEX]),
    "dictionary": (read_symbols, ".txt", [b"the 9\nis@@ 3\n"]),
    "conf": (conf, ".conf", [CONF]),
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    parse, suffix, seeds = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        file, corpus = Path(scratch, f"input{suffix}"), Path(scratch, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)

        def one(data: bytes) -> None:
            file.write_bytes(data)
            with contextlib.suppress(rcp.InputError):
                parse(file)

        atheris.Setup([sys.argv[0], *sys.argv[2:], str(corpus)], one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
