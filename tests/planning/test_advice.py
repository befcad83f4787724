import re
from types import SimpleNamespace

import numpy as np
import pytest

import fedml_ops
from fedml_ops.planning import forecast
from fedml_ops.planning.forecast import Forecast, Outcome
from fedml_ops.protocol.scores import Estimate

SMALL = {"records": {"ward": 300, "icu": 60}, "epsilon": 0.5, "target_accuracy": 0.9}


def number(pattern, text):
    return float(re.search(pattern, text)[1].replace(",", ""))


def test_the_warning_names_the_limiting_site_and_its_remedies_work():
    warning, *_ = fedml_ops.plan(SMALL).warnings
    assert "The limiting site is icu" in warning
    assert re.search(r"Fewer rounds: \d+ .* lower σ from [\d.]+ to [\d.]+", warning)
    more = int(number(r"More records: ([\d,]+) more", warning))
    epsilon = number(r"A larger ε: ([\d.]+)", warning)
    for remedy in ({"records": {"ward": 300, "icu": 60 + more}}, {"epsilon": epsilon}):
        mended = fedml_ops.plan(SMALL | remedy)
        assert "out of reach" not in str(mended.warnings)
        assert 0.9 <= mended.accuracy < 0.96


def test_the_sampler_remedy_gives_the_other_samplers_sigma():
    keys = SMALL | {"records": [300], "batch_size": 100}
    warning, *_ = fedml_ops.plan(keys | {"sampler": "fixed"}).warnings
    other = fedml_ops.plan(keys | {"sampler": "truncated"})
    promised = number(r"truncated .* σ = ([\d.]+)", warning)
    assert promised == pytest.approx(other.sites["site-1"].sigma, rel=0.01)
    assert "full batches have" in other.warnings[0]


def test_earlier_runs_bend_the_curve_to_the_task():
    def accuracy(noise):
        return 0.5 + 0.3 / (1 + (noise / 0.012) ** 2)

    seen = [Outcome(task="", noise=n, accuracy=accuracy(n), error=0.005) for n in (0.002, 0.015)]
    curve = Forecast(0.5, seen)
    assert curve.accuracy(0.007) == pytest.approx(accuracy(0.007), abs=0.02)
    assert curve.noise_for(0.9) is None
    assert Forecast(0.5).noise_for(0.9) > 0.01


def test_only_comparable_runs_count_and_a_damaged_line_is_skipped(tmp_path):
    mine, other = (Outcome(task=task, noise=0.01, accuracy=0.7, error=0.01) for task in "ab")
    (tmp_path / "outcomes.jsonl").write_bytes(b'{"task": \xff\n')
    forecast.remember(tmp_path, mine)
    forecast.remember(tmp_path, other)
    assert forecast.comparable(tmp_path, "a") == [mine]


def rounds(accuracies, noise):
    return [
        SimpleNamespace(round=i, scores={"accuracy": Estimate.of(value, noise=noise)})
        for i, value in enumerate(accuracies, 1)
    ]


def test_the_trend_is_carried_to_the_last_round():
    rising = rounds(0.5 + 0.1 * np.log(np.arange(1, 11)), 0)
    assert forecast.projection(rising, 30)[0] == pytest.approx(0.5 + 0.1 * np.log(30))
    assert forecast.projection(rising[:9], 30) is None


def test_noise_alone_seldom_makes_a_trend_look_hopeless():
    random = np.random.default_rng(0)
    trends = [forecast.projection(rounds(random.normal(0.8, 0.1, 10), 0.1), 30) for _ in range(200)]
    assert sum(final + 2 * error < 0.8 for final, error in trends) <= 5


class Warnings(fedml_ops.RunListener):
    def __init__(self):
        self.during = []

    def on_plan(self, plan):
        self.before = plan.warnings

    def on_warning(self, warning):
        self.during.append(warning)


def test_a_run_warns_from_its_trend_and_the_next_one_beforehand(pipeline, client):
    overrides = {
        "data.public": True,
        "model.rank": 0,
        "training": {"rounds": 6, "learning_rate": 1e-9},
        "privacy.epsilon": 200,
        "requirements": {"target_accuracy": 0.99, "epsilon": 1},
    }
    heard = Warnings()
    result = fedml_ops.run(pipeline, overrides=overrides, listener=heard)
    assert [warning[:52] for warning in heard.before] == [
        "This run will miss a requirement. epsilon: not met, "
    ]
    (warning,) = heard.during
    assert "after round 3 of 6" in warning
    assert "The limiting site is site-" in warning
    assert [verdict.met for verdict in result.requirements] == [False, False]
    assert "from 1 comparable run" in fedml_ops.dry_run(pipeline, overrides=overrides).warnings[-1]


def test_only_earlier_runs_give_a_range_and_it_is_narrow_only_near_them():
    assert Forecast(0.25).range(0.01) is None
    informed = Forecast(0.25, [Outcome(task="", noise=0.01, accuracy=0.6, error=0.01)] * 3)
    near, far = informed.range(0.01), informed.range(0.001)
    assert 0.5 < near[0] < 0.6 < near[1] < 0.7 < far[1]
