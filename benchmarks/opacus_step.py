"""One DP-SGD step with Opacus and PEFT, written as a careful user would write it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor
from torch.nn import functional

from fedml_ops.model.backbone import Backbone
from fedml_ops.model.corpus import Corpus, Rows
from fedml_ops.model.engines import Engine
from fedml_ops.model.networks import Classifier, LanguageModel

MODES = ("hooks", "ghost")
PLAIN = "plain"
"""The mode without Opacus, and without privacy."""


class _TargetLoss(torch.nn.Module):
    """Each record's mean over its target. Opacus sets `reduction` to get them one by one."""

    reduction = "mean"

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        means = losses.view_as(labels).sum(1) / (labels >= 0).sum(1)
        return means.mean() if self.reduction == "mean" else means


def opacus_step(
    engine: Engine,
    corpus: Corpus,
    mode: str,
    physical_batches: Sequence[Rows],
    clip: float,
    plain: Backbone | None = None,
) -> Callable[[], None]:
    """A step on the engine's model. Each physical batch is padded to its own longest record.

    The batches are built beforehand and the backbone's dropout is off; both favour Opacus. With
    `plain`, the same model in bf16, it computes in bf16.
    """
    warnings.filterwarnings("ignore", "Full backward hook is firing")
    is_causal, device = engine.spec.head == "causal", engine.backbone.device
    model = (LanguageModel if is_causal else Classifier)(plain or engine.backbone, engine.spec)
    model.load(engine.tensors(model.initial_weights(0)))
    trained = [model.weights[name] for name in model.trained_names(lora=True)]
    model.requires_grad_(False)
    for weight in trained:
        weight.requires_grad_()
    for module in model.modules():
        module.training = not isinstance(module, torch.nn.Dropout)

    hooked: Any
    optimizer: Any
    settings = {"noise_multiplier": 1.0, "max_grad_norm": clip, "expected_batch_size": len(corpus)}
    adam, loss = (
        torch.optim.AdamW(trained),
        _TargetLoss() if is_causal else torch.nn.CrossEntropyLoss(),
    )
    if mode == PLAIN:
        hooked, optimizer = model, adam
    elif mode == "hooks":
        hooked, optimizer = GradSampleModule(model, strict=False), DPOptimizer(adam, **settings)
    else:
        hooked = GradSampleModuleFastGradientClipping(model, max_grad_norm=clip, strict=False)
        optimizer = DPOptimizerFastGradientClipping(adam, **settings)
        loss = DPLossFastGradientClipping(hooked, optimizer, loss)

    def batch(rows: Rows) -> tuple[dict[str, Tensor], Tensor]:
        inputs = corpus.padded(rows, device)
        if not is_causal:
            return inputs, torch.from_numpy(corpus.records.labels[rows])
        return inputs, inputs["input_ids"].where(corpus.target_mask(rows, device), -100).roll(-1, 1)

    batches = list(map(batch, physical_batches))

    def step() -> None:
        for count, (inputs, labels) in enumerate(batches, 1):
            with torch.autocast(device.type, torch.bfloat16, enabled=plain is not None):
                value = loss(hooked(**inputs), labels)
            value.backward()
            if mode != PLAIN:
                optimizer.signal_skip_step(count < len(batches))
            if mode != PLAIN or count == len(batches):
                optimizer.step()
                optimizer.zero_grad()

    return step
