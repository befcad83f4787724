"""Engines, corpora and weights on tiny models."""

import copy
import dataclasses

import numpy as np
import torch

from fedml_ops.config.pipeline import ModelConfig
from fedml_ops.model.backbone import load_backbone
from fedml_ops.model.corpus import Corpus
from fedml_ops.model.engines import make_engine
from fedml_ops.model.spec import resolve_model
from fedml_ops.protocol.recipe import Compute
from fedml_ops.serving.placement import ON_CPU
from fedml_ops.tables.records import Records
from fedml_ops.tasks import TASKS
from tests.support import SIGNS, note_rows

LABELS, TASK = tuple(SIGNS), TASKS["classify"]


def engine_for(folder, *, double=True, pairs=False, cache=None, compute=None, on=ON_CPU, **model):
    config = ModelConfig(**{"rank": 2, "pool_layers": None} | model)
    head = TASK.head(config)
    backbone = load_backbone(str(folder), head=head, classes=3, placement=on)
    if double:
        backbone = dataclasses.replace(backbone, model=copy.deepcopy(backbone.model).double())
    spec = resolve_model(config, backbone, labels=LABELS, pairs=pairs, task=TASK.name, head=head)
    settings = Compute(**{"micro_batch_tokens": 48, "precision": "fp32"} | (compute or {}))
    return make_engine(backbone, spec, settings, TASK.loss, cache)


def notes(sizes, *, pairs=False):
    """Units of the given numbers of records."""
    rows = list(note_rows(sum(sizes)))
    texts = [(text, rows[-1 - i][1]) if pairs else (text,) for i, (_, text, _) in enumerate(rows)]
    labels = np.array([LABELS.index(label) for _, _, label in rows], np.int64)
    return Records(texts, labels, np.cumsum([0, *sizes]), [str(i) for i in range(len(sizes))])


def corpus_of(engine, records):
    return Corpus.of(records, engine.backbone.tokenizer, engine.spec)


def random_weights(engine):
    random, shapes = np.random.default_rng(0), engine.network.weights
    return engine.tensors(
        {name: random.normal(0, 0.1, tuple(shapes[name].shape)) for name in sorted(shapes)}
    )


def looped_sum(records, loss, leaves, clip):
    """The definition of a clipped sum, by autograd on the `loss` of one row at a time."""
    total = 0
    for unit in range(records.units):
        losses = [loss(row) for row in records.rows_of(np.array([unit]))]
        parts = torch.autograd.grad(sum(losses) / len(losses), leaves)
        gradient = torch.cat([part.flatten() for part in parts])
        total = total + gradient * (1 if clip is None else min(1, clip / gradient.norm()))
    return total
