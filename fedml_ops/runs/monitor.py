"""Holds a run to its pipeline's `requirements`, before, during and after it."""

import math
from collections.abc import Sequence

from fedml_ops.config.requirements import RequirementCheck, Requirements
from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.planning import forecast, goals
from fedml_ops.planning.forecast import Forecast, Outcome, out_of_reach, remedies
from fedml_ops.protocol.release import SitePlan
from fedml_ops.reporting import figures
from fedml_ops.runs.results import RunPlan, RunResult
from fedml_ops.tasks import task_named


class RequirementMonitor:
    """Follows one run against its pipeline's requirements, on released values alone."""

    def __init__(
        self, requirements: Requirements, plan: RunPlan, task: str, earlier: Sequence[Outcome]
    ) -> None:
        self._requirements, self._recipe, self._task = requirements, plan.recipe, task
        self._plans = [site.plan for site in plan.sites.values()]
        model = plan.recipe.model
        self._earlier, self._chance = earlier, task_named(model.task).chance(len(model.labels))
        self.curve, self._has_warned_of_trend = Forecast(self._chance, earlier), False
        self.warnings = self._before()
        """All that it has warned of. None of it is private."""

    def _before(self) -> list[str]:
        checks = goals.privacy_checks(self._requirements, self._plans)
        unmet = [f"This run will miss a requirement. {v}." for v in checks if not v.met]
        return unmet + out_of_reach(self._requirements.target_accuracy, self._plans, self.curve)

    def during(self, records: Sequence[RoundRecord]) -> str | None:
        """A warning, once, if the trend ends below the target by more than twice its error."""
        target, done, rounds = self._requirements.target_accuracy, len(records), self._recipe.rounds
        if target is None or self._has_warned_of_trend or done == rounds:
            return None
        final, error = forecast.projection(records, rounds) or (1, 0)
        if final + 2 * error >= target:
            return None
        curve = Forecast(self._chance, [*self._earlier, self._outcome(final, error)])
        self._has_warned_of_trend = True
        self.warnings.append(
            f"Accuracy {target:g} looks out of reach: after round {done} of {rounds}, the trend "
            f"ends at {final:.2f} ± {2 * error:.2f}. {remedies(target, self._plans, curve)}\n"
            f"  - Stopping now would leave its cost at ε = {figures.epsilon(records[-1].epsilon)}."
        )
        return self.warnings[-1]

    def checks(
        self, result: RunResult, records: Sequence[RoundRecord], charged: Sequence[SitePlan]
    ) -> tuple[RequirementCheck, ...]:
        accuracy = result.accuracy if result.test_accuracy is None else result.test_accuracy
        peaks = {name: site.peak_memory_mb for name, site in records[-1].sites.items()}
        return (
            *goals.privacy_checks(self._requirements, charged),
            *goals.accuracy_checks(self._requirements, accuracy),
            *goals.memory_checks(self._requirements, peaks),
        )

    def outcome(self, result: RunResult, test_records: int) -> Outcome | None:
        """What a run that went through all its rounds tells later ones."""
        if result.test_accuracy is not None:
            return self._outcome(result.test_accuracy, 0.5 / math.sqrt(test_records))
        if result.accuracy is None:
            return None
        units = sum(plan.size.validation for plan in self._plans)
        by_chance = 0.5 / math.sqrt(units) if units else 0
        return self._outcome(result.accuracy, math.hypot(result.accuracy_noise or 0, by_chance))

    def _outcome(self, accuracy: float, error: float) -> Outcome:
        noise = forecast.total_noise(self._plans)
        return Outcome(task=self._task, noise=noise, accuracy=accuracy, error=error)
