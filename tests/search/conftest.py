import pytest


@pytest.fixture
def search(pipeline, client):
    """The keys of a search of the head alone, whose trials take a fraction of a second."""
    pipeline["model"]["rank"] = 0
    pipeline["training"] = {"rounds": 1, "local_steps": 5}
    return {
        "name": "notes",
        "pipeline": pipeline,
        "trials": 2,
        "budget": {"epsilon": 8, "delta": 1e-5},
        "objectives": ["accuracy", "epsilon"],
        "space": {"privacy.epsilon": {"low": 1, "high": 4}, "training.rounds": [1, 2]},
        "sampler": "random",
    }
