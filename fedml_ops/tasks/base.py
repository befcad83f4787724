"""What a task decides. No code outside `tasks` asks which task it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.errors import RefusedError
from fedml_ops.config.data import DataConfig, RecordKeys
from fedml_ops.config.pipeline import ModelConfig, Pipeline
from fedml_ops.config.policy import FORMS, Form
from fedml_ops.protocol.recipe import Head, ModelSpec, Phase, Prior, Recipe
from fedml_ops.protocol.scores import Counts, Estimate, Scales, Scores
from fedml_ops.serving.answers import ANSWERS, Answers
from fedml_ops.serving.chats import Note
from fedml_ops.serving.spans import Marks
from fedml_ops.tasks.defaults import Scale

if TYPE_CHECKING:
    from fedml_ops.model.engines.base import Engine, Tensors
    from fedml_ops.model.engines.encoder import Loss
    from fedml_ops.tables.records import Records
    from fedml_ops.tables.source import Source

Label = int | tuple[int, ...] | str | Marks
"""One record's: by position in the declared labels, the text to write, or its spans."""
LabelReader = Callable[[Sequence[str], tuple[str, ...]], Label]
"""From a row's label cells and its text. Raises `LabelError`."""
Labels = NDArray[Any]
"""A row for each record."""
Floats = NDArray[np.float64]
Confusion = tuple[Sequence[str], NDArray[np.int64]]
"""The names of the columns, and a row of counts for each label."""


class LabelError(ValueError):
    """What is wrong with a row's label, in the label column at this position."""

    def __init__(self, problem: str, column: int = 0) -> None:
        super().__init__(problem)
        self.column = column


@dataclass(frozen=True)
class Metric:
    """One score of a task. Its name is the key in `Scores`, in MLflow and in a search."""

    name: str
    title: str
    lower_is_better: bool = False
    span: float = 1
    """Its values lie from 0 to this."""
    is_headline: bool = True
    """Summaries show it."""
    is_trainable: bool = True
    """It can be `training.metric`."""
    public_only: bool = False
    """It is computed exactly, on public records alone, and so has no interval."""

    def merit(self, estimate: Estimate) -> Estimate:
        """Turned, if need be, so that higher is better."""
        return estimate.mirrored(self.span) if self.lower_is_better else estimate

    def gain(self, difference: Estimate) -> Estimate:
        """The same, for a difference of two scores."""
        return difference.mirrored() if self.lower_is_better else difference


@dataclass(frozen=True)
class RecordFormat:
    """Columns with names of their own that hold a whole record, such as a chat."""

    prompt: str
    label: str | None
    """None where the prompt's column holds the label too."""
    optional: tuple[str, ...]
    parse: Callable[[Mapping[str, str], Note], tuple[str, ...]]
    """From a row's cells by column. Raises `ValueError` with the fix."""


@dataclass(frozen=True)
class PublicResult:
    """How a model does on public records. Nothing in it is noised."""

    scores: Scores
    confusion: Confusion | None = None
    samples: Sequence[Mapping[str, str]] = ()
    """Rows that show what it answered."""
    highlights: Sequence[Mapping[str, Sequence[tuple[str, str]]]] = ()
    """Some texts, by who marked them, in pieces. Each piece has its label, or an empty one."""


@dataclass(frozen=True)
class Patients:
    """Some of the synthetic cohort."""

    vitals: Sequence[str]
    acuities: NDArray[np.int64]
    triage_notes: Iterable[str]
    random: np.random.Generator


