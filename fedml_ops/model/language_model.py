"""A causal model with LoRA, as plain `transformers` and `peft` run it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedml_ops.model.adapted import AdaptedModel
from fedml_ops.model.backbone import Backbone
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.serving import writing
from fedml_ops.serving.prompts import Prompter
from fedml_ops.tables.records import Text


class LanguageModel(AdaptedModel):
    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__(backbone, spec)
        if not (backbone.tokenizer_json and spec.chat_format):
            raise ValueError(f"{spec.name} was not resolved as a causal model")
        self.prompter = Prompter(backbone.tokenizer_json, dict(spec.chat_format), spec.max_length)

    def forward(self, **batch: Tensor) -> Tensor:
        logits: Tensor = self.adapted(**batch, use_cache=False).logits
        return logits

    def first_logits(self, texts: Sequence[Text]) -> Tensor:
        prompts = map(self.prompter.prompt, texts)
        return torch.stack([writing.first_logits(self.adapted, prompt) for prompt in prompts])

    def write(self, texts: Sequence[Text], most_tokens: int) -> list[str]:
        """What it writes is a function of `texts`, so they must be public or invented."""
        return writing.write(self.adapted, self.prompter, texts, most_tokens)
