"""A revocation holds for a run and all its descendants, whatever happens to their versions."""

import json
from contextlib import nullcontext

import pytest
from mlflow import MlflowClient

import fedml_ops
from fedml_ops import RefusedError
from fedml_ops.config.settings import Settings
from fedml_ops.registry.packaging import Certifier
from fedml_ops.registry.versions import Versions
from fedml_ops.tracking import revocations
from fedml_ops.tracking.revocations import every_version
from fedml_ops.tracking.store import Store
from tests.bench import Bench, copy_homes, working_in
from tests.programme.conftest import Consortium
from tests.support import collect_garbage, interrupt

POLICY = {"epsilon": 100, "delta": 1e-5}
OLD_TAG = "fedml_ops.revoked"


def train(consortium, parent=None):
    return fedml_ops.run(consortium.pipeline({"north": range(80)}, parent and parent.run_id))


@pytest.fixture(scope="module")
def family_homes(tmp_path_factory, tiny_model):
    consortium = Consortium(folder := tmp_path_factory.mktemp("family"), tiny_model)
    with working_in(folder):
        consortium.register(first := train(consortium))
        consortium.register(second := train(consortium, first), promote=True)
        return folder, (first, second, train(consortium, second), train(consortium))


@pytest.fixture
def family(family_homes, client, tmp_path):
    """Versions 1 and 2 of `triage`, then two unregistered runs. All but the last are one line."""
    folder, runs = family_homes
    copy_homes(folder, tmp_path)
    return runs


def aliases(client):
    found = client.search_registered_models()
    return {f"{model.name}@{a}": int(n) for model in found for a, n in model.aliases.items()}


def assert_out_of_use(consortium, *, runs=(), versions=()):
    pipeline = consortium.pipeline({"north": range(80)})
    (file,) = pipeline["data"]["sites"].values()
    for model in (*(run.run_id for run in runs), *versions):
        uses = [
            lambda model: fedml_ops.predict(model, file),
            lambda model: fedml_ops.evaluate(pipeline, [model]),
            lambda model: fedml_ops.dry_run(pipeline | {"model": {"start_from": model}}),
        ]
        if model in versions:
            out = consortium.folder / "out"
            uses += [fedml_ops.verify, lambda model: fedml_ops.export(model, out, form="adapter")]  # noqa: B023
        else:
            uses += [lambda model: fedml_ops.register("again", policy=POLICY, run_id=model)]
        for use in uses:
            with pytest.raises(RefusedError, match=r"was revoked \(.*consent"):
                use(model)


def test_a_revocation_holds_for_every_descendant(consortium, client, call, family):
    _, second, third, _ = family
    consortium.register(third, promote=True)
    unregistered = train(consortium, third)
    fedml_ops.register("other", policy=POLICY, run_id=third.run_id)
    client.set_registered_model_alias("other", "staging", "1")
    # The signed lineage decides, and not this tag.
    client.delete_model_version_tag("other", "1", "fedml_ops.lineage")
    before = aliases(client)
    planned = fedml_ops.revoke("models:/triage/2", reason="consent", dry_run=True)
    assert [v.reference for v in planned.descendants] == ["models:/other/1", "models:/triage/3"]
    assert (aliases(client), fedml_ops.verify("triage").certificate.version) == (before, 3)

    status, out, err = call("revoke", "models:/triage/2", "--reason", "<b>consent</b>", "--json")
    assert (status, [v["version"] for v in json.loads(out)["descendants"]]) == (0, [1, 3])
    assert "'triage' has no champion now" in err
    assert aliases(client) == {}
    about = client.get_model_version("triage", "3").description
    assert (about.startswith("**Revoked**"), "<b>" in about) == (True, False)
    listed = [v for v in every_version(Store(Settings.load())) if v.name == "triage"]
    assert [v.revoked for v in listed] == [None, "<b>consent</b>", "<b>consent</b>"]
    versions = ["models:/triage/2", "models:/triage/3", "models:/other/1"]
    assert_out_of_use(consortium, runs=[second, third, unregistered], versions=versions)
    folder = str(Bench(None, client).model(3))
    with pytest.raises(RefusedError, match=f"its ancestor {second.run_id} was revoked"):
        fedml_ops.dry_run(consortium.pipeline({"north": range(80)}, folder))
    assert fedml_ops.rollback("triage").champion == 1


