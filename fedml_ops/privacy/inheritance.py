"""A model's ε: what its run and the runs that it descends from have cost any one unit."""

import math

from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.privacy.budget import Entry, total_epsilon
from fedml_ops.protocol.release import SitePlan, counted_together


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


def inherited_entries(plan: SitePlan) -> list[Entry]:
    shared = plan.inheritance.shared if plan.inheritance else ()
    return [Entry(x.run_id, x.site, x.split, x.releases, x.keeps_sides) for x in shared]


def _entries(plan: SitePlan, through_round: float) -> list[Entry]:
    made = (r for r in plan.releases if r.round <= through_round)
    covered = (r for r in made if r.side == "train" or not plan.public)
    releases = counted_together((*plan.reused, *covered))
    own = Entry("", plan.site, plan.split, releases, keeps_sides=plan.unit == "record")
    return [*inherited_entries(plan), own]
