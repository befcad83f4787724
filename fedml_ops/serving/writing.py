"""What a causal model does with tokens, as `transformers` runs it. Training uses it too."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .decoding import Decoding
from .prompts import PROMPT_SHARE, Prompter, without_middle

if TYPE_CHECKING:
    from torch import Tensor

_PROBED_TOKENS = 16
TOKENS_AT_ONCE = 4096


@dataclass
class Reply:
    prompt: list[int]
    """Before any cut."""
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    cut: int = 0
    """How many tokens the prompt lost from its middle."""
    is_finished: bool = False


def write(
    model: Any, prompter: Prompter, prompts: Sequence[Sequence[str]], decoding: Decoding
) -> list[Reply]:
    """A prompt that comes several times is answered once."""
    asked = list(map(tuple, prompter.whole(prompts)))
    replies = {prompt: Reply(list(prompt)) for prompt in asked}
    complete(model, prompter, list(replies.values()), decoding)
    return [replies[prompt] for prompt in asked]


def complete(
    model: Any,
    prompter: Prompter,
    replies: Sequence[Reply],
    decoding: Decoding,
    stops: Callable[[str], bool] | None = None,
) -> None:
    """A prompt is cut to `max_length`, and further only once its reply fills the model's window.

    With one reply and one beam, `stops` sees the text after each token, and may end it.
    """
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
    window, least = max(positions, prompter.length), prompter.length // PROMPT_SHARE
    most, spare = min(decoding.most_tokens, window - least), 1
    while going := [r for r in replies if not r.is_finished and len(r.tokens) < most]:
        alike = defaultdict(list)  # Equal lengths need no padding.
        for reply in going:
            room = max(least, window - min(most, len(reply.tokens) + spare))
            kept = without_middle(reply.prompt, min(prompter.length, room))
            reply.cut = len(reply.prompt) - len(kept)
            alike[len(kept), len(reply.tokens)].append((reply, kept + reply.tokens))
        for (kept_tokens, written), group in alike.items():
            more = decoding._replace(most_tokens=min(most, window - kept_tokens) - written)
            each = decoding.beams * (kept_tokens + written + min(more.most_tokens, least))
            for part in _parts(group, max(1, TOKENS_AT_ONCE // each)):
                _extend(model, prompter, part, more, stops)
        spare = max(1, least)


def _parts(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _extend(
    model: Any,
    prompter: Prompter,
    part: Sequence[tuple[Reply, list[int]]],
    decoding: Decoding,
    stops: Callable[[str], bool] | None,
) -> None:
    import torch
    from transformers import GenerationConfig

    from .weights import quickly

    batch, first = torch.tensor([ids for _, ids in part], device=model.device), part[0][0]

    def text_of(tokens: list[int]) -> str:
        return str(prompter.tokenizer.decode([t for t in tokens if t not in prompter.ends])).strip()

    def is_stopped(rows: "Tensor", scores: object, **_: object) -> "Tensor":
        text = text_of(first.tokens + rows[0, batch.shape[1] :].tolist())
        first.is_finished = bool(stops and stops(text))
        return torch.tensor([first.is_finished], device=rows.device)

    with quickly(model.device):
        rows = model.generate(
            input_ids=batch,
            attention_mask=torch.ones_like(batch),
            generation_config=GenerationConfig(**decoding.settings(prompter.ends), use_cache=True),
            stopping_criteria=[is_stopped] if stops else None,
        )
    for (reply, _), row in zip(part, rows[:, batch.shape[1] :].tolist(), strict=True):
        end = next((at + 1 for at, token in enumerate(row) if token in prompter.ends), None)
        reply.tokens += row[:end]
        reply.text, reply.is_finished = text_of(reply.tokens), reply.is_finished or end is not None


def first_logits(model: Any, prompt: list[int]) -> "Tensor":
    """Those of a few tokens across the vocabulary, less their mean: a model's fingerprint."""
    import torch

    ids = torch.tensor([prompt], device=model.device)
    with torch.no_grad():
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=1).logits[0, -1]
    probed = logits[torch.linspace(0, len(logits) - 1, _PROBED_TOKENS).long()]
    return probed - probed.mean()


def target_scores(model: Any, tokens: list[int], is_learned: list[bool]) -> "Tensor":
    """The `token_scores` of one record."""
    import torch

    ids, count = torch.tensor([tokens], device=model.device), len(tokens) - is_learned.index(True)
    with torch.no_grad():
        logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=count).logits
    kept = torch.tensor(is_learned[-count:], device=model.device)
    return token_scores(logits[0, -count:][kept], ids[0, -count:][kept])


def token_scores(logits: "Tensor", targets: "Tensor") -> "Tensor":
    """For each target token: its loss, and 1 if it was the likeliest."""
    import torch

    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return torch.stack([losses, (logits.argmax(1) == targets).to(losses.dtype)], 1)
