import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared():
    """The folder of public data sets and reference values, which the project does not ship."""
    folder = Path(os.environ.get("FEDML_OPS_TEST_MATERIAL", ROOT.parent / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip("no public data: set FEDML_OPS_TEST_MATERIAL to a folder that holds data/")
    return folder
