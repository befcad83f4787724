"""Where the encoders that the fast engine knows keep their parts."""

from dataclasses import dataclass

ROLES = ("query", "key", "value", "output", "up", "down")
"""A layer's six linear modules, by the names that `model.modules` accepts for any of them."""


@dataclass(frozen=True)
class Architecture:
    """Module paths of a post-norm transformer encoder; all but `layers` are within a layer."""

    layers: str
    query: str
    key: str
    value: str
    output: str
    attention_norm: str
    up: str
    activation: str
    down: str
    output_norm: str


_BERT = Architecture(
    layers="encoder.layer",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    activation="intermediate.intermediate_act_fn",
    down="output.dense",
    output_norm="output.LayerNorm",
)
_DISTILBERT = Architecture(
    layers="transformer.layer",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    activation="ffn.activation",
    down="ffn.lin2",
    output_norm="output_layer_norm",
)

BY_MODEL_TYPE = {"bert": _BERT, "roberta": _BERT, "xlm-roberta": _BERT, "distilbert": _DISTILBERT}
