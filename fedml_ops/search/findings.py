"""What a search's report shows, whatever it is drawn with."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import optuna

from fedml_ops.search import front
from fedml_ops.search.config import COSTS, Measure, score_measures
from fedml_ops.search.results import SearchResult, Trial
from fedml_ops.search.space import Space

_LEAST_FOR_IMPORTANCE = 4


@dataclass(frozen=True)
class Findings:
    result: SearchResult
    hypervolumes: dict[int, float]
    """By the number of each feasible trial: that of the front up to it."""
    importances: dict[Measure, dict[str, float]]
    """By objective and key. Each objective's add up to 1."""

    @classmethod
    def of(cls, result: SearchResult, space: Space) -> "Findings":
        feasible = [trial for trial in result.history if trial.feasible]
        points = [trial.measures for trial in feasible]
        volumes = (
            front.Normaliser.of(points, result.objectives).hypervolumes(points) if points else []
        )
        finished = [trial for trial in result.history if trial.state == "finished"]
        importances = {name: _importances(finished, space, name) for name in result.objectives}
        return cls(
            result,
            {trial.number: volume for trial, volume in zip(feasible, volumes, strict=True)},
            {name: shares for name, shares in importances.items() if shares},
        )

    @property
    def panels(self) -> list[tuple[Measure | None, Measure]]:
        """The x and y of each plot of the front. With one objective, x is the trial's number."""
        first, *others = self.result.objectives
        return [(other, first) for other in others] or [(None, first)]

    @property
    def groups(self) -> dict[str, list[Trial]]:
        """The trials that were measured, by how they are marked."""
        result = self.result
        rest = [
            t
            for t in result.history
            if t.measures.keys() >= {*result.objectives} and t not in result.front
        ]
        return {
            "stopped early": [trial for trial in rest if trial.state == "stopped"],
            "breaks a constraint": [t for t in rest if t.state == "finished" and not t.feasible],
            "dominated": [trial for trial in rest if trial.feasible],
            "front": [trial for trial in result.front if trial != result.recommended],
            "recommended": [result.recommended] if result.recommended else [],
        }

    @property
    def cost_is(self) -> str:
        return "certified" if self.result.spent.certified else "estimate"

    def rows(self, trials: Sequence[Trial]) -> list[dict[str, Any]]:
        result = self.result
        return [
            {
                "trial": trial.number,
                "state": trial.state,
                "front": trial in result.front,
                "recommended": trial == result.recommended,
                **{key: shown(value) for key, value in trial.params.items()},
                **{name: trial.measures.get(name) for name in (*score_measures(), *COSTS)},
                "search_epsilon_so_far": trial.epsilon_spent,
                "search_epsilon": result.spent.epsilon,
                "search_epsilon_is": self.cost_is,
                "hypervolume": self.hypervolumes.get(trial.number),
                "run_id": trial.run_id,
                "reason": trial.reason,
                "epsilon_alone": trial.epsilon_alone,
                **{
                    f"{name}_{end}": trial.intervals[name][at] if name in trial.intervals else None
                    for name in score_measures()
                    for at, end in enumerate(("low", "high"))
                },
            }
            for trial in trials
        ]


def error_bars(trials: Sequence[Trial], measure: Measure) -> tuple[list[float], list[float]]:
    """Downwards and upwards."""
    errors = [trial.estimate(measure).errors for trial in trials]
    return [down for down, _ in errors], [up for _, up in errors]


def shown(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list) else value


def _importances(trials: Sequence[Trial], space: Space, measure: Measure) -> dict[str, float]:
    """By fANOVA, on the scale on which the sampler sees each key and objective."""
    varied = {
        key: dimension
        for key, dimension in space.items()
        if any(trial.params[key] != trials[0].params[key] for trial in trials)
    }
    losses = [front.loss(measure, trial.measures[measure]) for trial in trials]
    if len(trials) < _LEAST_FOR_IMPORTANCE or not varied or len(set(losses)) < 2:
        return {}
    study = optuna.create_study()
    study.add_trials(
        optuna.create_trial(
            value=loss,
            params={key: d.to_model(trial.params[key]) for key, d in varied.items()},
            distributions={key: dimension.modelled for key, dimension in varied.items()},
        )
        for trial, loss in zip(trials, losses, strict=True)
    )
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=32, seed=0)
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {key: float(shares[key]) for key in varied}
