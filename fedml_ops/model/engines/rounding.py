"""Chooses a fast engine's precision, and checks that rounding lets no record move another."""

import math
from abc import abstractmethod

import numpy as np
import torch

from fedml_ops.common import process
from fedml_ops.common.errors import InputError
from fedml_ops.model.corpus import MicroBatchSize
from fedml_ops.model.engines.base import Engine
from fedml_ops.model.engines.products import Arithmetic, cpu_has_bf16, cpu_is_x86

_NARROWEST = 256
"""In a narrower model, rounding takes longer than the products save."""
_LEAST_ROWS_A_THREAD = 32
_LAST_BITS = 1e-5
"""What fp32 leaves in a record's gradient. One step of coarse rounding leaves 100 times more."""


class Rounding(Engine):
    """See `FixedLayout`. Where this machine's kernels defeat it, `auto` falls back on fp32, and a
    stated precision on one record at a time."""

    def _choose_arithmetic(self, wanted: str) -> None:
        backbone, trains_lora = self.backbone, bool(self.spec.layers)
        is_x86 = backbone.device.type == "cpu" and cpu_is_x86()
        if wanted in ("mixed", "int8") and not is_x86:
            raise InputError(f"training.precision: {wanted} needs an x86 CPU with AVX2. Use auto.")
        # Without LoRA nothing goes backwards through the model, so `mixed` has nothing to round.
        self.precision = (
            "fp32" if wanted == "auto" or (wanted == "mixed" and not trains_lora) else wanted
        )
        pays = trains_lora and backbone.width >= _NARROWEST and backbone.dtype == torch.float32
        if wanted == "auto" and is_x86 and pays:
            self.precision = "bf16" if cpu_has_bf16() else "int8"
        if self.precision == "fp32":
            self._use(Arithmetic("fp32", None))
            return
        process.keep_freed_memory()
        # Threads that split a row leave some entries to scalar code, which rounds differently.
        threads = torch.get_num_threads()
        least = _LEAST_ROWS_A_THREAD if threads > 1 else 1
        rows = threads * max(least, math.ceil(self._tokens / threads))
        self._use(Arithmetic(self.precision, rows))
        if not self._keeps_records_apart():
            self._one_at_a_time = wanted != "auto"
            self.precision = self.precision if self._one_at_a_time else "fp32"
            self._use(Arithmetic(self.precision, None))

    @abstractmethod
    def _use(self, arithmetic: Arithmetic) -> None:
        """Builds the layers for training."""

    @property
    def _tolerance(self) -> float:
        return 0.5 if self._one_at_a_time else super()._tolerance

    def _keeps_records_apart(self) -> bool:
        corpus, weights = self._invented(), self._random_weights()
        trained = self.network.trained_names(lora=bool(self.spec.layers))
        limit = MicroBatchSize(self._tokens, self._tokens)
        rows = max(corpus.micro_batches(np.arange(len(corpus)), limit), key=len)
        kept = np.arange(len(rows) - 1, -1, -2)
        whole, part = (
            torch.cat([g.flatten(1) for g in gradients], 1)
            for some in (rows, rows[kept])
            for gradients in [self._record_gradients(corpus, some, weights, trained, dropout=False)]
        )
        return bool(((whole[kept] - part).norm(dim=1) <= _LAST_BITS * part.norm(dim=1)).all())
