"""An encoder with LoRA and a head, as plain `transformers` and `peft` run it."""

from functools import partial

from torch import Tensor, nn

from fedml_ops.model import head
from fedml_ops.model.adapted import AdaptedModel
from fedml_ops.model.backbone import Backbone
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.serving import pooling


class Classifier(AdaptedModel):
    centre: Tensor

    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        super().__init__(backbone, spec)
        self._mask_id = backbone.tokenizer.mask_token_id
        if spec.head == "centred":
            width = backbone.width * spec.pooled_vectors
            like = {"device": backbone.device, "dtype": backbone.dtype}
            self.head = nn.Linear(width + 1, len(spec.labels), bias=False, **like)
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
        states = (hidden[layer] for layer in self.spec.pool_layers)
        mean = partial(head.mean_over_tokens, mask=mask)
        return pooling.pooled(states, mean, first_token=self.spec.pool_first_token)

    def forward(self, **batch: Tensor) -> Tensor:
        if self.spec.head == "stock":
            logits: Tensor = self.adapted(**batch).logits
        else:
            logits = self.head(head.inputs(self.pooled(**batch), self.centre))
        return logits
