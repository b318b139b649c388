"""`valid_examples` limits validation alone, and the scorer says so."""

import pytest

from rcp_text._bleu import Bleu
from rcp_text._rouge import Rouge


class Texts:
    def texts(self, split):
        return iter([("a b c d", "a b c d"), ("e f g h", "e f")])


@pytest.mark.parametrize("kind", [Bleu, Rouge])
def test_validation_can_do_without_decoding(kind):
    assert not kind(valid_examples=0).evaluate(Texts(), "valid", pytest.fail).metrics
    assert kind(valid_examples=0).evaluate(Texts(), "test", list).metrics


@pytest.mark.parametrize("kind", [Bleu, Rouge])
@pytest.mark.parametrize(
    ("split", "limit", "named"), [("valid", 1, True), ("valid", 3, False), ("test", 2, False)]
)
def test_the_scorer_names_a_limit_that_took_effect(kind, split, limit, named):
    scores = kind(valid_examples=limit).evaluate(Texts(), split, list)
    assert {f"valid_examples:{limit}" in how for how in scores.scorer.values()} == {named}
