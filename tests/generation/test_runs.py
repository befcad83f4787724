import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from markupsafe import escape

import fedml_ops
from fedml_ops.common.errors import InputError
from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.tasks.generate import tokens
from fedml_ops.tasks.generate.tokens import Generations
from tests.support import note_rows, write_notes, write_rows, write_yaml

REPEATABLE = {"privacy.repeatable_noise": True}


def adapter_of(client, result):
    return Path(client.download_artifacts(result.run_id, "adapter"))


def test_a_run_learns_and_logs_only_public_text(pipeline, tmp_path, client, call):
    rows = [(p, f"{note} zebraprompt", f"{label} zebratarget") for p, note, label in note_rows(240)]
    write_rows(tmp_path / "notes.csv", rows)
    pipeline["training"]["rounds"] = 3
    status, out, _ = call("run", write_yaml(tmp_path / "notes.yaml", pipeline), "--json")
    result = json.loads(out)
    assert status == 0
    assert result["test_loss"] > 0 <= result["test_bleu"]
    run = client.get_run(result["run_id"])
    assert {"loss", "site/site-1/loss", "test_loss", "test_bleu", "test_rouge_l"} <= {
        *run.data.metrics
    }
    table = json.loads(
        Path(client.download_artifacts(result["run_id"], "samples.json")).read_text()
    )
    assert [row[0] for row in table["data"]] == [note for _, note, _ in note_rows(20, seed=9)]
    assert "samples.json" in run.data.tags["mlflow.loggedArtifacts"]
    assert run.data.metrics["base_loss"] == result["public"]["base"]["loss"] != result["test_loss"]
    assert run.data.params["training.metric"] == "loss"
    page = Path(client.download_artifacts(result["run_id"], "samples.html")).read_text()
    assert all(escape(cell) in page for row in table["data"] for cell in row)
    assert len(table["columns"]) == 4
    assert "plots/loss.png" in {a.path for a in client.list_artifacts(result["run_id"], "plots")}
    stored = [p for p in Path(os.environ["FEDML_OPS_HOME"]).rglob("*") if p.is_file()]
    assert not [path for path in stored if b"zebraprompt" in path.read_bytes()]


@pytest.mark.exhaustive
def test_the_adapter_loads_with_peft_alone_and_has_the_loss_that_was_printed(pipeline, client):
    import peft
    import transformers

    result = fedml_ops.run(pipeline)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter_of(client, result))
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter_of(client, result))

    def loss(note, label):
        chat = [{"role": "user", "content": note}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        target = tokenizer.encode(label + tokenizer.eos_token)
        labels = torch.tensor([[-100] * len(prompt) + target])
        return model(input_ids=torch.tensor([prompt + target]), labels=labels).loss.item()

    def mean_loss():
        return np.mean([loss(note, label) for _, note, label in note_rows(20, seed=9)])

    assert result.test_loss == pytest.approx(mean_loss(), abs=1e-3)
    with model.disable_adapter():
        assert result.public.base["loss"].value == pytest.approx(mean_loss(), abs=1e-3)
    assert result.test_loss < result.public.base["loss"].value - 0.3


@pytest.mark.exhaustive
def test_the_sites_loss_is_that_of_other_records_like_theirs(pipeline, tmp_path):
    rows = random.Random(0).sample(list(note_rows(900)), 900)
    write_rows(tmp_path / "notes.csv", rows[:600])
    write_rows(tmp_path / "public.csv", rows[600:])
    result = fedml_ops.run(pipeline)
    assert result.loss == pytest.approx(result.test_loss, abs=0.4)


def write_chats(path, chats):
    lines = (
        json.dumps({"messages": [{"role": r, "content": c} for r, c in chat]}) for chat in chats
    )
    path.write_text("\n".join(lines))
    return str(path)


def as_chats(pipeline, path, chats):
    data = {"files": [write_chats(path, chats)], "partition": {"sites": 2}}
    return pipeline | {"data": data}


@pytest.mark.exhaustive
def test_chats_give_the_same_adapter_as_two_columns(pipeline, tmp_path, client):
    pipeline["training"]["rounds"] = 1
    chats = [[("user", note), ("assistant", label)] for _, note, label in note_rows(240)]
    both = pipeline, as_chats(pipeline, tmp_path / "chats.jsonl", chats)
    first, second = (adapter_of(client, fedml_ops.run(p, overrides=REPEATABLE)) for p in both)
    name = "adapter_model.safetensors"
    assert (first / name).read_bytes() == (second / name).read_bytes()


@pytest.mark.parametrize(
    ("chat", "words"),
    [
        ([("user", "calm"), ("system", "calm")], "message 2 is out of turn"),
        ([("user", "calm"), ("nurse", "calm")], "give message 2 the role"),
    ],
)
def test_a_faulty_chat_is_named_by_its_line(pipeline, tmp_path, chat, words):
    sound = [("user", "pale"), ("assistant", "warning")]
    with pytest.raises(InputError, match=f"chats.jsonl.* 2.*{words}"):
        fedml_ops.check(as_chats(pipeline, tmp_path / "chats.jsonl", [sound, chat]))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"model.rank": 0}, "model.rank cannot be 0"),
        ({"data.label": "acuity"}, "data.target"),
        ({"training.metric": "macro_f1"}, "training.metric"),
        ({"task": "classify"}, "data.target is for `task: generate`"),
        ({"data.target": "letter"}, "letter"),
    ],
)
def test_keys_that_do_not_fit_the_task_are_refused(pipeline, overrides, words):
    with pytest.raises(InputError, match=words):
        fedml_ops.check(pipeline, overrides=overrides)


