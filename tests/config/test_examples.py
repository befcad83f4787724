"""The shipped pipelines, on their real models."""

import pytest

import fedml_ops
from tests.support import ROOT


def test_the_vitals_example_learns(client):
    overrides = {"privacy.repeatable_noise": True}
    result = fedml_ops.run(ROOT / "pipelines/vitals.yaml", overrides=overrides)
    assert result.epsilon <= 10
    assert result.test_accuracy > 0.85


@pytest.mark.parametrize(
    ("case", "sigma", "steps", "weights"),
    [
        ("baseline", 0.9186, 15, 666_627),
        ("epsilon_1", 4.7656, 15, 666_627),
        ("rank_16", 0.9186, 15, 887_811),
        ("two_sites", 1.0773, 24, 666_627),
        ("three_epochs", 1.3599, 45, 666_627),
        ("small_sites", 1.1938, 10, 666_627),
    ],
)
def test_the_notebooks_plans_are_as_published(case, sigma, steps, weights):
    plan = fedml_ops.dry_run(ROOT / f"pipelines/notebook/{case}.yaml")
    site = plan.sites["ward"].plan
    # The notebook stopped its search for σ within 0.01 of the target ε.
    assert sigma * 0.99 < site.last_sigma <= sigma
    assert sum(release.steps for release in site.of_kind("gradient")) == steps
    assert plan.trained_parameters == weights
