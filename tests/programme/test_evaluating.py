"""`evaluate`, and promotion by what it released."""

import json
from pathlib import Path

import pandas as pd
import pytest

import fedml_ops
from fedml_ops.site.evaluation import EvaluationSession
from tests.bench import Bench
from tests.site.oracle import Oracle
from tests.support import interrupt, write_yaml

CHAMPION = "models:/triage@champion"


def test_a_challenger_on_new_data_is_promoted_by_a_paired_evaluation(
    consortium, client, call, tmp_path, monkeypatch
):
    oracle, two = Oracle(monkeypatch), ("normal", "warning")
    first = consortium.pipeline({"north": [consortium.extract(range(300), two)]}, labels=two)
    champion = fedml_ops.run(first, overrides={"privacy.epsilon": 8, "training.rounds": 2})
    consortium.register(champion)
    sites = {"north": range(200, 900), "south": range(1000, 1700)}
    second = consortium.pipeline(sites, CHAMPION, epsilon=8)
    challenger = fedml_ops.run(second, overrides={"training": {"rounds": 4, "local_steps": 10}})
    assert "give --evaluation" in consortium.register(challenger).decision

    wrong = range(2000, 2700)
    second["data"]["sites"]["odd"] = consortium.extract(wrong, swapped=wrong)
    file, before = write_yaml(tmp_path / "q2.yaml", second), fedml_ops.usage(site="north").spent
    options = ("--set", "privacy.epsilon=4", "--set", "data.validation=0.5", "--json")
    assert json.loads(call("evaluate", file, CHAMPION, "--dry-run", *options)[1])["run_id"] is None
    assert fedml_ops.usage(site="north").spent == before
    status, out, said = call("evaluate", file, CHAMPION, challenger.run_id, *options)
    found = fedml_ops.Evaluation.model_validate_json(out)
    assert (status, found.epsilon) == (0, pytest.approx(4, abs=1e-3))
    assert found.total.epsilon > before.epsilon
    assert "does worse at odd" in said
    assert found.models[1].sites["south"].difference.low > 0.1
    trained = oracle.trained([champion.run_id, challenger.run_id])
    assert oracle.patients(found.run_id).isdisjoint(trained)
    assert len(oracle.patients(found.run_id)) > 500
    logged = client.get_run(found.run_id).data.metrics
    assert (
        logged["site/odd/model_2/accuracy"] == found.models[1].sites["odd"].scores["accuracy"].value
    )

    bench = Bench(None, client)
    whole = bench.record(found.run_id).read_text()
    bench.edit(bench.record(found.run_id), lambda record: record["sites"].pop("odd"))
    with pytest.raises(fedml_ops.RefusedError, match="report of site 'odd' is missing"):
        consortium.register(challenger, evaluation=found.run_id)
    bench.record(found.run_id).write_text(whole)
    with pytest.raises(fedml_ops.InputError, match="is no evaluation"):
        consortium.register(challenger, evaluation=champion.run_id)
    by_f1 = consortium.register(challenger, evaluation=found.run_id, metric="macro_f1")
    assert "did not measure macro_f1" in by_f1.decision
    public = consortium.extract(range(5000, 5200))
    assert consortium.register(challenger, public_validation=public, dry_run=True).promoted
    promoted = consortium.register(challenger, evaluation=found.run_id)
    assert (promoted.champion, "the difference is +0." in promoted.decision) == (2, True)
    assert not consortium.register(champion, evaluation=found.run_id).promoted
    unscored, registry = fedml_ops.run(second), bench.registry()
    with pytest.raises(fedml_ops.InputError, match="did not score the adapter of this run"):
        consortium.register(unscored, evaluation=found.run_id)
    assert bench.registry() == registry


