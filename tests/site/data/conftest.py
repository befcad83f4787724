import pytest

from fedml_ops.config.data import DataConfig
from fedml_ops.site.data.dataset import load_dataset
from fedml_ops.tasks import TASKS


@pytest.fixture
def load():
    """Loads a `data` section given as keywords. Files have the labels normal and critical."""

    def load(*, seed=0, key=b"secret", **section):
        if "synthetic" not in section:
            section.setdefault("labels", ["normal", "critical"])
            section["group"] = section.get("group") or "none"
        return load_dataset(DataConfig(**section), seed=seed, key=key, task=TASKS["classify"])

    return load
