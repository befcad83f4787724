"""`task: generate`: a text for a prompt. Accuracy is that of the target's tokens."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.errors import RefusedError
from fedml_ops.config.data import DataConfig, RecordKeys
from fedml_ops.config.pipeline import ModelConfig, Pipeline
from fedml_ops.model.architectures import ROLES
from fedml_ops.privacy.losses import gaussian_mu_squared
from fedml_ops.protocol.recipe import ModelSpec, Phase, Recipe
from fedml_ops.protocol.scores import MOST_LOSS, Estimate, Scales, Scores
from fedml_ops.serving.chats import Chat, Note
from fedml_ops.tasks.base import (
    CountLayout,
    Floats,
    LabelError,
    LabelReader,
    Labels,
    Metric,
    Patients,
    PublicResult,
    Task,
)
from fedml_ops.tasks.defaults import Scale, stated_settings
from fedml_ops.tasks.generate import formats, tokens
from fedml_ops.tasks.generate.tokens import MOST_PROMPTS, Generations

if TYPE_CHECKING:
    from fedml_ops.model.engines.base import Engine, Tensors
    from fedml_ops.model.engines.decoder import DecoderEngine
    from fedml_ops.tables.records import Records
    from fedml_ops.tables.source import Source

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""It follows instructions, has the Apache-2.0 licence, and is small enough to train on a CPU."""
_MODEL_DEFAULTS = {"layers": "all", "modules": ROLES}
"""With no head to train, LoRA does all the work, and the top layers alone do badly."""
_RANK, _ROUNDS, _STEPS = 16, 10, 60
_CLIP = 0.1
"""Below nearly every gradient's norm. Adam makes the step's length independent of it."""
_WALK = 0.057
"""How far the noise of all steps would move a weight, before the rate's decay."""


class _Effort(NamedTuple):
    max_length: int
    most_epochs: float
    ample_units: float
    """Beyond one pass, training reads no more units than this."""


_EFFORTS = {"cpu": _Effort(512, 6, 50_000), "cuda": _Effort(2048, 10, math.inf)}
"""By the stated device. With `auto`, a pipeline must mean the same on every machine."""

_LABEL_KEYS = (
    *("data.labels", "data.label_separator", "data.public_text", "training.head_rounds"),
    *("model.head", "model.pool_layers", "model.pool_first_token", "model.prompt"),
    *("model.long_text", "model.max_chunks", "privacy.centre_share", "privacy.histogram_share"),
)
_OWN_KEYS = {
    "data.target": "set that, or name data.label",
    "model.beams": "remove it",
    "training.epochs": "give training.local_epochs",
}
_NEEDS_LABELS = {
    "model.rank": 0,
    "data.partition.kind": "dirichlet",
    "training.site_selection": "labels",
}


