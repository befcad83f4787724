"""What all engines share: micro-batching, and clipping, which bounds what one unit can change."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedml_ops.common.errors import InputError, cause_of
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, MicroBatchSize, Rows
from fedml_ops.model.networks import AdaptedModel
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import Compute, ModelSpec
from fedml_ops.tables.records import Records, Text

Tensors = dict[str, Tensor]

INVENTED_RECORDS = 9

_GRADIENT_FLOATS_PER_TOKEN = 8192
"""Per-record gradients may take about as much memory as each adapted layer's activations."""
_UNDERFLOW = 1e-15
"""The most that a float32 norm can lack because the squares of its entries underflow."""


class Cache(Protocol):
    """Where a site keeps activations. A `recipe` stands for a model and a layer."""

    def get(self, recipe: bytes, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def put(self, recipe: bytes, values: Mapping[bytes, bytes]) -> None: ...


class Engine(ABC):
    """Holds no records and no trained weights between calls, so that sites can share one."""

    name: str
    precision = "fp32"
    """Of the products in a training step."""
    _one_at_a_time = False
    """Each record is computed alone, so that not even its rounding depends on another."""

    def __init__(
        self, backbone: Backbone, spec: ModelSpec, compute: Compute, network: AdaptedModel
    ) -> None:
        self.backbone, self.spec, self.network = backbone, spec, network
        self._probed: tuple[bytes, Tensor] | None = None
        on_gpu = backbone.device.type == "cuda"
        self._tokens = compute.micro_batch_tokens or (16384 if on_gpu else spec.usual_tokens)
        self.on_progress: Callable[[int], None] = lambda records: None
        """Called with the number of records just done. For a progress bar at the site."""

    def tensors(self, weights: Weights) -> Tensors:
        device, dtype = self.backbone.device, self.backbone.dtype
        return {name: torch.tensor(w, device=device, dtype=dtype) for name, w in weights.items()}

    @abstractmethod
    def corpus(self, records: Records) -> Corpus: ...

    @abstractmethod
    def long_text_notes(self, records: Records) -> list[str]:
        """The counts in them are private."""

    @abstractmethod
    def outputs(self, corpus: Corpus, weights: Tensors) -> Tensor:
        """A row for each record, from which its task reads how the model did."""

    @abstractmethod
    def answer(self, texts: Sequence[Text]) -> Tensor:
        """The logits of `network` as it is loaded, as `transformers` and `peft` compute them."""

    def probe_logits(self, weights: Tensors) -> Tensor:
        """A row for each of `probe_texts`. Simulated sites ask for the same weights in turn."""
        key = hashlib.sha256(b"".join(w.cpu().numpy().tobytes() for w in weights.values())).digest()
        if self._probed is None or self._probed[0] != key:
            self._probed = key, self._probe_logits(weights)
        return self._probed[1]

    @property
    def invented_records(self) -> Records:
        return self._invented().records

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
        floats = self._tokens * _GRADIENT_FLOATS_PER_TOKEN * max(1, len(self.spec.layers))
        limit = self._limit(floats // size)
        total = weights[trained[0]].new_zeros(size)
        for batch in corpus.unit_batches(units, limit):
            if clip is None:
                total += self._plain_sum(corpus, batch, weights, trained, limit)
            else:
                gradients = self._unit_gradients(corpus, batch, weights, trained, limit)
                total += clipped_sum(gradients, clip)
            self.on_progress(int(corpus.unit_sizes[batch].sum()))
        return total

    def check(self, *, lora: bool) -> None:
        """Finds on invented records what would otherwise fail, or leak, on a real one.

        Raises:
            InputError: The model cannot read all that its tokenizer gives; a weight gets no
                gradient; or a record's gradient or score depends on the rest of the batch.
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
            self.probe_logits(self.tensors(self.network.initial_weights(0)))
            self._check_gradients(lora=lora)
            self._check_lengths(lora=lora)
        except InputError:
            raise
        except Exception as error:  # Each architecture and tokenizer fails in its own way.
            raise InputError(
                f"model.name: {name!r} fails on invented text ({cause_of(error)}). Check that the "
                "folder holds a model with its own tokenizer, or lower model.max_length."
            ) from error

    def _check_gradients(self, *, lora: bool) -> None:
        corpus, weights, rows = self._invented(), self._random_weights(), np.arange(3)
        if not (trained := self.network.trained_names(lora=lora)):
            return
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

    def _check_lengths(self, *, lora: bool) -> None:  # noqa: B027
        """For an engine whose model sees how long the longest record of a batch is."""

    def _random_weights(self) -> Tensors:
        random = np.random.default_rng(0)
        shapes = {name: tuple(weight.shape) for name, weight in self.network.weights.items()}
        return self.tensors({k: random.normal(0, 0.02, s).astype("f") for k, s in shapes.items()})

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
            gradients = self._weighted_gradients(corpus, rows[part], weights, trained, shares[part])
            total = total + torch.cat([gradient.flatten() for gradient in gradients])
        return total

    @abstractmethod
    def _probe_logits(self, weights: Tensors) -> Tensor: ...

    @abstractmethod
    def _invented(self) -> Corpus:
        """`INVENTED_RECORDS` of several lengths."""

    @abstractmethod
    def _weighted_gradients(
        self, corpus: Corpus, rows: Rows, weights: Tensors, trained: Sequence[str], shares: Tensor
    ) -> Sequence[Tensor]:
        """For each of `trained`, the gradient of the records' losses, weighted by `shares`."""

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


def clip_factors(norms: Tensor, clip: float | None) -> Tensor:
    """What scales each norm to at most `clip`; 0 for a norm that is not finite."""
    factors = torch.ones_like(norms) if clip is None else (clip / (norms + _UNDERFLOW)).clamp(max=1)
    return factors.masked_fill(~norms.isfinite(), 0)


def clipped_sum(parts: Sequence[Tensor], clip: float | None) -> Tensor:
    """Clips each unit's vector, which is row `u` of all `parts` together, and sums the units."""
    rows = [part.flatten(1) for part in parts]
    norms = torch.stack([row.norm(dim=1) for row in rows]).norm(dim=0)
    if not norms.isfinite().all():
        rows = [row.nan_to_num(0, 0, 0) for row in rows]
    factors = clip_factors(norms, clip)
    return torch.cat([factors @ row for row in rows])
