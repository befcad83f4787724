"""Real chat templates: the same tokens in training, in serving and in `apply_chat_template`."""

import json
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fedml_ops.model.chat_format import chat_files, chat_format
from fedml_ops.serving.chats import ChatError, read_chat
from fedml_ops.serving.completions import Completion, CompletionRequest
from fedml_ops.serving.decoding import Decoding
from fedml_ops.serving.prompts import Prompter

ENDS = {
    "<|im_end|>": "qwen2 qwen2_5 qwen3 qwen3_coder qwen3_instruct_2507 qwen3_5_think smollm2 "
    "smollm3 lfm2 nemotron_3_nano phi4 qwen3_thinking_2507 lfm2_2_5_v3",
    "<|eot_id|>": "llama3 llama3_1 llama3_2",
    "<end_of_turn>": "gemma gemma3",
    "<turn|>": "gemma4 gemma4_v6",
    "</s>": "mistral mistral_7b_v0_3 mistral_nemo tinyllama olmo3_think",
    "<|end|>": "phi3 phi4_mini",
    "<|END_OF_TURN_TOKEN|>": "cohere cohere2",
    "<\uff5cend▁of▁sentence\uff5c>": "deepseekv3_v2 deepseek_r1_distill",
    "<|return|>": "gptoss",
    "<|user|>": "glm4moe",
}
TEMPLATES = {name: end for end, names in ENDS.items() for name in names.split()}
LEADS = {
    "qwen3_thinking_2507": "\n</think>\n\n",
    "deepseek_r1_distill": "\n</think>\n\n",
    "lfm2_2_5_v3": "\n</think>\n\n",
    "olmo3_think": "\n</think>\n\n",
    "gptoss": "<|channel|>final<|message|>",
}
"""Those whose own prompt stops short of the reply."""
DATES = r"\d\d \w+ 20\d\d|20\d\d-\d\d-\d\d"

words = st.sampled_from(["pale", "Yes.", "a", "37.9 °C", "発熱", "{{ x }}", '"', "-", "\n", "user"])
texts = st.lists(words, min_size=1, max_size=12).map(lambda w: " ".join(w).strip()).filter(bool)
exchanges = st.lists(st.tuples(texts, texts), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(name):
        """The base model's tokenizer, its format, and the tokenizer that an adapter ships."""
        source = Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))
        source, end = source.read_text("utf-8"), TEMPLATES[name]
        marks = {*re.findall(r"<\|\w+\|>|<\uff5c[\w▁]+\uff5c>|<\w+_of_turn>", source), end, "<s>"}
        bytewise = tokenizers.ByteLevelBPETokenizer()
        lines = [source, "pale Yes. user\n\n", " pale Yes. a"] * 2
        bytewise.train_from_iterator(lines, 600, special_tokens=sorted(marks), show_progress=False)
        own = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(bytewise.to_str()),
            bos_token="<s>",
            eos_token=end,
            chat_template=source,
        )
        base, adapter = tmp_path_factory.mktemp(name), tmp_path_factory.mktemp("adapter")
        transformers.LlamaConfig(eos_token_id=own.eos_token_id).save_pretrained(base)
        found = dict(chat_format(own, str(base), None))
        prompter = Prompter(bytewise.to_str(), found, 4096)
        for file, content in chat_files(prompter).items():
            (adapter / file).write_bytes(content)
        return own, prompter, transformers.AutoTokenizer.from_pretrained(adapter)

    return load


def learned_text(prompter, record):
    ids = record.prompt + record.target
    kept = [id for id, is_learned in zip(ids, record.is_learned, strict=True) if is_learned]
    return prompter.tokenizer.decode(kept, skip_special_tokens=False)


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=12)
@given(system=st.none() | texts, exchanges=exchanges, spare=st.integers(0, 3))
def test_one_prompt_everywhere(load, name, system, exchanges, spare):
    own, prompter, shipped = load(name)
    messages = [{"role": "system", "content": system}] * bool(system)
    for user, reply in exchanges:
        messages += [{"role": "user", "content": user}, {"role": "assistant", "content": reply}]
    asked = messages[:-1]
    expected = shipped.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]

    prompter.length = 4096
    (record,) = prompter.encode([read_chat(messages, None, print)], [""])
    prompter.length = len(expected) + spare
    served = Completion(CompletionRequest(messages=asked), prompter, Decoding(1), name)
    assert (
        record.prompt == served.prompt == prompter.prompt(read_chat(asked, None, print)) == expected
    )
    assert record.target[-1] == own.eos_token_id
    learned = learned_text(prompter, record)
    # A reply's first token may begin in the tag before it.
    bare = re.sub(r"[\s>]", "", prompter.tokenizer.decode(prompter.tokenizer.encode(learned).ids))
    assert bare == re.sub(r"\s", "", "".join(reply for _, reply in exchanges))

    if not system or name not in ("gemma", "phi3"):  # They have no system role.
        options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
        theirs = own.apply_chat_template(asked, **options) + LEADS.get(name, "")
        assert re.sub(DATES, "", own.decode(expected)) == re.sub(DATES, "", theirs)
    assert not system or system in own.decode(expected)


def test_a_date_stays_the_same(load):
    _, prompter, _ = load("llama3_2")
    assert "26 Jul 2024" in prompter.tokenizer.decode(prompter.prompt(("pale",)))


FUNCTION = {"name": "book_visit", "arguments": json.dumps({"days": 27})}
PARAMETERS = {"type": "object", "properties": {"days": {"type": "integer", "description": "Wait"}}}
TOOLS = [{"name": "book_visit", "description": "Books it", "parameters": PARAMETERS}]
CALLING = [
    {"role": "user", "content": "Cough."},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "abcdefghi", "function": FUNCTION}],
    },
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "book_visit", "content": "Slot 481"},
    {"role": "assistant", "content": "Booked."},
]
WITH_TOOLS = {"qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "llama3_2", "mistral_nemo", "gemma4"}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_tool_call_is_learned_or_refused_by_name(load, name):
    _, prompter, _ = load(name)
    prompter.length = 4096
    try:
        (record,) = prompter.encode([read_chat(CALLING, TOOLS, print)], [""])
    except ChatError as error:
        refusal = str(error)
    else:
        learned, prompt = learned_text(prompter, record), prompter.tokenizer.decode(record.prompt)
        assert re.search("book_visit.*27.*Booked", learned, re.S)
        assert not re.search("Slot|Cough|Books it", learned)
        assert re.search("Books it.*Slot 481", prompt, re.S)
        return
    assert name not in WITH_TOOLS
    assert re.search("no place for (tool|a tool)", refusal)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral_nemo"])
def test_a_call_that_was_learned_is_read_back(load, name):
    template, chat = load(name)[1].template, read_chat(CALLING, TOOLS, print)
    call = {"name": "book_visit", "arguments": {"days": 27}}
    assert template.calls_in(template.written(chat, 1)) == ("", [call])
    assert template.calls_in("No {call} here.") == ("No {call} here.", [])


def test_text_that_a_template_would_drop_is_refused(load):
    messages = [CALLING[0], CALLING[1] | {"content": "One moment."}]
    with pytest.raises(ChatError, match="text beside a tool call"):
        load("llama3_1")[1].encode([read_chat(messages, TOOLS, print)], [""])
