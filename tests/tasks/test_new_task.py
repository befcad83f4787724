"""A task is defined in one place, and nothing outside `tasks` asks which one it has."""

import ast

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest

import fedml_ops
from fedml_ops.protocol.scores import Estimate, Scores
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.base import LabelError, Metric
from fedml_ops.tasks.labels.classify import Classify, CrossEntropy
from tests.support import ROOT, SIGNS, note_rows, write_rows


class SmoothedCrossEntropy(CrossEntropy):
    def losses(self, logits, labels):
        return 0.9 * super().losses(logits, labels) - 0.1 * logits.log_softmax(1).mean(1)

    def errors(self, logits, labels):
        uniform = logits.softmax(1) - 1 / logits.shape[1]
        return 0.9 * super().errors(logits, labels) + 0.1 * uniform


class Grade(Classify):
    """Reads a severity from 0 to 100, and learns which of the ordered labels' bands it is in."""

    name, loss = "grade", SmoothedCrossEntropy()
    metrics = (
        Metric("accuracy", "band accuracy"),
        Metric("distance", "bands off", lower_is_better=True, is_trainable=False, public_only=True),
    )

    def misfits(self, stated):
        if "model.prompt" in stated:
            yield "a grade has no prompt; remove model.prompt"

    def label_reader(self, source, separator, note):
        def read(cells, text):
            if not cells[0].isdecimal() or int(cells[0]) > 100:
                raise LabelError("the severity is not from 0 to 100. Correct the cell.")
            return int(cells[0]) * len(source.labels) // 101

        return read

    def exact_scores(self, labels, predicted, classes):
        distance = Estimate.of(float(np.abs(labels - predicted).mean()))
        usual = super().exact_scores(labels, predicted, classes)
        return Scores(metrics=usual.metrics | {"distance": distance}, by_class=usual.by_class)


def severities(path, count, seed):
    rows = note_rows(count, seed)
    return write_rows(path, [(p, note, 40 * list(SIGNS).index(a) + 5) for p, note, a in rows])


def test_a_task_from_one_file_is_run_searched_registered_and_served(
    pipeline, client, tmp_path, monkeypatch
):
    monkeypatch.setitem(TASKS, "grade", Grade())
    pipeline |= {"task": "grade", "training": {"rounds": 3}, "privacy": {"epsilon": 8}}
    pipeline["model"]["rank"] = 0
    pipeline["data"]["files"] = [str(severities(tmp_path / "own.csv", 600, 0))]
    pipeline["data"]["public_test"] = str(severities(tmp_path / "test.csv", 60, 1))
    with pytest.raises(fedml_ops.InputError, match="a grade has no prompt"):
        fedml_ops.dry_run(pipeline, overrides={"model.prompt": "It was {mask}."})

    run = fedml_ops.run(pipeline)
    assert run.test_accuracy > 0.6
    assert client.get_run(run.run_id).data.metrics["test_distance"] == run.test_distance < 0.6
    assert "Test bands off" in run._repr_html_()

    space = {"privacy.epsilon": [4, 8]}
    search = {"pipeline": pipeline, "trials": 2, "budget": {"epsilon": 20}, "space": space}
    assert fedml_ops.run_search(search | {"name": "grades"}).recommended

    model = fedml_ops.register("grader", policy={"epsilon": 8, "delta": 1e-5}, study="grades")
    assert fedml_ops.verify("models:/grader@champion").certificate.task == "grade"
    assert model.created

    folder = client.get_model_version_download_uri("grader", "1")
    notes = pd.read_csv(tmp_path / "test.csv")
    served = mlflow.pyfunc.load_model(folder).predict(pd.DataFrame({"text": notes["note"]}))
    bands = np.array(list(SIGNS))[notes["acuity"] // 40]
    assert (served["prediction"] == bands).mean() > 0.6


def questions(source, *, may_ask_for_decoder):
    """The lines that name a task, or that tell a decoder from an encoder."""
    names = {*TASKS, *(type(task).__name__ for task in TASKS.values()), "LabelTask"}
    decoder = {"causal", "chat_format", "DecoderEngine", "TextGenerator", "problem_type"}

    def words(node):
        for part in ast.walk(node):
            for key in ("value", "id", "attr"):
                if isinstance(word := getattr(part, key, None), str):
                    yield word

    for node in ast.walk(ast.parse(source)):
        asked = [getattr(node, "test", None), *getattr(node, "ifs", ())]
        if isinstance(node, ast.Compare | ast.MatchValue | ast.MatchClass):
            asked.append(node)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance":
            asked.append(node.args[1])
        found = {word for part in filter(None, asked) for word in words(part)}
        if isinstance(node, ast.Dict):
            found |= {key.value for key in node.keys if isinstance(key, ast.Constant)} & {*TASKS}
        if found & (names if may_ask_for_decoder else names | decoder):
            yield node.lineno if hasattr(node, "lineno") else asked[1].lineno


@pytest.mark.parametrize(
    "line",
    [
        "a = pipeline.task == 'generate'",
        "a = {'classify': 1}[task]",
        "a = isinstance(task, LabelTask)",
        "a = 1 if spec.chat_format else 2",
        "a = [x for x in specs if x.head != 'causal']",
    ],
)
def test_the_check_sees_each_way_of_asking(line):
    assert list(questions(line, may_ask_for_decoder=False))


def test_no_code_outside_tasks_asks_which_task_it_is():
    """`serving` is the part of `model` that ships. Its manifest upgrades those of old releases."""
    package, found = ROOT / "fedml_ops", {}
    for path in package.rglob("*.py"):
        name = path.relative_to(package)
        if name.parts[0] != "tasks":
            is_model = name.parts[0] in ("model", "serving")
            if lines := set(questions(path.read_text("utf-8"), may_ask_for_decoder=is_model)):
                found[name.as_posix()] = len(lines)
    assert found == {"serving/manifest.py": 1}
