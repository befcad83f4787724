import pytest

from fedml_ops.data.dataset import load_dataset
from fedml_ops.schema.data import DataConfig


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes as a file, and returns its path."""

    def write(content, name="notes.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def load():
    """Loads a `data` section given as keywords. Files have the labels normal and critical."""

    def load(*, seed=0, key=b"secret", **section):
        if "synthetic" not in section:
            section.setdefault("labels", ["normal", "critical"])
        return load_dataset(DataConfig(**section), seed=seed, key=key)

    return load
