import json
import re

import mlflow.pyfunc
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server

import fedml_ops
from fedml_ops.common.errors import InputError, RefusedError
from tests.generation.test_runs import write_chats
from tests.support import write_notes

POLICY = {"epsilon": 8, "delta": 1e-5}
MODEL, PROMPTS = "models:/notes@champion", ["calm and rested", "pale today", "bleeding"]


def test_a_registered_model_writes_the_same_in_every_form_and_interface(pipeline, tmp_path):
    import transformers

    run = fedml_ops.run(pipeline)
    certificate = fedml_ops.register("notes", policy=POLICY, run_id=run.run_id).certificate
    assert certificate.forms["adapter"].accuracy == pytest.approx(run.test_accuracy, abs=1e-3)
    frame = pd.DataFrame({"text": [*PROMPTS, None]})
    *replies, nothing = (row[-1] for row in fedml_ops.predict(MODEL, frame).rows)
    assert nothing is None
    chats = write_chats(tmp_path / "chats.jsonl", [[("user", prompt)] for prompt in PROMPTS])
    assert [row[-1] for row in fedml_ops.predict(run, chats).rows] == replies
    alpaca = pd.DataFrame({"instruction": PROMPTS, "output": "normal", "text": "all of it"})
    assert [row[-1] for row in fedml_ops.predict(MODEL, alpaca).rows] == replies

    for form in ("bundle", "merged"):
        fedml_ops.export(MODEL, tmp_path / form, form=form)
        fedml_ops.verify(tmp_path / form)
        served = mlflow.pyfunc.load_model(str(tmp_path / form))
        assert served.predict(frame[:3])["prediction"].tolist() == replies

    def post(body):
        schema = served.metadata.get_input_schema()
        answer = scoring_server.invocations(json.dumps(body), "application/json", served, schema)
        return json.loads(answer.response)

    chat = {"messages": [{"role": "user", "content": PROMPTS[0]}]}
    assert post(chat)["choices"][0]["message"] == {"role": "assistant", "content": replies[0]}
    assert post(chat | {"max_tokens": 1, "temperature": 0.5})["usage"]["completion_tokens"] == 1
    parts = [{"role": "user", "content": [{"type": "text", "text": PROMPTS[0]}]}]
    twice = post({"messages": parts, "max_tokens": None, "max_completion_tokens": 1, "n": 2})
    assert (len(twice["choices"]), twice["usage"]["completion_tokens"]) == (2, 2)
    with pytest.raises(MlflowException, match="cannot stream"):
        post(chat | {"stream": True})
    stop = replies[0][-1:] or "."
    stopped = post(chat | {"stop": [stop]})["choices"][0]["message"]["content"]
    assert stopped == replies[0].partition(stop)[0]
    assert [r["prediction"] for r in post({"inputs": {"text": PROMPTS}})["predictions"]] == replies

    plain = transformers.pipeline(
        "text-generation", str(tmp_path / "merged/data/classifier/merged")
    )
    written = plain(chat["messages"], do_sample=False, max_new_tokens=5)[0]["generated_text"][-1]
    assert replies[0].startswith(written["content"].strip().rstrip("\ufffd"))

    with pytest.raises(InputError, match="no int8 form"):
        fedml_ops.export(MODEL, tmp_path / "int8", form="int8")
    for limit, words in {"max_loss": "above max_loss", "min_macro_f1": "has no score for"}.items():
        with pytest.raises(RefusedError, match=words):
            fedml_ops.register("other", policy=POLICY | {limit: 0.01}, run_id=run.run_id)

    longer = fedml_ops.run(pipeline, overrides={"training.local_steps": 30})
    public = write_notes(tmp_path / "more.csv", 60, seed=8)
    registered = fedml_ops.register(
        "notes", policy=POLICY, run_id=longer.run_id, public_validation=public
    )
    assert registered.promoted
    assert re.search("its loss.* beats .*on the same records", registered.decision)


def test_a_form_that_cannot_be_offered_is_refused_before_spending(pipeline):
    with pytest.raises(RefusedError, match="no int8 form"):
        fedml_ops.run(pipeline, policy=POLICY | {"form": "int8"})
    assert not fedml_ops.budget()
