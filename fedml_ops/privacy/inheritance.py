"""A model's ε: what its run and the runs that it descends from have cost any one unit."""

import math
from collections import defaultdict

from fedml_ops.privacy.accounting import epsilon, plan_epsilon
from fedml_ops.privacy.budget import Entry, total_epsilon
from fedml_ops.protocol.release import SIDES, Release, SitePlan, counted_together


def model_epsilon(plan: SitePlan, through_round: float = math.inf) -> float:
    """Of a site's plan, or of its releases up to a round, with all that it inherits.

    A unit that is not in this run has paid at most the parent's ε.
    """
    own = plan_epsilon(plan, through_round)
    if (inheritance := plan.inheritance) is None:
        return own
    if inheritance.shared:
        together = total_epsilon(_entries(plan, through_round), plan.delta)
        own = max(own, min(together, inheritance.cap or math.inf))
    return max(own, inheritance.parent_epsilon)


def dearest_inherited(plan: SitePlan) -> list[Release]:
    """Of each ancestor that may share units with the plan, its costliest side of any site."""
    runs: dict[str, list[list[Release]]] = defaultdict(list)
    for part in plan.inheritance.shared if plan.inheritance else ():
        runs[part.run_id] += [[r for r in part.releases if r.side == side] for side in SIDES]
    dearest = (max(sides, key=lambda own: epsilon(own, plan.delta)) for sides in runs.values())
    return [release for releases in dearest for release in releases]


def _entries(plan: SitePlan, through_round: float) -> list[Entry]:
    made = (r for r in plan.releases if r.round <= through_round)
    covered = (r for r in made if r.side == "train" or not plan.public)
    releases = counted_together((*plan.reused, *covered))
    own = Entry("", plan.site, plan.split, releases, keeps_sides=plan.unit == "record")
    shared = plan.inheritance.shared if plan.inheritance else ()
    return [*(Entry(x.run_id, x.site, x.split, x.releases, x.keeps_sides) for x in shared), own]