def test_on_public_data_it_is_exact_and_free(consortium):
    runs = [fedml_ops.run(consortium.pipeline({"north": range(80)}, epsilon=e)) for e in (0.3, 8)]
    spent, file = fedml_ops.budget(), consortium.extract(range(900, 1000))
    pipeline = consortium.pipeline({"any": [file]}, public=True)
    found = fedml_ops.evaluate(pipeline, runs, overrides={"training.metric": "macro_f1"})
    truth = pd.read_csv(file)["label"]
    right = [(fedml_ops.predict(run, file).to_frame().iloc[:, 3] == truth).mean() for run in runs]
    assert [model.overall.scores["accuracy"].value for model in found.models] == pytest.approx(
        right
    )
    f1 = [model.overall.scores["macro_f1"].value for model in found.models]
    assert found.models[1].overall.difference.value == pytest.approx(f1[1] - f1[0])
    assert (found.epsilon, fedml_ops.budget()) == (0, spent)
    assert list(found.to_frame()["site"]) == ["all sites", "any"] * 2


def test_no_site_pays_until_all_are_ready(consortium):
    pipeline = consortium.pipeline({"north": range(80), "south": range(100, 180)})
    run = fedml_ops.run(pipeline)
    spent = [account.spent for account in fedml_ops.budget()]
    with interrupt(EvaluationSession, "answer", lambda site, _: site._books.data.name == "south"):
        fedml_ops.evaluate(pipeline, run)
    assert [account.spent for account in fedml_ops.budget()] == spent
    assert not any(run.running for account in fedml_ops.budget() for run in account.runs)
    with pytest.raises(fedml_ops.InputError, match="the same one"):
        fedml_ops.evaluate(pipeline, [run, run.run_id])
    with pytest.raises(fedml_ops.InputError, match="No site holds back"):
        fedml_ops.evaluate(pipeline, run, overrides={"data.validation": 0})


@pytest.mark.exhaustive(routine=["1"])
@pytest.mark.parametrize("honest_sites", [1, 2])
def test_an_interrupted_evaluation_resumes_and_pays_once(consortium, call, honest_sites):
    pipeline = consortium.pipeline({"north": range(80), "south": range(100, 180)})
    pipeline["training"], pipeline["privacy"]["honest_sites"] = (
        {"rounds": 1, "local_steps": 1},
        honest_sites,
    )
    run = fedml_ops.run(pipeline)
    planned = fedml_ops.evaluate(pipeline, run, dry_run=True).total
    with interrupt(EvaluationSession, "_score"):
        fedml_ops.evaluate(pipeline, run, run_name="check")
    status, out, _ = call("run", "--resume", "check", "--json")
    found = fedml_ops.Evaluation.model_validate_json(out)
    assert (status, found.total, list(found.models[0].sites)) == (0, planned, ["north", "south"])
    assert [len(account.runs) for account in fedml_ops.budget()] == [2, 2]
    with pytest.raises(fedml_ops.InputError, match="has finished"):
        fedml_ops.resume("check")


def test_an_evaluation_that_cannot_serve_stops_before_it_pays(consortium, tmp_path):
    files = {"north": [consortium.extract(range(80))]}
    run = fedml_ops.run(consortium.pipeline(files, validation=0))
    spent, policy = fedml_ops.budget(), {"epsilon": 9, "delta": 1e-5, "metric": "macro_f1"}
    with pytest.raises(fedml_ops.RefusedError, match="nothing to score"):
        fedml_ops.evaluate(consortium.pipeline(files), run)
    with pytest.raises(fedml_ops.RefusedError, match=r"training\.metric: macro_f1"):
        fedml_ops.evaluate(consortium.pipeline({"north": range(100, 180)}), run, policy=policy)
    assert fedml_ops.budget() == spent


def test_a_site_signs_that_it_cannot_tell_who_was_trained_on(consortium):
    notes = Path(consortium.extract(range(200)))
    pipeline = consortium.pipeline({"north": [str(notes)]})
    runs = [fedml_ops.run(pipeline) for _ in range(2)]
    consortium.register(runs[0])
    notes.write_text(notes.read_text().replace("MRN", "NEW"))
    found = fedml_ops.evaluate(pipeline, runs, overrides={"data.new_ids": True})
    with pytest.raises(fedml_ops.RefusedError, match="cannot tell"):
        consortium.register(runs[1], evaluation=found.run_id)
