"""The public records on which a model may be scored exactly."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedml_ops.common.errors import InputError
from fedml_ops.config.data import Place
from fedml_ops.config.loading import parse_yaml, validate
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.config.settings import Settings, moved
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.registry.certificate import PublicScores
from fedml_ops.registry.files import sha256
from fedml_ops.registry.forms import Columns, exact_scores, task_served
from fedml_ops.serving import Predictor, TextGenerator
from fedml_ops.serving.runtime import COLUMNS
from fedml_ops.site.data.dataset import load_dataset
from fedml_ops.site.data.overlap import refuse_private_texts
from fedml_ops.site.data.units import PUBLIC_KEY, record_units
from fedml_ops.site.declaring import PrivateRecords
from fedml_ops.site.ledger import open_ledger
from fedml_ops.tables.records import Records
from fedml_ops.tables.source import Source
from fedml_ops.tasks import Task, task_named
from fedml_ops.tasks.examples import read_labelled
from fedml_ops.tracking.lookup import StoredRun


def logged_pipeline(run: StoredRun) -> Pipeline | None:
    """Nobody signed it, so it may say where to find things, but never lets a run pass."""
    try:
        config = parse_yaml((run.file("pipeline.yaml") or b"").decode(errors="replace"), run.id)
        return validate(Pipeline, config, run.id) if isinstance(config, dict) else None
    except InputError:
        return None


def columns_of(pipeline: Pipeline | None, spec: ModelSpec) -> Columns:
    task = task_named(spec.task)
    if pipeline and task.reads_pairs(pipeline.data.text) == spec.pairs:
        data = pipeline.data
        label, beams = task.column(data), pipeline.model.beams
        return Columns(data.text, label, data.label_separator, beams, data.aliases, data.offsets)
    return Columns(COLUMNS[: 1 + spec.pairs], task.column_key)


def read(
    place: Place, columns: Columns, labels: tuple[str, ...], task: Task, encoding: str | None = None
) -> Records:
    """Raises `InputError` if the file cannot be read, or if it is private data."""
    source = Source(place.path, columns.text, labels=labels, encoding=encoding, table=place.table)
    source = replace(source, aliases=columns.aliases, offsets=columns.offsets)
    private = PrivateRecords(open_ledger(Settings.load()))
    source, rows = read_labelled(source, task, columns.label, columns.separator)
    refuse_private_texts(source, rows, {}, private)
    return record_units(rows.texts, rows.label_array)


def held_out(pipeline: Pipeline | None, spec: ModelSpec) -> Records | None:
    """The run's public test records, or else its public validation records, if they are here."""
    if pipeline is None:
        return None
    data = pipeline.data
    for path in (data.public_test, data.public_validation):
        with suppress(InputError):
            if path:
                return read(
                    Place(Path(moved(path))),
                    columns_of(pipeline, spec),
                    spec.labels,
                    task_named(spec.task),
                    data.encoding,
                )
    if data.synthetic and not data.public_test:
        alone = data.model_copy(update={"public_validation": None, "public_text": None})
        return load_dataset(
            alone, seed=pipeline.seed, key=PUBLIC_KEY, task=task_named(spec.task)
        ).public_test
    return None


def score(predictor: Predictor | TextGenerator, place: Place, columns: Columns) -> PublicScores:
    task = task_served(predictor)
    records = task.scored(read(place, columns, tuple(predictor.labels), task))
    scores = exact_scores(predictor, records)
    content = json.dumps([records.texts, records.labels.tolist()]).encode()
    digest = sha256(place.path) if place.path.is_file() else hashlib.sha256(content).hexdigest()
    return PublicScores(file_sha256=digest, scores=scores)
