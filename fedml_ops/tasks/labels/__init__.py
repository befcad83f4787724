"""What the tasks that choose among declared labels share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedml_ops.config.data import VITALS_LABELS, DataConfig, RecordKeys
from fedml_ops.config.pipeline import ModelConfig, Pipeline
from fedml_ops.model.layers import PAIR_ENCODER, TEXT_ENCODER
from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.protocol.recipe import ModelSpec, Phase
from fedml_ops.protocol.scores import Scales, Scores
from fedml_ops.tasks import intervals
from fedml_ops.tasks.base import (
    Confusion,
    CountLayout,
    Floats,
    Labels,
    Metric,
    Patients,
    PublicResult,
    Task,
)
from fedml_ops.tasks.defaults import Scale
from fedml_ops.tasks.labels import defaults
from fedml_ops.tasks.labels.names import index_labels

if TYPE_CHECKING:
    from fedml_ops.model.engines.base import Engine, Tensors
    from fedml_ops.model.engines.encoder import Loss
    from fedml_ops.tables.records import Records

ACCURACY, MACRO_F1 = Metric("accuracy", "accuracy"), Metric("macro_f1", "macro-F1")
MICRO_F1 = Metric("micro_f1", "micro-F1")
WORST_RECALL = Metric("worst_recall", "worst recall", is_headline=False, is_trainable=False)


class LabelTask(Task):
    column_key, heads, audit = "label", ("centred", "stock"), "membership"
    loss: "Loss"
    gives: str
    """How many labels, in words."""
    counts_units: bool
    """Whether the classes' counts add up to the number of units."""

    def purpose(self, labels: str, *, pairs: bool) -> str:
        return f"Labels {'a pair of texts' if pairs else 'a text'} with {self.gives} of: {labels}"

    def misfits(self, stated: Mapping[str, Any]) -> Iterator[str]:
        if len(stated.get("data.text", ())) > 2:
            yield "data.text takes one column, or two for pairs; join the others to them"
        if stated.get("model.long_text") == "windows":
            yield "model.long_text: windows is for `task: entities`; give chunks"

    def declared_labels(self, data: DataConfig) -> tuple[str, ...] | None:
        if data.synthetic or not data.labels:
            return VITALS_LABELS if data.synthetic else None
        index_labels(data.labels)
        return tuple(label.strip() for label in data.labels)

    def model_config(self, pipeline: Pipeline) -> ModelConfig:
        config = pipeline.model
        encoder = PAIR_ENCODER if self.reads_pairs(pipeline.data.text) else TEXT_ENCODER
        usual_rank = 4 if config.head == "stock" else 0
        rank = usual_rank if config.rank is None else config.rank
        return config.model_copy(update={"name": config.name or encoder, "rank": rank})

    def phases(
        self, pipeline: Pipeline, spec: ModelSpec, scale: Scale, share: float
    ) -> tuple[Phase, ...]:
        return defaults.phases(pipeline, spec, scale, share, self.head_clip(pipeline))

    def head_clip(self, pipeline: Pipeline) -> float:
        """The default for rounds that train the head alone."""
        return defaults.HEAD_CLIP

    def cohort(self, patients: Patients) -> tuple[Sequence[str], Labels]:
        return patients.vitals, patients.acuities

    def label_counts(self, labels: Labels, names: Sequence[str]) -> dict[str, int]:
        counts = self.tally(labels, np.ones(len(labels)), len(names))
        return dict(zip(names, counts.astype(int).tolist(), strict=True))

    def histogram_scale(self, classes: int) -> float:
        """The factor of the labels' counts, before the noise."""
        return self.histogram(self.array([], classes), np.zeros(0), classes)[1]

    @abstractmethod
    def tally(self, labels: Labels, shares: Floats, classes: int) -> Floats:
        """The sum of the records' shares, by label."""

    @abstractmethod
    def flags(self, labels: Labels, classes: int) -> NDArray[np.bool_]:
        """A column for each label."""

    @abstractmethod
    def strata(self, labels: Labels) -> NDArray[np.int64]:
        """One class for each record, by which a skewed partition divides them."""

    def column(self, keys: RecordKeys) -> str | tuple[str, ...]:
        return keys.label

    def comparable(self, predicted: Labels, order: Sequence[int], classes: int) -> Labels:
        moved = np.zeros((len(predicted), classes), bool)
        moved[:, list(order)] = self.flags(predicted, len(order))
        return moved

    @abstractmethod
    def histogram(self, labels: Labels, shares: Floats, classes: int) -> tuple[Floats, float]:
        """A tally to which a unit adds a norm of at most 1, and the factor that it is scaled by."""

    @abstractmethod
    def confusion(self, labels: Labels, predicted: Labels, names: Sequence[str]) -> Confusion: ...

    @abstractmethod
    def log_prior(self, shares: Floats) -> Floats:
        """The bias of a model that knows only the share of records that has each label."""

    @abstractmethod
    def _class_scales(self, classes: int) -> Scales: ...

    @abstractmethod
    def _outcomes(
        self, labels: Labels, predicted: Labels, shares: Floats, classes: int, *, bounded: bool
    ) -> tuple[NDArray[np.bool_], Floats]:
        """Which records are right; and by class, true positives, false negatives, false positives.

        If `bounded`, a record's part in them has at most the norm that `_class_scales` allows.
        """

    def scales(self, classes: int, *, by_class: bool) -> Scales:
        return self._class_scales(classes) if by_class else (METRICS_CLIP, 1, 1)

    def counts(
        self,
        labels: Labels,
        predicted: Labels,
        shares: Floats,
        layout: CountLayout,
        *,
        bounded: bool = True,
    ) -> Floats:
        scales, classes = layout.scales, layout.classes
        is_right, outcomes = self._outcomes(labels, predicted, shares, classes, bounded=bounded)
        answers = scales[0] * np.array([shares @ is_right, shares @ ~is_right], np.float64)
        scaled = outcomes * np.c_[[*scales[1:], scales[2]]]
        return np.append(answers, scaled if layout.by_class else ())

    def flawless_counts(self, units: int, layout: CountLayout) -> Floats:
        values = np.zeros(2 + 3 * layout.classes if layout.by_class else 2)
        values[0] = layout.scales[0] * units
        values[2 : 2 + layout.classes] = layout.scales[1] * units
        return values

    def answering(
        self, chosen: NDArray[np.int64], right: NDArray[np.int64], classes: int
    ) -> Labels:
        return self.answers.decide(2 * np.eye(classes)[chosen] - 1)

    def count_format(self, *, by_class: bool) -> dict[str, Any]:
        return {"attendance": "counted_by_class" if by_class and self.counts_units else "counted"}

    def exact_scores(self, labels: Labels, predicted: Labels, classes: int) -> Scores:
        units = len(labels)
        is_right, outcomes = self._outcomes(
            labels, predicted, np.ones(units), classes, bounded=False
        )
        accuracy = intervals.ratio(float(is_right.sum()), float((~is_right).sum()), 0, 0)
        hits, misses, alarms = outcomes
        return intervals.class_scores(accuracy, hits, misses, alarms, 0, 0, max(units, 1))

    def public_result(
        self, engine: "Engine", weights: "Tensors", public: "Records", predicted: Labels, beams: int
    ) -> PublicResult:
        names = engine.spec.labels
        scores = self.exact_scores(public.labels, predicted, len(names))
        return PublicResult(scores, confusion=self.confusion(public.labels, predicted, names))
