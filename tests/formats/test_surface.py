"""A program that was written against a release keeps working."""

from pathlib import Path

from tests.formats.surface import surface


def test_all_that_a_release_offered_is_still_there(client, tmp_path, tiny_model):
    offered = surface(tmp_path, tiny_model)
    lists = Path(__file__).parent.glob("*.surface.txt")
    released = {line for file in lists for line in file.read_text("utf-8").splitlines()}
    assert released
    assert sorted(released - offered) == []
    # A new argument needs a default, or an old call would lack it.
    required = {line for line in offered - released if line.endswith(", required")}
    assert [line for line in required if line.partition("(")[0] in released] == []
