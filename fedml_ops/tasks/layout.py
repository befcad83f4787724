"""The layout of a round's validation counts, on which a site and its coordinator must agree."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedml_ops.protocol.recipe import ModelSpec, Recipe
from fedml_ops.protocol.scores import Counts, Scales
from fedml_ops.tasks import LABEL_TASKS, TASKS, Task, tokens
from fedml_ops.tasks.base import Floats, Labels


@dataclass(frozen=True)
class CountLayout:
    task: Task
    classes: int
    by_class: bool
    scales: Scales

    @classmethod
    def of(cls, recipe: Recipe, round: int, *, own: bool = False) -> "CountLayout":
        """Where the scores are a masked sum, a site's `own` counts give its accuracy alone."""
        task, classes = TASKS[recipe.model.task], len(recipe.model.labels)
        by_class = recipe.counts_classes(round) and not (own and recipe.sums_scores)
        return cls(task, classes, by_class, task.scales(classes, by_class=by_class))

    @property
    def size(self) -> int:
        return 2 + 3 * self.classes * self.by_class if self.task.has_classes else 4

    def count(self, labels: Labels, predicted: Labels, shares: Floats, *, bounded: bool) -> Floats:
        options = {"by_class": self.by_class, "bounded": bounded}
        return self.task.counts(labels, predicted, shares, self.classes, self.scales, **options)

    def counts(self, units: int, values: Sequence[float] | Floats, noise: float) -> Counts:
        adds_up = self.by_class and self.task.counts_units
        return Counts(
            units=units,
            values=tuple(values),
            noise=noise,
            scales=self.scales,
            attendance="counted_by_class" if adds_up else "counted",
            of_tokens=not self.task.has_classes,
        )

    def flawless(self, units: int, noise: float) -> Counts:
        """Of a model that is never wrong, with every class as large as it could be."""
        if not self.task.has_classes:
            return self.counts(units, tokens.counts(np.array([0.0, 1]), np.array([units])), noise)
        values = np.zeros(self.size)
        values[0], values[2 : 2 + self.classes] = self.scales[0] * units, self.scales[1] * units
        return self.counts(units, values, noise).model_copy(update={"attendance": "counted"})


def histogram_scale(model: ModelSpec) -> float:
    """The factor of the labels' counts, before the noise."""
    task, classes = LABEL_TASKS[model.task], len(model.labels)
    return task.histogram(task.array([], classes), np.zeros(0), classes)[1]
