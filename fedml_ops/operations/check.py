"""Shows a site's owner what was read. It spends nothing, and loads neither a model nor MLflow."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedml_ops.common.errors import InputError
from fedml_ops.common.schema import Schema
from fedml_ops.config.pipeline import Pipeline, PipelineSource, load_pipeline
from fedml_ops.model.long_texts import (
    notes_without_model,
)
from fedml_ops.planning import recipes
from fedml_ops.reporting.report import Grid, Paragraph, Report, Result, as_notes, heading
from fedml_ops.runs.sites import local_sites
from fedml_ops.tables.records import Dataset, FileContent, Split
from fedml_ops.tasks import Task, task_of

_MOST_LABELS, _MOST_CHARACTERS = 12, 100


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


class Reading(Schema, Result):
    """The answer of `check`."""

    rows: int
    """Read from the sites' files, before `data.sample` and `data.max_records_per_unit`."""
    unit: str
    files: tuple[FileReading, ...]
    """The sites' files, then the public ones."""
    sites: dict[str, SiteReading]
    notes: tuple[str, ...]
    """Rows that were left out, mended or cut, and whatever else deserves a look."""

    def report(self) -> Report:
        for file in self.files:
            yield heading(f"{file.path}: {file.rows:,} rows of {file.form}")
            if file.labels:
                yield Paragraph(f"  {_listed(file.labels)}")
            yield from (
                Paragraph("  " + " | ".join(map(_shortened, row))) for row in file.first_rows
            )
        rows = [
            (
                name,
                *(f"{n:,}" for n in (s.rows, s.train_units, s.validation_units)),
                _listed(s.labels),
            )
            for name, s in self.sites.items()
        ]
        headers = ("site", "rows", "training units", "validation units", "labels")
        width = len(headers) if any(row[-1] for row in rows) else -1
        yield Grid(headers[:width], [row[:width] for row in rows])
        yield Paragraph(f"The protected unit is each {self.unit.removeprefix('group:')}.")
        yield from as_notes(self.notes)
        yield Paragraph("Nothing was spent. These counts are exact, so keep them at the site.")

    def _rows(self) -> Iterator[dict[str, Any]]:
        for name, site in self.sites.items():
            labels = {f"label/{label}": rows for label, rows in site.labels.items()}
            yield {"site": name} | site.model_dump(exclude={"labels"}) | labels


def check(
    pipeline: PipelineSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    site: str | None = None,
    show: int = 0,
) -> Reading:
    """Reads the data as `run` would. The answer is exact, so it must stay at the site.

    Args:
        pipeline: A YAML file, or a mapping with the same keys.
        overrides: Values by dotted key, such as `{"data.text": "note"}`.
        data_folder: Where the pipeline's data paths start, if not beside its file.
        site: Read this one of `data.sites` alone.
        show: How many of each file's first rows to return.

    Raises:
        InputError: A key or a file is wrong.
    """
    loaded = load_pipeline(pipeline, overrides, data_folder)
    sites = local_sites(loaded if site is None else _alone(loaded, site))
    dataset, task = sites.dataset, task_of(loaded)
    sizes = sites.sizes
    warnings = recipes.guarantee_warnings(recipes.scale_of(loaded, sizes)) if site is None else []
    by_site = {name: _site(data, dataset.labels, task) for name, data in dataset.sites.items()}
    own = [len(file.texts) for file in dataset.files if not file.is_public]
    unused = [name for name in dataset.labels if not any(s.labels[name] for s in by_site.values())]
    return Reading(
        rows=sum(own or (reading.rows for reading in by_site.values())),
        unit=loaded.data.unit,
        files=tuple(_file(file, dataset.labels, task, show) for file in dataset.files),
        sites=by_site,
        notes=(
            *sites.notes,
            *([f"No row has the label {', '.join(map(repr, unused))}."] if unused else []),
            *_long_texts(loaded, dataset),
            *warnings,
        ),
    )


def _alone(pipeline: Pipeline, site: str) -> Pipeline:
    sites = pipeline.data.sites
    if site not in sites:
        choice = f"Choose one of {', '.join(sites)}." if sites else "Leave it out."
        raise InputError(f"The site {site!r} is not among data.sites. {choice}")
    return pipeline.with_overrides({"data.sites": {site: sites[site]}, "federation": None})


def _site(data: Split, labels: Sequence[str], task: Task) -> SiteReading:
    return SiteReading(
        rows=len(data.train) + len(data.validation),
        train_units=data.train.units,
        validation_units=data.validation.units,
        labels=task.label_counts(
            np.concatenate([data.train.labels, data.validation.labels]), labels
        ),
    )


def _file(file: FileContent, labels: Sequence[str], task: Task, show: int) -> FileReading:
    found = file.labels
    return FileReading(
        path=file.path,
        form=file.form,
        rows=len(file.texts),
        labels={} if found is None else task.label_counts(found, labels),
        first_rows=tuple(
            text if found is None else task.shown(text, task.label_name(found[row], labels))
            for row, text in enumerate(file.texts[:show])
        ),
    )


def _long_texts(pipeline: Pipeline, dataset: Dataset) -> list[str]:
    model = (task := task_of(pipeline)).model_config(pipeline)
    if model.start_from and not pipeline.model.name:  # `run --dry-run` has the parent's tokenizer.
        return []
    return notes_without_model(dataset.records, model, task.head(model))


def _listed(counts: Mapping[str, int]) -> str:
    shown = [f"{label} {count:,}" for label, count in counts.items()]
    return ", ".join(shown[:_MOST_LABELS]) + (", ..." if shown[_MOST_LABELS:] else "")


def _shortened(cell: str) -> str:
    """Quoted, so that line breaks and a terminal's control codes are seen and not obeyed."""
    return repr(cell[:_MOST_CHARACTERS]) + ("..." if cell[_MOST_CHARACTERS:] else "")