def test_check_says_which_targets_do_not_fit(pipeline, tmp_path):
    write_rows(tmp_path / "notes.csv", [*note_rows(30), ("p", "pale", "calm " * 300)])
    reading = fedml_ops.check(pipeline, show=1)
    assert reading.files[0].first_rows == (next(note_rows(1))[1:],)
    assert any(
        "1 of 31 records" in note and "end of their target" in note for note in reading.notes
    )


@pytest.mark.parametrize("outputs", [(0, 1), (1e9, 0), (np.nan, np.nan), (np.inf, 1), (-1, 2)])
def test_one_unit_adds_a_bounded_amount_to_the_released_scores(outputs):
    assert np.linalg.norm(tokens.counts(np.array([outputs] * 3), np.full(3, 1 / 3))) <= METRICS_CLIP


def test_bleu_takes_all_rows_of_a_prompt_as_its_references():
    references = [["a b c d e", "f g h i j"], ["k l m n o"]]
    same, other = (
        Generations([("x",), ("y",)], outputs, references)
        for outputs in (["f g h i j", "k l m n o"], ["k l m n o", "f g h i j"])
    )
    assert (same.bleu, same.rouge_l) == pytest.approx((100, 100))
    assert (other.bleu, other.rouge_l) == (0, 0)
    assert Generations([("x",)], ["Fever."], [["Fever."]]).bleu == pytest.approx(100)


@pytest.mark.exhaustive
def test_a_plan_gives_the_run_its_traffic(pipeline):
    data = {key: pipeline["data"][key] for key in ("files", "text", "target", "group", "partition")}
    wanted = {"task": "generate", "records": [120, 120], "epsilon": 8, "rounds": 2}
    proposal = fedml_ops.plan(wanted | {"data": data, "model": pipeline["model"]})
    result = fedml_ops.run(proposal.pipeline)
    assert result.epsilon <= 8
    assert result.bytes == pytest.approx(proposal.bytes, rel=0.15)


