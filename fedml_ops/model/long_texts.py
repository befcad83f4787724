"""Counts the texts that do not fit the model's window, for their owner. It imports no torch."""

from collections.abc import Iterator, Sequence

from tokenizers import Tokenizer

from fedml_ops.config.pipeline import ModelConfig
from fedml_ops.protocol.recipe import ChatFormat, Head, ModelSpec
from fedml_ops.serving.prompts import Encoded, Prompter
from fedml_ops.serving.windows import windows
from fedml_ops.tables.records import Records, Text, text_batches

_MOST_SPECIAL_TOKENS = 6


def possibly_long(texts: Sequence[Text], length: int) -> list[Text]:
    """A token takes at least a byte, so the other texts need not be tokenised."""
    return [text for text in texts if len("".join(text).encode()) + _MOST_SPECIAL_TOKENS > length]


def long_text_notes(
    texts: Sequence[Text], tokenizer: Tokenizer | None, config: ModelConfig | ModelSpec, window: int
) -> list[str]:
    """What becomes of the texts that are too long, if any are. The counts are private."""
    limit = min(config.max_length, window)
    candidates = possibly_long(texts, limit - len(config.prompt or ""))
    if not candidates or tokenizer is None:
        return []
    plain = Tokenizer.from_str(tokenizer.to_str())
    plain.no_truncation()
    plain.no_padding()
    words = (config.prompt or "").split("{mask}")
    prompt = sum(len(plain.encode(f" {w}".rstrip(), add_special_tokens=False)) for w in words)
    length = limit - (prompt + len(words) - 1)

    long = cut = 0
    for some in text_batches(candidates):
        batch = [text if len(text) == 2 else text[0] for text in some]
        for tokens in (found for found in plain.encode_batch(batch) if len(found) > length):
            long += 1
            if config.long_text == "chunks":
                kept = windows(tokens.sequence_ids, length=length, most=config.max_chunks)
                cut += len(set().union(*kept)) < len(tokens)
    if not long:
        return []
    fate = {
        "start": "Only their start is read; see model.long_text and model.max_length.",
        "ends": "Only their start and end are read.",
        "chunks": f"They are read in chunks, and {cut:,} lose a part (model.max_chunks).",
    }
    found = f"{long:,} of {len(texts):,} texts have over {limit:,} tokens."
    return [f"{found} {fate[config.long_text]}"]


def encoded_records(records: Records, prompter: Prompter) -> Iterator[list[Encoded]]:
    """Prompts and their targets, a few at a time."""
    whole = ((*text, target) for text, target in zip(records.texts, records.labels, strict=True))
    for some in text_batches(whole):
        yield prompter.encode([record[:-1] for record in some], [record[-1] for record in some])


def long_record_notes(records: Records, prompter: Prompter) -> list[str]:
    """As `long_text_notes`, for prompts and their targets."""
    prompts = targets = 0
    for encoded in encoded_records(records, prompter):
        prompts += sum(record.cuts_prompt for record in encoded)
        targets += sum(record.cuts_target for record in encoded)
    found = f"of {len(records):,} records do not fit in {prompter.length:,} tokens, and lose"
    notes = {
        f"{prompts:,} {found} the middle of their prompt. See model.max_length.": prompts,
        f"{targets:,} {found} the end of their target. Raise model.max_length.": targets,
    }
    return [note for note, count in notes.items() if count]


def notes_without_model(
    records: Records, config: ModelConfig, head: Head, tokenizer: Tokenizer, window: int
) -> list[str]:
    """For `check`, which loads no model. A chat template's few tokens are then not counted."""
    if head != "causal":
        return long_text_notes(records.texts, tokenizer, config, window)
    plain = ChatFormat(opening="", before_system="", end=tokenizer.id_to_token(0))
    length = min(config.max_length, window)
    return long_record_notes(records, Prompter(tokenizer.to_str(), dict(plain), length))
