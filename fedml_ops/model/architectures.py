"""Where the fast engine's encoders keep their parts, and what models call their modules."""

from dataclasses import dataclass, replace

ROLES = ("query", "key", "value", "output", "up", "down")
"""A layer's six linear modules, by the names that `model.modules` accepts for any of them."""


@dataclass(frozen=True)
class Architecture:
    """Module paths of a post-norm transformer encoder."""

    layers: str
    """Within the encoder. The next nine are within a layer."""
    query: str
    key: str
    value: str
    output: str
    attention_norm: str
    up: str
    activation: str
    down: str
    output_norm: str
    head_hidden: str
    """Within the model for sequence classification, as is `head_output`."""
    head_activation: str
    """A function of torch."""
    head_output: str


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
    head_hidden="bert.pooler.dense",
    head_activation="tanh",
    head_output="classifier",
)
_ROBERTA = replace(_BERT, head_hidden="classifier.dense", head_output="classifier.out_proj")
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
    head_hidden="pre_classifier",
    head_activation="relu",
    head_output="classifier",
)

_FUSED = ("Wqkv", "in_proj", "qkv_proj", "query_key_value")
OTHER_NAMES = {role: (getattr(_BERT, role),) for role in ROLES} | {
    "query": ("query", "query_proj", "q_proj", "q_lin", "q", *_FUSED),
    "key": ("key", "key_proj", "k_proj", "k_lin", "k", *_FUSED),
    "value": ("value", "value_proj", "v_proj", "v_lin", "v", *_FUSED),
}
"""What other encoders call each role. Some compute the first three in one module."""

BY_MODEL_TYPE = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": _DISTILBERT,
}


DECODER_NAMES = {
    "query": ("q_proj", "c_attn", *_FUSED),
    "key": ("k_proj", "c_attn", *_FUSED),
    "value": ("v_proj", "c_attn", *_FUSED),
    "output": ("o_proj", "attn.c_proj", "out_proj", "dense"),
    "up": ("gate_proj", "up_proj", "gate_up_proj", "c_fc", "fc1", "fc_in", "dense_h_to_4h"),
    "down": ("down_proj", "mlp.c_proj", "fc2", "fc_out", "dense_4h_to_h"),
}
"""What causal models call each role."""