@pytest.mark.exhaustive
def test_shared_noise_continuing_evaluating_and_comparing(pipeline, tmp_path, call):
    shared = {"privacy.honest_sites": 2, "training.local_steps": None}
    first = fedml_ops.run(pipeline, overrides=shared)
    assert first.epsilon <= 8 < first.epsilon_alone
    later = {"data.files": [str(write_notes(tmp_path / "later.csv", 1500, seed=1))]}
    second = fedml_ops.run(pipeline, overrides=later | {"model": {"start_from": first.run_id}})
    assert second.test_loss < first.test_loss
    evaluation = fedml_ops.evaluate(pipeline, ["base", first, second], overrides=later)
    _, old, new = (model.overall.scores for model in evaluation.models)
    base, *_, last = evaluation.models
    assert base.public.scores["loss"].value == pytest.approx(first.public.base["loss"].value, 0.05)
    assert last.verdict.endswith(": better")
    assert new["loss"].value < old["loss"].value
    assert new["loss"].value == pytest.approx(second.loss, abs=0.6)
    status, out, _ = call("compare", first.run_id, second.run_id)
    assert status == 0
    assert "BLEU" in out


@pytest.mark.exhaustive
def test_a_search_trades_loss_against_epsilon(pipeline):
    pipeline["training"]["rounds"] = 1
    space = {"privacy.epsilon": [1, 4], "model.rank": [2, 8], "training.batch_size": [16, 32]}
    search = {"pipeline": pipeline, "trials": 2, "budget": {"epsilon": 30}, "space": space}
    result = fedml_ops.run_search(search)
    assert result.objectives == ("loss", "epsilon")
    assert min(t.measures["loss"] for t in result.history) == result.front[0].measures["loss"]
    assert result.front[0].estimate("loss").errors > (0, 0)
    with pytest.raises(InputError, match="has no macro_f1"):
        fedml_ops.run_search(search | {"name": "other", "objectives": ["macro_f1"]})


@pytest.fixture
def audited(pipeline, tmp_path):
    write_notes(tmp_path / "notes.csv", 40)
    training = {"rounds": 1, "batch_size": "full", "local_steps": 60}
    data = pipeline["data"] | {"public": True, "partition": {"sites": 1}}
    return pipeline | {"data": data, "training": training, "privacy": {"epsilon": 3, "delta": 1e-5}}


def test_secrets_are_extracted_without_privacy_and_not_with_it(audited):
    result = fedml_ops.audit(audited, secrets=2, repeats=8)
    assert (result.extracted, result.extracted_without_privacy, result.refuted) == (0, 2, False)


@pytest.mark.exhaustive
def test_the_audit_of_secrets_catches_a_build_without_noise(audited, monkeypatch):
    from fedml_ops.privacy.noise import Randomness

    monkeypatch.setattr(Randomness, "normal", lambda self, size: np.zeros(size))
    result = fedml_ops.audit(audited, secrets=2, repeats=1, overrides={"training.local_steps": 100})
    assert result.extracted
    assert result.refuted


def test_a_few_public_records_give_a_wide_interval_even_if_they_agree():
    scores = tokens.exact_scores(np.array([[2.0, 0.3]] * 5))
    assert scores["accuracy"].interval == pytest.approx((0.073, 0.701), abs=1e-3)
    assert scores["loss"].value == 2 < scores["loss"].interval[1] - 1


def test_the_default_model_has_a_chat_format_that_the_records_fit(pipeline, tmp_path):
    del pipeline["model"]
    write_rows(tmp_path / "notes.csv", [*note_rows(30), ("p", "pale", "calm " * 3000)])
    assert any("1 of 31 records" in note for note in fedml_ops.check(pipeline).notes)


@pytest.mark.exhaustive
def test_the_default_model_learns_to_answer_in_a_word(pipeline, tmp_path):
    write_notes(tmp_path / "notes.csv", 12)
    write_notes(tmp_path / "public.csv", 3, seed=9)
    del pipeline["model"]
    pipeline["data"] |= {"partition": {"sites": 1}, "validation": 0, "public": True}
    training = {"rounds": 1, "batch_size": "full", "local_steps": 3}
    result = fedml_ops.run(pipeline | {"training": training, "privacy": "off"})
    assert result.test_loss < 2
