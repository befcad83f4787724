"""Chat and instruction files, as people have them."""

import json

import pandas as pd
import pytest

import fedml_ops
from fedml_ops.common.errors import InputError
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.runs.sites import local_sites
from fedml_ops.serving.chats import Chat
from fedml_ops.site.data.identity import record_identity
from tests.generation.parts import engine_for


def said(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [
    said("system", "today"),
    said("user", "pale"),
    said("assistant", "warning"),
    said("user", "seen\n\ncalm"),
    said("assistant", "normal"),
]
SPEAKERS = {"user": "human", "assistant": "gpt"}
CALL = {"id": "c1", "type": "function", "function": {"name": "book", "arguments": '{"days": 2}'}}
SHAPES = {
    "openai": {"messages": CHAT},
    "parts": {
        "messages": [said(m["role"], [{"type": "text", "text": m["content"]}]) for m in CHAT]
    },
    "sharegpt": {
        "system": "today",
        "conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in CHAT[1:]],
    },
    "alpaca": {
        "instruction": "seen",
        "input": "calm",
        "output": "normal",
        "system": "today",
        "history": [["pale", "warning"]],
    },
    "trl": {"prompt": CHAT[:2], "completion": CHAT[2:]},
}


@pytest.fixture
def pipeline_for(tmp_path, tiny_writer):
    def write(rows, kind="jsonl", **keys):
        path, frame = tmp_path / f"chats.{kind}", pd.DataFrame(rows)
        if kind == "jsonl":
            path.write_text("\n".join(map(json.dumps, rows)))
        elif kind == "json":
            path.write_text(json.dumps(rows, indent=1))
        elif kind == "columns.json":
            frame.to_json(path)
        elif kind == "wrapped.json":
            path.write_text(json.dumps({"version": 1, "data": rows}))
        elif kind == "csv":
            frame.map(lambda c: c if isinstance(c, str) else json.dumps(c)).to_csv(
                path, index=False
            )
        elif kind == "parquet":
            frame.to_parquet(path)
        data = {"sites": {"ward": frame if kind == "frame" else str(path)}, "validation": 0}
        return {"task": "generate", "data": data | keys, "model": {"name": str(tiny_writer)}}

    return write


def read(pipeline):
    dataset = local_sites(load_pipeline(pipeline)).dataset
    return dataset.records, " ".join(dataset.notes)


def chats(records):
    return list(map(Chat.of, records.texts, records.labels))


def learned(tiny_writer, records):
    engine = engine_for(tiny_writer, double=False)
    corpus, tokenizer = engine.corpus(records), engine.network.prompter.tokenizer
    return tokenizer.decode(corpus.tokens[0, corpus.is_target].tolist(), skip_special_tokens=False)


@pytest.mark.parametrize(
    "kind", ["jsonl", "json", "columns.json", "wrapped.json", "csv", "parquet", "frame"]
)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_chat(pipeline_for, shape, kind):
    records, notes = read(pipeline_for([SHAPES[shape]] * 2, kind))
    assert [chat.messages for chat in chats(records)] == [CHAT] * 2
    assert not notes


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": CHAT}, "warning<|end|>normal<|end|>"),
        ({"messages": [*CHAT[:-1], said("assistant", "normal", weight=0)]}, "warning<|end|>"),
        ({"prompt": CHAT[:-1], "completion": CHAT[-1:]}, "normal<|end|>"),
        ({"prompt": "pale", "completion": "[1]"}, "[1]<|end|>"),
    ],
)
def test_every_reply_is_learned_unless_the_file_says_otherwise(
    pipeline_for, tiny_writer, row, expected
):
    assert learned(tiny_writer, read(pipeline_for([row]))[0]) == expected


def test_a_ledger_knows_a_chat_by_its_texts_alone(pipeline_for):
    messages = [*CHAT[:-1], said("assistant", "normal", weight=0, tool_calls=[CALL])]
    *prompt, reply = (message["content"] for message in CHAT)
    records, _ = read(pipeline_for([{"messages": messages}]))
    assert records.identities == [record_identity(tuple(prompt), reply)]


def test_check_shows_which_replies_are_not_learned(pipeline_for):
    pipeline = pipeline_for([{"prompt": CHAT[:-1], "completion": CHAT[-1:]}])
    (row,) = fedml_ops.check(pipeline, show=1).files[0].first_rows
    assert row[2::2] == ("assistant (not learned): warning", "assistant: normal")


def test_a_prompt_joins_its_columns_and_one_that_is_left_out_is_named(pipeline_for):
    rows = [{"instruction": "seen", "input": text, "output": "normal"} for text in ("calm", "")]
    both, _ = read(pipeline_for(rows, text=["instruction", "input"], target="output"))
    assert both.texts == read(pipeline_for(rows))[0].texts == [("seen\n\ncalm",), ("seen",)]
    _, notes = read(pipeline_for(rows, text="instruction", target="output"))
    assert "does not see its column 'input'" in notes


def test_tools_are_read_from_a_late_row(pipeline_for):
    rows = [{"messages": CHAT}] * 1500 + [{"messages": CHAT, "tools": [{"name": "book"}]}]
    assert chats(read(pipeline_for(rows))[0])[-1].tools[0]["function"] == {"name": "book"}


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([*CHAT, said("user", "thanks")], "messages after the last reply"),
        ([said("user", "pale", name="Ana"), CHAT[2]], "the key 'name'"),
        ([CHAT[1], CHAT[2] | {"weight": 0}], "1 row (row 2) left out, with no reply to learn"),
        ([CHAT[1]], "left out, with no reply to learn"),
        ([CHAT[1], said("assistant", "")], "left out, with no reply to learn"),
        ([said("user", " "), CHAT[2]], "left out for an empty text"),
        ([], "left out for an empty text"),
    ],
)
def test_nothing_is_dropped_in_silence(pipeline_for, messages, words):
    assert words in read(pipeline_for([{"messages": CHAT}, {"messages": messages}]))[1]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (said("assistant", "soon", tool_calls=[CALL]), "'pale'.* no place for tool calls"),
        (said("assistant", [{"type": "image_url"}]), "row 1.*'image_url'"),
        (said("assistant", "calm", reasoning_content="so"), "row 1.*reasoning_content"),
        (said("assistant", "calm", weight=0.5), "row 1.*weight of 0 or 1"),
        (said("assistant", "a" * 1_000_001), "row 1.*over 1,000,000 characters"),
    ],
    ids=["calls", "image", "reasoning", "weight", "long"],
)
def test_what_cannot_be_honoured_is_refused_by_name(pipeline_for, message, words):
    pipeline = pipeline_for([{"messages": [CHAT[1], message]}, {"messages": CHAT}])
    for command in (fedml_ops.check, fedml_ops.run):
        with pytest.raises(InputError, match=words):
            command(pipeline)
    assert not fedml_ops.budget()
