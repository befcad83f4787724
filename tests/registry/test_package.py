"""The package is the model that the sites scored."""

import json

import mlflow.pyfunc
import numpy as np
import pytest
import transformers
from mlflow import MlflowClient

import fedml_ops
from fedml_ops import InputError, RefusedError
from fedml_ops.registry import files
from tests.support import SIGNS, build_tiny_model, interrupt, note_rows, write_notes, write_rows

RELATIVE = {"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
SPECIAL_IDS = {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
FAMILIES = {
    "bert": {},
    "distilbert": {},
    "roberta": {},
    "xlm-roberta": {},
    "camembert": {},
    "electra": {},
    "albert": {},
    "mpnet": {},
    "big_bird": {"block_size": 4, "num_random_blocks": 1},
    "deberta": {"pooler_hidden_size": 32},
    "deberta-v2": {"pooler_hidden_size": 32, "position_biased_input": False} | RELATIVE,
    "modernbert": SPECIAL_IDS,
}
QUICK = {"training": {"rounds": 1, "local_steps": 3, "batch_size": "full"}}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def train(bench, folder, head="centred", **model):
    model = {"name": str(folder), "rank": 2, "head": head, "max_length": 32} | model
    test = write_notes(folder.parent / "test.csv", 40, seed=7)
    data = bench.pipeline["data"] | {"public_test": str(test), "sample": 40}
    return fedml_ops.run(bench.pipeline | QUICK | {"model": model, "data": data}), test


def assert_serves_what_was_scored(bench, result, test):
    certificate = bench.register(result.run_id).certificate
    rows = fedml_ops.predict("triage", test).rows
    assert np.mean([row[2] == row[3] for row in rows]) == result.test_accuracy
    assert certificate.forms["adapter"].accuracy == result.test_accuracy


@pytest.mark.exhaustive(routine=["distilbert-stock"])
@pytest.mark.parametrize("head", ["centred", "stock"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_registers_and_predicts_as_it_was_scored(bench, tmp_path, family, head):
    """Saved as after masked-LM training, and so without a pooler."""
    base = build_tiny_model(
        tmp_path / "base", family, kind="AutoModelForMaskedLM", **FAMILIES[family]
    )
    assert_serves_what_was_scored(bench, *train(bench, base, head))


def test_a_pad_token_and_segments_that_only_the_tokenizer_knows(bench, tmp_path, tiny_model):
    base = build_tiny_model(tmp_path / "base", "roberta", type_vocab_size=1)
    edit(base / "config.json", pad_token_id=None)
    transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(base)
    bench.pipeline["data"]["text"] = ["note", "patient"]
    assert_serves_what_was_scored(bench, *train(bench, base))


def test_a_token_without_an_embedding_is_refused_before_any_record_meets_it(bench, tmp_path):
    base = build_tiny_model(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(base)
    write_rows(tmp_path / "notes.csv", [*note_rows(99), ("p", "a zebra", "normal")])
    with pytest.raises(InputError, match="token 'zebra', for which the model has no embedding"):
        bench.run({"model.name": str(base)})
    assert fedml_ops.budget() == []


def test_a_tokenizer_that_cannot_be_served_is_in_the_plan(bench, tmp_path):
    base = build_tiny_model(tmp_path / "base")
    for file in base.glob("tokenizer*"):
        file.unlink()
    words = ["<unk>", "<pad>", "<cls>", "<eos>", "<mask>", *SIGNS]
    (base / "vocab.txt").write_text("\n".join(words))
    transformers.EsmTokenizer(str(base / "vocab.txt")).save_pretrained(base)
    own = {"model.name": str(base)}

    (warning,) = fedml_ops.dry_run(bench.pipeline, overrides=own).warnings
    assert "cannot be registered: its model's tokenizer exists only in Python" in warning
    with pytest.raises(RefusedError, match="exists only in Python"):
        bench.run(own, policy={"epsilon": 8, "delta": 1e-5})


def test_all_that_decides_the_outputs_is_pinned(bench, tmp_path, restore):
    base = build_tiny_model(tmp_path / "base")
    first, notes = train(bench, base)
    bench.register(first.run_id)
    notes.write_text(notes.read_text().replace("calm", "CALM"))
    answers = fedml_ops.predict("triage", notes).rows
    for file, change, part in [
        ("tokenizer_config.json", {"do_lower_case": False}, "tokenizer"),
        ("config.json", {"hidden_act": "relu"}, "config"),
        ("config.json", {"num_attention_heads": 4}, "config"),
    ]:
        restore(base)
        edit(base / file, **change)
        with pytest.raises(InputError, match=f"has changed since training, in its {part}"):
            bench.register(first.run_id, name="other")

    edit(base / "tokenizer_config.json", do_lower_case=False)
    edit(base / "config.json", hidden_act="relu")
    fedml_ops.export("triage", tmp_path / "merged", form="merged")
    for model in ("triage", tmp_path / "merged"):
        found = [row[-3:] for row in fedml_ops.predict(model, notes).rows]
        assert np.allclose(found, [row[-3:] for row in answers], atol=1e-4)


def test_a_package_that_answers_otherwise_is_not_registered_exported_or_loaded(
    bench, tmp_path, monkeypatch, registered
):
    with monkeypatch.context() as patch:  # As a later release of a library might.
        patch.setattr("torch.nn.functional.normalize", lambda vectors, **_: vectors.flip(-1))
        assert "does not give the outputs" in bench.refusal(registered.run_id, name="other")
        for form in ("bundle", "merged", "int8"):
            with pytest.raises(RefusedError, match="does not give the outputs"):
                fedml_ops.export("triage", tmp_path / form, form=form)
        with pytest.raises(ValueError, match="does not give the outputs"):
            mlflow.pyfunc.load_model(str(bench.model(1)))


def test_a_model_with_changed_or_later_files_is_refused_though_its_hashes_fit(
    bench, tmp_path, restore, registered
):
    folder, notes = bench.model(1), tmp_path / "notes.csv"
    payload, other = folder / files.PAYLOAD, {"texts": [["calm"]], "logits": [[0, 0, 0]]}
    for name, change, message, commands in [
        ("serving.json", {"format_version": 99}, "later format", ("verify", "predict")),
        ("adapter/classifier.json", {"format_version": 99}, "later format", ("predict",)),
        ("serving.json", {"probe": other}, "outputs that its sites", ("verify", "predict")),
        ("serving.json", {"probe": None}, "lacks the outputs", ("verify",)),
        ("tokenizer.json", {"normalizer": None}, "not the one that it was trained", ("verify",)),
    ]:
        restore(folder)
        edit(payload / name, **change)
        edit(folder / "certificate.json", files=files.model_hashes(folder))
        for command in commands:
            with pytest.raises(RefusedError, match=message):
                getattr(fedml_ops, command)("triage", *[notes] * (command == "predict"))


def test_a_version_whose_registration_was_killed_is_removed_by_the_next(
    bench, monkeypatch, trained
):
    run_id = trained.run_id
    with monkeypatch.context() as patch, interrupt(MlflowClient, "create_model_version"):
        patch.setattr(MlflowClient, "delete_model_version", lambda *_: None)
        bench.register(run_id)
    assert bench.register(run_id).created
    (version,) = bench.client.search_model_versions()
    assert fedml_ops.verify(f"models:/triage/{version.version}").certificate.run_id == run_id
