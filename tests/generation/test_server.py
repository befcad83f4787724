"""`fedml-ops serve`, with OpenAI's own client."""

import os
import signal

import httpx
import openai
import pandas as pd
import pytest

import fedml_ops
from tests.forks import forking
from tests.services import Command
from tests.support import free_port

MODEL, KEY = "models:/notes@champion", "a key of enough characters"
CHAT = [{"role": "user", "content": "pale today"}]
TRIAGE = "models:/triage@champion"
pytestmark = forking


@pytest.fixture
def serve(tmp_path):
    started = []

    def serve(model, **environment):
        port = free_port()
        started.append(Command(["serve", model, "--port", port], tmp_path / "log", environment))
        started[-1].wait_for("Serving")
        return f"http://127.0.0.1:{port}"

    serve.started = started
    yield serve
    for server in started:
        assert "pale" not in server.output
        assert "Traceback" not in server.output
        server.kill()


def test_the_openai_package_chats_with_a_served_model(pipeline, serve):
    run = fedml_ops.run(pipeline, overrides={"training.rounds": 1, "training.learning_rate": 1e-3})
    fedml_ops.register("notes", policy={"epsilon": 8, "delta": 1e-5}, run_id=run.run_id)
    long = " ".join(["calm"] * 200)
    predicted = fedml_ops.predict(MODEL, pd.DataFrame({"note": ["pale today", long]}))
    assert any("row 2) lost the middle" in note for note in predicted.notes)
    expected = predicted.rows[0][-1]
    url = serve(MODEL, FEDML_OPS_API_KEY=KEY)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    def ask(**options):
        return client.chat.completions.create(**{"model": "notes", "messages": CHAT} | options)

    def streamed(**options):
        *chunks, last = ask(stream=True, stream_options={"include_usage": True}, **options)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
        return pieces, chunks[-1].choices[0].finish_reason, last.usage

    assert [model.id for model in client.models.list()] == ["notes"]
    whole, (pieces, reason, usage) = ask(max_tokens=None), streamed()
    assert whole.choices[0].message.content == "".join(pieces) == expected
    assert len(pieces) > 5
    assert (reason, usage) == (whole.choices[0].finish_reason, whole.usage)

    stop = expected[8:12]
    stopped, (pieces, reason, usage) = ask(stop=stop), streamed(stop=[stop])
    assert stopped.choices[0].message.content == "".join(pieces) == expected.partition(stop)[0]
    assert (reason, usage) == ("stop", stopped.usage)
    assert usage.completion_tokens < 14 < whole.usage.completion_tokens

    drawn = [ask(n=2, temperature=1, seed=seed, max_completion_tokens=6) for seed in (1, 1)]
    first, again = ([choice.message.content for choice in one.choices] for one in drawn)
    assert first == again
    assert first[0] != first[1]
    beams = fedml_ops.predict(MODEL, pd.DataFrame({"note": ["pale today"]}), beams=3).rows[0][-1]
    assert ask(extra_body={"beams": 3}).choices[0].message.content == beams != expected
    assert "from its middle" in ask(messages=[{"role": "user", "content": long}]).warnings[0]

    tools = [{"type": "function", "function": {"name": "book"}}]
    for options, words in (
        ({"logprobs": True}, "logprobs: this is not supported"),
        ({"tools": tools}, "no place for tools"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": [{"role": "user", "content": "a" * 2_000_000}]}, "over 1,000,000 char"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            ask(**options)
    with pytest.raises(openai.APIStatusError, match="over 8 MB"):
        ask(messages=[{"role": "user", "content": "a" * 10_000_000}])
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.completions.create(model="notes", prompt="pale")
    assert ask(messages=[*CHAT, {"role": "assistant", "content": ""}, *CHAT], max_tokens=1).choices

    next(endless := ask(stream=True, n=16, temperature=2, max_tokens=100))
    os.kill(serve.started[-1].fork.pid, signal.SIGINT)
    with pytest.raises(openai.APIError, match="The server is stopping"):
        list(endless)
    serve.started[-1].fork.join()
    assert serve.started[-1].status == 0


def test_a_classifier_is_served_to_loopback_alone(registered, serve):
    url = serve(TRIAGE) + "/invocations"
    texts = ["pale today", "", "NA"]
    expected = fedml_ops.predict(TRIAGE, pd.DataFrame({"text": texts})).rows
    answers = httpx.post(url, json={"inputs": {"text": texts}}).json()["predictions"]
    assert [answer["prediction"] for answer in answers] == [row[1] for row in expected]
    assert "Send the texts as" in httpx.post(url, json={"note": "pale"}).text
    assert httpx.post(url, content="{}").status_code == 415
    assert httpx.post(url, json={}, headers={"Host": "example.org"}).status_code == 403


def test_another_address_needs_a_key(call):
    status, _, error = call("serve", MODEL, "--host", "0.0.0.0")
    assert (status, "FEDML_OPS_API_KEY" in error) == (2, True)
