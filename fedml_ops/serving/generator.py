"""Runs a packaged generative model: `TextGenerator(folder).write([("a prompt",)])`."""

import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import writing
from .manifest import check_probe, read_manifest
from .networks import TOKENIZER, trained_model
from .placement import ANYWHERE, Placement
from .prompts import Prompter, last_role, turns_of
from .runtime import answered, cell_text

MOST_TOKENS = 256
"""Of a reply, unless the request has `max_tokens`."""


class TextGenerator:
    """A prompt is one text, or the turns of a chat: see `prompts`."""

    columns, labels = ("text",), ()

    def __init__(
        self, folder: Path | str, base_model: str | None = None, placement: Placement = ANYWHERE
    ) -> None:
        folder = Path(folder)
        self.manifest = manifest = read_manifest(folder, base_model)
        tokenizer = (folder / TOKENIZER).read_text(encoding="utf-8")
        self.prompter = Prompter(tokenizer, manifest["chat_format"], manifest["max_length"])
        self.model, self.outputs = trained_model(folder, manifest, placement), ["prediction"]
        check_probe(manifest, self.logits)

    @property
    def is_on_disk(self) -> bool:
        """Whether each pass reads the weights from their files."""
        from .weights import is_stored

        return self.model.device.type == "cpu" and is_stored(self.model)

    def write(self, prompts: Sequence[Sequence[str]], most_tokens: int = MOST_TOKENS) -> list[str]:
        return writing.write(self.model, self.prompter, prompts, most_tokens)

    def logits(self, prompts: Sequence[Sequence[str]]) -> NDArray[np.floating]:
        """See `writing.first_logits`."""
        tokens = map(self.prompter.prompt, prompts)
        return np.stack([writing.first_logits(self.model, ids).cpu().numpy() for ids in tokens])

    def outcomes(self, prompts: Sequence[Sequence[str]], targets: Any) -> NDArray[np.floating]:
        """Each target's loss and token accuracy."""
        records = self.prompter.encode(prompts, targets)
        return np.array(
            [writing.target_scores(self.model, *r[:2]).mean(0).tolist() for r in records],
            np.float32,
        )

    def answers(self, prompts: Sequence[Sequence[object]]) -> list[list[Any]]:
        """A reply for each prompt: None where it is empty or missing."""
        turns = [tuple(map(cell_text, prompt)) for prompt in prompts]
        replies = iter(self.write(list(filter(all, turns))))
        return [[next(replies) if all(prompt) else None] for prompt in turns]

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """MLflow's entry. A chat gets a chat's reply, and a frame of `text` one of `prediction`."""
        if "text" in model_input:
            return answered(model_input[["text"]], self.answers, self.outputs)
        if "messages" not in model_input:
            raise ValueError("Give a chat's `messages`, or a column `text`.")
        requests = (row.dropna().to_dict() for _, row in model_input.iterrows())
        replies = [self.chat((params or {}) | request) for request in requests]
        return replies[0] if len(replies) == 1 else replies

    def mlflow_interface(self, examples: Sequence[Sequence[str]]) -> dict[str, Any]:
        """MLflow's chat interface, with a column of prompts as the other way to ask."""
        from mlflow.models import ModelSignature
        from mlflow.types import ColSpec, Schema
        from mlflow.types.llm import CHAT_MODEL_INPUT_SCHEMA, CHAT_MODEL_OUTPUT_SCHEMA

        chat = [
            ColSpec.from_json_dict(**c | {"required": False})
            for c in CHAT_MODEL_INPUT_SCHEMA.to_dict()
        ]
        inputs = Schema([*chat, ColSpec("string", "text", required=False)])
        return {
            "signature": ModelSignature(inputs, CHAT_MODEL_OUTPUT_SCHEMA),
            "input_example": {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 8},
            "metadata": {"task": "llm/v1/chat"},
        }

    def chat(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Reads `messages`, `max_tokens`, `temperature` and `stop`, as OpenAI's API has them."""
        messages = list(request.get("messages", ()))
        turns = turns_of(messages)
        most, temperature = request.get("max_tokens", MOST_TOKENS), request.get("temperature", 0)
        if last_role(messages) != "user":
            raise ValueError("End the chat with a message from the user.")
        if most < 1 or temperature < 0:
            raise ValueError("Give a max_tokens of 1 or more, and a temperature of 0 or more.")
        prompt = self.prompter.prompt(turns, int(most))
        (tokens,) = writing.continuations(
            self.model, self.prompter, [prompt], int(most), temperature
        )
        text = whole = writing.text_of(self.prompter, tokens)
        for stop in filter(None, request.get("stop", ())):
            text = text.partition(stop)[0]
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": text},
            "finish_reason": "stop" if text != whole or self.prompter.end in tokens else "length",
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.manifest["base_model"]["name"],
            "choices": [choice],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }
