import csv
import json
import math
import statistics

import pytest
import scipy.stats

import fedml_ops
from fedml_ops import InputError, RefusedError
from fedml_ops.config.settings import Settings
from fedml_ops.reporting.png import png
from fedml_ops.runs.results import Mean
from fedml_ops.tracking.store import Store
from fedml_ops.tracking.tracked_run import TrackedRun
from tests.support import write_yaml

NOTEBOOK = {
    "accuracy": 11 / 30,
    "baseline_random": 1 / 3,
    "epsilon": 9.991,
    "parameters_total": 66_955_779,
    "parameters_trained": 666_627,
    "bytes_total": 80e6,
    "latency_p95_ms": 25.8,
    **{f"site/{site}/epsilon": 9.991 for site in "abc"},
}
"""The published figures of the lab notebook whose composite score this is."""


@pytest.fixture
def log(client):
    """Logs a run of five rounds, and returns its id."""

    def log(name, params=None, chosen=5, earlier=None, **metrics):
        with TrackedRun.start(Store(Settings.load()), "lab", name=name) as run:
            run.log_params({"privacy.epsilon": 10, "model.rank": 4} | (params or {}))
            run.log_metrics(earlier or {}, step=2)
            run.log_metrics(NOTEBOOK | metrics | {"chosen_round": chosen}, step=5)
        return run.id

    return log


def test_the_composite_score_is_the_notebooks_and_its_weights_can_change(log):
    def composite(**options):
        return fedml_ops.compare([run], **options).rows[0].metrics["composite"].value

    run = log("baseline")
    assert composite() == pytest.approx(71.2, abs=0.05)
    assert composite(budget=9.991 / 2) == pytest.approx(61.2, abs=0.05)
    others = ("privacy", "parameters", "communication", "latency", "memory")
    assert composite(weights=dict.fromkeys(others, 0)) == pytest.approx(5)


def test_traffic_is_judged_against_every_aggregation(log):
    weights = dict.fromkeys(("utility", "privacy", "parameters", "latency", "memory"), 0)
    (row,) = fedml_ops.compare([log("run", {"all_aggregations": 45})], weights=weights).rows
    whole = 2 * 3 * 45 * 4 * NOTEBOOK["parameters_total"]
    assert row.metrics["composite"].value == pytest.approx(100 * (1 - 80e6 / whole))


def test_repeats_become_means_with_deltas_against_the_baseline(log):
    scores = [0.5, 0.6, 0.8]
    repeats = [log("small", accuracy=score) for score in scores]
    large = log("large", {"model.rank": 16}, accuracy=0.9, epsilon=8)
    comparison = fedml_ops.compare(experiment="lab", baseline=large[:8])
    small, base = comparison.rows
    assert (small.run_ids, comparison.baseline, base.deltas) == (tuple(repeats), "large", {})
    assert (small.settings, base.settings) == ({"model.rank": "4"}, {"model.rank": "16"})
    low, high = scipy.stats.ttest_1samp(scores, 0).confidence_interval()
    assert small.metrics["accuracy"].interval == pytest.approx((high - low) / 2)
    assert small.deltas["accuracy"].value == pytest.approx(statistics.mean(scores) - 0.9)
    assert small.deltas["epsilon"].value == pytest.approx(1.991)


def test_scores_are_those_of_the_chosen_round(log):
    earlier = {"accuracy": 0.9, "site/a/accuracy": 0.7, "site/b/accuracy": 0.95}
    log("run", chosen=2, earlier=earlier, **dict.fromkeys(earlier, 0.1))
    (row,) = fedml_ops.compare(["run"]).rows
    assert row.sites == {"a": Mean(value=0.7), "b": Mean(value=0.95)}
    assert (row.metrics["accuracy"].value, row.metrics["worst_site_accuracy"].value) == (0.9, 0.7)


