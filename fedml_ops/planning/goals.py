"""From privacy goals to ε, and from a plan back to the goals and to plain words."""

import math
from collections.abc import Mapping, Sequence

from fedml_ops.common.errors import InputError
from fedml_ops.config.requirements import RequirementCheck, Requirements
from fedml_ops.privacy import accounting, attacks
from fedml_ops.privacy.attacks import TradeOff
from fedml_ops.privacy.totals import model_epsilon
from fedml_ops.protocol.release import SitePlan

_MOST_EPSILON = 50.0
"""For a goal about attacks. `TradeOff` bounds nothing much beyond it."""


def largest_epsilon(goals: Requirements, delta: float) -> float:
    """The largest ε at which full-batch releases meet every goal, rounded down.

    Raises:
        InputError: The goals need an ε too small to plan for.
    """
    points = (goals.max_tpr, goals.at_fpr), (goals.max_reconstruction, goals.prior)
    mus = [
        attacks.mu_for_rates(true_positive_rate=found, false_positive_rate=accused)
        for found, accused in points
        if found and accused
    ]
    if goals.max_advantage:
        mus.append(attacks.mu_for_advantage(goals.max_advantage))
    limits = [goals.epsilon] if goals.epsilon else []
    if mus:
        exact = min(_MOST_EPSILON, accounting.gaussian_epsilon(min(mus) ** 2, delta))
        limits.append(math.floor(exact * 1e4) / 1e4)
    if min(limits) < 1e-3:
        raise InputError(
            f"These goals need ε below 0.001 at δ = {delta:g}, at which nothing can be learned. "
            "Loosen the strictest, or lower delta."
        )
    return min(limits)


def attack_checks(goals: Requirements, curve: TradeOff) -> list[RequirementCheck]:
    return _at_most(goals, curve.against(goals))


def privacy_checks(goals: Requirements, plans: Sequence[SitePlan]) -> list[RequirementCheck]:
    """Each goal beside what the most exposed of `plans` allows."""
    checks = attack_checks(goals, TradeOff.of_plans(plans)) if goals.limits_attacks else []
    stated = {
        "epsilon": max(map(model_epsilon, plans)),
        "delta": max(plan.model_delta for plan in plans),
    }
    return checks + _at_most(goals, stated)


def memory_checks(
    goals: Requirements, peaks_mb: Mapping[str, float | None]
) -> list[RequirementCheck]:
    """For the site that has the least to spare."""
    checks = [
        RequirementCheck(
            requirement="memory_mb", site=site, limit=limit, value=peak, met=peak <= limit
        )
        for site, peak in peaks_mb.items()
        if peak and (limit := goals.memory_of(site))
    ]
    return sorted(checks, key=lambda check: check.limit - (check.value or 0))[:1]


def accuracy_checks(goals: Requirements, accuracy: float | None) -> list[RequirementCheck]:
    if (target := goals.target_accuracy) is None:
        return []
    met = None if accuracy is None else accuracy >= target
    return [RequirementCheck(requirement="target_accuracy", limit=target, value=accuracy, met=met)]


def meaning(goals: Requirements, curve: TradeOff, plan: SitePlan) -> list[str]:
    unit = "record" if plan.unit == "record" else f"{plan.unit.removeprefix('group:')}'s records"
    secret = f"whether one {unit} took part"
    if plan.adjacency == "replace_one":
        secret = f"whether one {unit} took part or another in its place"
    rate = goals.at_fpr
    sentences = [
        f"Suppose that an attacker knows all other records, sees all that leaves a site in this "
        f"run, and must tell {secret}. From even odds, they are right at most "
        f"{_percent((1 + curve.advantage) / 2)} of the time.",
        f"If they wrongly accuse {100 * rate:g}% of those who did not take part, they find at "
        f"most {_percent(curve.true_positive_rate(rate))} of those who did.",
    ]
    if (honest := max(release.honest_sites for release in plan.releases)) > 1:
        sentences.append(f"These limits hold only if at least {honest} sites are honest.")
    if goals.prior:
        sentences.append(
            f"If their best blind guess at a record is right {100 * goals.prior:g}% of the time, "
            f"they reconstruct it at most {_percent(curve.true_positive_rate(goals.prior))} of "
            "the time. That prior is your assumption about the attacker."
        )
    sentences.append(
        "This holds for one run, and for a person who is at one site. More runs on the same data "
        "add to it. What the model learns about people in general is not hidden."
    )
    origin = f"You took ε = {goals.epsilon:g} from “{goals.source}”. " if goals.epsilon else ""
    sentences.append(
        f"{origin if goals.source else ''}This is a mathematical statement. It does not say that "
        "any law or regulation is satisfied."
    )
    return sentences


def _at_most(goals: Requirements, values: Mapping[str, float]) -> list[RequirementCheck]:
    return [
        RequirementCheck(requirement=key, limit=limit, value=value, met=value <= limit)
        for key, value in values.items()
        if (limit := getattr(goals, key))
    ]


def _percent(share: float) -> str:
    """Rounded up."""
    return f"{math.ceil(share * 1000 - 1e-9) / 10:g}%"
