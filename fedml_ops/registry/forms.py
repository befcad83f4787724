"""Writes an adapter in each form that `serving` can run, and measures it."""

import json
import shutil
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedml_ops.config.moves import moved
from fedml_ops.config.policy import Form
from fedml_ops.errors import InputError, RefusedError
from fedml_ops.model.adapter import spec_of
from fedml_ops.protocol.recipe import ChatFormat, ModelSpec
from fedml_ops.protocol.reports import Logits
from fedml_ops.protocol.scores import Scores
from fedml_ops.registry.certificate import Measurement
from fedml_ops.registry.files import read_manifest, size_in_bytes
from fedml_ops.serving import Predictor, Writer, load
from fedml_ops.serving.manifest import FORMAT_VERSION, OtherOutputsError, agree
from fedml_ops.serving.networks import CONFIG, MANIFEST, TOKENIZER, ModelError, base_model
from fedml_ops.tables.records import Records
from fedml_ops.tasks import TASKS, Task

if TYPE_CHECKING:
    from fedml_ops.model.backbone import Backbone

NO_INT8 = "a generative model has no int8 form; choose adapter, bundle or merged"
_WARM_UP, _TIMED = 3, 20
_MOST_WRITTEN = 256
"""A generative form is measured on at most this many records, evenly spaced."""


@dataclass(frozen=True)
class Columns:
    """Where a file has its texts and its label."""

    text: tuple[str, ...]
    label: str | tuple[str, ...]
    separator: str | None = None


def write_adapter_form(
    adapter: Mapping[str, bytes], logits: Sequence[Logits], folder: Path, columns: Columns
) -> None:
    """Fills the new `folder`. `logits` are what each site signed; `columns` were read in training.

    Raises:
        InputError: The base model is missing, or is not the one that was trained on.
        RefusedError: The model cannot be served, or would not answer as it did at the sites.
    """
    from fedml_ops.model.backbone import NO_TOKENIZER_FILE, backbone_of
    from fedml_ops.model.probe import probe_texts

    spec = spec_of(adapter)
    backbone = backbone_of(spec, "cpu")
    if backbone.tokenizer_json is None:
        raise RefusedError(NO_TOKENIZER_FILE)
    if not all(agree(logits[0], others) for others in logits):
        raise RefusedError("its sites' copies of the model gave different outputs")
    (folder / "adapter").mkdir(parents=True)
    for name, content in adapter.items():
        (folder / "adapter" / name).write_bytes(content)
    (folder / TOKENIZER).write_bytes(backbone.tokenizer_json.encode())
    backbone.model.config.to_json_file(folder / CONFIG)
    manifest = _manifest(spec, backbone) | {"trained_columns": asdict(columns)}
    manifest["probe"] = {"texts": probe_texts(spec), "logits": logits[0]} if logits else None
    _declare(folder, manifest, "adapter")


def convert(source: Path, form: Form, folder: Path) -> None:
    """Writes the model in `source` to the new `folder`, with the same tokenizer and config."""
    manifest = read_manifest(source)
    if form == "int8" and manifest["head"] == "causal":
        raise RefusedError(NO_INT8)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("base", "merged", "model.onnx"))
    _declare(folder, manifest, "adapter")
    if form == "bundle":
        base = manifest["base_model"] | {"name": moved(manifest["base_model"]["name"])}
        with _explaining_faults():
            model = base_model(folder, manifest | {"form": "adapter", "base_model": base})
        model.save_pretrained(folder / "base")
    elif form == "merged":
        from fedml_ops.model.backbone import TRAINED_MARK

        merged = _merged(folder)
        if isinstance(merged, Writer):
            _save_for_pipelines(merged, folder / "merged")
        model = merged.model if isinstance(merged, Writer) else merged.network.encoder
        setattr(model.config, TRAINED_MARK, True)
        model.save_pretrained(folder / "merged")
    elif form == "int8":
        with _explaining_faults():
            from fedml_ops.registry.int8 import write_int8

            write_int8(_merged(folder), folder / "model.onnx")
    _declare(folder, manifest, form)


