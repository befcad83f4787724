"""Counts the texts that do not fit the model's window, for their owner. It imports no torch."""

import json
from collections.abc import Iterable, Iterator, Sequence

from tokenizers import Tokenizer

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import quoted
from fedml_ops.config.pipeline import ModelConfig
from fedml_ops.model.costs import model_file
from fedml_ops.protocol.recipe import Head, ModelSpec
from fedml_ops.serving.chats import Chat, ChatError
from fedml_ops.serving.prompts import Encoded, Prompter
from fedml_ops.serving.spans import plain
from fedml_ops.serving.windows import windows
from fedml_ops.tables.records import Records, Text, text_batches

_MOST_SPECIAL_TOKENS, _USUAL_WINDOW = 6, 512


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
    whole = plain(Tokenizer.from_str(tokenizer.to_str()))
    words = (config.prompt or "").split("{mask}")
    prompt = sum(len(whole.encode(f" {w}".rstrip(), add_special_tokens=False)) for w in words)
    length = limit - (prompt + len(words) - 1)

    long = cut = 0
    for some in text_batches(candidates):
        batch = [text if len(text) == 2 else text[0] for text in some]
        for tokens in (found for found in whole.encode_batch(batch) if len(found) > length):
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
    """Prompts and their targets, a few at a time.

    Raises:
        InputError: The chat template cannot hold one of them. It quotes that record.
    """
    return _encoded(map(Chat.of, records.texts, records.labels), prompter)


def _encoded(chats: Iterable[Text], prompter: Prompter) -> Iterator[list[Encoded]]:
    for some in text_batches(chats):
        try:
            yield prompter.encode(some, [""] * len(some))
        except ChatError as error:
            if len(some) == 1:
                asked = next(m["content"] for m in Chat.of(some[0]).messages if m["role"] == "user")
                raise InputError(f"In the chat that begins {quoted(asked)}, {error}") from None
            for chat in some:
                yield from _encoded([chat], prompter)


def long_record_notes(records: Records, prompter: Prompter) -> list[str]:
    """As `long_text_notes`, for prompts and their targets. It raises as `encoded_records` does."""
    room = prompter.length - len(prompter.encode([("",)], [""])[0].is_learned)
    doubtful = [
        Chat.of(text, target)
        for text, target in zip(records.texts, records.labels, strict=True)
        if isinstance(text, Chat) or len(text) > 1 or possibly_long([(*text, target)], room // 2)
    ]
    prompts = targets = 0
    for encoded in _encoded(doubtful, prompter):
        prompts += sum(record.cuts_prompt for record in encoded)
        targets += sum(record.cuts_target for record in encoded)
    found = f"of {len(records):,} records do not fit in {prompter.length:,} tokens, and lose"
    notes = {
        f"{prompts:,} {found} the middle of their prompt. See model.max_length.": prompts,
        f"{targets:,} {found} the end of their target. Raise model.max_length.": targets,
    }
    return [note for note, count in notes.items() if count]


def notes_without_model(records: Records, config: ModelConfig, head: Head) -> list[str]:
    """For `check`, which loads a model's tokenizer alone."""
    name, texts = str(config.name), records.texts
    room = min(config.max_length, _USUAL_WINDOW) - len(config.prompt or "")
    if config.long_text == "windows" or (head != "causal" and not possibly_long(texts, room)):
        return []
    try:
        given = json.loads(model_file(name, "config.json", config.revision).read_bytes())
        plain = Tokenizer.from_file(str(model_file(name, "tokenizer.json", config.revision)))
    except Exception:  # The hub, the network and the file each have their own.
        return [f"Texts that are too long were not counted: {name!r} has no tokenizer at hand."]
    window = given.get("max_position_embeddings") or given.get("n_positions", _USUAL_WINDOW)
    window -= 2 * ("roberta" in given.get("model_type", ""))  # It keeps two for padding.
    if head != "causal":
        return long_text_notes(texts, plain, config, window)
    from fedml_ops.model.chat_format import prompter_without_model

    length = min(config.max_length, window)
    return long_record_notes(records, prompter_without_model(name, config.revision, length))
