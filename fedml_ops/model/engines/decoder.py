"""What the engines for causal models share. A record's loss is the mean over its target."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedml_ops.model import preconditioning
from fedml_ops.model.adapted import lora_name
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, Rows, invented_texts, unlabelled
from fedml_ops.model.engines.base import INVENTED_RECORDS, Engine, Tensors
from fedml_ops.model.language_model import LanguageModel
from fedml_ops.model.long_texts import long_record_notes
from fedml_ops.model.probe import probe_texts
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import Compute, ModelSpec
from fedml_ops.tables.records import Records, Text


class DecoderEngine(Engine):
    network: LanguageModel

    def __init__(self, backbone: Backbone, spec: ModelSpec, compute: Compute) -> None:
        super().__init__(backbone, spec, compute, LanguageModel(backbone, spec))

    def corpus(self, records: Records) -> Corpus:
        return Corpus.with_targets(records, self.network.prompter)

    def long_text_notes(self, records: Records) -> list[str]:
        return long_record_notes(records, self.network.prompter)

    def outputs(self, corpus: Corpus, weights: Tensors) -> Tensor:
        """Each record's loss and token accuracy, given all that comes before each token."""

        def means(rows: Rows) -> Tensor:
            return self._record_means(self._token_scores(corpus, rows, weights), corpus, rows)

        return self._map(corpus, means)

    def answer(self, texts: Sequence[Text]) -> Tensor:
        return self.network.first_logits(texts)

    def write(self, texts: Sequence[Text], weights: Tensors, most_tokens: int) -> list[str]:
        """See `LanguageModel.write`."""
        self.network.eval().load(weights)
        return self.network.write(texts, most_tokens)

    def starting_weights(self, seed: int) -> Weights:
        """See `preconditioning`."""
        corpus, targets = self.corpus(preconditioning.invented_exchanges()), self.spec.targets
        weights = self.tensors(self.network.initial_weights(seed))
        weights |= preconditioning.whitened(self.backbone, corpus, targets, weights)
        names, rows = [lora_name(target, "B") for target in targets], np.arange(len(corpus))
        parts = [
            self._record_gradients(corpus, part, weights, names, dropout=False)
            for part in corpus.micro_batches(rows, self._limit(len(rows)))
        ]
        factors = preconditioning.balance([torch.cat(each) for each in zip(*parts, strict=True)])
        for target, factor in zip(targets, factors, strict=True):
            weights[lora_name(target, "A")] *= factor
        return {name: weight.float().cpu().numpy() for name, weight in weights.items()}

    def _probe_logits(self, weights: Tensors) -> Tensor:
        self.network.eval().load(weights)
        return self.answer(probe_texts(self.spec))

    def _invented(self) -> Corpus:
        texts = invented_texts(INVENTED_RECORDS, pairs=False)
        targets = np.array([text[-20 - 3 * i :] for i, (text,) in enumerate(texts)], object)
        return self.corpus(replace(unlabelled(texts), labels=targets))

    def _target_counts(self, corpus: Corpus, rows: Rows) -> Tensor:
        return torch.from_numpy(corpus.target_lengths[rows]).to(self.backbone.device)

    def _record_means(self, by_token: Tensor, corpus: Corpus, rows: Rows) -> Tensor:
        parts = by_token.split(corpus.target_lengths[rows].tolist())
        return torch.stack([part.mean(0) for part in parts])

    @abstractmethod
    def _token_scores(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor:
        """See `writing.token_scores`."""
