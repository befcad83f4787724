"""A model's dimensions, without its weights."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedml_ops.errors import InputError, cause_of
from fedml_ops.model.architectures import ROLES


@dataclass(frozen=True)
class Shape:
    depth: int
    width: int
    inner_width: int
    vocabulary: int
    key_width: int | None = None
    """That of keys and values, in a gated model. They may be shared between heads."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Shape":
        """From the keys of a `config.json`."""
        width = int(config.get("hidden_size") or config.get("n_embd") or config["dim"])
        key_heads = config.get("num_key_value_heads")
        return cls(
            depth=int(
                config.get("num_hidden_layers") or config.get("n_layer") or config["n_layers"]
            ),
            width=width,
            inner_width=int(config.get("intermediate_size") or config.get("hidden_dim", 4 * width)),
            vocabulary=int(config["vocab_size"]),
            key_width=key_heads and width * key_heads // config["num_attention_heads"],
        )

    def sides(self, module: str) -> tuple[int, int]:
        """The widths of a role's input and output. A gated model has two `up`."""
        width, inner = self.width, self.inner_width * (2 if self.key_width else 1)
        narrow = width, self.key_width or width
        by_role = {
            "key": narrow,
            "value": narrow,
            "up": (width, inner),
            "down": (self.inner_width, width),
        }
        return by_role.get(module, (width, width))

    @property
    def layer_parameters(self) -> int:
        """Those of all layers."""
        return self.depth * sum(math.prod(self.sides(role)) for role in ROLES)

    @property
    def parameters(self) -> int:
        return self.layer_parameters + (self.vocabulary + 512 + self.width) * self.width


KNOWN = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": Shape(6, 384, 1536, 30522),
    "distilbert/distilbert-base-uncased": Shape(6, 768, 3072, 30522),
    "distilbert/distilgpt2": Shape(6, 768, 3072, 50257),
    "FacebookAI/roberta-base": Shape(12, 768, 3072, 50265),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(30, 576, 1536, 49152, key_width=192),
    "google-bert/bert-base-cased": Shape(12, 768, 3072, 28996),
    "intfloat/e5-base-v2": Shape(12, 768, 3072, 30522),
    "intfloat/e5-small-v2": Shape(12, 384, 1536, 30522),
    "sentence-transformers/all-MiniLM-L6-v2": Shape(6, 384, 1536, 30522),
}
"""So that planning for these needs no network."""


def model_file(name: str, file: str, revision: str | None) -> Path:
    """One file of a model's folder, or of the hub, which is asked only if need be."""
    if Path(name).is_absolute():
        return Path(name, file)
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(name, file, revision=revision), str):
        return Path(cached)
    # One request that fails at once, where the download would retry for minutes.
    hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision))
    return Path(hub.hf_hub_download(name, file, revision=revision))


def read_shape(name: str, revision: str | None = None) -> Shape:
    """From the `config.json` of a folder or of the hub.

    Raises:
        InputError: It cannot be had, or does not describe a transformer.
    """
    try:
        config = json.loads(model_file(name, "config.json", revision).read_bytes())
        return Shape.of(config)
    except Exception as error:  # The hub, the network and the file each have their own.
        raise InputError(
            f"model.name: cannot read the dimensions of {name!r} from its config.json "
            f"({cause_of(error)}). Check the name and the connection to the model hub, or give the "
            "model's folder."
        ) from error
