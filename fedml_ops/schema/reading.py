"""What was read from a site's files. It is exact and private: for the data's owner only."""

from pathlib import Path

from fedml_ops.schema.base import Schema


class FileReading(Schema):
    path: Path
    form: str
    """The format, and for text its separator and encoding."""
    rows: int
    """Those that have a text."""
    labels: dict[str, int]
    """Rows by label; empty for a file of text alone."""
    first_rows: tuple[tuple[str, ...], ...]
    """As many as were asked for: each one's texts, then its label."""


class SiteReading(Schema):
    rows: int
    train_units: int
    validation_units: int
    labels: dict[str, int]


class Reading(Schema):
    """The answer of `check`."""

    rows: int
    """Read from the sites' files, before `data.sample` and `data.max_records_per_unit`."""
    unit: str
    files: tuple[FileReading, ...]
    """The sites' files, then the public ones."""
    sites: dict[str, SiteReading]
    notes: tuple[str, ...]
    """Rows that were left out, mended or cut, and whatever else deserves a look."""
