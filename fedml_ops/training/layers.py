"""Which of an encoder's layers a pipeline pools and adapts. It imports no torch."""

from fedml_ops.errors import InputError
from fedml_ops.schema.pipeline import ModelConfig
from fedml_ops.training import defaults


def pooled(config: ModelConfig, name: str, depth: int, classes: int) -> defaults.Pooling:
    if config.head == "stock":
        return defaults.Pooling((), first_token=False)
    usual = defaults.pooling(name, depth, classes)
    wanted, first_token = config.pool_layers or usual.layers, config.pool_first_token
    return defaults.Pooling(
        _positions("model.pool_layers", wanted, depth + 1, "hidden states"),
        usual.first_token and not config.prompt if first_token is None else first_token,
    )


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
