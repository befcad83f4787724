"""Engines turn records into features, logits and clipped gradient sums."""

from contextlib import suppress

from fedml_ops.common.errors import InputError
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.engines.base import Cache, Engine
from fedml_ops.model.engines.encoder import Loss
from fedml_ops.model.engines.fast_decoder import FastDecoder
from fedml_ops.model.engines.fast_encoder import FastEncoder
from fedml_ops.protocol.recipe import Compute, ModelSpec

__all__ = ["Engine", "checked_engine", "make_engine"]


def make_engine(
    backbone: Backbone,
    spec: ModelSpec,
    compute: Compute,
    loss: Loss | None,
    cache: Cache | None = None,
) -> Engine:
    """The fast engine where it knows the model, and otherwise Opacus. A decoder has no `loss`."""
    if compute.engine != "opacus" and not loss and (parts := backbone.decoder_parts):
        return FastDecoder(backbone, spec, compute, parts)
    if compute.engine != "opacus" and loss and backbone.architecture:
        return FastEncoder(backbone, spec, compute, loss, cache)
    if compute.engine == "fast":
        raise InputError(
            "training.engine: the fast engine runs BERT, DistilBERT, RoBERTa, XLM-RoBERTa, GPT-2, "
            "Llama and Qwen models. Use auto."
        )
    if compute.precision not in ("auto", "fp32"):
        raise InputError(f"training.precision: {compute.precision} is for the fast engine only.")
    from fedml_ops.model.engines import reference  # Opacus is slow to import.

    if loss:
        return reference.OpacusEncoder(backbone, spec, compute, loss)
    return reference.OpacusDecoder(backbone, spec, compute)


def checked_engine(
    backbone: Backbone,
    spec: ModelSpec,
    compute: Compute,
    loss: Loss | None,
    cache: Cache | None,
    *,
    lora: bool,
) -> Engine:
    """An engine that has passed `Engine.check`. Where Opacus fails it, `auto` takes the loop.

    Raises:
        InputError: No engine can train the model as `spec` describes it.
    """
    engine = make_engine(backbone, spec, compute, loss, cache)
    if engine.name == "opacus" and compute.engine == "auto":
        with suppress(InputError):
            engine.check(lora=lora)
            return engine
        from fedml_ops.model.engines.reference import LoopDecoder, LoopEncoder

        parts = backbone, spec, compute
        engine = LoopEncoder(*parts, loss) if loss else LoopDecoder(*parts)
    engine.check(lora=lora)
    return engine
