"""Counts the texts that do not fit the encoder's window, for their owner. It imports no torch."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from fedml_ops.data.records import Text
from fedml_ops.schema.pipeline import ModelConfig
from fedml_ops.training.windows import windows

_TEXTS_AT_ONCE = 256
_MOST_SPECIAL_TOKENS = 6


def possibly_long(texts: Sequence[Text], length: int) -> list[Text]:
    """A token takes at least a byte, so the other texts need not be tokenised."""
    return [text for text in texts if len("".join(text).encode()) + _MOST_SPECIAL_TOKENS > length]


def long_text_note(
    texts: Sequence[Text], tokenizer: Tokenizer, config: ModelConfig, window: int
) -> str | None:
    """What becomes of the texts that are too long, if any are. The counts are private."""
    limit = min(config.max_length, window)
    candidates = possibly_long(texts, limit - len(config.prompt or ""))
    if not candidates:
        return None
    plain = Tokenizer.from_str(tokenizer.to_str())
    plain.no_truncation()
    plain.no_padding()
    words = (config.prompt or "").split("{mask}")
    prompt = sum(len(plain.encode(f" {w}".rstrip(), add_special_tokens=False)) for w in words)
    length = limit - (prompt + 1 if config.prompt else 0)

    long = cut = 0
    for start in range(0, len(candidates), _TEXTS_AT_ONCE):
        batch = [t if len(t) == 2 else t[0] for t in candidates[start : start + _TEXTS_AT_ONCE]]
        for tokens in (found for found in plain.encode_batch(batch) if len(found) > length):
            long += 1
            if config.long_text == "chunks":
                kept = windows(tokens.sequence_ids, length=length, most=config.max_chunks)
                cut += len(set().union(*kept)) < len(tokens)
    if not long:
        return None
    fate = {
        "start": "Only their start is read; see model.long_text and model.max_length.",
        "ends": "Only their start and end are read.",
        "chunks": f"They are read in chunks, and {cut:,} lose a part (model.max_chunks).",
    }
    return f"{long:,} of {len(texts):,} texts have over {limit:,} tokens. {fate[config.long_text]}"
