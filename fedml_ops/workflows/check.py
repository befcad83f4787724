"""Shows a site's owner what was read. It spends nothing, and imports neither torch nor MLflow."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tokenizers import Tokenizer

from fedml_ops.data.records import Dataset, FileContent, SiteData
from fedml_ops.errors import InputError
from fedml_ops.planning.shape import model_file
from fedml_ops.schema.pipeline import Pipeline, PipelineSource, load_pipeline
from fedml_ops.schema.reading import FileReading, Reading, SiteReading
from fedml_ops.schema.settings import Settings
from fedml_ops.training import defaults
from fedml_ops.training.long_texts import long_text_notes, possibly_long
from fedml_ops.workflows import recipes
from fedml_ops.workflows.workspace import Workspace

_USUAL_WINDOW = 512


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
    workspace = Workspace(loaded if site is None else _alone(loaded, site), Settings.load())
    dataset = workspace.dataset
    sizes = {name: holding.size for name, holding in workspace.holdings.items()}
    warnings = recipes.guarantee_warnings(recipes.scale_of(loaded, sizes)) if site is None else []
    sites = {name: _site(data, dataset.labels) for name, data in dataset.sites.items()}
    own = [len(file.texts) for file in dataset.files if not file.is_public]
    unused = [name for name in dataset.labels if not any(s.labels[name] for s in sites.values())]
    return Reading(
        rows=sum(own or (reading.rows for reading in sites.values())),
        unit=loaded.data.unit,
        files=tuple(_file(file, dataset.labels, show) for file in dataset.files),
        sites=sites,
        notes=(
            *workspace.notes,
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


def _counts(found: ArrayLike, labels: Sequence[str]) -> dict[str, int]:
    return dict(zip(labels, np.bincount(found, minlength=len(labels)).tolist(), strict=True))


def _site(data: SiteData, labels: Sequence[str]) -> SiteReading:
    return SiteReading(
        rows=len(data.train) + len(data.validation),
        train_units=data.train.units,
        validation_units=data.validation.units,
        labels=_counts(np.concatenate([data.train.labels, data.validation.labels]), labels),
    )


def _file(file: FileContent, labels: Sequence[str], show: int) -> FileReading:
    return FileReading(
        path=file.path,
        form=file.form,
        rows=len(file.texts),
        labels=_counts(file.labels, labels) if file.labels else {},
        first_rows=tuple(
            (*text, *(labels[label] for label in file.labels[row : row + 1]))
            for row, text in enumerate(file.texts[:show])
        ),
    )


def _long_texts(pipeline: Pipeline, dataset: Dataset) -> list[str]:
    model, texts = pipeline.model, dataset.texts
    if not possibly_long(texts, min(model.max_length, _USUAL_WINDOW) - len(model.prompt or "")):
        return []
    name = model.name or defaults.encoder(pairs=len(pipeline.data.text) == 2)
    try:
        config = json.loads(model_file(name, "config.json", model.revision).read_bytes())
        tokenizer = Tokenizer.from_file(str(model_file(name, "tokenizer.json", model.revision)))
    except Exception:  # The hub, the network and the file each have their own.
        return [f"Texts that are too long were not counted: {name!r} has no tokenizer at hand."]
    # RoBERTa's family keeps two positions for padding.
    window = config.get("max_position_embeddings", _USUAL_WINDOW)
    window -= 2 * ("roberta" in config.get("model_type", ""))
    return long_text_notes(texts, tokenizer, model, window)
