"""What all engines share: micro-batching, and clipping by unit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedml_ops.errors import InputError, cause_of
from fedml_ops.model import clipping
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.classifier import Classifier
from fedml_ops.model.corpus import Corpus, MicroBatchSize, Rows, invented_texts, unlabelled
from fedml_ops.model.long_texts import long_text_notes
from fedml_ops.model.losses import LOSSES
from fedml_ops.model.probe import Probe
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import Compute, ModelSpec
from fedml_ops.tables.records import Text

Tensors = dict[str, Tensor]

_GRADIENT_FLOATS_PER_TOKEN = 8192
"""Per-record gradients may take about as much memory as one layer's activations."""


class Cache(Protocol):
    """Where a site keeps activations. A `recipe` stands for a model and a layer."""

    def get(self, recipe: bytes, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def put(self, recipe: bytes, values: Mapping[bytes, bytes]) -> None: ...


class Engine(ABC):
    """Holds no records and no trained weights between calls, so that sites can share one."""

    name: str
    _one_at_a_time = False
    """Each record is computed alone, so that not even its rounding depends on another."""

    def __init__(self, backbone: Backbone, spec: ModelSpec, compute: Compute) -> None:
        self.backbone, self.spec = backbone, spec
        self.classifier, self.loss = Classifier(backbone, spec), LOSSES[spec.task]
        on_gpu = backbone.device.type == "cuda"
        self._tokens = compute.micro_batch_tokens or (16384 if on_gpu else 1024)
        self.on_progress: Callable[[int], None] = lambda records: None
        """Called with the number of records just done. For a progress bar at the site."""

    @cached_property
    def probe(self) -> Probe:
        return Probe(self.backbone, self.classifier)

    def tensors(self, weights: Weights) -> Tensors:
        device, dtype = self.backbone.device, self.backbone.dtype
        return {name: torch.tensor(w, device=device, dtype=dtype) for name, w in weights.items()}

    def long_text_notes(self, texts: Sequence[Text]) -> list[str]:
        tokenizer = getattr(self.backbone.tokenizer, "backend_tokenizer", None)
        return long_text_notes(texts, tokenizer, self.spec, self.backbone.window)

    def frozen_features(self, corpus: Corpus) -> Tensor:
        """The pooled features of each of `corpus.chunks`, without LoRA."""
        return self._map(corpus.chunks, lambda rows: self._frozen_features(corpus.chunks, rows))

    def features(self, corpus: Corpus, weights: Tensors) -> Tensor:
        """The same, with the LoRA of `weights`."""
        chunks = corpus.chunks
        return self._map(chunks, lambda rows: self._features(chunks, rows, weights))

    def logits(self, corpus: Corpus, weights: Tensors) -> Tensor:
        """Each record's logits: the mean over its chunks."""
        chunks = corpus.chunks
        return corpus.chunk_means(
            self._map(chunks, lambda rows: self._logits(chunks, rows, weights))
        )

    def clipped_sum(
        self,
        corpus: Corpus,
        units: Rows,
        weights: Tensors,
        trained: Sequence[str],
        clip: float | None,
    ) -> Tensor:
        """The sum over `units` of their loss gradients, each clipped to the norm `clip`.

        A unit's gradient is the mean over its records, and spans all `trained` weights, end to
        end in that order. One that is not finite counts as zero.
        """
        size = sum(weights[name].numel() for name in trained)
        limit = self._limit(self._tokens * _GRADIENT_FLOATS_PER_TOKEN // size)
        total = weights[trained[0]].new_zeros(size)
        for batch in corpus.unit_batches(units, limit):
            if clip is None:
                total += self._plain_sum(corpus, batch, weights, trained, limit)
            else:
                gradients = self._unit_gradients(corpus, batch, weights, trained, limit)
                total += clipping.clipped_sum(gradients, clip)
            self.on_progress(int(corpus.unit_sizes[batch].sum()))
        return total

    def check(self, *, lora: bool) -> None:
        """Finds on invented records what would otherwise fail, or leak, on a real one.

        Raises:
            InputError: The model cannot read all that its tokenizer gives; or a weight gets no
                gradient, or one that depends on the rest of the batch.
        """
        name, vocabulary = self.backbone.name, self.backbone.tokenizer.get_vocab()
        known = getattr(self.backbone.model.config, "vocab_size", None)
        if known and (beyond := [token for token, id in vocabulary.items() if id >= known]):
            raise InputError(
                f"model.name: the tokenizer of {name!r} has the token {min(beyond)!r}, for which "
                "the model has no embedding. Save the two from the same checkpoint, or call "
                "resize_token_embeddings before saving the model."
            )
        try:
            self.probe.logits(self.tensors(self.classifier.initial_weights(0)))
            self._check_gradients(lora=lora)
        except InputError:
            raise
        except Exception as error:  # Each architecture and tokenizer fails in its own way.
            raise InputError(
                f"model.name: {name!r} fails on invented text ({cause_of(error)}). Check that the "
                "folder holds an encoder with its own tokenizer, or lower model.max_length."
            ) from error

    def _check_gradients(self, *, lora: bool) -> None:
        probe = unlabelled(invented_texts(3, pairs=self.spec.pairs))
        probe = replace(probe, labels=self.loss.any_labels(len(probe), len(self.spec.labels)))
        corpus = Corpus.of(probe, self.backbone.tokenizer, self.spec)
        trained = self.classifier.trained_names(lora=lora)
        random = np.random.default_rng(0)
        shapes = {name: tuple(weight.shape) for name, weight in self.classifier.weights.items()}
        weights = self.tensors(
            {name: random.normal(0, 0.02, shape).astype("f") for name, shape in shapes.items()}
        )
        rows = np.arange(len(corpus))
        together = self._record_gradients(corpus, rows, weights, trained, dropout=False)
        alone = self._record_gradients(corpus, rows[:1], weights, trained, dropout=False)
        for name, batch, single in zip(trained, together, alone, strict=True):
            if len(batch) != len(rows) or not single.any():
                fault = "gets no gradient of its own from each record"
            elif (batch[0] - single[0]).norm() > self._tolerance * single[0].norm():
                fault = "gets a gradient that depends on the other records in the batch"
            else:
                continue
            raise InputError(
                f"{name} {fault}. Change model.modules or model.layers, or leave training.engine "
                "at auto."
            )

    def _limit(self, rows: int) -> MicroBatchSize:
        return MicroBatchSize(self._tokens, 1 if self._one_at_a_time else max(1, rows))

    @property
    def _tolerance(self) -> float:
        """The relative error in a gradient that rounding can explain."""
        return 0.01

    @torch.no_grad()
    def _map(self, corpus: Corpus, compute: Callable[[Rows], Tensor]) -> Tensor:
        result = torch.empty(0)
        limit = self._limit(self._tokens)
        for count, rows in enumerate(corpus.micro_batches(np.arange(len(corpus)), limit)):
            values = compute(rows)
            if count == 0:
                result = values.new_empty(len(corpus), values.shape[1])
            result[rows] = values
            self.on_progress(len(rows))
        return result

    def _unit_gradients(
        self,
        corpus: Corpus,
        units: Rows,
        weights: Tensors,
        trained: Sequence[str],
        limit: MicroBatchSize,
    ) -> list[Tensor]:
        rows = corpus.records.rows_of(units)
        if len(rows) == len(units):
            return self._record_gradients(corpus, rows, weights, trained)
        sizes = torch.from_numpy(corpus.unit_sizes[units]).to(self.backbone.device)
        owners = torch.repeat_interleave(sizes)
        sums = [weights[name].new_zeros(len(units), weights[name].numel()) for name in trained]
        for part in corpus.micro_batches(rows, limit):
            gradients = self._record_gradients(corpus, rows[part], weights, trained)
            for total, gradient in zip(sums, gradients, strict=True):
                total.index_add_(0, owners[part], gradient.flatten(1))
        return [total / sizes[:, None] for total in sums]

    def _plain_sum(
        self,
        corpus: Corpus,
        units: Rows,
        weights: Tensors,
        trained: Sequence[str],
        limit: MicroBatchSize,
    ) -> Tensor:
        """The sum without clipping, which needs no per-record gradients."""
        rows, sizes = corpus.records.rows_of(units), corpus.unit_sizes[units]
        shares = weights[trained[0]].new_tensor(np.repeat(1 / sizes, sizes))
        total = shares.new_zeros(())
        for part in corpus.micro_batches(rows, limit):
            losses, leaves = self._losses(corpus, rows[part], weights, trained)
            gradients = torch.autograd.grad(losses @ shares[part], leaves)
            total = total + torch.cat([gradient.flatten() for gradient in gradients])
        return total

    def _labels(self, corpus: Corpus, rows: Rows) -> Tensor:
        return torch.from_numpy(corpus.records.labels[rows]).to(self.backbone.device)

    @abstractmethod
    def _frozen_features(self, corpus: Corpus, rows: Rows) -> Tensor: ...

    @abstractmethod
    def _features(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor: ...

    @abstractmethod
    def _logits(self, corpus: Corpus, rows: Rows, weights: Tensors) -> Tensor: ...

    @abstractmethod
    def _losses(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str]
    ) -> tuple[Tensor, list[Tensor]]:
        """Each record's loss, and the tensors that stand for `trained` in its graph."""

    @abstractmethod
    def _record_gradients(
        self,
        corpus: Corpus,
        rows: Rows,
        weights: Tensors,
        trained: Sequence[str],
        *,
        dropout: bool = True,
    ) -> list[Tensor]:
        """For each of `trained`, its gradient for each of `rows`."""
