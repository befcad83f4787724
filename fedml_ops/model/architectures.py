"""What models call their linear modules, and where BERT's relatives keep their heads."""

from dataclasses import dataclass, replace

ROLES = ("query", "key", "value", "output", "up", "down")
"""A layer's six linear modules, by the names that `model.modules` accepts for any of them."""


@dataclass(frozen=True)
class Architecture:
    """Module paths of an encoder."""

    layers: str
    """Within the encoder. The next six are within a layer."""
    query: str
    key: str
    value: str
    output: str
    up: str
    down: str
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
    up="intermediate.dense",
    down="output.dense",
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
    up="ffn.lin1",
    down="ffn.lin2",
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
