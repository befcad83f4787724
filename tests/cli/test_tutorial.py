import re
import shlex

from tests.support import ROOT, write_notes


def test_every_command_of_the_tutorial_works(call, client, tiny_model, tmp_path, monkeypatch):
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    write_notes(tmp_path / "notes.csv", 1000, per_patient=2)
    for name, text in re.findall(r"Save this as `(.+?)`.*?```yaml\n(.*?)```", page, re.S):
        small = f"model: {{name: '{tiny_model}'}}\ntraining: {{rounds: 2}}" * ("data:" in text)
        (tmp_path / name).write_text(text + small, "utf-8")
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines()
    assert len(commands) == 10
    for command in commands:
        status, _, error = call(*shlex.split(command)[1:])
        assert status == 0, (command, error)
    assert len((tmp_path / "labelled.csv").read_text().splitlines()) == 1001
