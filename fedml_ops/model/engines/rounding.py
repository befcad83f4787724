"""Chooses a fast engine's precision, and checks that rounding lets no record move another."""

import math
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from fedml_ops.common import process
from fedml_ops.common.errors import InputError
from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.engines.base import Engine, record_norms
from fedml_ops.model.engines.products import Arithmetic, cpu_has_bf16, cpu_is_x86, int8_is_quicker
from fedml_ops.protocol.recipe import Precision
from fedml_ops.serving.weights import is_bf16_native

_RECORDS = 10
_NARROWEST = 256
"""In a narrower model, rounding takes longer than the products save."""
_LEAST_ROWS_A_THREAD = 32
_LAST_BITS = 1e-5
"""What fp32 leaves in a record's gradient. One step of coarse rounding leaves 100 times more."""


class UnsupportedModelError(InputError):
    """The fast engine differs from the library on invented records."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(
            f"training.engine: the fast engine cannot run {name!r} ({fault}). Use auto."
        )


class Rounding(Engine):
    """See `Layout`. Where this machine's kernels defeat it, it gives up speed step by step.

    At the last, `auto` on a CPU falls back on fp32, and all else on one record at a time.
    """

    def _choose_arithmetic(self, wanted: Precision) -> None:
        self.precision = self._precision_for(wanted)
        if self.precision == "fp32" or self.one_at_a_time:
            self._use(Arithmetic(self.precision, None))
            return
        process.keep_freed_memory()
        # Threads that split a row leave some entries to scalar code, which rounds differently.
        is_cpu = self.backbone.device.type == "cpu"
        threads = torch.get_num_threads() if is_cpu else 1
        least = _LEAST_ROWS_A_THREAD if threads > 1 else 1
        rows = threads * max(least, math.ceil(self.tokens / threads))
        halves = rows % (2 * threads) == 0 and rows >= 2 * threads * least
        for alone in (False, True):
            fixed = Arithmetic(self.precision, rows, alone=alone)
            self._use(fixed._replace(halves=halves and self._halves_change_no_bit(fixed)))
            if self.largest_shift() <= _LAST_BITS:
                return
        self.one_at_a_time = wanted != "auto" or not is_cpu
        self.precision = self.precision if self.one_at_a_time else "fp32"
        self._use(Arithmetic(self.precision, None))

    def _precision_for(self, wanted: Precision) -> Precision:
        backbone, trains_lora = self.backbone, bool(self.spec.layers)
        is_x86 = backbone.home == "memory" and cpu_is_x86()
        if wanted in ("mixed", "int8") and not is_x86:
            raise InputError(
                f"training.precision: {wanted} needs an x86 CPU with AVX2, and memory for the "
                "whole model. Use auto."
            )
        if wanted != "auto":
            # Without LoRA nothing goes backwards through the model, so `mixed` rounds nothing.
            return "fp32" if wanted == "mixed" and not trains_lora else wanted
        if not trains_lora or backbone.dtype != torch.float32:
            return "fp32"
        if is_x86 and backbone.width >= _NARROWEST:
            return "bf16" if cpu_has_bf16() else "int8" if int8_is_quicker() else "fp32"
        return "bf16" if is_bf16_native(backbone.device) else "fp32"

    @abstractmethod
    def _use(self, arithmetic: Arithmetic) -> None:
        """Builds the layers for training."""

    def _halves_change_no_bit(self, fixed: Arithmetic) -> bool:
        """Kernels may sum in another order for fewer rows. A wide model is sure to show that."""
        if self.precision != "bf16" or self.backbone.width < _NARROWEST:
            return False  # int8 products skip the filler anyway.
        corpus = self._invented_rows([min(self.tokens // 8, self.spec.max_length)] * 2)
        found = []
        for halves in (False, True):
            self._use(fixed._replace(halves=halves))
            found.append(self._trial_gradients(corpus, np.arange(2)))
        return all(map(torch.equal, *found))

    def _trial_gradients(self, corpus: Corpus, rows: Rows) -> list[Tensor]:
        weights = self._random_weights()
        return self._record_gradients(corpus, rows, weights, self._trained, dropout=False)

    @property
    def _trained(self) -> list[str]:
        return self.network.trained_names(lora=bool(self.spec.layers))

    def largest_shift(self) -> float:
        """How far a record's gradient moves, relative to its norm, when its neighbours change.

        A full micro-batch of several lengths is set beside some of its records, backwards.
        """
        limit = self._gradient_limit(sum(self.network.weights[n].numel() for n in self._trained))
        usual = min(max(self.tokens // _RECORDS, 8), self.spec.max_length // 2)
        lengths = [usual + usual * step // 4 for step in (-2, -2, -2, 0, 0, 0, 0, 1, 3)]
        corpus = self._invented_rows(lengths * math.ceil(self.tokens / sum(lengths)))
        rows = max(
            corpus.micro_batches(np.arange(len(corpus)), limit),
            key=lambda r: corpus.lengths[r].sum(),
        )
        kept = np.arange(len(rows) - 1, -1, -3)
        whole, part = (self._trial_gradients(corpus, some) for some in (rows, rows[kept]))
        shifts = record_norms([all_[kept] - some for all_, some in zip(whole, part, strict=True)])
        return float((shifts / record_norms(part)).max())
