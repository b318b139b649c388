"""Byte-level BPE through `tokenizers`: learnt once, cached, and kept with the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rcp
from rcp_text.cache import cached, content_digest

if TYPE_CHECKING:
    import tokenizers

__all__ = ["BYTES", "FILE", "Tokenizer", "learnt_bpe"]

FILE = "tokenizer.json"
BYTES = 256


class Tokenizer:
    """A `tokenizer.json`, for which a special token's name inside a text is only text."""

    def __init__(self, file: Path) -> None:
        import tokenizers

        try:
            self._inner: tokenizers.Tokenizer = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # The library raises nothing narrower.
            raise rcp.InputError(
                f"{file} is not a tokenizer: {error}", "Restore the file."
            ) from None
        self._inner.encode_special_tokens = True
        self._inner.no_padding()
        self._inner.no_truncation()
        self.file, self.fingerprint = file, content_digest(file)
        self.size: int = self._inner.get_vocab_size()

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without special tokens, found on all cores."""
        return [
            found.ids for found in self._inner.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Special tokens, and ids past the vocabulary, are left out."""
        return self._inner.decode_batch(rows, skip_special_tokens=True)


def learnt_bpe(
    texts: Callable[[], Iterable[str]],
    key: Any,
    vocab_size: int,
    specials: Sequence[str],
    context: rcp.Context,
) -> Tokenizer:
    """The run's tokenizer. If it has none yet, learn one from `texts`, whose fingerprint is `key`.

    `specials` take the first ids. Any text can be encoded; it decodes to its NFC form with a
    space in front. A small corpus may yield fewer than `vocab_size` pieces.
    """
    kept = context.assets / FILE

    def learn(folder: Path) -> None:
        context.log(f"Learning {vocab_size:,} BPE pieces ...")
        (folder / FILE).write_text(_train(texts(), vocab_size, specials).to_str(), encoding="utf-8")

    if not kept.exists():
        folder = cached("bpe-1", [key, vocab_size, list(specials)], learn, context.log)
        rcp.write_whole(kept, (folder / FILE).read_bytes())
    return Tokenizer(kept)


def _train(texts: Iterable[str], vocab_size: int, specials: Sequence[str]) -> tokenizers.Tokenizer:
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

    from rcp_text.batching import chunks  # NumPy would slow `rcp plugins list`.

    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=list(specials),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(chunks(texts, 1000), trainer)
    return tokenizer
