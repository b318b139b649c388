"""The original's text conventions: Moses tokens, `@@` pieces, and its German detokeniser."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import rcp
from rcp_text.lines import read_lines

# The ampersand is last, so that what it yields is not unescaped again.
_ESCAPES = {
    "&#124;": "|", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&apos;": "'",
    "&#91;": "[", "&#93;": "]", "&amp;": "&",
}  # fmt: skip
_OPENING, _CLOSING, _QUOTES, _CURLY = set("€$([{"), set(",.?!:;\\%}])"), set("'\"“”`"), set("“”")


def read_merges(codes: Path) -> str:
    lines = list(read_lines(codes))
    for number, line in enumerate(lines, 1):
        if len(line.strip(" ").split(" ")) != 2:
            raise rcp.InputError(
                f"{codes}:{number}: not a merge of two pieces", "Restore the file."
            )
    return "\n".join(lines)


def segmenter(codes: Path, language: str) -> Callable[[str], str]:
    """From raw text to pieces, as the original prepared its test set."""
    from sacremoses import MosesTokenizer
    from subword_nmt.apply_bpe import BPE

    tokenizer, bpe = MosesTokenizer(language), BPE(io.StringIO(read_merges(codes)))

    def segment(text: str) -> str:
        words = tokenizer.tokenize(text.replace("’", "'"), aggressive_dash_splits=True)
        return " ".join(bpe.segment_tokens(words))

    return segment


def join_pieces(text: str) -> str:
    return f"{text} ".replace("@@ ", "").rstrip()


def detokenizer(language: str) -> Callable[[str], str]:
    """For German it is the original's own, on which its scores rest."""
    if language == "de":
        return detokenize
    from sacremoses import MosesDetokenizer

    rules = MosesDetokenizer(language)
    return lambda line: rules.detokenize(line.split())


def detokenize(line: str) -> str:
    if not line.strip() or (line.startswith("<") and line.endswith(">")):
        return line
    line = f" {line} ".replace(" @-@ ", "-")
    for escaped, character in _ESCAPES.items():
        line = line.replace(escaped, character)
    text, gap = "", ""
    quotes: Counter[str] = Counter()
    for token in line.split():
        characters = set(token)
        opens, closes = characters <= _OPENING, characters <= _CLOSING
        if characters <= _QUOTES:
            mark = '"' if characters <= _CURLY else token
            quotes[mark] += 1
            opens, closes = quotes[mark] % 2 == 1, quotes[mark] % 2 == 0
        text += token if closes else gap + token
        gap = "" if opens else " "
    return text
