"""Estimates of traffic, memory and time, from a model's dimensions alone.

`benchmarks/plan_memory.py` checks the memory on a CPU.
"""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fedml_ops.common.errors import InputError, cause_of
from fedml_ops.model.architectures import ROLES
from fedml_ops.model.layers import head_rows
from fedml_ops.protocol.recipe import GPU_TOKENS, TARGETS_AT_ONCE, Recipe
from fedml_ops.protocol.release import SitePlan
from fedml_ops.serving import writing

_LIBRARIES_MB = 750
"""Python, torch, transformers, MLflow and matplotlib, as `run` leaves them on Linux."""
_BYTES_A_RECORD, _BYTES_A_TOKEN = 500, 24
_BYTES_A_ROUNDED_WEIGHT = 3
"""For a copy each way: 2 in int8 and 4 in bf16, and a site's processor is not known."""
_MESSAGE_BYTES, _ARRAY_BYTES = 110, 90
_COPIES_OF_A_LARGE_ADAPTER = 12
_GPU_LIBRARIES_MB = 600
ASSUMED_FLOPS = {"memory": 2e11, "gpu": 1e14}
"""Operations a second: those of two cores with bf16, and of a mid-range GPU."""

Home = Literal["memory", "gpu", "disk"]
"""Where the frozen weights are kept."""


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
        config = config.get("text_config") or config
        width = int(config.get("hidden_size") or config.get("n_embd") or config["dim"])
        key_heads = config.get("num_key_value_heads")
        return cls(
            depth=int(
                config.get("num_hidden_layers") or config.get("n_layer") or config["n_layers"]
            ),
            width=width,
            inner_width=int(config.get("intermediate_size") or config.get("hidden_dim", 4 * width)),
            vocabulary=int(config["vocab_size"]),
            key_width=key_heads
            and key_heads * (config.get("head_dim") or width // config["num_attention_heads"]),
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
        file = model_file(name, "config.json", revision)
        with suppress(KeyError):
            return Shape.of(json.loads(file.read_bytes()))
        import transformers  # Which is slow, but knows the sizes that a family leaves out.

        return Shape.of(transformers.AutoConfig.from_pretrained(file).to_dict())
    except Exception as error:  # The hub, the network and the file each have their own.
        raise InputError(
            f"model.name: cannot read the dimensions of {name!r} from its config.json "
            f"({cause_of(error)}). Check the name and the connection to the model hub, or give the "
            "model's folder."
        ) from error


@dataclass(frozen=True)
class Costs:
    """Of one recipe, for units of `tokens` tokens."""

    recipe: Recipe
    shape: Shape
    tokens: int
    home: Home = "memory"

    @property
    def micro_batch_tokens(self) -> int:
        usual = GPU_TOKENS if self.home == "gpu" else self.recipe.model.usual_tokens
        return self.recipe.compute.micro_batch_tokens or usual

    def traffic(self, plan: SitePlan) -> tuple[int, int]:
        """The bytes up and down of a site that trains in every round."""
        recipe, compression = self.recipe, self.recipe.compression
        centring = len(recipe.centre_radii) * _message(4 * self._features)
        # The plan is asked for twice: to price it, and to reserve it.
        up = 2 * _message(len(plan.model_dump_json())) + centring
        down = 2 * _message(len(recipe.model_dump_json())) + centring
        down += _message(4 * (self._head + sum(self._lora)), 2 + 2 * len(recipe.model.targets))
        for phase in recipe.phases:
            matrices = len(recipe.model.targets) * (1 + recipe.model.train_a) if phase.lora else 0
            trained = self._trained(lora=phase.lora)
            update = math.ceil(trained * compression.bits / 8)
            up += phase.all_aggregations * _message(update, 2) + phase.rounds * _message(8 * 4, 3)
            down += phase.all_aggregations * _message(4 * trained, 1 + matrices)
            down += phase.rounds * _message(0, 0)
        by_class = sum(map(recipe.counts_classes, range(1, recipe.rounds + 1)))
        return up + by_class * 8 * 3 * len(recipe.model.labels), down

    def memory_mb(self, site_records: Sequence[int]) -> float:
        """The peak of one process that holds these sites, to the nearest 10 MB."""
        model, records = self.recipe.model, sum(site_records)
        tokens = self._tokens_read
        held = records * (_BYTES_A_RECORD + tokens * _BYTES_A_TOKEN)
        if self.home != "memory":  # The largest tensor passes through.
            held += 4 * self.shape.vocabulary * self.shape.width
            held += 4 * _COPIES_OF_A_LARGE_ADAPTER * sum(self._lora)
            return round(_LIBRARIES_MB + held / 1e6, -1)
        held += 4 * self.shape.parameters
        if model.layers and self.recipe.compute.precision != "fp32":
            held += _BYTES_A_ROUNDED_WEIGHT * self.shape.layer_parameters
        # Every record's features are kept, and centring one site's makes two more copies.
        chunks = math.ceil(tokens / model.max_length)
        held += 4 * self._features * chunks * (records + 2 * max(site_records))
        at_once = self.micro_batch_tokens
        return round(_LIBRARIES_MB + held / 1e6 + self.step_mb(max(at_once, tokens)), -1)

    @property
    def gpu_memory_mb(self) -> float | None:
        """The least that trains: one longest record at a time, with checkpoints."""
        if self.home != "gpu":
            return None
        model, shape = self.recipe.model, self.shape
        if not self._is_causal:
            held = 4 * shape.parameters / 1e6 + self.step_mb(model.max_length)
            return round(_GPU_LIBRARIES_MB + held, -2)
        head = shape.vocabulary * (shape.width + 3 * TARGETS_AT_ONCE)  # With its logits.
        by_token = shape.depth * shape.width + self._layer_floats
        adapter = _COPIES_OF_A_LARGE_ADAPTER * sum(self._lora)
        held = 2 * (shape.parameters + head) + 4 * (by_token * model.max_length + adapter)
        return round(_GPU_LIBRARIES_MB + held / 1e6, -2)

    def seconds(self, plan: SitePlan) -> float:
        """Of a site's products with frozen weights, at `ASSUMED_FLOPS`."""
        model, shape = self.recipe.model, self.shape
        top = max(model.pool_layers, default=shape.depth)
        trained_layers = top - min(model.layers, default=top)
        with_lora = (r for r in plan.of_kind("gradient") if self.recipe.phase(r.round).lora)
        passes = sum(release.steps * release.sampling_rate for release in with_lora)
        by_layer = 2 * shape.layer_parameters / shape.depth
        logits = shape.vocabulary * shape.width if self._is_causal else 0  # At half of the tokens.
        by_token = by_layer * top + 2 * passes * (by_layer * trained_layers + logits)
        return plan.size.train * self._tokens_read * by_token / ASSUMED_FLOPS[self.home]

    @property
    def _tokens_read(self) -> int:
        model = self.recipe.model
        most = self.tokens if model.tags_words else model.max_length * model.max_chunks
        return min(self.tokens, most)

    @property
    def writing_mb(self) -> float:
        """What the coordinator needs besides, to answer public prompts with a causal model."""
        if not self._is_causal or self.home != "memory":
            return 0
        shape = self.shape
        floats = 2 * shape.depth * shape.sides("key")[1] + self._layer_floats
        return round(4 * floats * writing.TOKENS_AT_ONCE / 1e6, -1)

    def step_mb(self, tokens_at_once: int) -> float:
        """The activations and per-record gradients of one micro-batch."""
        model, shape = self.recipe.model, self.shape
        top = max(model.pool_layers, default=shape.depth)
        kept_layers = top - min(model.layers, default=top)
        floats = (1 + kept_layers) * self._layer_floats
        if model.rank or model.head == "stock":
            floats += 2 * min(8192, self._trained(lora=True) // self.tokens)
        logits = 2 * TARGETS_AT_ONCE * shape.vocabulary * self._is_causal
        return 4 * (floats * tokens_at_once + logits) / 1e6

    @property
    def _is_causal(self) -> bool:
        return self.recipe.model.head == "causal"

    @property
    def _layer_floats(self) -> int:
        """One token's activations in one layer."""
        return 8 * self.shape.width + 2 * self.shape.sides("up")[1]

    def _trained(self, *, lora: bool) -> int:
        a, b = self._lora
        return self._head + (b + a * self.recipe.model.train_a if lora else 0)

    @property
    def _features(self) -> int:
        return self.shape.width * self.recipe.model.pooled_vectors

    @property
    def _head(self) -> int:
        classes, width = len(head_rows(self.recipe.model)), self.shape.width
        if self.recipe.model.head == "stock":
            return (width + 1) * (width + classes)
        return (self._features + 1) * classes

    @property
    def _lora(self) -> tuple[int, int]:
        """The weights in all A matrices, and in all B matrices."""
        model, shape = self.recipe.model, self.shape
        if not model.rank:  # The adapter then holds one matrix pair of rank 1, which stays zero.
            return shape.inner_width, shape.width

        inputs, outputs = zip(*map(shape.sides, model.targets), strict=True)
        return model.rank * sum(inputs), model.rank * sum(outputs)


def _message(payload: int, arrays: int = 1) -> int:
    return _MESSAGE_BYTES + arrays * _ARRAY_BYTES + payload
