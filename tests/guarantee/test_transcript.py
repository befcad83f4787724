"""Two hospitals differ in a few odd patients. Outside the site, nothing may show it.

Both get the same noise and keys, and the odd patients add zero to every sum. Time and memory run
by the text that a step reads. Then every message, and every byte in MLflow, must be the same.
"""

import itertools
import random
import shutil
import sqlite3
import time
import uuid
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fedml_ops
from fedml_ops.common import process
from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.protocol.messages import Message
from fedml_ops.site import keys
from fedml_ops.site.evaluation import EvaluationSession
from fedml_ops.site.training import TrainingSession
from fedml_ops.transport import LocalTransport
from tests.support import FILLER, SIGNS, build_tiny_writer, write_rows

KINDS = ("long", "repeated", "withdrawn", "spent", "public", "foreign")
ODD = {kind: range(1000 + 8 * at, 1008 + 8 * at) for at, kind in enumerate(KINDS)}
STOCK, DAY = "seen today 1999", 86400
ONE_ROUND = {"training.rounds": 1, "training.head_rounds": None}
SITES = ("north", "south")

SCENARIOS = {
    "labels": {},
    "records": {"data.group": "none"},
    "generation": {"task": "generate", "data.target": "acuity", "training.rounds": 1},
    "shared_noise": {"privacy.honest_sites": 2},
    "leave_out": {"data.spent_units": "leave_out"},
}


def row(patient, edition=0):
    """A note's last word is its patient's number."""
    rng = random.Random(f"{patient} {edition}")
    label = rng.choice(list(SIGNS))
    words = [*rng.choices(SIGNS[label], k=3), *rng.choices(FILLER, k=3), f"v{edition}"]
    return f"MRN-{patient}", f"{' '.join(words)} {patient}", label


def is_odd(text):
    return int(text.rpartition(" ")[2]) >= 1000


class Hospital:
    """Its odd patients are as the others, but for the `kinds` in which they stand out."""

    def __init__(self, folder, model, overrides, kinds):
        self.folder, self.model, self.overrides, self.kinds = folder, model, overrides, kinds
        self.is_grouped = "data.group" not in overrides

    def live(self, tomorrow, evaluates):
        other = self._pipeline("registry", self._earlier(range(300, 400), "foreign"))
        first = self._pipeline("ward", self._earlier(range(100), "spent"))
        second = self._pipeline("ward", self._present())
        if "data.spent_units" in self.overrides:
            for pipeline in (other, first):
                fedml_ops.set_budget(pipeline, epsilon=6)
        for pipeline in (other, first):
            tomorrow()
            run = fedml_ops.run(pipeline, overrides=self.overrides | ONE_ROUND)
        if "withdrawn" in self.kinds:
            fedml_ops.withdraw([row(p)[0 if self.is_grouped else 1] for p in ODD["withdrawn"]])
        tomorrow()
        fedml_ops.run(second, overrides=self.overrides)
        if evaluates:
            tomorrow()
            fedml_ops.evaluate(second, run)

    def _earlier(self, patients, kind):
        """It has the odd patients of that kind, or else as many strangers."""
        shift = 0 if kind in self.kinds else 500
        return [*map(row, patients), *(row(patient + shift) for patient in ODD[kind])]

    def _present(self):
        rows = [*map(row, range(100, 200)), *((f"MRN-{p}", STOCK, "normal") for p in (1998, 1999))]
        for kind, patients in ODD.items():
            rows += [own for patient in patients for own in self._notes(patient, kind)]
        return sorted(rows)

    def _notes(self, patient, kind):
        id, note, label = row(patient)
        if kind == "long" and kind in self.kinds:
            notes = (row(patient, edition)[1] for edition in range(12 if self.is_grouped else 1))
            return [(id, "the patient was seen " * 10 + own, label) for own in notes]
        if kind == "repeated" and kind in self.kinds:
            return [(id, STOCK, "normal")]
        if kind == "public" and kind in self.kinds:
            return [(id, *row(patient, edition=99)[1:])]
        return [(id, note, label)]

    def _pipeline(self, account, rows):
        stem = f"{account}-{len(list(self.folder.glob('*.csv')))}"
        files = {
            site: str(
                write_rows(
                    self.folder / f"{stem}-{site}.csv",
                    [own for own in rows if int(own[0][4:]) % 2 == at],
                )
            )
            for at, site in enumerate(SITES)
        }
        public = [(f"P-{p}", *row(p, edition=99)[1:]) for p in (*range(40), *ODD["public"])]
        data = {"sites": files, "id": {site: f"{account}-{site}" for site in SITES}, "text": "note"}
        data |= {"group": "patient", "validation": 0.4}
        data |= {"public_test": str(write_rows(self.folder / "public.csv", public))}
        model = {"name": str(self.model), "rank": 2}
        training = {"rounds": 2, "batch_size": "full", "local_steps": 1}
        if "task" not in self.overrides:
            data |= {"label": "acuity", "labels": list(SIGNS)}
            model["pool_layers"], training["head_rounds"] = [1, 3], 1
        else:
            model["max_length"] = 64
        privacy = {"epsilon": 4, "delta": 1e-5}
        return {"data": data, "model": model, "training": training, "privacy": privacy}


