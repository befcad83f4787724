import csv
import json
import shutil
from pathlib import Path

import pytest

import fedml_ops
from fedml_ops import InputError, RefusedError, run_search
from fedml_ops.model import backbone
from fedml_ops.site.training import TrainingSession
from tests.search.checks import charges, epsilons_after_each_charge, plain_study
from tests.support import write_notes, write_yaml


def artifact(client, run_id, name):
    return Path(client.download_artifacts(run_id, name))


def states(result):
    return [trial.state for trial in result.history]


def test_a_search_is_tracked_linked_and_within_its_budget(search, client):
    search["space"]["model.pool_layers"] = [[1, 3], [2]]
    search |= {"trials": 7, "sampler": "gp", "stop_early": False}
    backbone._load.cache_clear()
    result = run_search(search)
    assert backbone._load.cache_info().misses == 1

    assert states(result) == ["finished"] * 7
    own = max(trial.values["epsilon"] for trial in result.history)
    assert own < result.epsilon_spent <= epsilons_after_each_charge()[-1] <= 8
    assert (result.spent.limit, result.spent.certified) == (8, True)

    study, members = plain_study(), {trial.run_id for trial in result.front}
    assert study.user_attrs["mlflow_run_id"] == result.run_id
    assert {trial.user_attrs["mlflow_run_id"] for trial in study.best_trials} == members
    experiment = [client.get_run(result.run_id).info.experiment_id]
    children = client.search_runs(experiment, f"tags.mlflow.parentRunId = '{result.run_id}'")
    assert len(children) == 7
    for run in children:
        trial = study.trials[int(run.data.tags["fedml_ops.trial"])]
        assert trial.user_attrs["mlflow_run_id"] == run.info.run_id
        assert run.data.params["privacy.epsilon"] == str(trial.params["privacy.epsilon"])
        assert run.data.tags["fedml_ops.study"] == "notes"
        assert run.data.metrics["search_epsilon"] == result.epsilon_spent
    tagged = client.search_runs(experiment, "tags.`fedml_ops.front` = 'true'")
    assert {run.info.run_id for run in tagged} == members

    rows = csv.DictReader(artifact(client, result.run_id, "front.csv").read_text().splitlines())
    assert {row["run_id"] for row in rows} == members
    assert artifact(client, result.run_id, "front.png").read_bytes().startswith(b"\x89PNG")
    plan = fedml_ops.dry_run(artifact(client, result.run_id, "recommended.yaml"))
    assert plan.recipe.guarantee.epsilon == result.recommended.params["privacy.epsilon"]


@pytest.mark.exhaustive
def test_it_stops_when_nothing_fits_and_pays_for_the_centre_once(search, client, tmp_path):
    search["pipeline"]["data"]["public_test"] = str(write_notes(tmp_path / "test.csv", 30, seed=9))
    search |= {"trials": 50, "space": {"privacy.epsilon": 3, "privacy.clip": {"low": 1, "high": 2}}}
    assert fedml_ops.plan_search(search).trials_that_fit == 5
    result = run_search(search | {"stop_early": False})
    assert (result.trials, result.ended) == (5, "no further trial fits the budget")
    assert 7 < epsilons_after_each_charge()[-1] <= 8

    first, second, *_ = result.history
    assert {run for run, _, release in charges() if release["kind"] == "centre"} == {first.run_id}
    record = json.loads(artifact(client, second.run_id, "privacy.json").read_text())
    assert all(site["report"]["plan"]["reused"] for site in record["sites"].values())
    assert 2.99 < second.measures["epsilon"] <= 3
    assert "test_accuracy" not in client.get_run(first.run_id).data.metrics


@pytest.mark.exhaustive
def test_a_centre_is_reused_only_for_the_same_features(search):
    space = {"privacy.epsilon": 2, "model.alpha": [1, 2], "model.pool_layers": [[1], [3]]}
    result = run_search(search | {"space": space, "trials": 4, "stop_early": False})
    paid = {run for run, _, release in charges() if release["kind"] == "centre"}
    layers = [trial.params["model.pool_layers"] for trial in result.history if trial.run_id in paid]
    assert (result.trials, sorted(layers)) == (4, [[1], [3]])


@pytest.mark.exhaustive
def test_a_setting_that_cannot_fit_or_work_is_rejected_for_free(search):
    search["pipeline"]["model"]["rank"] = 2
    # Small sampled batches cost the filter far more than their ε, and two rounds leave LoRA none.
    search["pipeline"]["training"] = {"head_rounds": 2, "local_steps": 2}
    space = {"privacy.epsilon": 4, "training.batch_size": [2, "full"], "training.rounds": [2, 3]}
    result = run_search(search | {"space": space, "trials": 4})
    outcomes = {tuple(trial.params.values())[1:]: trial for trial in result.history}
    assert outcomes.pop(("full", 3)).state == "finished"
    assert "leaves LoRA none" in outcomes[2, 2].reason
    assert "budget" in outcomes[2, 3].reason
    assert {(trial.state, trial.run_id) for trial in outcomes.values()} == {("rejected", None)}
    assert len({run for run, _, _ in charges()}) == 1
    assert result.ended == "the sampler offers no new setting that fits"


