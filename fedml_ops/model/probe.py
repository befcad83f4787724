"""A model's logits on a few invented texts: what a packaged copy of it must give again."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedml_ops.model import head
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, unlabelled
from fedml_ops.model.networks import Classifier, has_lora
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.tables.records import Text

# Sites sign their logits without the texts, so these must never change.
_PLAIN = "the patient was seen again today after lunch and is calm ."
_AWKWARD = "The PATIENT, Zoë Ångström, Was Seen at 10:45;  SpO₂ 87% — 発熱 ☃ (b.i.d.)\nDIZZY?"
_INVISIBLE = "\u200b"
_MOST_WORDS = 1100


def probe_texts(spec: ModelSpec) -> list[Text]:
    """They depend on case, accents and unknown signs, and span the shortest and longest input."""
    words = _PLAIN.split()
    count = min(spec.max_length + 7, _MOST_WORDS)
    long = " ".join(words[(i + i // 7) % len(words)] for i in range(count))
    texts = (_PLAIN, _AWKWARD, _INVISIBLE, long)
    chats: list[Text] = [(_AWKWARD, _PLAIN, _AWKWARD, _PLAIN)] if spec.head == "causal" else []
    return [(text, _AWKWARD) if spec.pairs else (text,) for text in texts] + chats


class Probe:
    """Runs a classifier in fp32 as `transformers` and `peft` do, whatever engine trains it."""

    def __init__(self, backbone: Backbone, classifier: Classifier) -> None:
        self._classifier, self._device = classifier, backbone.device
        texts = unlabelled(probe_texts(classifier.spec))
        self._corpus = Corpus.of(texts, backbone.tokenizer, classifier.spec)

    @torch.no_grad()
    def logits(self, weights: dict[str, Tensor]) -> Tensor:
        """A row for each of `probe_texts`."""
        if head.WEIGHT in weights and not has_lora(weights):
            by_chunk = head.inputs(self._features, weights[head.CENTRE]) @ weights[head.WEIGHT].T
            return self._corpus.chunk_means(by_chunk)
        self._classifier.eval().load(weights)
        return self._corpus.chunk_means(torch.cat([self._classifier(**c) for c in self._chunks()]))

    @cached_property
    def _features(self) -> Tensor:
        with self._classifier.eval().adapted.disable_adapter():
            return torch.cat([self._classifier.pooled(**chunk) for chunk in self._chunks()])

    def _chunks(self) -> list[dict[str, Tensor]]:
        chunks = self._corpus.chunks
        return [chunks.padded(np.array([row]), self._device) for row in range(len(chunks))]
