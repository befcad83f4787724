"""OpenAI's chat completions: the request, and the answer whole or in pieces."""

import json
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from . import writing
from .chats import ChatError, read_chat
from .decoding import MOST_BEAMS, Decoding
from .prompts import Prompter

Tell = Callable[[dict[str, Any]], bool]
"""Gets each chunk of a stream, or an empty one while there is no new text. False ends the reply."""
Penalty = Annotated[float, Field(ge=0, le=0)]
_ONLY_DEFAULTS = {"frequency_penalty", "presence_penalty", "logprobs", "response_format"}


class RequestError(ValueError):
    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class CompletionRequest(BaseModel):
    """`beams` is ours. The keys after it change nothing, or may have their default alone."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    messages: Any
    tools: Any = None
    tool_choice: Literal["auto", "none"] = "auto"
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: Annotated[int, Field(ge=1, le=16)] = 1
    stop: str | Annotated[list[str], Field(max_length=16)] = ""
    stream: bool = False
    stream_options: dict[str, bool | None] = Field(default_factory=dict)
    beams: Annotated[int, Field(ge=1, le=MOST_BEAMS)] | None = None
    model: Any = None
    user: Any = None
    metadata: Any = None
    store: bool = False
    parallel_tool_calls: bool = True
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logprobs: Literal[False] = False
    response_format: dict[Literal["type"], Literal["text"]] | None = None

    @classmethod
    def read(cls, body: Any) -> "CompletionRequest":
        if not isinstance(body, Mapping):
            raise RequestError("Send a JSON object with `messages`.")
        try:
            return cls.model_validate({k: value for k, value in body.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])[:40]
            if fault["type"] == "extra_forbidden" or key in _ONLY_DEFAULTS:
                raise RequestError(f"{key}: this is not supported. Leave it out.", key) from None
            raise RequestError(f"{key}: {fault['msg']}.", key) from None


class Completion:
    """Making one checks the request, or raises `RequestError`."""

    def __init__(
        self, request: CompletionRequest, prompter: Prompter, usual: Decoding, name: str
    ) -> None:
        self.request, self._prompter, self._warnings = request, prompter, list[str]()
        try:
            tools = request.tools if request.tool_choice == "auto" else None
            chat = read_chat(request.messages, tools, self._note)
            if chat.messages[-1]["role"] == "assistant":
                raise ChatError("end the chat with a message from the user or a tool.")
            (self.prompt,) = prompter.whole([chat])
            if chat.tools:
                prompter.template.calls_in("")
        except (ChatError, RecursionError) as error:
            raise RequestError(f"The chat is refused: {error}", "messages") from None
        self._tools = {tool["function"]["name"] for tool in chat.tools}
        self._stops = [
            *filter(None, [request.stop] if isinstance(request.stop, str) else request.stop)
        ]
        temperature = request.temperature if request.temperature > 1e-4 else 0
        self._decoding = Decoding(
            request.max_completion_tokens or request.max_tokens or usual.most_tokens,
            request.beams or (1 if temperature else usual.beams),
            temperature,
            request.top_p,
        )
        if temperature and self._decoding.beams > 1:
            raise RequestError("beams: beam search needs a temperature of 0.", "beams")
        self._head = {"id": f"chatcmpl-{secrets.token_hex(16)}", "created": int(time.time())}
        self._head["model"] = name

    def answer(self, model: Any, tell: Tell = lambda chunk: True) -> dict[str, Any]:
        import torch

        if self._decoding.temperature:
            seed = self.request.seed
            torch.manual_seed(secrets.randbits(63) if seed is None else seed)
        replies = [writing.Reply(self.prompt) for _ in range(self.request.n)]
        choices = [self._choice(model, reply, index, tell) for index, reply in enumerate(replies)]
        if cut := max(reply.cut for reply in replies):
            self._warnings.append(
                f"The prompt has {len(self.prompt):,} tokens, and lost {cut:,} from its middle "
                "to fit the model."
            )
        usage = {"prompt_tokens": len(self.prompt) - cut}
        usage["completion_tokens"] = sum(len(reply.tokens) for reply in replies)
        usage["total_tokens"] = sum(usage.values())
        warnings = {"warnings": list(dict.fromkeys(self._warnings))} if self._warnings else {}
        for choice in choices:
            ending = {key: choice[key] for key in ("index", "finish_reason")}
            tell(self._chunk(ending | {"delta": {}}) | warnings)
        if self.request.stream_options.get("include_usage"):
            tell(self._chunk() | {"usage": usage})
        whole = {"object": "chat.completion", "choices": choices, "usage": usage}
        return self._head | whole | warnings

    def _choice(self, model: Any, reply: writing.Reply, index: int, tell: Tell) -> dict[str, Any]:
        told = ""

        def say(**delta: Any) -> bool:
            return tell(self._chunk({"index": index, "delta": delta, "finish_reason": None}))

        def stops(text: str) -> bool:
            nonlocal told
            if len(self._before_stop(text)) < len(text):
                return True
            new = "" if self._tools else self._settled(text)[len(told) :]
            told += new
            return not (say(content=new) if new else tell({}))

        if say(role="assistant", content=""):
            watcher = stops if self._decoding.beams == 1 else None
            writing.complete(model, self._prompter, [reply], self._decoding, watcher)
        text, calls = self._before_stop(reply.text), list[dict[str, Any]]()
        reason = "stop" if reply.is_finished or text != reply.text else "length"
        if text != reply.text:  # Beams go on past a stop.
            reply.tokens = self._up_to_stop(reply.tokens)
        if self._tools:
            text, calls = self._prompter.template.calls_in(text)
        message: dict[str, Any] = {"role": "assistant", "content": text or (None if calls else "")}
        if rest := text[len(told) :]:
            say(content=rest)
        if any(call["name"] not in self._tools for call in calls):
            self._warnings.append("The model calls a tool that it was not offered.")
        if calls:
            reason, message["tool_calls"] = "tool_calls", list(map(_tool_call, calls))
            say(tool_calls=[{"index": at} | call for at, call in enumerate(message["tool_calls"])])
        return {"index": index, "message": message, "finish_reason": reason}

    def _before_stop(self, text: str) -> str:
        return min((text.partition(stop)[0] for stop in self._stops), key=len, default=text)

    def _up_to_stop(self, tokens: list[int]) -> list[int]:
        for count in range(1, len(tokens)):
            if (
                self._before_stop(text := self._prompter.tokenizer.decode(tokens[:count]).strip())
                != text
            ):
                return tokens[:count]
        return tokens

    def _settled(self, text: str) -> str:
        """Without half a character at its end, or what may be the start of a stop."""
        text = text.rstrip("\ufffd").rstrip()
        begun = (
            n
            for s in self._stops
            for n in range(min(len(s), len(text) + 1))
            if text.endswith(s[:n])
        )
        return text[: len(text) - max(begun, default=0)]

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        return self._head | {"object": "chat.completion.chunk", "choices": list(choices)}

    def _note(self, event: str) -> None:
        self._warnings.append(f"The chat {event}.")


def _tool_call(function: Mapping[str, Any]) -> dict[str, Any]:
    """Mistral's templates take no id but one of nine letters or digits."""
    called = {"name": function["name"], "arguments": json.dumps(function["arguments"])}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": called}
