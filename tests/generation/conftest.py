import pytest

from tests.support import build_tiny_writer, write_notes


@pytest.fixture(scope="session")
def tiny_writer(tmp_path_factory):
    return build_tiny_writer(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def pipeline(tmp_path, tiny_writer):
    """The model writes each note's acuity. Longer texts would make every start take seconds."""
    return {
        "name": "notes",
        "task": "generate",
        "data": {
            "files": [str(write_notes(tmp_path / "notes.csv", 240))],
            "public_test": str(write_notes(tmp_path / "public.csv", 20, seed=9)),
            "text": "note",
            "group": "none",
            "target": "acuity",
            "partition": {"sites": 2},
        },
        "model": {"name": str(tiny_writer), "max_length": 64},
        "training": {"rounds": 2, "batch_size": 32, "local_steps": 4},
        "privacy": {"epsilon": 8, "delta": 1e-5},
    }
