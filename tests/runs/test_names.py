"""Whatever users call their runs, sites and labels stays text, from the run to the prediction."""

import csv
import io
import re

import pytest

import fedml_ops
from tests.support import SIGNS, note_rows

NAMES = [
    "../../up/",
    "../../up//",
    "/etc/ward",
    "<script>alert(1)</script>",
    "O'Neil\" OR 1=1 --",
    "=SUM(A1:A9)",
    "$\\frac{a$ [red]%_`{0}`",
    "重症监护室",
    "العناية",
    "गहन देखभाल",
    "..",
    "a..b",
]


def no_formula(text):
    cells = (cell for row in csv.reader(io.StringIO(text)) for cell in row)
    return not any(re.match(r"[=@]|[+-]\D", cell) for cell in cells)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error::UserWarning:fedml_ops")
def test_from_the_run_to_the_prediction(pipeline, client, tmp_path):
    name = "=SUM(../<script>'\"%_\\ 重症"
    sites = {}
    for number, site in enumerate(NAMES):
        sites[site] = tmp_path / f"{number}.csv"
        rows = [
            (f"={note}", NAMES[(list(SIGNS).index(label) + number) % len(NAMES)])
            for _, note, label in note_rows(30, number)
        ]
        with sites[site].open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
    pipeline |= {"name": name, "data": {"sites": sites, "labels": NAMES}}
    pipeline |= {
        "training": {"rounds": 1, "local_steps": 1},
        "per_site": {site: {"epsilon": 4} for site in NAMES},
    }
    pipeline["model"]["rank"], pipeline["privacy"]["histogram_share"] = 0, 0.1
    before = set(tmp_path.parent.iterdir()), set(tmp_path.iterdir())

    result = fedml_ops.run(pipeline)
    metrics = client.get_run(result.run_id).data.metrics
    assert list(result.sites) == NAMES
    assert sum(bool(re.fullmatch(r"site/[^/]+/sigma", key)) for key in metrics) == len(NAMES)
    assert sum(bool(re.fullmatch(r"recall/[^/]+", key)) for key in metrics) == len(NAMES)

    client.update_run(result.run_id, name=name)
    comparison = fedml_ops.compare([name], experiment=name, output=tmp_path / "out")
    assert [row.name for row in comparison.rows] == [name]
    assert no_formula((tmp_path / "out/comparison.csv").read_text("utf-8"))

    fedml_ops.register("triage", policy={"epsilon": 8, "delta": 1e-5}, experiment=name)
    predictions, written = fedml_ops.predict("triage", sites[".."]), io.StringIO()
    predictions.write_csv(written)
    assert {row[2] for row in predictions.rows} <= set(NAMES)
    assert no_formula(written.getvalue())
    (card,) = (tmp_path / "mlruns").rglob("models/*/*.md")
    assert "<script>" not in card.read_text("utf-8").replace("\\<", "")

    assert set(tmp_path.parent.iterdir()) == before[0]
    assert set(tmp_path.iterdir()) - before[1] == {tmp_path / "site-home", tmp_path / "out"}
