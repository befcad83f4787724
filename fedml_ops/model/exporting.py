"""What a packaged encoder or decoder needs beside its adapter."""

import json
import shutil
from pathlib import Path
from typing import Any

from fedml_ops.config.settings import moved
from fedml_ops.model.backbone import TRAINED_MARK, Backbone
from fedml_ops.model.chat_format import chat_files
from fedml_ops.model.corpus import Corpus, invented_texts, unlabelled
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.serving import Predictor, Tagger, TextGenerator, runtime
from fedml_ops.serving.manifest import CLASSIFIER_FORMAT, FORMAT_VERSION
from fedml_ops.serving.networks import base_model, from_hub
from fedml_ops.serving.placement import LIGHT, checkpoint_files


def manifest_of(spec: ModelSpec, backbone: Backbone) -> dict[str, Any]:
    files = _own_files(moved(spec.name), spec.revision, spec.head)
    return {
        "format_version": FORMAT_VERSION
        if spec.chat_format or spec.tags_words
        else CLASSIFIER_FORMAT,
        **spec.model_dump(include={"labels", "pairs", "max_length", "head", "pool_layers"}),
        **spec.model_dump(include={"pool_first_token", "long_text", "max_chunks", "task"}),
        **_reading(spec, backbone),
        "base_model": {
            "name": spec.name,
            "revision": spec.revision,
            "sha256": spec.fingerprint,
            "untrained": sorted(backbone.untrained),
            "bytes": sum(file.stat().st_size for file in files)
            or sum(weight.nbytes for weight in backbone.model.parameters()),
        },
    }


def _own_files(name: str, revision: str | None, head: str) -> list[Path]:
    """Those of a causal model's checkpoint, which travels as it is."""
    return from_hub(name, revision, checkpoint_files) if head == "causal" else []


def save_base(folder: Path, manifest: dict[str, Any]) -> None:
    """Puts the base model of the adapter in `folder` beside it."""
    base, target = manifest["base_model"], folder / "base"
    model = base_model(folder, manifest, LIGHT)
    if files := _own_files(base["name"], base["revision"], manifest["head"]):
        model.config.save_pretrained(target)
        for file in (*files, *files[0].parent.glob("model.safetensors.index.json")):
            shutil.copyfile(file, target / file.name)
    else:
        model.save_pretrained(target)


def _reading(spec: ModelSpec, backbone: Backbone) -> dict[str, Any]:
    """How texts become tokens, and which layers they pass."""
    if spec.chat_format:
        return spec.model_dump(include={"chat_format"})
    tokenizer = backbone.tokenizer
    cut = spec.model_copy(update={"long_text": "start"})
    corpus = Corpus.of(unlabelled(invented_texts(1, pairs=spec.pairs)), tokenizer, cut)
    prompt = tokenizer(f" {spec.prompt}", add_special_tokens=False) if spec.prompt else {}
    known = backbone.architecture if spec.head == "centred" else None
    return {
        "segments": len(corpus.tokens) > 1,
        "prompt_ids": prompt.get("input_ids", []),
        "mask_from_end": corpus.mask_from_end,
        "layers_module": known.layers if known else None,
    }


def merged(predictor: Any) -> Any:
    """Folds the predictor's adapter into its weights, and returns the `transformers` model."""
    if isinstance(predictor, TextGenerator):
        predictor.model = predictor.model.merge_and_unload()
        return predictor.model
    predictor.network.encoder = predictor.network.encoder.merge_and_unload()
    return predictor.network.encoder


def save_merged(predictor: Predictor | TextGenerator, folder: Path) -> None:
    model = merged(predictor)
    setattr(model.config, TRAINED_MARK, True)
    model.save_pretrained(folder)
    if isinstance(predictor, TextGenerator):
        for name, content in chat_files(predictor.prompter, predictor.decoding.beams).items():
            (folder / name).write_bytes(content)


def add_pipeline_files(predictor: Predictor | TextGenerator, folder: Path, loader: str) -> None:
    """Lets `transformers.pipeline` run a classifier's package."""
    if isinstance(predictor, TextGenerator | Tagger):
        return
    module = "modeling_fedml_ops"
    shutil.copy(Path(runtime.__file__).with_name("for_transformers.py"), folder / f"{module}.py")
    auto = "AutoModelForSequenceClassification"
    pipeline = {"impl": f"{module}.PackagedPipeline", "pt": [auto]}
    config = {
        "model_type": "fedml_ops",
        "runtime": loader,
        "auto_map": {"AutoConfig": f"{module}.PackagedConfig", auto: f"{module}.PackagedModel"},
        "custom_pipelines": {"text-classification": pipeline},
        "problem_type": predictor.manifest["problem_type"],
        "id2label": dict(enumerate(predictor.labels)),
    }
    (folder / "config.json").write_text(json.dumps(config, indent=1))
