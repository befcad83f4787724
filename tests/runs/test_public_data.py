"""Private records cannot be called public, and what the product notices, the gate knows."""

import shutil

import pytest

import fedml_ops
from fedml_ops import InputError
from tests.support import note_rows, write_rows, write_yaml


@pytest.fixture
def known(pipeline, tmp_path):
    """A copy of a file that the ledger knows as private, by its patients too."""
    pipeline["data"]["group"] = "patient"
    fedml_ops.set_budget(write_yaml(tmp_path / "private.yaml", pipeline), epsilon=1)
    return str(shutil.copy(tmp_path / "notes.csv", tmp_path / "open data.csv"))


def test_a_private_file_cannot_be_marked_public(pipeline, known, tmp_path):
    others = note_rows(240, seed=1)
    new_notes = [(id, *other[1:]) for (id, *_), other in zip(note_rows(240), others, strict=True)]
    later = str(write_rows(tmp_path / "later.csv", new_notes))
    public = {"data.public": True, "privacy": "off"}
    for data in ({"data.files": known, "data.group": None}, {"data.files": later}):
        with pytest.raises(InputError, match="holds private records of account"):
            fedml_ops.dry_run(pipeline, overrides=public | data)
    assert fedml_ops.dry_run(
        pipeline, overrides=public | {"data.files": later, "data.local_ids": True}
    )


@pytest.mark.parametrize("key", ["public_test", "public_validation", "public_text"])
def test_a_private_file_cannot_be_another_pipelines_public_one(pipeline, known, tmp_path, key):
    other = str(write_rows(tmp_path / "other.csv", note_rows(100, seed=1)))
    with pytest.raises(InputError, match=r"open data\.csv: .*holds private records of account"):
        fedml_ops.dry_run(pipeline, overrides={"data.files": other, f"data.{key}": known})


def test_sizes_that_depend_on_private_labels_are_not_certified(bench, tmp_path, quick):
    skewed = {"data.partition.kind": "dirichlet", "data.partition.alpha": 5}
    fedml_ops.set_budget(write_yaml(tmp_path / "notes.yaml", bench.pipeline), epsilon=10)
    plan = fedml_ops.dry_run(bench.pipeline, overrides=skewed)
    result = fedml_ops.run(bench.pipeline, overrides=skewed)

    assert "depend on private labels" in bench.refusal()
    assert any("will not be certified" in warning for warning in plan.warnings)
    assert not any(
        total.certified for total in (plan.total, result.total, fedml_ops.budget()[0].spent)
    )


def test_the_same_partition_of_public_records_is_certified(bench, quick):
    bench.run({"data.partition.kind": "dirichlet", "data.partition.alpha": 5, "data.public": True})
    assert bench.register(limits={"allow_public_data": True}, dry_run=True).promoted
