"""An encoder or a decoder with LoRA, as plain `transformers` and `peft` run it."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import peft
import torch
from torch import Tensor, nn

from fedml_ops.common.errors import InputError, cause_of
from fedml_ops.model import head
from fedml_ops.model.adapter import adapter_files, lora_settings
from fedml_ops.model.backbone import Backbone
from fedml_ops.model.chat_format import chat_files
from fedml_ops.model.layers import head_rows
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.serving import windows, writing
from fedml_ops.serving.prompts import Prompter


def peft_name(weight: str) -> str:
    """What PEFT calls one of the model's weights in a saved adapter."""
    return f"base_model.model.{weight}"


def lora_name(target: str, matrix: str) -> str:
    return peft_name(f"{target}.lora_{matrix}.weight")


def is_lora(name: str) -> bool:
    return ".lora_" in name


def has_lora(weights: Mapping[str, Tensor]) -> bool:
    """Whether LoRA has moved from its start, where it changes nothing."""
    return any(".lora_B." in name and weights[name].any() for name in weights)


class AdaptedModel(nn.Module):
    """Has its own modules and trained weights, but shares the backbone's frozen tensors."""

    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        config = peft.LoraConfig(**lora_settings(spec))
        try:
            self.adapted = peft.get_peft_model(backbone.twin(), config)
        except ValueError as error:
            raise InputError(
                f"model.modules: PEFT cannot adapt all that were chosen ({cause_of(error)}). List "
                "the others by name."
            ) from error
        self.weights: dict[str, Tensor] = {
            name.replace(".modules_to_save.default", "").replace(".default.", "."): weight
            for name, weight in self.adapted.named_parameters()
            if weight.requires_grad
        }
        self.eval()

    def initial_weights(self, seed: int) -> Weights:
        """B, biases and the centred head start at zero; A as in PEFT; a stock head as in BERT."""
        random = np.random.default_rng(seed)
        weights = {}
        for name, weight in self.weights.items():
            shape = tuple(weight.shape)
            if ".lora_A." in name:
                value = random.uniform(-1, 1, shape) / shape[1] ** 0.5
            elif self.spec.head == "stock" and not is_lora(name) and len(shape) == 2:
                value = random.normal(0, 0.02, shape)
            elif len(shape) == 1 and name.endswith(".weight"):  # A layer norm's scale.
                value = np.ones(shape)
            else:
                value = np.zeros(shape)
            weights[name] = value.astype(np.float32)
        return weights

    def trained_names(self, *, lora: bool) -> list[str]:
        """The weights that a round trains: the head's, and with `lora` the adapter's."""
        frozen = () if self.spec.train_a else (".lora_A.",)
        return [
            name
            for name in self.weights
            if name != head.CENTRE
            and (not is_lora(name) or (lora and not any(part in name for part in frozen)))
        ]

    def parameter_count(self) -> int:
        """Of the whole model, less the placeholder adapter of rank 0 and PEFT's spare head."""
        return sum(
            weight.numel()
            for name, weight in self.named_parameters()
            if ".original_module." not in name and (self.spec.rank or not is_lora(name))
        )

    def adapter(self, weights: Weights) -> dict[str, bytes]:
        return adapter_files(self.spec, weights)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for name, weight in self.weights.items():
                weight.copy_(weights[name])


class Classifier(AdaptedModel):
    centre: Tensor

    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__(backbone, spec)
        self._mask_id = backbone.tokenizer.mask_token_id
        if spec.head == "centred":
            width = backbone.width * spec.pooled_vectors
            like = {"device": backbone.device, "dtype": backbone.dtype}
            self.head = nn.Linear(width + 1, len(head_rows(spec)), bias=False, **like)
            self.register_buffer("centre", self.head.weight.new_zeros(width))
            self.weights |= {head.WEIGHT: self.head.weight, head.CENTRE: self.centre}
        self.eval()

    def pooled(self, **batch: Tensor) -> Tensor:
        hidden = self.adapted(**batch, output_hidden_states=True).hidden_states
        mask = batch["attention_mask"]
        if self.spec.prompt:
            # The prompt's mask token is the last one; a record's own text may hold others.
            is_mask = batch["input_ids"] == self._mask_id
            mask = is_mask & (is_mask.cumsum(1) == is_mask.sum(1, keepdim=True))
        states = [hidden[layer] for layer in self.spec.pool_layers]
        if self.spec.tags_words:
            return windows.join(states)
        mean = partial(head.mean_over_tokens, mask=mask)
        return windows.pooled(states, mean, first_token=self.spec.pool_first_token)

    def forward(self, **batch: Tensor) -> Tensor:
        if self.spec.head == "stock":
            logits: Tensor = self.adapted(**batch).logits
        else:
            logits = self.head(head.inputs(self.pooled(**batch), self.centre))
        return logits


class LanguageModel(AdaptedModel):
    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__(backbone, spec)
        if not (backbone.tokenizer_json and spec.chat_format):
            raise ValueError(f"{spec.name} was not resolved as a causal model")
        self.prompter = Prompter(backbone.tokenizer_json, dict(spec.chat_format), spec.max_length)

    def forward(self, **batch: Tensor) -> Tensor:
        logits: Tensor = self.adapted(**batch, use_cache=False).logits
        return logits

    def first_logits(self, texts: Sequence[Sequence[str]]) -> Tensor:
        prompts = map(self.prompter.prompt, texts)
        return torch.stack([writing.first_logits(self.adapted, prompt) for prompt in prompts])

    def adapter(self, weights: Weights) -> dict[str, bytes]:
        return super().adapter(weights) | (
            {} if self.spec.has_frames else chat_files(self.prompter)
        )
