"""Spans of a text, each with a type: diseases, drugs, or the details that identify a person."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.config.data import DataConfig, RecordKeys
from fedml_ops.config.pipeline import ModelConfig, Pipeline
from fedml_ops.privacy.releases import METRICS_CLIP
from fedml_ops.protocol.recipe import ModelSpec, Phase, Recipe
from fedml_ops.protocol.scores import Scales, Scores
from fedml_ops.serving.spans import Marks, Span, column_of, pieces, words_of
from fedml_ops.tasks import intervals
from fedml_ops.tasks.base import (
    CountLayout,
    Floats,
    LabelReader,
    Labels,
    Metric,
    Patients,
    PublicResult,
    Task,
)
from fedml_ops.tasks.defaults import Scale
from fedml_ops.tasks.entities import cohort, counts, defaults
from fedml_ops.tasks.entities.loss import WordLoss
from fedml_ops.tasks.entities.offsets import written_spans
from fedml_ops.tasks.entities.reading import COLUMNS, SpanReader
from fedml_ops.tasks.labels import MACRO_F1, MICRO_F1, WORST_RECALL
from fedml_ops.tasks.labels.names import index_labels

if TYPE_CHECKING:
    from fedml_ops.model.engines.base import Engine, Tensors
    from fedml_ops.tables.records import Records
    from fedml_ops.tables.source import Source

_UNUSED = (
    *("data.label_separator", "privacy.histogram_share"),
    *("model.head", "model.pool_first_token", "model.prompt", "model.max_chunks"),
)
_UNUSABLE = {"data.partition.kind": "dirichlet", "training.site_selection": "labels"}
_MOST_HIGHLIGHTED, _TYPICAL_SPANS = 20, 4


class Entities(Task):
    name, problem_type, tags_words = "entities", "token_classification", True
    column_key, heads, audit = "label", ("centred",), "membership"
    objective = finest_metric = "micro_f1"
    own_keys, unused_keys = dict.fromkeys(("data.aliases", "data.offsets"), "remove it"), _UNUSED
    metrics = (
        MICRO_F1,
        Metric("micro_precision", "precision"),
        Metric("micro_recall", "recall"),
        Metric("word_recall", "word recall"),
        Metric("accuracy", "word accuracy"),
        replace(MACRO_F1, is_headline=False),
        WORST_RECALL,
    )
    loss = WordLoss()
    on_repeats = (
        "had the text of an earlier row with other spans, and counted as a record of its own"
    )
    cohort_test_records, most_measured = 200, 100

    def purpose(self, labels: str, *, pairs: bool) -> str:
        return f"Finds the spans of a text that are any of: {labels}"

    def misfits(self, stated: Mapping[str, Any]) -> Iterator[str]:
        for key, value in _UNUSABLE.items():
            if stated.get(key) == value:
                yield f"a note has no single label, so {key} cannot be {value}"
        if stated.get("model.long_text", "windows") != "windows":
            yield "`task: entities` reads every text whole; remove model.long_text"
        for key in ("data.text", "data.label"):
            if isinstance(columns := stated.get(key), tuple) and len(columns) > 1:
                yield f"{key} takes one column for `task: entities`"

    def declared_labels(self, data: DataConfig) -> tuple[str, ...] | None:
        if data.synthetic and data.labels:
            raise InputError(
                f"The cohort's types are {', '.join(cohort.TYPES)}. Remove data.labels."
            )
        if data.synthetic or not data.labels:
            return cohort.TYPES if data.synthetic else None
        index_labels(data.labels, fewest=1)
        return tuple(label.strip() for label in data.labels)

    def model_config(self, pipeline: Pipeline) -> ModelConfig:
        config = pipeline.model
        chosen = {"name": config.name or defaults.ENCODER, "rank": config.rank or 0}
        return config.model_copy(update=chosen | {"long_text": "windows"})

    def phases(
        self, pipeline: Pipeline, spec: ModelSpec, scale: Scale, share: float
    ) -> tuple[Phase, ...]:
        return defaults.phases(pipeline, spec, scale, share)

    def check_recipe(self, recipe: Recipe) -> None:
        super().check_recipe(recipe)
        model = recipe.model
        if recipe.histogram_share or model.pairs or model.prompt or model.pool_first_token:
            raise RefusedError("A model of entities reads single texts, and counts no labels.")

    def column(self, keys: RecordKeys) -> str | tuple[str, ...]:
        return keys.label

    def reads_pairs(self, columns: Sequence[str]) -> bool:
        return False

    def text_of(self, cells: Sequence[str]) -> tuple[str, ...]:
        return tuple(cell if cell.strip() else "" for cell in cells)

    def label_columns(
        self, given: str | tuple[str, ...], labels: Sequence[str]
    ) -> list[tuple[str, ...]]:
        is_usual = given == self.column_key
        return [(name,) for name in COLUMNS] if is_usual else super().label_columns(given, labels)

    def label_reader(
        self, source: "Source", separator: str | None, note: Callable[[str], None]
    ) -> LabelReader:
        return SpanReader(source, note)

    def names_in(self, cell: str, separator: str | None) -> Sequence[str]:
        try:
            return [span.label for span in written_spans(cell)]
        except ValueError:
            return []

    def label_name(self, label: Marks, labels: Sequence[str]) -> str:
        return ", ".join(f"{labels[kind]} {start}-{end}" for start, end, kind in label.spans)

    def array(self, labels: Sequence[Any], classes: int) -> Labels:
        return column_of(labels)

    def cohort(self, patients: Patients) -> tuple[Sequence[str], Labels]:
        notes = [cohort.invented_note(vitals, patients.random) for vitals in patients.vitals]
        return [text for text, _ in notes], column_of([marks for _, marks in notes])

    def random_labels(
        self, texts: Sequence[tuple[str, ...]], classes: int, random: np.random.Generator
    ) -> tuple[Labels, Labels]:
        """Each word is a span. The other labels mark none."""

        def marked(words: NDArray[np.int64]) -> Marks:
            types = random.integers(classes, size=len(words))
            return Marks.of(words, map(Span._make, np.c_[words, types].tolist()))

        labels = [marked(words_of(text)) for (text,) in texts]
        return column_of(labels), column_of([Marks((), ())] * len(texts))

    def label_counts(self, labels: Labels, names: Sequence[str]) -> dict[str, int]:
        found = Counter(span.type for marks in labels for span in marks.spans)
        return {name: found[at] for at, name in enumerate(names)}

    def scales(self, classes: int, *, by_class: bool) -> Scales:
        return counts.SCALES if by_class else (METRICS_CLIP, 1, 1)

    def counts(
        self,
        labels: Labels,
        predicted: Labels,
        shares: Floats,
        layout: CountLayout,
        *,
        bounded: bool = True,
    ) -> Floats:
        right = counts.accuracies(labels, predicted)
        values = layout.scales[0] * np.array([shares @ right, shares @ (1 - right)])
        if not layout.by_class:
            return values
        outcomes = counts.outcomes(labels, predicted, shares, layout.classes, bounded=bounded)
        return np.append(values, layout.scales[1] * outcomes)

    def flawless_counts(self, units: int, layout: CountLayout) -> Floats:
        columns = (layout.classes + 1) * layout.by_class
        hits = np.full(columns, layout.scales[1] * counts.SQUARED_BOUND**0.5 * units)
        return np.concatenate([[layout.scales[0] * units, 0], hits, np.zeros(2 * columns)])

    def answering(
        self, chosen: NDArray[np.int64], right: NDArray[np.int64], classes: int
    ) -> Labels:
        """Notes with a few spans of one word each. A wrong answer has other words."""

        def note(kind: int, is_wrong: bool) -> Marks:
            words = range(is_wrong, 2 * _TYPICAL_SPANS, 2)
            return Marks(
                tuple(Span(w, w + 1, kind) for w in words), tuple((w, kind) for w in words)
            )

        return column_of([*map(note, right.tolist(), (chosen != right).tolist())])

    def count_format(self, *, by_class: bool) -> dict[str, Any]:
        return {"attendance": "counted", "of_spans": True}

    def exact_scores(self, labels: Labels, predicted: Labels, classes: int) -> Scores:
        units = len(labels)
        accuracy = intervals.share(counts.accuracies(labels, predicted).sum(), max(units, 1), 0)
        found = counts.outcomes(labels, predicted, np.ones(units), classes, bounded=False)
        return counts.span_scores(accuracy, found[0], found[1], found[2], 0, 0, max(units, 1))

    def public_result(
        self, engine: "Engine", weights: "Tensors", public: "Records", predicted: Labels, beams: int
    ) -> PublicResult:
        names = engine.spec.labels

        def shown(text: str, marks: Marks) -> list[tuple[str, str]]:
            return pieces(text, [(start, end, names[kind]) for start, end, kind in marks.spans])

        rows = list(zip(public.texts, public.labels, predicted, strict=True))
        highlights = [
            {"Found": shown(text, found), "Annotated": shown(text, truth)}
            for (text,), truth, found in rows[:: -(-len(rows) // _MOST_HIGHLIGHTED)]
        ]
        scores = self.exact_scores(public.labels, predicted, len(names))
        return PublicResult(scores, highlights=highlights)

    def comparable(self, predicted: Labels, order: Sequence[int], classes: int) -> Labels:
        def moved(marks: Marks) -> Marks:
            spans = tuple(span._replace(type=order[span.type]) for span in marks.spans)
            return Marks(spans, tuple((word, order[kind]) for word, kind in marks.words))

        return column_of([*map(moved, predicted)])

    def most_flags(self, classes: int) -> int:
        return counts.SQUARED_BOUND
