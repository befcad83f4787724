"""From logits to what a model answers."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


class Answers(Protocol):
    def decide(self, logits: Floats) -> NDArray[Any]:
        """In the form in which records hold their labels."""

    def name(self, decision: Any, labels: Sequence[str]) -> str: ...


class LabelAnswers(Answers, Protocol):
    def probabilities(self, logits: Floats) -> Floats: ...


class OneLabel:
    def probabilities(self, logits: Floats) -> Floats:
        odds = np.exp(logits - logits.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)

    def decide(self, logits: Floats) -> NDArray[Any]:
        return logits.argmax(1)

    def name(self, decision: Any, labels: Sequence[str]) -> str:
        return labels[decision]


class SeveralLabels:
    """Each label's threshold is part of its bias, so all are at a probability of a half."""

    def probabilities(self, logits: Floats) -> Floats:
        return (1 + np.tanh(logits / 2)) / 2

    def decide(self, logits: Floats) -> NDArray[Any]:
        return logits > 0

    def name(self, decision: Any, labels: Sequence[str]) -> str:
        separator = "|" if any(";" in label for label in labels) else ";"
        return separator.join(labels[position] for position in np.flatnonzero(decision).tolist())


class Texts:
    """In scoring, a generative model decides nothing: its loss and accuracy are all there is."""

    def decide(self, logits: Floats) -> NDArray[Any]:
        return logits

    def name(self, decision: Any, labels: Sequence[str]) -> str:
        return str(decision)


LABEL_ANSWERS: dict[str, LabelAnswers] = {
    "single_label_classification": OneLabel(),
    "multi_label_classification": SeveralLabels(),
}
ANSWERS: dict[str, Answers] = {**LABEL_ANSWERS, "text_generation": Texts()}
"""By problem type, as `transformers` calls it."""
