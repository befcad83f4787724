"""The pages that a privacy officer prints."""

import pytest

import fedml_ops
from tests.support import note_rows


def test_the_report_has_all_that_is_signed_for_and_follows_a_revocation(
    registered, bench, call, tmp_path
):
    status, out, _ = call("report", "triage", "--output", file := tmp_path / "triage.html")
    page, found = file.read_text(), fedml_ops.verify("triage")
    assert (status, str(file) in out, "<script" in page, "http" in page) == (0, True, False, False)
    certificate = found.certificate
    for words in (
        certificate.in_words(),
        f"{certificate.attack.true_positives_at_1_percent:.2%}",
        str(certificate.scores["accuracy"]),
        "each record by itself",
        "<td>site-2</td>",
        "there was no champion",
        found.certificate_sha256,
        "Signature",
    ):
        assert words in page
    (kept,) = bench.artifacts(registered.run_id).glob("models/*/report.html")
    assert "<b>In use as:</b> champion" in kept.read_text()
    fedml_ops.export("triage", tmp_path / "folder", form="adapter")
    assert "A folder cannot know" in fedml_ops.report(tmp_path / "folder", file).read_text()

    fedml_ops.revoke("triage", reason="<b>wrong</b> cohort")
    for page in (kept, fedml_ops.report("models:/triage/1", file)):
        assert "Do not use this model" in page.read_text()
        assert "&lt;b&gt;wrong" in page.read_text()
    bench.edit(bench.model(1) / "certificate.json", lambda own: own.update(epsilon=0.1))
    with pytest.raises(fedml_ops.RefusedError, match=r"gives epsilon as 0\.1"):
        fedml_ops.report("models:/triage/1", file)
    with pytest.raises(fedml_ops.InputError, match=r"end the name"):
        fedml_ops.report("models:/triage/1", tmp_path / "notes.csv")


def test_one_units_statement_is_a_page(registered, call, tmp_path):
    _, text, _ = next(note_rows(1))
    assert call("budget", "--unit", text, "--html", file := tmp_path / "own.html")[0] == 0
    for words in (f"Privacy statement for {text}", registered.run_id[:8], "models:/triage/1"):
        assert words in file.read_text()
    assert "with random noise added" in file.read_text()


def test_a_statement_claims_no_noise_that_was_not_added(bench, tmp_path):
    bench.run({"privacy": "off"}, allow_non_private=True)
    fedml_ops.usage(unit=next(note_rows(1))[1], html=(file := tmp_path / "own.html"))
    assert "a run added no noise" in file.read_text()
