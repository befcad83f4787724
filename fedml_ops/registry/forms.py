"""Writes an adapter in each form that `serving` can run, and measures it."""

import json
import shutil
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.config.policy import Form
from fedml_ops.config.settings import moved
from fedml_ops.model.adapter import spec_of
from fedml_ops.protocol.reports import Logits
from fedml_ops.protocol.scores import Scores
from fedml_ops.registry.certificate import Measurement
from fedml_ops.registry.files import read_manifest, size_in_bytes
from fedml_ops.serving import Predictor, TextGenerator, load
from fedml_ops.serving.chats import ChatError
from fedml_ops.serving.manifest import OtherOutputsError, agree
from fedml_ops.serving.networks import CONFIG, MANIFEST, TOKENIZER, ModelError
from fedml_ops.serving.placement import ANYWHERE, LIGHT, ON_CPU, Placement
from fedml_ops.tables.records import Records
from fedml_ops.tasks import Task, task_named

_WARM_UP, _TIMED = 3, 20


@dataclass(frozen=True)
class Columns:
    """Where a file has its texts and its label, and the beams with which it was scored."""

    text: tuple[str, ...]
    label: str | tuple[str, ...]
    separator: str | None = None
    beams: int = 1
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    offsets: Mapping[str, Sequence[str]] = field(default_factory=dict)


def write_adapter_form(
    adapter: Mapping[str, bytes], logits: Sequence[Logits], folder: Path, columns: Columns
) -> None:
    """Fills the new `folder`. `logits` are what each site signed; `columns` were read in training.

    Raises:
        InputError: The base model is missing, or is not the one that was trained on.
        RefusedError: The model cannot be served, or would not answer as it did at the sites.
    """
    from fedml_ops.model.backbone import NO_TOKENIZER_FILE, backbone_of
    from fedml_ops.model.exporting import manifest_of
    from fedml_ops.model.probe import probe_texts

    spec = spec_of(adapter)
    backbone = backbone_of(spec, LIGHT)
    if backbone.tokenizer_json is None:
        raise RefusedError(NO_TOKENIZER_FILE)
    if not all(agree(logits[0], others) for others in logits):
        raise RefusedError("its sites' copies of the model gave different outputs")
    (folder / "adapter").mkdir(parents=True)
    for name, content in adapter.items():
        (folder / "adapter" / name).write_bytes(content)
    (folder / TOKENIZER).write_bytes(backbone.tokenizer_json.encode())
    backbone.model.config.to_json_file(folder / CONFIG)
    manifest = manifest_of(spec, backbone) | {"trained_columns": asdict(columns)}
    manifest["beams"] = manifest["trained_columns"].pop("beams")
    manifest["problem_type"] = task_named(spec.task).problem_type
    manifest["probe"] = {"texts": probe_texts(spec), "logits": logits[0]} if logits else None
    _declare(folder, manifest, "adapter")


def convert(source: Path, form: Form, folder: Path) -> None:
    """Writes the model in `source` to the new `folder`, with the same tokenizer and config."""
    from fedml_ops.model import exporting

    manifest = read_manifest(source)
    if lack := missing_form(task_named(manifest["task"]), form):
        raise RefusedError(lack)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("base", "merged", "model.onnx"))
    _declare(folder, manifest, "adapter")
    if form == "bundle":
        base = manifest["base_model"] | {"name": moved(manifest["base_model"]["name"])}
        with _explaining_faults():
            exporting.save_base(folder, manifest | {"form": "adapter", "base_model": base})
    elif form == "merged":
        if (predictor := load_predictor(folder, ON_CPU)).is_on_disk:
            raise RefusedError(
                "the merged form needs the whole model in fp32, which takes over 60% of this "
                "machine's memory; choose adapter or bundle"
            )
        exporting.save_merged(predictor, folder / "merged")
    elif form == "int8":
        with _explaining_faults():
            from fedml_ops.model.int8 import write_int8

            exporting.merged(predictor := load_predictor(folder, ON_CPU))
            write_int8(predictor, folder / "model.onnx")
    _declare(folder, manifest, form)


def missing_form(task: Task, form: Form) -> str | None:
    """Why the task's models cannot take that form, as a clause."""
    lack = f"`task: {task.name}` has no {form} form; choose from {', '.join(task.forms)}"
    return None if form in task.forms else lack


def _declare(folder: Path, manifest: dict[str, Any], form: Form) -> None:
    (folder / MANIFEST).write_text(json.dumps(manifest | {"form": form}, indent=1))


def trained_columns(folder: Path) -> Columns:
    stored = read_manifest(folder)["trained_columns"]
    label = stored["label"] if isinstance(stored["label"], str) else tuple(stored["label"])
    markup: dict[str, Any] = {key: stored.get(key) or {} for key in ("aliases", "offsets")}
    return Columns(tuple(stored["text"]), label, stored.get("separator"), **markup)


def load_predictor(
    folder: Path, placement: Placement = ANYWHERE, beams: int | None = None
) -> Predictor | TextGenerator:
    """Raises `RefusedError`, with the reason as a clause, if it would not answer as in training."""
    base = read_manifest(folder)["base_model"]
    with _explaining_faults():
        predictor = load(folder, moved(base["name"]), placement)
        if beams is not None:
            predictor.use_beams(beams)
    return predictor


def measure(
    predictor: Predictor | TextGenerator, folder: Path, public: Records | None
) -> Measurement:
    """Accuracy is exact, so `public` must never hold private records.

    A model that is read from disk would take hours, and nobody would serve it so.
    """
    from fedml_ops.model.corpus import invented_texts

    texts = invented_texts(_WARM_UP + _TIMED, pairs=predictor.manifest["pairs"])
    texts, public = ([], None) if predictor.is_on_disk else (texts, public)
    times = [_latency_ms(predictor, text) for text in texts]
    public = public and public.spaced(task_served(predictor).most_measured or len(public))
    scores = public and exact_scores(predictor, public)
    trainable = (metric for metric in task_served(predictor).metrics if metric.is_trainable)
    size = size_in_bytes(folder)
    if predictor.manifest["form"] == "adapter":
        size += predictor.manifest["base_model"]["bytes"]
    return Measurement(
        size_mb=round(size / 1e6, 3),
        latency_ms=round(statistics.median(times[_WARM_UP:]), 3) if times else None,
        **{m.name: scores[m.name].value if scores else None for m in trainable},
        records=len(public.texts) if public else 0,
    )


def task_served(predictor: Predictor | TextGenerator) -> Task:
    return task_named(predictor.manifest["task"])


def exact_scores(predictor: Predictor | TextGenerator, public: Records) -> Scores:
    try:
        predicted = predictor.outcomes(public.texts, public.labels)
    except ChatError as error:
        raise InputError(f"In a public record, {error}") from None
    return task_served(predictor).exact_scores(public.labels, predicted, len(predictor.labels))


def _latency_ms(predictor: Predictor | TextGenerator, text: tuple[str, ...]) -> float:
    """Of a generative model, up to its first token."""
    start = time.perf_counter()
    predictor.logits([text])
    return 1000 * (time.perf_counter() - start)


@contextmanager
def _explaining_faults() -> Iterator[None]:
    try:
        yield
    except OtherOutputsError as error:
        raise RefusedError(
            "packaged, it does not give the outputs that its sites recorded in training"
        ) from error
    except ModelError as error:
        raise InputError(str(error)) from error
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("onnx"):
            raise
        raise InputError('The int8 form needs ONNX: pip install ".[onnx]".') from error
