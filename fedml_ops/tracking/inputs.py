"""A run's data sets as MLflow's inputs. MLflow's own would hash the records; these hash none."""

import hashlib
import json
from collections.abc import Iterable

from mlflow.entities import Dataset, DatasetInput, InputTag

from fedml_ops.config.data import DataConfig
from fedml_ops.protocol.release import SitePlan


def dataset_inputs(
    config: DataConfig, plans: Iterable[SitePlan], labels: tuple[str, ...]
) -> list[DatasetInput]:
    inputs = [
        _input(
            plan.site,
            "training",
            {"unit": plan.unit, "labels": len(labels), "public": plan.public}
            | {"training_units": plan.size.train, "validation_units": plan.size.validation},
        )
        for plan in plans
    ]
    for context, path in (("validation", config.public_validation), ("test", config.public_test)):
        if path:
            facts = {"file": path.name, "labels": len(labels), "public": True}
            inputs.append(_input(f"public {context}", context, facts))
    return inputs


def _input(name: str, context: str, facts: dict[str, object]) -> DatasetInput:
    profile = json.dumps(facts, ensure_ascii=False)
    digest = hashlib.sha256(f"{name} {profile}".encode()).hexdigest()[:8]
    dataset = Dataset(name, digest, "code", json.dumps({"tags": {}}), profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", context)])
