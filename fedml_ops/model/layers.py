"""The model that a pipeline makes of a backbone's layers. It imports no torch."""

from collections.abc import Iterable
from typing import NamedTuple

from fedml_ops.common.errors import InputError
from fedml_ops.config.pipeline import ModelConfig
from fedml_ops.protocol.recipe import Head, ModelSpec
from fedml_ops.serving.spans import MORE_LOGITS, SETS

TEXT_ENCODER = "intfloat/e5-base-v2"
"""On medical sentences it is 2 to 7 points ahead of RoBERTa, DistilBERT and MiniLM."""
PAIR_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
"""It is pretrained on pairs, and on QNLI 9 points ahead of a sentence encoder."""
_MANY_CLASSES = 10


class _Pooling(NamedTuple):
    layers: tuple[int, ...]
    first_token: bool


def head_rows(spec: ModelSpec, labels: Iterable[int] | None = None) -> list[int]:
    """Those of the head's last layer: all, or those that a model of only these `labels` has."""
    count = len(spec.labels)
    rows = list(range(count) if labels is None else labels)
    if not spec.tags_words:
        return rows
    each = count + MORE_LOGITS
    return [each * part + row for part in range(SETS) for row in (*rows, *range(count, each))]


def _default_pooling(name: str, depth: int, classes: int) -> _Pooling:
    """Four states of the upper half; the last alone is too tuned to the pretraining task.

    The default encoder keeps a text's form in its first token, and its topic in the last layer's
    mean. Many classes are nearly always topics, and other features would only add noise to them.
    """
    if name == TEXT_ENCODER and classes >= _MANY_CLASSES:
        return _Pooling((depth,), first_token=False)
    upper = (depth // 2, 2 * depth // 3, 5 * depth // 6, depth)
    return _Pooling(upper, first_token=name == TEXT_ENCODER)


def outline(
    config: ModelConfig,
    name: str,
    depth: int,
    *,
    labels: tuple[str, ...],
    pairs: bool,
    task: str,
    head: Head,
) -> ModelSpec:
    """The model as far as its depth decides it: no fingerprint, and module names for paths."""
    rank = config.rank or 0
    pooled, first_token = (
        _pooled(config, name, depth, len(labels)) if head == "centred" else ((), False)
    )
    adapted = _adapted(config, max(pooled, default=depth)) if rank else ()
    return ModelSpec(
        name=name,
        revision=config.revision,
        fingerprint="",
        labels=labels,
        pairs=pairs,
        max_length=config.max_length,
        long_text=config.long_text,
        max_chunks=config.max_chunks if config.long_text == "chunks" else 1,
        head=head,
        task=task,
        pool_layers=pooled,
        pool_first_token=first_token,
        prompt=config.prompt,
        rank=rank,
        alpha=config.alpha or 2 * max(rank, 1),
        dropout=config.dropout,
        train_a=config.head == "stock" if config.train_a is None else config.train_a,
        layers=adapted,
        targets=tuple(module for _ in adapted for module in config.modules),
    )


def _pooled(config: ModelConfig, name: str, depth: int, classes: int) -> _Pooling:
    usual = _default_pooling(name, depth, classes)
    if config.long_text == "windows":
        usual = _Pooling((5 * depth // 6,), first_token=False)
    wanted, first_token = config.pool_layers or usual.layers, config.pool_first_token
    return _Pooling(
        _positions("model.pool_layers", wanted, depth + 1, "hidden states"),
        usual.first_token and not config.prompt if first_token is None else first_token,
    )


def _adapted(config: ModelConfig, used: int) -> tuple[int, ...]:
    """`used` is the number of layers below the highest state that the head reads."""
    if used == 0:
        raise InputError(
            "model.pool_layers reads the embeddings alone, so LoRA would get no gradient. "
            "Pool a higher layer too, or set model.rank to 0."
        )
    if isinstance(config.layers, tuple):
        return _positions("model.layers", config.layers, used, "layers that get a gradient")
    return tuple(range(0 if config.layers == "all" else max(0, used - config.layers), used))


def _positions(key: str, wanted: tuple[int, ...], count: int, what: str) -> tuple[int, ...]:
    if not wanted or not all(-count <= position < count for position in wanted):
        raise InputError(f"{key}: {list(wanted)} is outside the {what}. Use 0 to {count - 1}.")
    return tuple(sorted({position % count for position in wanted}))