class Observer:
    """Fixes all that is random, and notes all that leaves the sites."""

    def __init__(self, patch, start):
        self.seen, self.work, self.day, self.ticks = {}, 0, start, itertools.count()
        rng, exchange, step = random.Random(0), LocalTransport.exchange, Mechanism.step
        once, score = TrainingSession._once, EvaluationSession._score

        def noting(transport, requests, *arguments):
            replies = exchange(transport, requests, *arguments)
            for site, blob in (*requests.items(), *replies.items()):
                message = Message.decode(blob)
                arrays = {name: array.tobytes() for name, array in message.arrays.items()}
                name = f"message {len(self.seen)}, {message.header.type}, {site}"
                self.seen[name] = message.header.model_dump(), arrays
            return replies

        def noting_the_side(run, kind, *arguments):
            self.records = run._split.validation if "metrics" in kind else run._split.train
            return once(run, kind, *arguments)

        def noting_the_evaluation(evaluation):
            self.records = evaluation._records
            return score(evaluation)

        def without_the_odd(mechanism, units, clipped_sum, size=0):
            def zeroed(batch, clip):
                texts, offsets = self.records.texts, self.records.offsets
                self.work += sum(len(texts[row][0]) for row in self.records.rows_of(batch))
                odd = np.array([is_odd(texts[offsets[unit]][0]) for unit in batch], bool)
                return clipped_sum(batch[~odd], clip)

            mechanism._randomness = Randomness.repeatable(rng.random())
            return step(mechanism, units, zeroed, size)

        patch.setattr(LocalTransport, "exchange", noting)
        patch.setattr(TrainingSession, "_once", noting_the_side)
        patch.setattr(EvaluationSession, "_score", noting_the_evaluation)
        patch.setattr(Mechanism, "step", without_the_odd)
        patch.setattr(keys, "os", SimpleNamespace(urandom=rng.randbytes))
        patch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=rng.getrandbits(128)))
        patch.setattr(time, "time", lambda: self.day + self.work / 128)
        patch.setattr(time, "perf_counter", lambda: (self.work + next(self.ticks)) / 128)
        patch.setattr(process, "peak_memory_mb", lambda: 500 + self.work / 128)

    def tomorrow(self):
        self.day, self.work = self.day + DAY, 0

    def read(self, home):
        for path in sorted(path for path in home.rglob("*") if path.is_file()):
            if path.name != "mlflow.db":
                self.seen[str(path.relative_to(home))] = path.read_bytes().replace(
                    home.name.encode(), b""
                )
        with closing(sqlite3.connect(home / "mlflow.db")) as db:
            for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
                rows = db.execute(f"SELECT * FROM {table}")
                self.seen[table] = sorted(repr(row).replace(home.name, "") for row in rows)


def differences(scenario, kinds, model, folder, patch):
    fedml_ops.site_keys(*SITES)
    fedml_ops.budget()
    transcripts, start = [], int(time.time())
    for number, own in enumerate(((), kinds)):
        home, site_home = folder / f"mlruns-{number}", folder / f"site-{number}"
        shutil.copytree(folder / "site-home", site_home)
        patch.setenv("FEDML_OPS_HOME", str(home))
        patch.setenv("FEDML_OPS_SITE_HOME", str(site_home))
        shutil.rmtree(folder / "data", ignore_errors=True)
        (folder / "data").mkdir()
        with patch.context() as scoped:
            observer = Observer(scoped, start)
            hospital = Hospital(folder / "data", model, SCENARIOS[scenario], own)
            hospital.live(observer.tomorrow, evaluates=scenario == "labels")
        observer.read(home)
        transcripts.append(observer.seen)
    plain, odd = transcripts
    assert len(plain["metrics"]) > 50
    assert any(Path(name).name == "privacy.json" for name in plain)
    return {k: (plain.get(k), odd.get(k)) for k in plain | odd if plain.get(k) != odd.get(k)}


@pytest.mark.exhaustive(routine=[f"all-{scenario}" for scenario in SCENARIOS])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("kind", ["all", *KINDS])
def test_neighbours_leave_the_same_transcript(kind, scenario, tiny_model, tmp_path, monkeypatch):
    model = build_tiny_writer(tmp_path / "writer") if scenario == "generation" else tiny_model
    found = differences(scenario, KINDS if kind == "all" else [kind], model, tmp_path, monkeypatch)

    assert not list(found)
