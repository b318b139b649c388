"""The models that judge rewritten texts. Each gives every text a value from 0 to 1."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import rcp
from rcp_guided_diffusion.guides import class_names, class_of, mean_pooled
from rcp_guided_diffusion.loading import CLASSIFIER, load_frozen
from rcp_text.batching import chunks
from rcp_text.pretrained import load_config

_ROWS, _LANGUAGE_MODEL_ROWS = 32, 8


class Verdicts(NamedTuple):
    values: list[float]
    judge: str


class Judge:
    def __init__(self, name: str, loader: str, device: torch.device) -> None:
        self.model, self._tokenizer = load_frozen(name, loader, device)
        positions = getattr(self.model.config, "max_position_embeddings", 514)
        self._limit = min(self._tokenizer.model_max_length, positions - 2)

    def probabilities(self, *columns: Sequence[str]) -> Tensor:
        """`[texts, classes]`, for texts or for pairs of them."""
        return self._map(lambda inputs: self.model(**inputs).logits.softmax(-1), *columns)

    def vectors(self, texts: Sequence[str]) -> Tensor:
        def pooled(inputs: Any) -> Tensor:
            return mean_pooled(self.model(**inputs).last_hidden_state, inputs["attention_mask"])

        return self._map(pooled, texts)

    def token_probabilities(self, texts: Sequence[str]) -> list[float]:
        """The geometric mean of each text's."""
        start = self._tokenizer.bos_token_id
        start = self._tokenizer.eos_token_id if start is None else start
        encoded = self._tokenizer(list(map(str, texts)), add_special_tokens=False).input_ids
        values: list[float] = []
        for rows in chunks(encoded, _LANGUAGE_MODEL_ROWS):
            # Padding on the right needs no mask in a causal model.
            ids = [torch.tensor([start, *row][: self._limit]) for row in rows]
            padded = pad_sequence(ids, batch_first=True).to(self.model.device)
            for row, logits in zip(ids, self.model(padded).logits, strict=True):
                loss = F.cross_entropy(logits[: len(row) - 1], row[1:].to(logits.device))
                values.append(float((-loss).exp()) if len(row) > 1 else 0.0)
        return values

    def _map(self, apply: Callable[[Any], Tensor], *columns: Sequence[str]) -> Tensor:
        order = sorted(range(len(columns[0])), key=lambda n: sum(len(c[n]) for c in columns))
        parts = []
        for rows in chunks(order, _ROWS):
            inputs = self._tokenizer(
                *([str(column[row]) for row in rows] for column in columns),
                padding=True,
                truncation=True,
                max_length=self._limit,
                return_tensors="pt",
            )
            parts.append(apply(inputs.to(self.model.device)).float().cpu())
        return torch.cat(parts)[torch.tensor(order).argsort()]


def accuracy(
    name: str,
    device: torch.device,
    outputs: Sequence[str],
    targets: Sequence[str],
    labels: Sequence[str],
) -> Verdicts:
    judge = Judge(name, CLASSIFIER, device)
    names = class_names(judge.model.config, labels, "evaluate")
    wanted = torch.tensor([class_of(target, names, "evaluate") for target in targets])
    return Verdicts((judge.probabilities(outputs).argmax(-1) == wanted).float().tolist(), name)


def confusion(
    name: str,
    device: torch.device,
    outputs: Sequence[str],
    moves: Sequence[tuple[str, str]],
    examples: Mapping[str, Sequence[str]],
) -> Verdicts:
    """Whether an output is nearer its target's mean vector than its source's, as in `moves`."""
    styles = {style for move in moves for style in move}
    if missing := sorted(styles - set(examples)):
        raise rcp.SettingError(
            "examples",
            f"has no text of the style '{missing[0]}'",
            "It needs each target's and each source's, and the data must name its texts' styles.",
        )
    judge = Judge(name, "AutoModel", device)
    means = {style: judge.vectors(examples[style]).mean(0) for style in styles}
    vectors = judge.vectors(outputs)
    source, target = (
        F.cosine_similarity(vectors, torch.stack([means[style] for style in side]))
        for side in zip(*moves, strict=True)
    )
    return Verdicts((target > source).float().tolist(), name)


def similarity(
    name: str, device: torch.device, outputs: Sequence[str], originals: Sequence[str]
) -> Verdicts:
    if name == "chrf":
        from sacrebleu.metrics.chrf import CHRF

        chrf = CHRF()
        pairs = zip(outputs, originals, strict=True)
        return Verdicts([chrf.sentence_score(o, [text]).score / 100 for o, text in pairs], "chrF")
    if not _is_classifier(name):
        judge = Judge(name, "AutoModel", device)
        cosines = F.cosine_similarity(judge.vectors(outputs), judge.vectors(originals))
        return Verdicts(cosines.clamp(0, 1).tolist(), f"cosine under {name}")
    judge = Judge(name, CLASSIFIER, device)
    labels = [label.lower() for label in class_names(judge.model.config, (), "evaluate")]
    if "entailment" not in labels:
        raise rcp.SettingError(
            "similarity", f"{name} has no class 'entailment'", "Give an NLI model or an encoder."
        )
    both = judge.probabilities(outputs, originals) * judge.probabilities(originals, outputs)
    values = both[:, labels.index("entailment")].sqrt().tolist()
    return Verdicts(values, f"mutual entailment under {name}")


def fluency(name: str, device: torch.device, outputs: Sequence[str]) -> Verdicts:
    if not _is_classifier(name):
        judge = Judge(name, "AutoModelForCausalLM", device)
        return Verdicts(judge.token_probabilities(outputs), f"1 / perplexity under {name}")
    probabilities = Judge(name, CLASSIFIER, device).probabilities(outputs)
    if probabilities.shape[1] != 2:
        raise rcp.SettingError(
            "fluency", f"{name} does not have two classes", "Give one that was trained on CoLA."
        )
    return Verdicts(probabilities[:, 1].tolist(), f"class 1 of {name}")


def _is_classifier(name: str) -> bool:
    kinds = load_config(name).architectures
    return any(kind.endswith("ForSequenceClassification") for kind in kinds or ())
