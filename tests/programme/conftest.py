import random

import pytest

import fedml_ops
from tests.support import FILLER, SIGNS, write_rows

POLICY = {"epsilon": 4, "delta": 1e-5, "total_epsilon": 4, "require_budget": True}


class Consortium:
    """Hospitals that send an extract each quarter. A note's last word is its patient's number."""

    def __init__(self, folder, model):
        self.folder, self.model, self.extracts = folder, model, 0

    def extract(self, patients, labels=tuple(SIGNS), swapped=()):
        """The notes of the `swapped` patients are other ones, with wrong labels."""
        self.extracts += 1
        rows = []
        for patient in patients:
            rng = random.Random(f"{patient} {patients[-1]} {patient in swapped}")
            label = rng.choice(labels)
            words = [*rng.choices(SIGNS[label], k=4), *rng.choices(FILLER, k=3)]
            label = rng.choice(labels) if patient in swapped else label
            rows.append((f"MRN-{patient:05}", f"{' '.join(words)} {patient}", label))
        return str(write_rows(self.folder / f"{self.extracts}.csv", rows, ("id", "text", "label")))

    def pipeline(self, sites, parent=None, epsilon=2, **data):
        """`sites` has each hospital's patients, or its files."""
        files = {
            name: own if isinstance(own[0], str) else self.extract(own)
            for name, own in sites.items()
        }
        model = {"start_from": parent} if parent else {"name": str(self.model), "pool_layers": [0]}
        return {
            "name": "programme",
            "data": {"sites": files, "labels": list(SIGNS), "group": "id"} | data,
            "model": model,
            "training": {"rounds": 1, "local_steps": 4},
            "privacy": {"epsilon": epsilon, "delta": 1e-5},
        }

    def register(self, run, policy=None, **options):
        policy = policy or {"epsilon": 100, "delta": 1e-5}
        return fedml_ops.register("triage", policy=policy, run_id=run.run_id, **options)


@pytest.fixture
def consortium(tmp_path, tiny_model):
    return Consortium(tmp_path, tiny_model)