class Generate(Task):
    """Its labels are the targets, and its predictions are each record's loss and accuracy."""

    name = "generate"
    own_keys, unused_keys = _OWN_KEYS, _LABEL_KEYS
    metrics = (
        Metric("loss", "loss", lower_is_better=True, span=MOST_LOSS),
        Metric("accuracy", "token accuracy"),
        Metric("bleu", "BLEU", span=100, is_trainable=False, public_only=True),
        Metric("rouge_l", "ROUGE-L", span=100, is_trainable=False, public_only=True),
    )
    column_key, heads, audit = "target", ("causal",), "extraction"
    problem_type = "text_generation"
    objective = finest_metric = "loss"
    has_base = chats = True
    latency_title = "ms to the first token"
    forms = ("adapter", "bundle", "merged")
    record_formats = formats.FORMATS
    cohort_test_records = 100
    most_scored, most_measured = MOST_PROMPTS, 256

    def purpose(self, labels: str, *, pairs: bool) -> str:
        return "Writes a text for a prompt"

    def misfits(self, stated: Mapping[str, Any]) -> Iterator[str]:
        if "data.label" in stated:
            yield "`task: generate` has no data.label; name the text to write as data.target"
        for key, value in _NEEDS_LABELS.items():
            if stated.get(key) == value:
                yield f"`task: generate` has no labels and no head, so {key} cannot be {value}"

    def declared_labels(self, data: DataConfig) -> tuple[str, ...]:
        return ()

    def model_config(self, pipeline: Pipeline) -> ModelConfig:
        config = pipeline.model
        defaults = _MODEL_DEFAULTS | {"max_length": _effort(pipeline).max_length}
        usual = {k: v for k, v in defaults.items() if k not in config.model_fields_set}
        chosen = {"name": config.name or LANGUAGE_MODEL, "rank": config.rank or _RANK}
        return config.model_copy(update=usual | chosen)

    def phases(
        self, pipeline: Pipeline, spec: ModelSpec, scale: Scale, share: float
    ) -> tuple[Phase, ...]:
        """Adam's steps are mostly noise, which averaging several sites' own steps reduces."""
        given, rounds = stated_settings(pipeline), pipeline.training.rounds or _ROUNDS
        units = scale.units / len(scale.sizes)
        passes = pipeline.training.epochs or _epochs(scale, _effort(pipeline))
        batch = given.get("batch_size", max(8, round(units * passes / _STEPS))) or units
        by_epoch = units / min(batch, units)
        steps = max(1, round(passes * by_epoch / rounds))
        if "local_steps" in given:
            steps = given["local_steps"] or math.ceil(given["local_epochs"] * by_epoch)
        apart = 1 if scale.sharing or not scale.noise else min(len(scale.sizes), rounds)
        rate = given.get("learning_rate", _WALK * math.sqrt(apart / max(steps * rounds, 20)))
        usual: dict[str, Any] = {
            "batch_size": round(batch),
            "local_steps": steps,
            "local_epochs": None,
        }
        usual |= {"clip": _CLIP, "decay": 0.5, "optimizer": "adamw", "server_momentum": 0}
        usual |= {"learning_rate": rate, "lora_learning_rate": rate}
        return (Phase(lora=True, rounds=rounds, share=share, **usual | given),)

    def check_recipe(self, recipe: Recipe) -> None:
        super().check_recipe(recipe)
        has_head_work = (
            recipe.histogram_share
            or recipe.centre_radii
            or recipe.metric not in ("loss", "accuracy")
        )
        if has_head_work or not all(phase.lora for phase in recipe.phases):
            raise RefusedError("A causal model has no labels to count and no head to train.")

    def column(self, keys: RecordKeys) -> str:
        return keys.target or self.column_key

    def reads_pairs(self, columns: Sequence[str]) -> bool:
        return False

    def text_of(self, cells: Sequence[str]) -> tuple[str, ...]:
        return (formats.joined(cells),)

    def example(self, record: tuple[str, ...], note: Note) -> tuple[tuple[str, ...], str] | None:
        return formats.example(Chat.of(record), note)

    def shown(self, text: tuple[str, ...], label: str) -> tuple[str, ...]:
        return formats.shown(text) if isinstance(text, Chat) else (*text, label)

    def label_reader(
        self, source: "Source", separator: str | None, note: Callable[[str], None]
    ) -> LabelReader:
        def read(cells: Sequence[str], text: object) -> str:
            if not (target := cells[0].strip()):
                raise LabelError("the target is missing. Fill it in or remove the row.")
            return target

        return read

    def array(self, labels: Sequence[Any], classes: int) -> Labels:
        return np.array(labels, object)

    def cohort(self, patients: Patients) -> tuple[Sequence[str], Labels]:
        return patients.vitals, np.array(list(patients.triage_notes), object)

    def scales(self, classes: int, *, by_class: bool) -> Scales:
        return tokens.SCALES

    def counts(
        self,
        labels: Labels,
        predicted: Labels,
        shares: Floats,
        layout: CountLayout,
        *,
        bounded: bool = True,
    ) -> Floats:
        return tokens.counts(predicted, shares)

    def flawless_counts(self, units: int, layout: CountLayout) -> Floats:
        return tokens.counts(np.array([0.0, 1]), np.array([units]))

    def answering(
        self, chosen: NDArray[np.int64], right: NDArray[np.int64], classes: int
    ) -> Labels:
        return np.c_[MOST_LOSS * (chosen != right), chosen == right]

    def count_format(self, *, by_class: bool) -> dict[str, Any]:
        return {"attendance": "counted", "of_tokens": True}

    def exact_scores(self, labels: Labels, predicted: Labels, classes: int) -> Scores:
        return tokens.exact_scores(predicted)

    def public_result(
        self, engine: "Engine", weights: "Tensors", public: "Records", predicted: Labels, beams: int
    ) -> PublicResult:
        written = Generations.of(cast("DecoderEngine", engine), weights, public, beams)
        exact = {"bleu": Estimate.of(written.bleu), "rouge_l": Estimate.of(written.rouge_l)}
        scores = Scores(metrics=tokens.exact_scores(predicted).metrics | exact)
        return PublicResult(scores, samples=written.samples)


def _effort(pipeline: Pipeline) -> _Effort:
    return _EFFORTS.get(pipeline.training.device, _EFFORTS["cpu"])


def _epochs(scale: Scale, effort: _Effort) -> float:
    """Larger batches have less noise, until σ is a little over 1. Many units need few passes."""
    epsilon, delta = scale.guarantee.epsilon, scale.guarantee.delta
    useful = math.sqrt(0.6 * _STEPS * gaussian_mu_squared(epsilon, delta)) if epsilon else 3
    return max(1, min(useful, effort.ample_units / scale.units, effort.most_epochs))
