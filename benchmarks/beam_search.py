"""Translate one file by beam search with rcp, `transformers` and CTranslate2.

All three get the same trained weights, beam, length limit and threads, and the same batches of
like length. The time runs from text to text, after a short warm-up.
"""

from __future__ import annotations

import argparse
import dataclasses
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness

Translate = Callable[[list[str]], list[str]]
# `generate` decodes a finished sentence until its whole batch is done, so it may prefer small ones.
SMALL, SMALL_BATCH_TOKENS = "transformers, small batches", 512


def batches(pieces: list[list[Any]], search: Any) -> list[tuple[list[int], int]]:
    """rcp's batches, each with the length limit of its longest sentence."""
    import numpy as np

    from rcp_text.batching import Batches

    lengths = np.array([len(row) for row in pieces])
    return [
        (list(rows), search.longest(int(lengths[rows].max())))
        for rows in Batches.by_size(lengths, search.batch_tokens)
    ]


def with_rcp(run: Path, scratch: Path, search: Any, precision: str, kernels: bool) -> Translate:
    import rcp

    settings = {f"generate.{key}": value for key, value in dataclasses.asdict(search).items()}
    settings |= {"train.precision": precision, "kernels.use": "auto" if kernels else "plain"}
    return rcp.open_run(run, set=settings).generate


def with_transformers(run: Path, scratch: Path, search: Any, precision: str) -> Translate:
    import torch
    import transformers

    folder, dtype = scratch / "transformers", torch.bfloat16 if precision == "bf16" else None
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def translate(lines: list[str]) -> list[str]:
        ids, texts = tokenizer(lines)["input_ids"], {}
        for rows, limit in batches(ids, search):
            found = model.generate(
                **tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt"),
                num_beams=search.beam_size,
                length_penalty=search.length_penalty,
                max_new_tokens=limit + 1,
            )
            texts |= zip(rows, tokenizer.batch_decode(found, skip_special_tokens=True), strict=True)
        return [texts[row].strip() for row in range(len(lines))]

    return translate


def with_ctranslate2(run: Path, scratch: Path, search: Any, compute_type: str) -> Translate:
    import ctranslate2
    import tokenizers
    import torch

    folder, threads = scratch / "ctranslate2", torch.get_num_threads()
    model = ctranslate2.Translator(str(folder), compute_type=compute_type, intra_threads=threads)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def translate(lines: list[str]) -> list[str]:
        pieces, texts = [found.tokens for found in tokenizer.encode_batch(lines)], {}
        for rows, limit in batches(pieces, search):
            found = model.translate_batch(
                [pieces[row] for row in rows],
                beam_size=search.beam_size,
                length_penalty=search.length_penalty,
                max_decoding_length=limit + 1,
            )
            for row, result in zip(rows, found, strict=True):
                texts[row] = tokenizer.decoder.decode(result.hypotheses[0])
        return [texts[row].strip() for row in range(len(lines))]

    return translate


def table(run: Path, name: str) -> dict[str, Any]:
    settings = tomllib.loads((run / "recipe.toml").read_text())[name]
    return {key: value for key, value in settings.items() if key != "use"}


def speed(load: Any, options: argparse.Namespace, scratch: Path, out: Path, size: int) -> float:
    """Output tokens per second. The translations go to `out`."""
    from rcp_text.tokenizer import Tokenizer
    from rcp_translation.components import BeamSearch

    search = BeamSearch(**table(options.run, "generate"))
    search = dataclasses.replace(search, batch_tokens=size or search.batch_tokens)
    translate = load(options.run, scratch, search)
    lines = options.source.read_text().splitlines()[: options.lines]
    translate(lines[:8])
    began = time.perf_counter()
    texts = translate(lines)
    seconds = time.perf_counter() - began
    out.write_text("\n".join(" ".join(text.split()) for text in texts))
    rows = Tokenizer.kept(options.run / "assets").encode(texts)
    return sum(len(ids) + 1 for ids in rows) / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a translation run with rcp's own BPE")
    parser.add_argument("source", type=Path, help="sentences, one on each line")
    parser.add_argument("reference", type=Path, help="their translations, for BLEU")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many counts")
    parser.add_argument("--lines", type=int, help="translate only the first so many")
    parser.add_argument("--one-peer", action="store_true", help="only CTranslate2, in fp32")
    options = parser.parse_args()
    precision = options.precision
    loaders = {
        "transformers": partial(with_transformers, precision=precision),
        SMALL: partial(with_transformers, precision=precision),
        "CTranslate2, fp32": partial(with_ctranslate2, compute_type="float32"),
        "CTranslate2, int8": partial(with_ctranslate2, compute_type="int8"),
        "rcp, plain ops": partial(with_rcp, precision=precision, kernels=False),
        "rcp": partial(with_rcp, precision=precision, kernels=True),
    }
    if options.one_peer:
        loaders = {name: loaders[name] for name in ("CTranslate2, fp32", "rcp")}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for layout in ("ctranslate2",) if options.one_peer else ("ctranslate2", "transformers"):
            arguments = [options.run, f"--format={layout}", f"--out={scratch / layout}"]
            subprocess.run([sys.executable, "-m", "rcp", "export", *arguments], check=True)
        contenders = {}
        for name, load in loaders.items():
            size = SMALL_BATCH_TOKENS if name == SMALL else 0
            arguments = [load, options, scratch, scratch / f"{name}.txt", size]
            contenders[name] = partial(harness.isolated, speed, *arguments)
        found = harness.compare(contenders, options.rounds)
        texts = {name: (scratch / f"{name}.txt").read_text().split("\n") for name in loaders}

    import sacrebleu

    references = options.reference.read_text().splitlines()[: options.lines]
    for name, lines in texts.items():
        same = sum(map(str.__eq__, lines, texts["rcp"])) / len(lines)
        bleu = sacrebleu.corpus_bleu(lines, [references]).score
        print(f"{name:<28}BLEU {bleu:.2f}, {same:.1%} of lines the same as rcp's")
    ours, compiled = (found[name].tokens_per_second for name in ("rcp", "CTranslate2, fp32"))
    met = [harness.target("CTranslate2", ours / compiled, 1)]
    if not options.one_peer:
        peer = max(found[name].tokens_per_second for name in ("transformers", SMALL))
        met.append(harness.target("transformers", ours / peer, 2.5))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
