"""What makes one run better than another. It only orders runs that the gate has passed."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mlflow.entities import Run

from fedml_ops.registry.gate import Candidate
from fedml_ops.tasks import ranking_metrics
from fedml_ops.tracking.names import PARENT, TAG
from fedml_ops.tracking.store import Store


@dataclass(frozen=True)
class Merit:
    metric: str
    first: dict[str, tuple[bool, float]] = field(default_factory=dict)
    """By a search's run: whether it is on the front, and then an objective that is no `str`."""

    def __call__(self, candidate: Candidate) -> tuple[object, ...]:
        """Higher is better: the score that it has at least, then its accuracy, then a lower ε."""
        first = self.first.get(candidate.run.id, ())
        sure = candidate.at_least(self.metric), candidate.at_least("accuracy")
        return *first, *sure, -candidate.evidence.guarantee.epsilon

    @classmethod
    def of_runs(cls, runs: Sequence[Run]) -> "Merit":
        """The metric that the latest of them was trained for."""
        trained_for = runs[-1].data.params.get("training.metric")
        return cls(
            next((metric for metric in ranking_metrics() if metric == trained_for), "accuracy")
        )

    @classmethod
    def of_study(cls, store: Store, runs: Sequence[Run]) -> "Merit":
        """Its first objective, with the front and the final run before all others."""
        objectives = ["accuracy"]
        if (id := runs[-1].data.tags.get(PARENT)) and (parent := store.find_run(id)):
            with suppress(KeyError, ValueError):
                objectives = json.loads(parent.data.params["objectives"])
        scores = (metric for name in objectives for metric in ranking_metrics() if metric == name)
        metric, objective = next(scores, cls.of_runs(runs).metric), objectives[0]

        def first(run: Run) -> tuple[bool, float]:
            tags, value = run.data.tags, run.data.metrics.get(f"trial/{objective}")
            is_final = f"{TAG}final_of_trial" in tags
            sign = 1 if objective == "worst_site_accuracy" else -1
            own = 0 if objective == metric else float("inf") if value is None else sign * value
            return is_final or tags.get(f"{TAG}front") == "true", own

        return cls(metric, {run.info.run_id: first(run) for run in runs})
