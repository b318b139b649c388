"""BERT's kind of tokenizer, learnt from text or made from a `vocab.txt`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import rcp
from rcp_text.batching import chunks
from rcp_text.lines import read_lines
from rcp_text.tokenizer import FILE

SPECIALS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
_MOST_LETTERS = 1000


def learn_pieces(texts: Callable[[], Iterable[str]], vocab_size: int) -> list[str]:
    """At most `vocab_size` lower-case pieces in order of id, and always the same ones."""
    tokenizer = _tokenizer(list(SPECIALS.values()), lower_case=True)
    written: Counter[str] = Counter()
    for text in texts():
        written.update(text)
    letters: Counter[str] = Counter()
    for character, count in sorted(written.items()):
        for letter in tokenizer.normalizer.normalize_str(character).strip():
            letters[letter] += count
    alphabet = sorted(dict(letters.most_common(min(_MOST_LETTERS, vocab_size // 4))))
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        # The trainer would number the inner letters in hash order, and it breaks ties by number.
        special_tokens=[*SPECIALS.values(), *(f"##{letter}" for letter in alphabet)],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    tokenizer.train_from_iterator(chunks(texts(), 1000), trainer)
    numbers = tokenizer.get_vocab(with_added_tokens=False)
    return sorted(numbers, key=numbers.__getitem__)


def read_pieces(file: Path) -> list[str]:
    pieces = list(read_lines(file))
    while pieces and not pieces[-1].strip():
        pieces.pop()
    remedy = "Give a BERT vocab.txt: one piece on each line, in order of id."
    if missing := [token for token in SPECIALS.values() if token not in pieces]:
        raise rcp.InputError(f"{file} has no line {missing[0]}", remedy)
    seen: set[str] = set()
    for number, piece in enumerate(pieces, 1):
        if not piece or piece in seen:
            raise rcp.InputError(f"{file}:{number}: the line is empty or repeated", remedy)
        seen.add(piece)
    return pieces


def write_tokenizer(pieces: Sequence[str], folder: Path, lower_case: bool = True) -> None:
    """The files that `AutoTokenizer` reads."""
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": lower_case, **SPECIALS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    (folder / FILE).write_text(_tokenizer(pieces, lower_case).to_str(), encoding="utf-8")


def _tokenizer(pieces: Sequence[str], lower_case: bool) -> Tokenizer:
    numbers = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(numbers, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower_case)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(
        ("[SEP]", numbers["[SEP]"]), ("[CLS]", numbers["[CLS]"])
    )
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(list(SPECIALS.values()))
    return tokenizer
