"""A model's ε: what its run and the runs that it descends from have cost any one unit."""

import math
from collections import defaultdict
from collections.abc import Iterable

from fedml_ops.privacy.accounting import epsilon, plan_epsilon
from fedml_ops.privacy.budget import total_epsilon
from fedml_ops.protocol.charges import Guarantee, weakest
from fedml_ops.protocol.release import (
    AS_PLANNED,
    SIDES,
    Charge,
    Release,
    SitePlan,
    assuming,
    counted_together,
)


def model_epsilon(
    plan: SitePlan, through_round: float = math.inf, honest_sites: int = AS_PLANNED
) -> float:
    """Of a site's plan, or of its releases up to a round, with all that it inherits.

    A unit that is not in this run has paid at most the parent's ε.
    """
    own = plan_epsilon(plan, through_round, honest_sites)
    if (inheritance := plan.inheritance) is None:
        return own
    is_accepted = inheritance.honest_sites <= honest_sites
    if inheritance.shared:
        together = total_epsilon(_entries(plan, through_round), plan.delta, None, honest_sites)
        own = max(own, min(together, (is_accepted and inheritance.cap) or math.inf))
    return max(own, inheritance.parent_epsilon if is_accepted else inheritance.parent_epsilon_alone)


def model_guarantee(plan: SitePlan, through_round: float = math.inf) -> Guarantee:
    """`model_epsilon` as planned, and also if every other site colludes with the coordinator."""
    return Guarantee(
        epsilon=model_epsilon(plan, through_round),
        delta=plan.model_delta,
        honest_sites=plan.honest_sites,
        epsilon_alone=model_epsilon(plan, through_round, honest_sites=1),
    )


def guarantee_of(plans: Iterable[SitePlan]) -> Guarantee:
    """Of the model that these sites train together."""
    return weakest([model_guarantee(plan) for plan in plans])


def dearest_inherited(plan: SitePlan) -> list[Release]:
    """Of each ancestor that may share units with the plan, its costliest side of any site."""
    runs: dict[str, list[list[Release]]] = defaultdict(list)
    for part in plan.inheritance.shared if plan.inheritance else ():
        seen = assuming(AS_PLANNED, part.releases)
        runs[part.run_id] += [[r for r in seen if r.side == side] for side in SIDES]
    dearest = (max(sides, key=lambda own: epsilon(own, plan.delta)) for sides in runs.values())
    return [release for releases in dearest for release in releases]


def _entries(plan: SitePlan, through_round: float) -> list[Charge]:
    made = (r for r in plan.releases if r.round <= through_round)
    covered = (r for r in made if r.side == "train" or not plan.public)
    releases = counted_together((*plan.reused, *covered))
    own = Charge("", plan.site, plan.split, releases, keeps_sides=plan.keeps_sides)
    shared = plan.inheritance.shared if plan.inheritance else ()
    return [*shared, own]