def test_it_outlives_the_version_the_model_and_the_run(consortium, client, family):
    first, second, _, unrelated = family
    fedml_ops.revoke("models:/triage/1", reason="consent")
    client.delete_model_version("triage", "1")
    assert_out_of_use(consortium, runs=[first], versions=["models:/triage/2"])
    client.delete_registered_model("triage")
    collect_garbage(client, first.run_id)
    record = client.get_experiment_by_name("Revoked runs").experiment_id
    client.rename_experiment(record, "renamed")
    client.delete_experiment(record)
    assert_out_of_use(consortium, runs=[second])

    consortium.register(unrelated)
    assert client.get_experiment(record).lifecycle_stage == "active"


@pytest.mark.exhaustive(routine=["Versions-create-champion1"])
@pytest.mark.parametrize(
    ("owner", "step", "champion"),
    [
        (Certifier, "certify", {"other@champion": 1}),
        (Versions, "create", {"other@champion": 1}),
        (MlflowClient, "set_registered_model_alias", {}),
    ],
)
def test_a_registration_that_is_under_way_does_not_escape(
    client, monkeypatch, owner, step, champion, family
):
    first, _, child, unrelated = family
    fedml_ops.register("other", policy=POLICY, run_id=unrelated.run_id)
    original = getattr(owner, step)

    def after_a_revoke(*arguments):
        with monkeypatch.context() as patch:  # As on another machine, which shares no lock.
            patch.setattr(Versions, "lock", lambda *_: nullcontext())
            fedml_ops.revoke("models:/triage/1", reason="consent")
        return original(*arguments)

    monkeypatch.setattr(owner, step, after_a_revoke)
    with pytest.raises(RefusedError, match=f"its ancestor {first.run_id} was revoked"):
        fedml_ops.register("other", policy=POLICY, run_id=child.run_id, promote=True)
    assert aliases(client) == champion
    if not champion:
        monkeypatch.setattr(owner, step, original)
        assert fedml_ops.rollback("other").champion == 1


def test_a_revoke_that_was_killed_leaves_nothing_usable_and_can_be_repeated(
    consortium, client, family
):
    first, second, _, unrelated = family
    for alias in ("a", "b", "c"):
        client.set_registered_model_alias("triage", alias, "1")
    with interrupt(revocations, "record"):
        fedml_ops.revoke("models:/triage@b", reason="consent")
    assert len(aliases(client)) == 4
    versions = ["models:/triage@champion", "models:/triage@b"]
    assert_out_of_use(consortium, runs=[first, second], versions=versions)
    assert consortium.register(unrelated, dry_run=True).decision == "there was no champion"
    for _ in range(3):
        with interrupt(MlflowClient, "delete_registered_model_alias"):
            fedml_ops.revoke("models:/triage@b", reason="consent")
    assert fedml_ops.revoke("models:/triage@b", reason="again").reason == "consent"
    assert aliases(client) == {}
    assert client.get_model_version("triage", "1").description.count("**Revoked**") == 1


def test_an_earlier_release_s_tag_counts_and_is_moved_by_the_next_write(consortium, client, family):
    first, second, _, unrelated = family
    client.set_model_version_tag("triage", "1", OLD_TAG, "consent")
    database = Settings.load().home / "mlflow.db"
    before = database.read_bytes()
    assert_out_of_use(consortium, versions=["models:/triage/1", "models:/triage@champion"])
    assert database.read_bytes() == before

    assert consortium.register(unrelated).decision == "there was no champion"
    assert OLD_TAG not in client.get_model_version("triage", "1").tags
    client.delete_registered_model("triage")
    assert_out_of_use(consortium, runs=[first, second])


def test_a_version_without_a_run_is_not_revoked_in_place_of_others(client, tmp_path):
    client.create_registered_model("foreign")
    client.create_model_version("foreign", str(tmp_path))
    with pytest.raises(fedml_ops.InputError, match="names no run"):
        fedml_ops.revoke("models:/foreign/1", reason="consent")