def test_the_files_and_the_table_keep_text_as_text(call, log, client, tmp_path):
    log("=SUM(A1) [bold]$x^$", {"model.prompt": "@cmd"}, **{"site/a/accuracy": 0.5})
    log("control", {"privacy": "off"}, epsilon=math.inf, total_epsilon=math.inf)
    running = client.create_run(client.get_experiment_by_name("lab").experiment_id).info.run_id
    folder = tmp_path / "out"
    status, out, err = call("compare", "--experiment", "lab", "--output", folder, "--json")
    summary = json.loads(out)
    assert (status, summary["left_out"]) == (0, {running: "its status is RUNNING"})
    assert (summary["rows"][1]["epsilon"], summary["rows"][1]["parts"]["privacy"]) == (None, 0)
    assert "[bold]" in err
    assert "∞" in err
    first, control = csv.DictReader((folder / "comparison.csv").read_text().splitlines())
    assert (first["name"][:5], first["model.prompt"], control["epsilon"]) == (
        "'=SUM",
        "'@cmd",
        "inf",
    )
    plots = {path.stem for path in folder.glob("*.png")}
    assert plots == {"accuracy", "trade_offs", "rounds", "sites", "composite"}


def test_an_unknown_score_is_not_plotted(log, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("fedml_ops.reporting.png.png", lambda *c: drawn.extend(c) or png(*c))
    run_id, client = log("drowned"), Store(Settings.load()).client
    for key, value in {"accuracy": 1, "accuracy_low": 0, "accuracy_high": 1}.items():
        client.log_metric(run_id, key, value, step=7)
    fedml_ops.compare([run_id], output=tmp_path / "out")
    (line,) = next(chart.series for chart in drawn if chart.x == "round")
    assert line.points[-1].x == 5


def test_a_mistake_is_named(log, tmp_path):
    log("twin"), log("twin"), (tmp_path / "file").touch()
    for options, message in [
        ({"runs": ["twin"]}, "2 runs match 'twin'"),
        ({"runs": ["it's"]}, "No run matches"),
        ({"experiment": "lap"}, "The store has: lab"),
        ({"study": "lab"}, "no study 'lab'"),
        ({"experiment": "lab", "weights": {"utilty": 1}}, "Did you mean utility"),
        ({"experiment": "lab", "weights": {"utility": -1}}, "greater than or equal to 0"),
        ({"experiment": "lab", "budget": math.nan}, "--budget must be"),
        ({"experiment": "lab", "output": tmp_path / "file"}, "Cannot write"),
    ]:
        with pytest.raises(InputError, match=message):
            fedml_ops.compare(**options)


def test_each_repeat_is_charged_and_compare_agrees(call, quick, pipeline, client, tmp_path):
    file = write_yaml(tmp_path / "notes.yaml", pipeline)
    options = ("--set", "model.rank=0", "--set", "privacy.epsilon=2", "--json")
    status, out, _ = call("run", file, "--repeats", 2, *options)
    summary = json.loads(out)
    scores = [run["accuracy"] for run in summary["runs"]]
    assert (status, summary["accuracy"]) == (0, pytest.approx(statistics.mean(scores)))
    assert summary["epsilon"] <= 2 < 2.9 < summary["total"]["epsilon"]
    assert len(fedml_ops.budget()[0].runs) == 2

    (row,) = fedml_ops.compare(experiment="notes").rows
    assert row.metrics["accuracy"].model_dump() == pytest.approx(summary["means"]["accuracy"])
    assert (row.total_epsilon, len(row.sites)) == (summary["total"]["epsilon"], 2)
    assert 0 < row.metrics["composite"].value < 100


def test_repeats_that_do_not_all_fit_spend_nothing(pipeline, tmp_path):
    pipeline["model"]["rank"], pipeline["privacy"]["epsilon"] = 0, 2
    fedml_ops.set_budget(write_yaml(tmp_path / "notes.yaml", pipeline), epsilon=8)
    with pytest.raises(RefusedError, match="pays for 11 of the 12"):
        fedml_ops.run_repeats(pipeline, 12)
    with pytest.raises(InputError, match="--repeats must be"):
        fedml_ops.run_repeats(pipeline, 0)
    assert fedml_ops.budget()[0].runs == []
