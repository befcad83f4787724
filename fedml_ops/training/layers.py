"""Which of an encoder's layers a pipeline pools and adapts. It imports no torch."""

from fedml_ops.errors import InputError
from fedml_ops.schema.pipeline import ModelConfig
from fedml_ops.training import defaults


def pooled(config: ModelConfig, depth: int) -> tuple[int, ...]:
    if config.head == "stock":
        return ()
    wanted = config.pool_layers or defaults.pool_layers(depth)
    return _positions("model.pool_layers", wanted, depth + 1, "hidden states")


def pools_first_token(config: ModelConfig, name: str) -> bool:
    if config.pool_first_token is not None:
        return config.pool_first_token
    return name == defaults.TEXT_ENCODER and config.head == "centred" and not config.prompt


def adapted(config: ModelConfig, used: int) -> tuple[int, ...]:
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