class Task(ABC):
    """In sums over records, `shares` divides each unit's weight of 1 among its records."""

    name: str
    metrics: tuple[Metric, ...]
    """The first is the default to go by. One of them is `accuracy`."""
    column_key: str
    """The key of `data` that names the column to learn."""
    problem_type: str
    """How a packaged model turns its logits into answers: a key of `serving.ANSWERS`."""
    heads: tuple[Head, ...]
    """Those that it can train. The first is the default."""
    audit: Literal["membership", "extraction"]
    objective = "accuracy"
    """What a search goes by, unless it is told."""
    finest_metric = "macro_f1"
    """Its paired counts give every other score too."""
    has_base = False
    """Whether the pretrained model can do the task before it is trained."""
    chats = False
    """Whether its models answer OpenAI's chat API."""
    tags_words = False
    """Whether its labels are spans of the text. See `ModelSpec.tags_words`."""
    latency_title = "ms for one text"
    forms: tuple[Form, ...] = FORMS
    loss: "Loss | None" = None
    """An encoder's objective. A decoder always learns the tokens of its target."""
    record_formats: tuple[RecordFormat, ...] = ()
    """Read where a file lacks the usual columns."""
    on_repeats: str | None = None
    """A note on rows that repeat a text with other labels."""
    most_scored: int | None = None
    """Of more public records than this, evenly spaced ones are scored."""

    most_measured: int | None = None
    """The same, for each packaged form."""

    cohort_test_records = 600
    """The size of the synthetic cohort's public test set."""

    def metric(self, name: str) -> Metric:
        return next(metric for metric in self.metrics if metric.name == name)

    @abstractmethod
    def purpose(self, labels: str, *, pairs: bool) -> str:
        """What a model does, in words."""

    # Config

    own_keys: Mapping[str, str] = MappingProxyType({})
    """The dotted keys that no other task reads, each with what to do in place of setting it."""
    unused_keys: tuple[str, ...] = ()
    """The dotted keys that several other tasks read, and that it refuses."""

    @abstractmethod
    def misfits(self, stated: Mapping[str, Any]) -> Iterator[str]:
        """What else it cannot use of a file's keys that are not at their defaults, as clauses."""

    @abstractmethod
    def declared_labels(self, data: DataConfig) -> tuple[str, ...] | None:
        """The model's labels. None if it needs some, and `data` lists none."""

    @abstractmethod
    def model_config(self, pipeline: Pipeline) -> ModelConfig:
        """The pipeline's `model` section, with its name, its rank and any other defaults."""

    def head(self, config: ModelConfig) -> Head:
        return config.head if config.head in self.heads else self.heads[0]

    @abstractmethod
    def phases(
        self, pipeline: Pipeline, spec: ModelSpec, scale: Scale, share: float
    ) -> tuple[Phase, ...]:
        """The rounds of training, which together have `share` of the budget."""

    def prior(self, metric: str, scale: Scale, classes: int) -> Prior | None:
        """How the labels' released counts move the head's bias, if they do."""
        return None

    def needs_prior(self, metric: str) -> bool:
        """Whether `prior` is more than a small gain, which a pipeline may decline."""
        return True

    def check_recipe(self, recipe: Recipe) -> None:
        """Raises `RefusedError` for a recipe that no pipeline of this task compiles to."""
        if recipe.model.head not in self.heads or recipe.model.tags_words != self.tags_words:
            raise RefusedError(f"A {recipe.model.head} head cannot {self.name}.")

    # Examples

    @abstractmethod
    def column(self, keys: RecordKeys) -> str | tuple[str, ...]:
        """What `column_key` is set to."""

    def reads_pairs(self, columns: Sequence[str]) -> bool:
        return len(columns) == 2

    def text_of(self, cells: Sequence[str]) -> tuple[str, ...]:
        """What the model reads of a row's text columns. A row with an empty part has no text."""
        return tuple(map(str.strip, cells))

    def example(
        self, record: tuple[str, ...], note: Note
    ) -> "tuple[tuple[str, ...], Label] | None":
        """The text and label in what a `RecordFormat` parsed; None if it has nothing to learn."""
        raise NotImplementedError

    def shown(self, text: tuple[str, ...], label: str) -> tuple[str, ...]:
        """A record, for its owner to check."""
        return (*text, label)

    def label_columns(
        self, given: str | tuple[str, ...], labels: Sequence[str]
    ) -> list[tuple[str, ...]]:
        """The sets of columns that may hold the labels, in the order in which to try them."""
        return [(given,) if isinstance(given, str) else given]

    @abstractmethod
    def label_reader(
        self, source: "Source", separator: str | None, note: Callable[[str], None]
    ) -> LabelReader: ...

    @abstractmethod
    def array(self, labels: Sequence[Any], classes: int) -> Labels: ...

    @abstractmethod
    def cohort(self, patients: Patients) -> tuple[Sequence[str], Labels]:
        """What it reads and what it learns of each patient in the synthetic cohort."""

    def names_in(self, cell: str, separator: str | None) -> Sequence[str]:
        """The labels that a cell seems to hold."""
        return [cell]

    def random_labels(
        self, texts: Sequence[tuple[str, ...]], classes: int, random: np.random.Generator
    ) -> tuple[Labels, Labels]:
        """For a membership audit's canaries: labels, and others that pull the model away."""
        raise NotImplementedError

    def label_name(self, label: Any, labels: Sequence[str]) -> str:
        return self.answers.name(label, labels)

    def label_counts(self, labels: Labels, names: Sequence[str]) -> dict[str, int]:
        """Exact, for the data's owner."""
        return {}

    # Scores

    @property
    def answers(self) -> Answers:
        return ANSWERS[self.problem_type]

    def scored(self, public: "Records") -> "Records":
        return public.spaced(self.most_scored or len(public))

    @abstractmethod
    def scales(self, classes: int, *, by_class: bool) -> Scales: ...

    @abstractmethod
    def counts(
        self,
        labels: Labels,
        predicted: Labels,
        shares: Floats,
        layout: "CountLayout",
        *,
        bounded: bool = True,
    ) -> Floats:
        """The values of `Counts`. A unit adds a norm of at most `METRICS_CLIP` to them."""

    @abstractmethod
    def flawless_counts(self, units: int, layout: "CountLayout") -> Floats:
        """Of a model that is never wrong, with every class as large as it could be."""

    @abstractmethod
    def answering(
        self, chosen: NDArray[np.int64], right: NDArray[np.int64], classes: int
    ) -> Labels:
        """For forecasts: the predictions of a model that chooses these classes, or tokens."""

    @abstractmethod
    def count_format(self, *, by_class: bool) -> dict[str, Any]:
        """The fields of `Counts` that say how to read its values."""

    @abstractmethod
    def exact_scores(self, labels: Labels, predicted: Labels, classes: int) -> Scores:
        """For public records only, each its own unit."""

    @abstractmethod
    def public_result(
        self, engine: "Engine", weights: "Tensors", public: "Records", predicted: Labels, beams: int
    ) -> PublicResult:
        """`predicted` are the answers to `scored(public)`."""

    def chance(self, classes: int) -> float:
        """The accuracy of guessing."""
        return 0

    def majority_accuracy(self, scores: Scores) -> float | None:
        """Of always giving the commonest answer, if the counts tell."""
        return None

    def comparable(self, predicted: Labels, order: Sequence[int], classes: int) -> Labels:
        """For `PairedLayout`, from a model whose labels have this `order` among `classes`."""
        return predicted

    def most_flags(self, classes: int) -> int:
        """How many labels, true or predicted by either of two models, count in full."""
        return 0


@dataclass(frozen=True)
class CountLayout:
    """The layout of a round's validation counts, on which a site and its coordinator must agree."""

    task: Task
    classes: int
    by_class: bool

    @property
    def scales(self) -> Scales:
        return self.task.scales(self.classes, by_class=self.by_class)

    @property
    def size(self) -> int:
        return len(self.task.flawless_counts(0, self))

    def counts(self, units: int, values: Sequence[float] | Floats, noise: float) -> Counts:
        fields = self.task.count_format(by_class=self.by_class)
        return Counts(units=units, values=tuple(values), noise=noise, scales=self.scales, **fields)

    def flawless(self, units: int, noise: float) -> Counts:
        counts = self.counts(units, self.task.flawless_counts(units, self), noise)
        return counts.model_copy(update={"attendance": "counted"})
