import json
import re
import shutil
import subprocess
import sys

import pytest
from opacus.accountants import PRVAccountant

import fedml_ops
from fedml_ops.registry import files
from fedml_ops.registry.card import model_card
from tests.support import ROOT


def test_a_model_verifies_without_the_data_the_ledger_or_the_run(
    bench, tmp_path, monkeypatch, quick
):
    result = fedml_ops.run(
        bench.pipeline, overrides={"training.batch_size": 20, "training.local_steps": 4}
    )
    bench.run({"privacy.epsilon": 2})
    registered = bench.register(result.run_id)
    (spent,) = (statement.spent for statement in fedml_ops.budget())
    (tmp_path / "notes.csv").unlink()
    shutil.rmtree(tmp_path / "site-home")
    bench.record(result.run_id).unlink()

    verified = fedml_ops.verify("models:/triage@champion")

    certificate = verified.certificate
    assert verified.certificate_sha256 == registered.certificate_sha256
    assert (certificate.name, certificate.version) == ("triage", 1)
    assert (certificate.epsilon, certificate.total) == (result.epsilon, spent)
    assert certificate.samplers == ("full", "poisson")
    assert not (tmp_path / "site-home").exists()

    other = PRVAccountant()
    releases = certificate.sites["site-1"].read().plan.releases
    other.history = [(r.sigma, r.sampling_rate, r.steps) for r in releases if r.side == "train"]
    assert other.get_epsilon(1e-5, eps_error=0.05) == pytest.approx(certificate.epsilon, abs=0.1)

    light = "import sys, fedml_ops; fedml_ops.verify(sys.argv[1]); print(*sys.modules)"
    folder = shutil.copytree(bench.model(1), tmp_path / "copy")
    loaded = subprocess.check_output([sys.executable, "-c", light, folder], text=True).split()
    assert not {"torch", "mlflow"} & set(loaded)


def test_the_certificate_names_the_sampler_the_adjacency_and_each_sites_epsilon(bench, quick):
    bench.run(
        {
            "training.rounds": 2,
            "training.sampler": "fixed",
            "training.batch_size": 20,
            "training.site_fraction": 0.5,
            "training.site_selection": "labels",
            "privacy.adjacency": "replace_one",
            "privacy.accountant": "fsrdp",
            "per_site": {"site-2": {"epsilon": 2}},
        }
    )
    bench.register()
    certificate = fedml_ops.verify("models:/triage/1").certificate
    assert (certificate.adjacency, certificate.accountant) == ("replace one unit", "fsrdp")
    assert "fixed" in certificate.samplers
    assert certificate.site_epsilons == pytest.approx({"site-1": 8, "site-2": 2}, abs=0.02)
    assert "fixed, rate" in (bench.model(1) / "MODEL_CARD.md").read_text()


def test_a_changed_model_does_not_verify(bench, restore, trained, quick):
    run, other = trained.run_id, bench.run()
    bench.register(run)
    folder = bench.model(1)
    payload = folder / files.PAYLOAD

    def edit(change):
        return lambda: bench.edit(folder / "certificate.json", change)

    def and_rehash(change):
        return lambda: (change(), edit(lambda c: c.update(files=files.model_hashes(folder)))())

    def swap():
        shutil.copytree(bench.artifacts(other) / "adapter", payload / "adapter", dirs_exist_ok=True)

    def relabel():
        bench.edit(payload / "serving.json", lambda manifest: manifest["labels"].reverse())

    def plant_bytecode():
        cache = next(folder.rglob("__pycache__"))
        cache.unlink()
        cache.mkdir()
        (cache / "loader.pyc").touch()

    def forget(run_id):
        def change(certificate):
            (account,) = certificate["accounts"]
            account["charges"] = [c for c in account["charges"] if c["run_id"] != run_id]

        return edit(change)

    def guarantee(certificate):
        (account,) = certificate["accounts"]
        account["order"] = 4
        for spent in (certificate["total"], account["spent"]):
            spent.update(certified=True, limit=9)

    def louder(certificate):
        certificate["sites"]["site-1"]["report"]["plan"]["releases"][0]["sigma"] *= 2

    cases = [
        (edit(lambda c: c.update(epsilon=1)), "gives epsilon as 1"),
        (edit(lambda c: c.update(delta=1e-9)), "gives delta as"),
        (edit(lambda c: c.update(unit="group:patient")), "gives unit as"),
        (edit(lambda c: c["attack"].update(advantage=0.01)), "gives attack.advantage as"),
        (edit(lambda c: c["scores"].update(accuracy=2)), "gives scores.accuracy as"),
        (edit(lambda c: c["total"].update(epsilon=8)), "gives total.epsilon as"),
        (edit(lambda c: c["base_model"].update(revision="v2")), "gives base_model.revision as"),
        (edit(lambda c: c.update(version=2)), "is that of 'triage', version 2"),
        (edit(lambda c: c["policy"].update(epsilon=1)), "fails the policy in its certificate"),
        (edit(lambda c: c["sites"].pop("site-1")), "'site-1' is missing"),
        (edit(lambda c: c["forms"].clear()), "lacks the measurements"),
        (edit(louder), "its signature does not fit"),
        (edit(guarantee), "do not fit its budget"),
        (forget(run), "leaves out the releases of site"),
        (forget(other), "but its releases cost"),
        (swap, "was changed after the certificate"),
        (and_rehash(swap), "its adapter is not the one signed"),
        (and_rehash(relabel), "its serving.json gives labels as"),
        (lambda: (folder / "code/extra.py").touch(), "code/extra.py was added"),
        (plant_bytecode, "loader.pyc was added"),
        ((folder / "MODEL_CARD.md").unlink, "MODEL_CARD.md was removed"),
        (lambda: (folder / "certificate.json").write_text("[]"), "is damaged"),
        (lambda: [shutil.rmtree(folder), folder.mkdir()], "it has no certificate.json"),
    ]
    for change, expected in cases:
        restore(folder)
        change()
        with pytest.raises(fedml_ops.RefusedError, match=expected):
            fedml_ops.verify("triage")
    restore(folder)
    edit(lambda c: c.update(format_version=99))()
    with pytest.raises(fedml_ops.InputError, match="Upgrade"):
        fedml_ops.verify("triage")


