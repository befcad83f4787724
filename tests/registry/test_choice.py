"""Which run and round wins. The sites' reports are written here, so their scores are known."""

import math
import re

import pytest

import fedml_ops
from fedml_ops.config.settings import Settings
from fedml_ops.site.keys import site_key
from tests.support import write_notes

pytestmark = pytest.mark.usefixtures("quick")


def set_scores(bench, run, *rounds, units=10**6):
    """Has the sites sign counts that give each round its (accuracy, noise)."""

    def change(record):
        for name, signed in record["sites"].items():
            for counts, (accuracy, noise) in zip(
                signed["report"]["counts"].values(), rounds, strict=True
            ):
                counts["units"] = units // 2
                counts["attendance"], scale = "counted", counts["scales"][0] * counts["units"]
                counts["values"][:2] = accuracy * scale, (1 - accuracy) * scale
                counts["noise"] = noise * scale * math.sqrt(len(record["sites"]))
                counts["noise"] /= math.hypot(accuracy, 1 - accuracy)
            signed["signature"] = site_key(Settings.load(), name).sign(signed["report"])

    bench.edit(bench.record(run), change)
    return run


def scored(bench, accuracy, noise=0.01, overrides=None):
    return set_scores(bench, bench.run(overrides), (accuracy, noise))


def test_an_earlier_round_must_win_by_more_than_noise_and_pays_for_every_round(bench, trained):
    run = trained.run_id

    def chosen(*rounds, **limits):
        return bench.register(set_scores(bench, run, *rounds), limits=limits, dry_run=True)

    assert chosen((0.84, 0.05), (0.5, 0.05), (0.8, 0.01)).certificate.round == 3
    early = chosen((0.95, 0.01), (0.5, 0.05), (0.8, 0.01)).certificate
    assert early.round == 1
    assert early.epsilon == pytest.approx(8, abs=0.01)
    only_passing = chosen((0.5, 0.05), (0.82, 0.002), (0.82, 0.05), min_accuracy=0.8)
    assert only_passing.certificate.round == 2
    set_scores(bench, run, (0.5, 0.05), (0.5, 0.05), (0.82, 0.05))
    assert "not surely above min_accuracy = 0.8" in bench.refusal(limits={"min_accuracy": 0.8})
    set_scores(bench, run, (0.5, 0), (0.5, 0), (0.82, 0), units=400)
    assert "0.820 [0.779, 0.855], not surely" in bench.refusal(limits={"min_accuracy": 0.8})
    set_scores(bench, run, (0.9, 0.05), (0.5, 0.05), (0.5, 0.05))
    reason = bench.refusal(limits={"min_accuracy": 0.8})
    assert float(re.search(r"0.900 \[(.*?), .*?\] \(widened", reason)[1]) < 0.8


def test_the_best_compliant_run_wins_allowing_for_noise(bench):
    noisy, steady = scored(bench, 0.9, noise=0.1), scored(bench, 0.85)
    far, near = (scored(bench, 0.99, overrides={"privacy.epsilon": e}) for e in (30, 9))
    bench.client.log_metric(noisy, "accuracy", 1.0, step=99)

    result = bench.register()

    assert [run.run_id for run in result.runs] == [steady, noisy, near, far]
    assert [bool(run.reasons) for run in result.runs] == [False, False, True, True]
    assert bench.client.get_model_version_by_alias("triage", "champion").run_id == steady
    assert f"Nearest miss: {steady}" in bench.refusal(limits={"min_accuracy": 0.86})


@pytest.mark.exhaustive
def test_a_run_that_is_too_large_gives_way_to_the_next(bench):
    small = scored(bench, 0.7)
    size = bench.register(small, dry_run=True).certificate.forms["adapter"].size_mb
    scored(bench, 0.9, overrides={"model.rank": 16})
    chosen, large = bench.register(limits={"max_size_mb": size + 0.003}, dry_run=True).runs
    assert chosen.run_id == small
    assert "above max_size_mb" in large.reasons[0]


def test_registering_twice_makes_one_version_and_a_dry_run_none(bench, trained):
    run = trained.run_id
    dry = bench.register(dry_run=True)
    assert (dry.version, dry.created, dry.promoted) == (None, False, True)
    assert bench.registry() == ({}, 0)
    assert not (bench.artifacts(run) / "models").exists()

    first, second = bench.register(), bench.register()

    assert (first.version, first.created, first.promoted) == (1, True, True)
    assert (second.version, second.created, second.promoted) == (1, False, False)
    assert first.certificate_sha256 == second.certificate_sha256
    assert bench.registry() == ({"triage": {"champion": 1}}, 1)

    (bench.model(1) / "requirements.txt").write_text("something-else")
    repaired = bench.register()
    assert (repaired.version, repaired.champion) == (2, 1)
    assert "requirements.txt was changed" in repaired.decision