def _save_for_pipelines(writer: Writer, folder: Path) -> None:
    """With these, `transformers.pipeline` prompts and stops the model as in training."""
    import transformers

    from fedml_ops.model.chat_format import chat_template

    around, end = ChatFormat(**writer.manifest["chat_format"]), writer.prompter.end
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=writer.prompter.tokenizer,
        eos_token=around.end,
        chat_template=chat_template(around),
    )
    tokenizer.save_pretrained(folder)
    writer.model.generation_config = transformers.GenerationConfig(
        eos_token_id=end, pad_token_id=end
    )


def _declare(folder: Path, manifest: dict[str, Any], form: Form) -> None:
    (folder / MANIFEST).write_text(json.dumps(manifest | {"form": form}, indent=1))


def trained_columns(folder: Path) -> Columns:
    stored = read_manifest(folder)["trained_columns"]
    label = stored["label"] if isinstance(stored["label"], str) else tuple(stored["label"])
    return Columns(tuple(stored["text"]), label, stored.get("separator"))


def load_predictor(folder: Path) -> Predictor | Writer:
    """Raises `RefusedError`, with the reason as a clause, if it would not answer as in training."""
    base = read_manifest(folder)["base_model"]
    with _explaining_faults():
        return load(folder, moved(base["name"]))


def measure(folder: Path, public: Records | None) -> Measurement:
    """Accuracy is exact, so `public` must never hold private records."""
    from fedml_ops.model.corpus import invented_texts

    predictor = load_predictor(folder)
    texts = invented_texts(_WARM_UP + _TIMED, pairs=predictor.manifest["pairs"])
    times = [_latency_ms(predictor, text) for text in texts]
    if public and isinstance(predictor, Writer):
        public = public.spaced(_MOST_WRITTEN)
    scores = public and exact_scores(predictor, public)
    trainable = (metric for metric in task_of(predictor).metrics if metric.is_trainable)
    size = size_in_bytes(folder)
    if predictor.manifest["form"] == "adapter":
        size += predictor.manifest["base_model"]["bytes"]
    return Measurement(
        size_mb=round(size / 1e6, 3),
        latency_ms=round(statistics.median(times[_WARM_UP:]), 3),
        **{m.name: scores[m.name].value if scores else None for m in trainable},
        records=len(public.texts) if public else 0,
    )


def task_of(predictor: Predictor | Writer) -> Task:
    return TASKS[predictor.manifest.get("task", "classify")]


def exact_scores(predictor: Predictor | Writer, public: Records) -> Scores:
    predicted = predictor.outcomes(public.texts, public.labels)
    return task_of(predictor).exact_scores(public.labels, predicted, len(predictor.labels))


def _latency_ms(predictor: Predictor | Writer, text: tuple[str, ...]) -> float:
    """Of a generative model, up to its first token."""
    start = time.perf_counter()
    predictor.logits([text])
    return 1000 * (time.perf_counter() - start)


def _reading(spec: ModelSpec, backbone: "Backbone") -> dict[str, Any]:
    """How texts become tokens, and which layers they pass."""
    from fedml_ops.model.corpus import Corpus, invented_texts, unlabelled

    if spec.chat_format:
        return spec.model_dump(include={"chat_format"})
    tokenizer = backbone.tokenizer
    corpus = Corpus.of(unlabelled(invented_texts(1, pairs=spec.pairs)), tokenizer, spec)
    prompt = tokenizer(f" {spec.prompt}", add_special_tokens=False) if spec.prompt else {}
    known = backbone.architecture if spec.head == "centred" else None
    return {
        "segments": len(corpus.tokens) > 1,
        "prompt_ids": prompt.get("input_ids", []),
        "mask_from_end": corpus.mask_from_end,
        "layers_module": known.layers if known else None,
    }


def _manifest(spec: ModelSpec, backbone: "Backbone") -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        **spec.model_dump(include={"labels", "pairs", "max_length", "head", "pool_layers"}),
        **spec.model_dump(include={"pool_first_token", "long_text", "max_chunks", "task"}),
        **_reading(spec, backbone),
        "base_model": {
            "name": spec.name,
            "revision": spec.revision,
            "sha256": spec.fingerprint,
            "untrained": sorted(backbone.untrained),
            "bytes": sum(weight.nbytes for weight in backbone.model.parameters()),
        },
    }


def _merged(folder: Path) -> Any:
    predictor: Any = load_predictor(folder)
    if isinstance(predictor, Writer):
        predictor.model = predictor.model.merge_and_unload()
    else:
        predictor.network.encoder = predictor.network.encoder.merge_and_unload()
    return predictor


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