def test_a_model_can_be_held_to_the_readers_own_policy(bench, registered):
    policy = {"epsilon": 8, "delta": 1e-5, "site_keys": fedml_ops.site_keys("site-1", "site-2")}
    assert fedml_ops.verify("models:/triage/latest", policy=policy).policy.site_keys

    bench.edit(bench.model(1) / "certificate.json", lambda c: bench.sign_again(c["sites"]))

    with pytest.raises(fedml_ops.RefusedError, match="site_keys"):
        fedml_ops.verify("triage", policy=policy)
    for absent in ("models:/triage/7", "models:/triage@staging", "nobody", "no/folder", "a:b"):
        with pytest.raises(fedml_ops.InputError):
            fedml_ops.verify(absent)


def test_the_model_holds_no_record_and_no_pickle_and_its_card_keeps_names_as_text(bench, tmp_path):
    notes = tmp_path / "notes.csv"
    notes.write_text(notes.read_text().replace(" 0x", " zqplanted 0x"))
    bench.run()
    certificate = bench.register().certificate
    stored = [path for path in bench.model(1).rglob("*") if path.is_file()]

    assert not any(b"zqplanted" in path.read_bytes() for path in stored)
    assert {p.suffix for p in stored} == {
        "",
        ".json",
        ".md",
        ".py",
        ".safetensors",
        ".txt",
        ".yaml",
    }
    requirements = (bench.model(1) / "requirements.txt").read_text().split()
    assert all("==" in line and "+" not in line for line in requirements)
    assert {"torch", "transformers", "peft"} <= {line.partition("==")[0] for line in requirements}
    assert json.loads((bench.model(1) / "certificate.json").read_text())["format_version"] == 4

    labels = ("<script>x</script>", "a|b\n# c", "[link](http://localhost)", "[1, 2](x)")
    card = model_card(certificate.model_copy(update={"labels": labels}))
    assert not any(markup in card for markup in ("<script", "a|b", "\n# c", "[link]", "http://"))
    assert "[1, 2]" not in card
    assert str(certificate.scores["accuracy"]) in card
    assert f"ε = {certificate.epsilon:.3f} at δ = 1e-05" in card


@pytest.mark.parametrize("sampler", ["poisson", "truncated", "fixed"])
@pytest.mark.exhaustive(routine=["poisson"])
def test_the_manuals_lines_recheck_a_certificate_with_dp_accounting_alone(bench, sampler, capsys):
    training = {"sampler": sampler, "batch_size": 8, "rounds": 1, "local_steps": 5}
    bench.run({"training": training, "model.rank": 0, "privacy.epsilon": 1})
    stated = bench.register().certificate.epsilon
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/privacy.md").read_text(), re.DOTALL)
    (lines,) = (block for block in blocks if "dp_events" in block)
    exec(lines, {})
    assert float(capsys.readouterr().out.split()[0]) == pytest.approx(stated, abs=0.01)
