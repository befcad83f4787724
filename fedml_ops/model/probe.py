"""A model's logits on a few invented texts: what a packaged copy of it must give again."""

import hashlib
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedml_ops.model import head
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.classifier import Classifier, has_lora
from fedml_ops.model.corpus import Corpus, unlabelled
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
    return [(text, _AWKWARD) if spec.pairs else (text,) for text in texts]


class Probe:
    """Runs the model in fp32 as `transformers` and `peft` do, whatever engine trains it."""

    def __init__(self, backbone: Backbone, classifier: Classifier) -> None:
        self._classifier, self._device = classifier, backbone.device
        texts = unlabelled(probe_texts(classifier.spec))
        self._corpus = Corpus.of(texts, backbone.tokenizer, classifier.spec)
        self._last: tuple[bytes, Tensor] | None = None

    @torch.no_grad()
    def logits(self, weights: dict[str, Tensor]) -> Tensor:
        """A row for each of `probe_texts`."""
        if head.WEIGHT in weights and not has_lora(weights):
            by_chunk = head.inputs(self._features, weights[head.CENTRE]) @ weights[head.WEIGHT].T
            return self._corpus.chunk_means(by_chunk)
        # Simulated sites ask for the same weights in turn.
        key = hashlib.sha256(b"".join(w.cpu().numpy().tobytes() for w in weights.values())).digest()
        if self._last is None or self._last[0] != key:
            self._classifier.eval().load(weights)
            by_chunk = torch.cat([self._classifier(**chunk) for chunk in self._chunks()])
            self._last = key, self._corpus.chunk_means(by_chunk)
        return self._last[1]

    @cached_property
    def _features(self) -> Tensor:
        with self._classifier.eval().adapted.disable_adapter():
            return torch.cat([self._classifier.pooled(**chunk) for chunk in self._chunks()])

    def _chunks(self) -> list[dict[str, Tensor]]:
        chunks = self._corpus.chunks
        return [chunks.padded(np.array([row]), self._device) for row in range(len(chunks))]
