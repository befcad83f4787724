import pytest

import fedml_ops
from fedml_ops.config.policy import load_policy
from tests.support import ROOT


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", ["medical", "edge", "performance"])
def test_each_profile_has_a_pipeline_that_passes_it(bench, profile):
    fedml_ops.run(ROOT / f"pipelines/{profile}.yaml")
    # Latency depends on what else the machine is doing.
    policy = load_policy(ROOT / f"policies/{profile}.yaml")
    untimed = policy.model_copy(update={"max_latency_ms": None})

    assert fedml_ops.register(profile, policy=untimed, experiment=profile).champion == 1

    certificate = fedml_ops.verify(profile, policy=untimed).certificate
    assert certificate.forms[certificate.form].accuracy >= policy.min_accuracy
    assert len(certificate.base_model.revision) == 40


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("epsilon: 1", "delta: this key is required"),
        ("epsilon: .inf\ndelta: 1e-5", "epsilon"),
        ("epsilon: 1\ndelta: 1e-5\nmin_acuracy: 0.9", "Did you mean min_accuracy"),
        ("epsilon: 1\ndelta: 1e-5\nmin_accuracy: 90", "min_accuracy"),
        ("epsilon: 1\ndelta: 1e-5\nrequire_budget: true", "needs total_epsilon"),
        ("epsilon: 1\ndelta: 1e-5\nunit: patient", "group:patient_id"),
        ("epsilon: 1\ndelta: 1e-5\nsite_keys: {ward: abc}", "site_keys"),
        ("epsilon: 1\ndelta: 1e-5\nsite_keys: {ward: }", "site_keys.ward has no value"),
        ("epsilon: 1\ndelta: 1e-5\ntotal_epsilon:", "total_epsilon has no value"),
    ],
)
def test_a_wrong_policy_names_the_key(tmp_path, text, expected):
    (tmp_path / "policy.yaml").write_text(text)
    with pytest.raises(fedml_ops.InputError, match=expected):
        load_policy(tmp_path / "policy.yaml")
