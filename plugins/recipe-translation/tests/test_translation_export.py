"""Exports translate as rcp does, and the decoder's caches change nothing."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rcp
from rcp_text.sequences import Sequences
from rcp_text.tokenizer import Tokenizer
from rcp_text.vocabulary import learn
from rcp_torch.ops import Ops
from rcp_torch.packing import Packing
from rcp_translation import EOS, exporting
from rcp_translation.batch import Batch
from rcp_translation.components import BeamSearch, Transformer
from rcp_translation.data import ParallelData
from rcp_translation.decoding import CachedDecoder
from rcp_translation.model import EncoderDecoder
from rcp_translation.sampler import translate
from rcp_translation.vocabulary import Bpe, Dictionary

LINES = ["the cat sees a dog", "a dog", "the dog sees the cat and a bird"]
GREEDY = BeamSearch(beam_size=1, max_tokens=6)


def translated(model, vocabulary):
    context, fits = rcp.Context(1, Path(), print), lambda *_: None
    data = SimpleNamespace(vocabulary=vocabulary, context=context, require_fit=fits)
    return translate([model], data, LINES, GREEDY, [0] * 3, 1)


def random_model(vocab_size):
    torch.manual_seed(0)
    model = EncoderDecoder(Transformer(16, 24, 2, 1, 2), vocab_size, Ops()).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter += torch.randn_like(parameter) * 0.3
    return model


@pytest.fixture(params=["bpe", "dictionary"])
def trained(request, tmp_path):
    """A model and its vocabulary. The BPE leaves some of the embedding's rows without a piece."""
    if request.param == "bpe":
        learn(lambda: LINES, LINES, 300, ParallelData.specials, rcp.Context(1, tmp_path, print))
        return random_model(300), Bpe(Tokenizer.kept(tmp_path))
    words = sorted(set(" ".join(LINES).split()))
    (tmp_path / "dict.txt").write_text("".join(f"{word} 1\n" for word in words))
    vocabulary = Dictionary(tmp_path / "dict.txt", None, ("en", "de"))
    return random_model(len(vocabulary.symbols)), vocabulary


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_the_ratio_to_the_source_shortens_a_translation_but_never_lengthens_it():
    search = BeamSearch(min_tokens=5, max_tokens=20, max_token_ratio=2, extra_tokens=1)
    assert [search.longest(source) for source in (1, 4, 50)] == [5, 9, 20]


def test_transformers_translates_as_rcp_does(trained, folder):
    import transformers

    assert "M2M100" in exporting.export(*trained, None, folder, GREEDY)
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(LINES, padding=True, return_tensors="pt")
    found = stock.generate(**inputs)[:, 1:].tolist()
    texts = trained[1].decode([ids[: ids.index(EOS)] for ids in found])
    assert texts == translated(*trained)


def test_ctranslate2_translates_as_rcp_does(trained, folder):
    ctranslate2 = pytest.importorskip("ctranslate2")
    model, vocabulary = trained
    exporting.export(model, vocabulary, "ctranslate2", folder, GREEDY)
    names = json.loads((folder / "shared_vocabulary.json").read_bytes())
    found = ctranslate2.Translator(str(folder)).translate_batch(
        [[names[number] for number in ids] for ids in vocabulary.encode(LINES)],
        beam_size=1,
        max_decoding_length=6,
        suppress_sequences=[["<pad>"]],
    )
    texts = vocabulary.decode([list(map(names.index, one.hypotheses[0])) for one in found])
    assert texts == translated(model, vocabulary)


def test_a_wrong_export_is_not_reported_as_done(trained, folder, monkeypatch):
    swapped = ["encoder_attn.v_proj", "encoder_attn.k_proj"]
    monkeypatch.setitem(exporting.transformers_layout._PARTS, "cross.key_value", swapped)
    with pytest.raises(rcp.RunError, match="differ from the run's"):
        exporting.export(*trained, "transformers", folder, GREEDY)


def test_the_command_exports_a_run_and_names_the_formats(cli):
    tiny = Path(__file__).with_name("tiny.toml")
    cli("run", tiny, "--profile=demo", "--out=run", "--stop-after=1", set={"kernels.use": "plain"})
    assert "reloaded" in cli("export", "run", "--out=stock").err
    assert "ctranslate2" in cli("export", "run", "--out=other", "--format=onnx", status=2).err


def test_cached_decoding_equals_decoding_afresh():
    model = random_model(40)
    sentences = [[5, 6, 7, EOS], [8, EOS], [9, 10, 11, 12, 13, EOS]]
    ids, lengths = Sequences.of(sentences).take(range(3))
    decoder = CachedDecoder(model, torch.from_numpy(ids), Packing.of(lengths))
    hypotheses = [(sentence, []) for sentence in sentences]
    for parents, kept in [
        ([0, 0, 1, 1, 2, 2], None),
        ([1, 0, 3, 3, 5, 4], None),
        ([1, 1, 5, 4], [0, 2]),
        ([3, 2], [1]),
        ([0, 0], None),
    ]:
        got = decoder.advance(torch.tensor([[EOS, *text][-1] for _, text in hypotheses]))
        got = got.log_softmax(-1)
        sides = [source for source, _ in hypotheses], [[*text, EOS] for _, text in hypotheses]
        batch = Batch.of(*map(Sequences.of, sides), range(len(hypotheses)))
        logits = model(batch)[batch.targets.offsets[1:] - 1] @ model.embedding.weight.T
        torch.testing.assert_close(got, logits.log_softmax(-1), rtol=1e-4, atol=1e-4)
        decoder.keep(torch.tensor(parents), kept and torch.tensor(kept))
        hypotheses = [
            (hypotheses[parent][0], [*hypotheses[parent][1], 20 + number])
            for number, parent in enumerate(parents)
        ]