def test_the_alias_moves_only_to_a_better_model_and_can_be_rolled_back(bench):
    bench.register(scored(bench, 0.8))
    with pytest.raises(fedml_ops.RefusedError, match="replaced no other champion"):
        fedml_ops.rollback("triage")

    within_noise = bench.register(scored(bench, 0.81))
    assert (within_noise.version, within_noise.champion) == (2, 1)
    assert "does not clearly beat" in within_noise.decision
    best = scored(bench, 0.9)
    assert bench.register(best).champion == 3
    assert "The champion is [version 3]" in bench.client.get_registered_model("triage").description
    bench.client.update_registered_model("triage", "Ours.")

    assert fedml_ops.rollback("triage", dry_run=True).champion == 1
    assert bench.registry()[0] == {"triage": {"champion": 3}}
    fedml_ops.rollback("triage")
    assert bench.registry()[0] == {"triage": {"champion": 1}}
    assert "was rolled back" in bench.register().decision
    assert bench.registry()[0] == {"triage": {"champion": 1}}
    assert bench.register(promote=True).champion == 3
    assert bench.client.get_registered_model("triage").description == "Ours."


@pytest.mark.exhaustive
def test_a_champion_that_fails_a_new_policy_is_replaced_and_not_restored(bench):
    bench.register(scored(bench, 0.95))
    scored(bench, 0.7, overrides={"privacy.epsilon": 2})

    result = bench.register(limits={"epsilon": 2})

    assert result.champion == 2
    assert "above epsilon = 2" in result.decision
    with pytest.raises(fedml_ops.RefusedError, match="above epsilon = 2"):
        fedml_ops.rollback("triage")
    assert fedml_ops.rollback("triage", policy={"epsilon": 8, "delta": 1e-5}).champion == 1


@pytest.mark.exhaustive
def test_scores_on_another_task_or_other_data_do_not_move_the_alias(bench, tmp_path):
    bench.register(scored(bench, 0.6))
    files = [str(write_notes(tmp_path / "other.csv", 240, seed=1))]
    labels = [*bench.pipeline["data"]["labels"], "discharged"]

    other_data = bench.register(
        scored(bench, 0.9, overrides={"data.files": files, "data.id": "other"})
    )
    other_task = bench.register(scored(bench, 0.9, overrides={"data.labels": labels}))
    same = bench.register(scored(bench, 0.9, overrides={"data.id": "pooled"}))

    assert (other_data.champion, other_task.champion, same.champion) == (1, 1, 4)
    assert "other data" in other_data.decision
    assert "another task" in other_task.decision


@pytest.mark.exhaustive
def test_runs_without_signed_counts_are_scored_on_a_public_file(bench, tmp_path):
    public = write_notes(tmp_path / "public.csv", 90, seed=2)
    bench.pipeline["data"]["public_validation"] = str(public)
    bench.pipeline["training"]["local_steps"] = 40
    poor = fedml_ops.run(bench.pipeline, overrides={"privacy.epsilon": 0.01})
    good = fedml_ops.run(bench.pipeline, overrides={"privacy.epsilon": 50})
    limits = {"epsilon": 50}
    with pytest.raises(fedml_ops.InputError, match="--public-validation"):
        bench.register(limits=limits)
    assert "no site signed validation" in bench.refusal(limits=limits | {"min_accuracy": 0.1})
    with pytest.raises(fedml_ops.InputError, match="holds private records"):
        bench.register(limits=limits, public_validation=tmp_path / "notes.csv")
    bench.register(poor.run_id, limits=limits)

    result = bench.register(limits=limits, public_validation=public)

    assert [run.accuracy for run in result.runs] == pytest.approx([good.accuracy, poor.accuracy])
    assert result.champion == 2
    assert fedml_ops.verify("triage").certificate.public_validation


def test_a_study_is_found_by_any_name_and_mistakes_are_named(bench, trained):
    name, policy = 'it\'s "a" study %', {"epsilon": 8, "delta": 1e-5}
    ours, other = trained.run_id, bench.run()
    bench.client.set_tag(ours, "fedml_ops.study", name)
    bench.client.set_tag(other, "fedml_ops.study", f"{name} too")
    (found,) = fedml_ops.register("m", policy=policy, study=name, dry_run=True).runs
    assert found.run_id == ours

    for model, source, expected in [
        ("m", {"experiment": "note"}, "Did you mean 'notes'"),
        ("m", {"study": "absent"}, "no study"),
        ("m", {"run_id": "0" * 32}, "No run matches"),
        ("m", {"run_id": "../x y"}, "No run matches"),
        ("m", {}, "exactly one of"),
        ("m", {"run_id": ours, "study": name}, "exactly one of"),
        ("a/b@c'", {"run_id": ours}, "cannot name a model"),
    ]:
        with pytest.raises(fedml_ops.InputError, match=expected):
            fedml_ops.register(model, policy=policy, **source)
