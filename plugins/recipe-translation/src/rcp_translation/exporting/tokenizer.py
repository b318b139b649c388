"""The vocabulary as a tokenizer that `AutoTokenizer` loads, and that closes texts with EOS."""

from __future__ import annotations

import shutil
from pathlib import Path

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

import rcp
from rcp_translation import EOS, PAD, SPECIALS, UNK
from rcp_translation.vocabulary import CODES_FILE, Bpe, Codec, Dictionary, Segmented

_TRIAL = "  Two  men read </s> in a café: 3½ Bücher. "


def write(vocabulary: Codec, folder: Path) -> None:
    import transformers

    if isinstance(vocabulary, Dictionary):
        ids = {symbol: number for number, symbol in enumerate(vocabulary.symbols)}
        inner = tokenizers.Tokenizer(models.WordLevel(ids, SPECIALS[UNK]))
        inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        trial: str = Segmented(" ".join([*vocabulary.symbols[len(SPECIALS) :][-9:], "½½"]))
        if vocabulary.codes:
            shutil.copyfile(vocabulary.codes, folder / CODES_FILE)
    else:
        assert isinstance(vocabulary, Bpe)
        inner, trial = tokenizers.Tokenizer.from_file(str(vocabulary.tokenizer.file)), _TRIAL
        inner.normalizer = normalizers.Sequence([normalizers.Strip(), inner.normalizer])
    inner.post_processor = processors.TemplateProcessing(
        single=f"$A {SPECIALS[EOS]}", special_tokens=[(SPECIALS[EOS], EOS)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token=SPECIALS[PAD],
        eos_token=SPECIALS[EOS],
        unk_token=SPECIALS[UNK],
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
    reloaded = transformers.AutoTokenizer.from_pretrained(folder)
    if reloaded([trial])["input_ids"] != vocabulary.encode([trial]):
        raise rcp.RunError(
            "the exported tokenizer cuts text differently from the run's",
            "Nothing was kept. Try another version of transformers.",
        )


def names(folder: Path, rows: int) -> list[str]:
    """A name for each row of the embedding, which may have more than the tokenizer has pieces."""
    inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [inner.id_to_token(number) or f"<unused {number}>" for number in range(rows)]