def test_no_trial_is_admitted_whole_and_a_refusal_leaves_no_study_behind(search, tmp_path):
    """Under a Rényi filter, ε = 7.9 fits 8 by its PLD alone, and would leave no other trial."""
    search["pipeline"]["training"]["batch_size"] = 16
    for attempt in (fedml_ops.plan_search, run_search):
        with pytest.raises(RefusedError, match="No trial is feasible"):
            attempt(search | {"space": {"privacy.epsilon": 7.9}})
    with pytest.raises(InputError, match="does not exist"):
        run_search(search, overrides={"model.name": str(tmp_path / "missing")})
    assert len(run_search(search | {"trials": 1}).front) == 1


def test_a_lifetime_budget_paces_the_search_too(search, tmp_path):
    fedml_ops.set_budget(write_yaml(tmp_path / "notes.yaml", search["pipeline"]), epsilon=3)
    search["budget"]["scope"] = "per_trial"
    result = run_search(search)
    assert result.trials == 2
    assert epsilons_after_each_charge()[-1] <= 3


def test_a_stopped_trial_pays_only_for_its_rounds(search, client):
    space = {"privacy.epsilon": 2, "training.rounds": [2, 12]}
    result = run_search(search | {"space": space, "constraints": {"bytes": {"max": 50_000}}})
    short, long = sorted(result.history, key=lambda trial: trial.params["training.rounds"])
    assert (short.state, long.state, result.front) == ("finished", "stopped", (short,))
    last = max(release["round"] for run, _, release in charges() if run == long.run_id)
    assert long.reason == f"after round {last}, it cannot meet the constraint on bytes"
    assert last <= 2
    assert long.measures["epsilon"] < 1.5
    assert client.get_run(long.run_id).data.tags["fedml_ops.trial_state"] == "stopped"


@pytest.mark.exhaustive
def test_per_trial_shows_the_composed_epsilon(call, search, tmp_path):
    search["budget"] = {"epsilon": 3, "scope": "per_trial"}
    search["space"]["privacy.epsilon"]["low"] = 2.5
    status, out, err = call("search", write_yaml(tmp_path / "s.yaml", search), "--json")
    summary = json.loads(out)
    assert (status, summary["study"], summary["trials"]) == (0, "notes", 2)
    assert all(trial["values"]["epsilon"] <= 3 for trial in summary["history"])
    assert summary["epsilon_spent"] > 3.6
    assert {"run_id", "params", "values"} <= summary["front"][0].keys()
    assert "an estimate" in err.partition("The whole search")[2].splitlines()[0]

    rows = fedml_ops.compare(study="notes").rows
    shown = {(row.search_epsilon, row.search_is_certified) for row in rows}
    assert shown == {(summary["epsilon_spent"], False)}
    assert "costs the whole search's ε" in call("compare", "--study", "notes")[1]


def test_a_budget_with_a_large_delta_draws_a_warning(search):
    assert "above 1/n" not in str(fedml_ops.plan_search(search).warnings)
    warning, *_ = fedml_ops.plan_search(search, overrides={"budget.delta": 0.05}).warnings
    assert "above 1/n" in warning
    assert "budget.delta" in warning


@pytest.mark.exhaustive
def test_without_a_feasible_trial_it_exits_with_3(call, search, tmp_path):
    search |= {"trials": 1, "stop_early": False, "constraints": {"accuracy": {"min": 1}}}
    status, out, err = call("search", write_yaml(tmp_path / "s.yaml", search), "--json")
    assert (status, json.loads(out)["front"]) == (3, [])
    assert "No trial is feasible (1 finished)" in err
    assert plain_study().best_trials == []


@pytest.mark.exhaustive
def test_the_final_run_gets_the_share_that_was_kept(search, client):
    search["budget"]["final_share"] = 0.5
    search["space"]["privacy.epsilon"] = {"low": 2, "high": 8}
    result = run_search(search)
    assert result.final.epsilon > 4.95  # Half of the filter's capacity pays for that.
    assert 7.9 < epsilons_after_each_charge()[-1] <= 8
    run = client.get_run(result.final.run_id).data
    assert run.tags["fedml_ops.study"] == "notes"
    assert run.params["training.rounds"] == str(result.recommended.params["training.rounds"])
    assert run_search(search).final == result.final


