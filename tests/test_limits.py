"""Input past a limit is refused by name, in a process with little memory and processor time."""

import json
import subprocess
import sys
import zipfile

import pytest

import fedml_ops

CHECK_EACH = """
import json, resource, sys
import psutil
import fedml_ops.operations.check, fedml_ops.tables.xlsx

cap = psutil.Process().memory_info().vms + 300 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[1:]:
    try:
        fedml_ops.check(path)
        print(json.dumps("accepted"))
    except fedml_ops.InputError as error:
        print(json.dumps(str(error)))
"""
COHORT = "data: {synthetic: vitals}\n"
DOUBLINGS = "".join(f"k{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


def of_file(name):
    return f"data: {{files: {name}, labels: [a, b]}}"


CASES = {
    "bytes": (of_file("huge.csv"), "more than 2 GiB"),
    "unpacked bytes": (of_file("huge.xlsx"), "more than 2 GiB"),
    "lines": (of_file("lines.csv"), "more than 10,000,000 lines"),
    "line": (of_file("wide.csv"), "row 2: the line has more than 10,000,000"),
    "text": (of_file("long.csv"), "more than 1,000,000 characters"),
    "JSON nesting": (of_file("deep.jsonl"), "nested too deeply"),
    "labels": (f"data: {{files: long.csv, labels: {list(range(1001))}}}", "2 to 1,000 labels"),
    "sites": (f"data: {{sites: {dict.fromkeys(range(1001), 'a.csv')}}}", "the most is 1,000"),
    "parts": ("data: {synthetic: vitals, partition: {sites: 1001}}", "or equal to 1000"),
    "cohort": ("data: {synthetic: vitals, records_per_site: {a: 99999999999}}", "10,000,000"),
    "rounds": (COHORT + "training: {rounds: 1001}", "or equal to 1000"),
    "ε": (COHORT + "privacy: {epsilon: 1e-300}", "or equal to 0.0001"),
    "δ": (COHORT + "privacy: {delta: 1e-300}", "privacy.delta: must be greater than or equal"),
    "clip": (COHORT + "privacy: {clip: 1e-30}", "privacy.clip: must be greater than or equal"),
    "YAML bytes": (COHORT + "#" * 1_000_000, "over 1,000,000 bytes"),
    "YAML nesting": ("a: " + "[" * 400_000, "20 levels"),
    "YAML aliases": (f"k0: &a0 x\n{DOUBLINGS}", "100,000 values"),
    "long aliases": (f"a: &a {'x' * 200_000}\ndata: {{files: [{'*a,' * 5000}]}}", "100,000 values"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(2**31 + 1)
    with zipfile.ZipFile(tmp_path / "huge.xlsx", "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", "")
        archive.infolist()[0].file_size = 2**31 + 1
    (tmp_path / "lines.csv").write_text("text,label\n" + "x,a\n" * 10_000_001)
    (tmp_path / "wide.csv").write_text("text,label\n" + "," * 40_000_000)
    (tmp_path / "long.csv").write_text(f"text,label\n{'x' * 1_000_001},a\n")
    (tmp_path / "deep.jsonl").write_text('{"text": ' + "[" * 1_000_000)
    files = [tmp_path / f"{name}.yaml" for name in CASES]
    for file, (text, _) in zip(files, CASES.values(), strict=True):
        file.write_text(text)

    done = subprocess.run(
        [sys.executable, "-c", CHECK_EACH, *files], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    answers = map(json.loads, done.stdout.splitlines())
    for (name, (_, message)), answer in zip(CASES.items(), answers, strict=True):
        assert message in answer, name


@pytest.mark.parametrize(
    ("training", "where"),
    [
        ({"local_epochs": 1000, "batch_size": 1}, "in a round"),
        ({"rounds": 1000, "head_rounds": 0, "local_steps": 100_000, "batch_size": 8}, "in the run"),
    ],
)
def test_too_many_steps_are_refused_before_any_is_priced(pipeline, monkeypatch, training, where):
    monkeypatch.setattr(
        "fedml_ops.privacy.losses.compose", lambda *_: pytest.fail("it priced them")
    )
    pipeline["data"]["partition"] = {"sites": 1}
    with pytest.raises(fedml_ops.InputError, match=f"steps {where}, and the limit is"):
        fedml_ops.dry_run(pipeline | {"training": training})
