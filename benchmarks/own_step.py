"""Records from the public data sets, and one of our own training steps on them."""

import csv
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedml_ops.config.pipeline import ModelConfig, load_pipeline
from fedml_ops.model.backbone import Backbone, load_backbone
from fedml_ops.model.engines import make_engine
from fedml_ops.model.spec import resolve_model
from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.protocol.recipe import Compute, ModelSpec, Phase
from fedml_ops.protocol.release import Release
from fedml_ops.site.cache import ActivationCache
from fedml_ops.site.training import LocalTrainer
from fedml_ops.tables.records import Records
from fedml_ops.tasks import task_named, task_of
from fedml_ops.tasks.generate import LANGUAGE_MODEL
from fedml_ops.tasks.learner import Learner

DISTILBERT = "distilbert/distilbert-base-uncased"
LANGUAGE_MODELS = ("distilbert/distilgpt2", LANGUAGE_MODEL)
CLIP = 0.3


def sample(file: Path, count: int) -> Records:
    """`count` random rows of a CSV file with the columns `sentence` and `label`, or E2E's."""
    with file.open(newline="", encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    rows = random.Random(0).sample(rows, count)
    texts = [row.get("sentence") or row["mr"] for row in rows]
    if "ref" in rows[0]:
        labels = np.array([row["ref"] for row in rows], object)
    else:
        labels = np.unique([row["label"] for row in rows], return_inverse=True)[1]
    return Records([(text,) for text in texts], labels, np.arange(count + 1), texts)


def causal_spec(backbone: Backbone, max_length: int = 512) -> ModelSpec:
    """The adapter that `task: generate` makes by default."""
    keys = {"task": "generate", "data": {"synthetic": "vitals"}, "privacy": "off"}
    pipeline = load_pipeline(keys | {"model": {"max_length": max_length}})
    config = task_of(pipeline).model_config(pipeline)
    return resolve_model(config, backbone, labels=(), pairs=False, task="generate", head="causal")


def learner_for(
    records: Records,
    model: str,
    layers: Any,
    compute: Compute | None = None,
    cache: ActivationCache | None = None,
) -> Learner:
    """LoRA of rank 4 on query and value, with A, B and the head all trained; or `causal_spec`."""
    is_causal = records.labels.dtype == object
    backbone = load_backbone(model, head="causal" if is_causal else "centred")
    if is_causal:
        spec = causal_spec(backbone)
    else:
        labels = tuple(map(str, range(records.labels.max() + 1)))
        config = ModelConfig(layers=layers, train_a=True)
        spec = resolve_model(
            config.model_copy(update={"rank": 4}),
            backbone,
            labels=labels,
            pairs=False,
            task="classify",
            head=config.head,
        )
    return Learner(
        make_engine(backbone, spec, compute or Compute(), task_named(spec.task).loss, cache),
        records,
    )


def own_step(learner: Learner, *, private: bool = True) -> Callable[[], object]:
    """A step on all of the learner's records as a site takes it, noise and optimiser included."""
    phase = Phase(
        lora=True,
        rounds=1,
        batch_size=None,
        local_steps=1,
        local_epochs=None,
        clip=CLIP,
        share=1,
        optimizer="adamw",
        learning_rate=1e-3,
        lora_learning_rate=1e-3,
        server_momentum=0,
    )
    release = Release(kind="gradient", round=1, sigma=private, clip=CLIP if private else None)
    trainer = LocalTrainer(learner, phase, learner.records.units)
    weights = learner.engine.network.initial_weights(0)
    return lambda: trainer.update(weights, Mechanism(release, Randomness()))