def test_a_search_on_a_stand_in_charges_one_private_run(search, tmp_path):
    private = search["pipeline"]["data"] | {"public": True}
    with pytest.raises(InputError, match="private records of the pipeline"):
        run_search(search | {"stand_in": private})
    public = private | {"files": [str(write_notes(tmp_path / "public.csv", 240, seed=5))]}
    result = run_search(search | {"stand_in": public, "trials": 1})
    assert {run for run, _, _ in charges()} == {result.final.run_id}
    assert result.epsilon_spent == result.final.epsilon
    assert result.final.epsilon == pytest.approx(result.recommended.values["epsilon"], abs=0.01)
    assert (result.recommended.accuracy_noise, result.final.accuracy_noise > 0) == (0, True)


@pytest.mark.exhaustive
def test_resuming_continues_the_same_study_and_cohort(search, client):
    search["pipeline"]["data"] = {"synthetic": "vitals"}
    first = run_search(search | {"trials": 1})
    assert run_search(search | {"trials": 1}).history == first.history
    plain_study().enqueue_trial({"privacy.epsilon": 1.25})
    second = run_search(search | {"trials": 3})
    assert (second.run_id, second.history[:1]) == (first.run_id, first.history)
    assert second.history[1].params["privacy.epsilon"] == 1.25
    assert len({json.dumps(trial.params) for trial in second.history}) == 3
    assert client.get_run(first.run_id).info.status == "FINISHED"
    (account,) = fedml_ops.budget()
    assert (len(account.runs), account.spent.certified) == (3, True)


@pytest.mark.exhaustive
def test_a_study_refuses_another_definition_ledger_or_store(search, tmp_path, monkeypatch, client):
    run_search(search | {"trials": 1})
    shutil.copytree(tmp_path / "site-home", tmp_path / "copy")
    result, before = run_search(search | {"trials": 2}), charges()
    for change, message in [
        ({"budget.epsilon": 9}, r"budget\.epsilon: 8\.0 → 9\.0"),
        ({"space.training.rounds": [1, 5]}, r"space\.training\.rounds: \[1, 2\] → \[1, 5\]"),
        ({"space.privacy.clip": [1, 2]}, r"space\.privacy\.clip: not set"),
        ({"training.local_steps": 6}, r"pipeline\.training\.local_steps: 5 → 6"),
    ]:
        with pytest.raises(InputError, match=message):
            run_search(search, overrides=change)
    for other, message in (("new", "another ledger"), ("copy", "an older copy")):
        with monkeypatch.context() as patch:
            patch.setenv("FEDML_OPS_SITE_HOME", str(tmp_path / other))
            with pytest.raises(RefusedError, match=message):
                run_search(search)
    client.delete_run(result.run_id)
    with pytest.raises(InputError, match="this store lacks or has deleted"):
        run_search(search)

    (tmp_path / "mlruns" / "studies.db").unlink()
    with pytest.raises(RefusedError, match="with a total of ε = 8"):
        run_search(search, overrides={"budget.epsilon": 9})
    assert charges() == before
    assert run_search(search | {"trials": 1}).epsilon_spent > result.epsilon_spent


def test_a_failed_trial_is_charged_and_its_error_text_is_not_kept(
    search, monkeypatch, tmp_path, caplog
):
    train, faults = TrainingSession._update, [fedml_ops.FedmlOpsError("SECRET")]

    def failing(self, *step):
        update = train(self, *step)
        if faults:
            raise faults.pop()
        return update

    monkeypatch.setattr(TrainingSession, "_update", failing)
    result = run_search(search | {"trials": 2})
    assert states(result) == ["failed", "finished"]
    assert "Trial 0 failed: SECRET" in caplog.text
    assert result.history[0].run_id in {run for run, _, _ in charges()}
    files = (path for path in (tmp_path / "mlruns").rglob("*") if path.is_file())
    assert not [path for path in files if b"SECRET" in path.read_bytes().replace(b"_SECRET", b"")]

    faults += [fedml_ops.FedmlOpsError("again")] * 3
    with pytest.raises(fedml_ops.FedmlOpsError, match="again"):
        run_search(search | {"trials": 9})


@pytest.mark.parametrize(
    ("url", "message"),
    [("mysql://u:hunter2@127.0.0.1/x", "must look like"), ("sqlite:///{}", "tables collide")],
)
def test_a_wrong_study_url_is_named(search, monkeypatch, tmp_path, url, message):
    monkeypatch.setenv("FEDML_OPS_STUDY_URL", url.format(tmp_path / "mlruns" / "mlflow.db"))
    with pytest.raises(InputError, match=message) as error:
        run_search(search)
    assert "hunter2" not in str(error.value)
