"""Engines turn records into features, logits and clipped gradient sums."""

from contextlib import suppress

from fedml_ops.errors import InputError
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.engines.base import Cache, Engine
from fedml_ops.model.engines.fast import FastEngine
from fedml_ops.protocol.recipe import Compute, ModelSpec

__all__ = ["Engine", "checked_engine", "make_engine"]


def make_engine(
    backbone: Backbone, spec: ModelSpec, compute: Compute, cache: Cache | None = None
) -> Engine:
    """The fast engine where it knows the model, and otherwise Opacus."""
    if backbone.architecture and compute.engine != "opacus":
        return FastEngine(backbone, spec, compute, cache)
    if compute.engine == "fast":
        raise InputError(
            "training.engine: the fast engine runs BERT, DistilBERT, RoBERTa and XLM-RoBERTa "
            "models. Use auto."
        )
    if compute.precision not in ("auto", "fp32"):
        raise InputError(f"training.precision: {compute.precision} is for the fast engine only.")
    from fedml_ops.model.engines.reference import OpacusEngine  # Opacus is slow to import.

    return OpacusEngine(backbone, spec, compute)


def checked_engine(
    backbone: Backbone,
    spec: ModelSpec,
    compute: Compute,
    cache: Cache | None,
    *,
    lora: bool,
) -> Engine:
    """An engine that has passed `Engine.check`. Where Opacus fails it, `auto` takes the loop.

    Raises:
        InputError: No engine can train the model as `spec` describes it.
    """
    engine = make_engine(backbone, spec, compute, cache)
    if engine.name == "opacus" and compute.engine == "auto":
        with suppress(InputError):
            engine.check(lora=lora)
            return engine
        from fedml_ops.model.engines.reference import LoopEngine

        engine = LoopEngine(backbone, spec, compute)
    engine.check(lora=lora)
    return engine
