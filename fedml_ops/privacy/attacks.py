"""What a guarantee means for an attacker who knows every unit but one.

A membership attack says whether one unit took part; under replace-one, which of two did. The
bounds hold for every attack, on all that was released.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from fedml_ops.config.requirements import AttackGoals
from fedml_ops.privacy import accounting, losses
from fedml_ops.privacy.budget import SLACK_SHARE, total_mu_squared
from fedml_ops.privacy.totals import lineage_charges
from fedml_ops.protocol.release import AS_PLANNED, SIDES, Release, SitePlan, assuming

_EPSILONS = np.concatenate([np.arange(0, 10, 0.002), np.arange(10, 60, 0.02)])
_SLACK = 1e-6


@dataclass(frozen=True, eq=False)
class TradeOff:
    """The limits that follow from being (ε, δ)-private at each of several points."""

    epsilons: NDArray[np.float64]
    deltas: NDArray[np.float64]

    @classmethod
    def of_guarantee(cls, epsilon: float, delta: float) -> Self:
        """For any mechanism with this (ε, δ). Knowing the releases gives far lower bounds."""
        if epsilon > _EPSILONS[-1]:
            return cls(np.zeros(1), np.ones(1))
        return cls(np.array([epsilon]), np.array([delta]))

    @classmethod
    def of_plans(cls, plans: Sequence[SitePlan], honest_sites: int = AS_PLANNED) -> Self:
        """For the most exposed unit of any of these sites, each holding different people."""
        sides = {
            assuming(honest_sites, (r for r in (*plan.reused, *plan.releases) if r.side == side))
            for plan in plans
            for side in SIDES
        }
        return cls(_EPSILONS, np.max([_profile(releases) for releases in sides], axis=0))

    @classmethod
    def of_model(
        cls, plans: Sequence[SitePlan], epsilon: float, delta: float, honest_sites: int
    ) -> Self:
        """Of a model with this (ε, δ). `plans` are its own and its ancestors'."""
        deltas = cls.of_plans(plans, honest_sites).deltas
        for plan in plans:
            if plan.inheritance and plan.inheritance.shared:
                slack = SLACK_SHARE * plan.model_delta
                mu_squared = total_mu_squared(lineage_charges(plan), slack, honest_sites)
                if plan.inheritance.honest_sites <= honest_sites:
                    mu_squared = min(mu_squared, plan.inheritance.cap_mu_squared or math.inf)
                mu = math.sqrt(mu_squared)
                deltas = np.maximum(deltas, losses.gaussian_delta(_EPSILONS, mu) + slack)
        stated = cls.of_guarantee(epsilon, delta)
        return cls(np.r_[_EPSILONS, stated.epsilons], np.r_[deltas.clip(0, 1), stated.deltas])

    @property
    def advantage(self) -> float:
        """The most by which an attack's true-positive rate exceeds its false-positive rate."""
        growth = np.exp(self.epsilons)
        return float(np.min(1 - 2 * (1 - self.deltas) / (growth + 1)))

    def against(self, goals: AttackGoals) -> dict[str, float]:
        """Its own value of each kind of goal, by the goal's key."""
        return {
            "max_advantage": self.advantage,
            "max_tpr": self.true_positive_rate(goals.at_fpr),
            "max_reconstruction": self.true_positive_rate(goals.prior or 1),
        }

    def true_positive_rate(self, false_positive_rate: float) -> float:
        """The most members that an attack finds while accusing this share of non-members.

        It also bounds the chance of reconstructing a unit, for an attacker whose best blind guess
        succeeds with probability `false_positive_rate` (Hayes, Mahloujifar and Balle 2023).
        """
        growth, rate = np.exp(self.epsilons), false_positive_rate
        bounds = np.minimum(growth * rate + self.deltas, 1 - (1 - self.deltas - rate) / growth)
        return min(1.0, float(bounds.min()))


def mu_for_advantage(advantage: float) -> float:
    """μ of the Gaussian mechanism, with noise 1/μ, that allows exactly this advantage."""
    return 2 * float(ndtri((1 + advantage) / 2))


def mu_for_rates(*, true_positive_rate: float, false_positive_rate: float) -> float:
    """μ of the Gaussian mechanism whose trade-off curve passes through this point."""
    return float(ndtri(true_positive_rate) - ndtri(false_positive_rate))


def _profile(releases: Sequence[Release]) -> NDArray[np.float64]:
    """δ at each of `_EPSILONS`."""
    if not releases:
        return np.zeros_like(_EPSILONS)
    if any(release.sigma == 0 for release in releases):
        return np.ones_like(_EPSILONS)
    if accounting.needs_gaussian_bound(releases):
        mu_squared = accounting.gaussian_bound(tuple(releases), _SLACK)
        deltas = losses.gaussian_delta(_EPSILONS, math.sqrt(mu_squared)) + _SLACK
    elif all(release.sampler == "full" for release in releases):
        deltas = losses.gaussian_delta(_EPSILONS, math.sqrt(losses.mu_squared(releases)))
    else:
        rough = accounting.epsilon(releases, 1e-5)
        composed = losses.compose(losses.distinct_steps(releases), rough)
        deltas = composed.get_delta_for_epsilon(_EPSILONS)
    return np.clip(deltas, 0, 1)
