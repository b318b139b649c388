"""Translating, by the shared search over this model's cached decoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rcp_text.generating import searched
from rcp_text.sequences import Ints, Sequences
from rcp_torch.decoders import Search
from rcp_torch.device import to_device
from rcp_torch.packing import Packing
from rcp_torch.search import Decoder, Symbols
from rcp_translation import EOS, PAD
from rcp_translation.data import ParallelData
from rcp_translation.model import EncoderDecoder

SYMBOLS = Symbols(EOS, EOS, [PAD])


def translate(
    ensemble: Sequence[EncoderDecoder],
    data: ParallelData,
    prompts: Sequence[str],
    settings: Search,
    seeds: Sequence[int],
    nbest: int,
) -> list[str]:
    sentences = Sequences.of(data.vocabulary.encode(prompts))
    if data.context.run_format > 1:
        data.require_fit(sentences.lengths(), "a line")

    def start(model: EncoderDecoder, ids: Ints, lengths: Ints) -> Decoder:
        source: tuple[Tensor, Packing] = torch.from_numpy(ids), Packing.of(lengths)
        return model.start_decoding(*to_device(source, next(model.parameters()).device))

    if (most := ensemble[0].max_positions) and (settings.max_tokens or 1024) >= most:
        settings = replace(settings, max_tokens=most - 1)
    decode, log = data.vocabulary.decode, data.context.log
    outputs = searched(ensemble, start, SYMBOLS, settings, decode, log, ensemble[0].ops)
    return outputs(prompts, sentences, seeds, nbest)
