"""What a causal model does with tokens, as `transformers` runs it. Training uses it too."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .prompts import Prompter

if TYPE_CHECKING:
    from torch import Tensor

_PROBED_TOKENS = 16
TOKENS_AT_ONCE = 4096


def write(model: Any, prompter: Prompter, prompts: Sequence[Sequence[str]], most: int) -> list[str]:
    """Greedily. A prompt that comes several times is answered once."""
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    written = continuations(model, prompter, [prompter.prompt(p, most) for p in distinct], most)
    replies = dict(zip(distinct, written, strict=True))
    return [text_of(prompter, replies[tuple(prompt)]) for prompt in prompts]


def continuations(
    model: Any, prompter: Prompter, prompts: Sequence[list[int]], most: int, temperature: float = 0
) -> list[list[int]]:
    """Of at most `most` tokens, greedy at temperature 0. A finished one has the end token."""
    import torch
    import transformers

    from .weights import quickly

    by_length, written = defaultdict(list), {}
    for position, ids in enumerate(prompts):
        by_length[len(ids)].append(position)
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    for length, group in by_length.items():  # Equal lengths need no padding.
        settings = transformers.GenerationConfig(
            max_new_tokens=min(most, prompter.length - length),
            do_sample=bool(temperature),
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=prompter.end,
            pad_token_id=prompter.end,
            use_cache=True,
            **sampling,
        )
        size = max(1, TOKENS_AT_ONCE // (length + settings.max_new_tokens))
        for part in (group[start : start + size] for start in range(0, len(group), size)):
            batch = torch.tensor([prompts[position] for position in part], device=model.device)
            with quickly(model.device):
                rows = model.generate(
                    input_ids=batch,
                    attention_mask=torch.ones_like(batch),
                    generation_config=settings,
                )
            for position, row in zip(part, rows[:, length:].tolist(), strict=True):
                written[position] = row[
                    : row.index(prompter.end) + 1 if prompter.end in row else None
                ]
    return [written[position] for position in range(len(prompts))]


def text_of(prompter: Prompter, continuation: list[int]) -> str:
    return str(prompter.tokenizer.decode([i for i in continuation if i != prompter.end])).strip()


def first_logits(model: Any, prompt: list[int]) -> "Tensor":
    """Those of a few tokens across the vocabulary, less their mean: a model's fingerprint."""
    import torch

    ids = torch.tensor([prompt], device=model.device)
    with torch.no_grad():
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=1).logits[0, -1]
    probed = logits[torch.linspace(0, len(logits) - 1, _PROBED_TOKENS).long()]
    return probed - probed.mean()


def target_scores(model: Any, prompt: list[int], target: list[int]) -> "Tensor":
    """The `token_scores` of one record."""
    import torch

    ids, count = torch.tensor([prompt + target], device=model.device), len(target)
    with torch.no_grad():
        logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=count).logits
    return token_scores(logits[0, -count:], ids[0, -count:])


def token_scores(logits: "Tensor", targets: "Tensor") -> "Tensor":
    """For each target token: its loss, and 1 if it was the likeliest."""
    import torch

    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return torch.stack([losses, (logits.argmax(1) == targets).to(losses.dtype)], 1)
