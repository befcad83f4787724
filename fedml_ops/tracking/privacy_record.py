"""`privacy.json`: what every site released in a run, round by round, in its own signed words."""

from collections.abc import Mapping
from typing import Literal

from fedml_ops.common.schema import Epsilon, Schema
from fedml_ops.privacy.totals import guarantee_of, model_epsilon, overall
from fedml_ops.protocol.charges import Guarantee, Spending
from fedml_ops.protocol.recipe import PrivacyTarget, Recipe
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.reports import Lineage, SignedReport

FILE = "privacy.json"


class ReleaseRow(Schema):
    """One charged release, and the site's ε once that round was over."""

    round: int
    site: str
    kind: str
    sigma: float
    clip: float | None
    sampler: str | None = None
    q: float
    steps: int
    honest_sites: int = 1
    epsilon: Epsilon
    delta: float


class PrivacyRecord(Guarantee):
    """`rounds` and `epsilon` are for the reader; both follow from the sites' plans."""

    format_version: Literal[1, 2, 3, 4] = 4
    adjacency: Literal["add or remove one unit", "replace one unit"] = "add or remove one unit"
    rounds: list[ReleaseRow]
    recipe: Recipe | None
    """None for an evaluation."""
    sites: dict[str, SignedReport]
    lineage: Lineage = ()
    """Of the model that the run started from."""

    @property
    def total(self) -> Spending:
        """What all runs had cost when this one ended. Of a silent site, only this run is known."""
        unknown = Spending(
            epsilon=self.epsilon_alone or self.epsilon,
            delta=self.delta,
            reason="no report was signed",
        )
        costs = {name: signed.read().spent for name, signed in self.sites.items()}
        silent = {row.site: unknown for row in self.rounds if row.site not in costs}
        return overall(costs | silent or {"": unknown})

    @classmethod
    def of(
        cls,
        guarantee: PrivacyTarget,
        reports: Mapping[str, SignedReport],
        reserved: Mapping[str, SitePlan],
        recipe: Recipe | None = None,
        lineage: Lineage = (),
    ) -> "PrivacyRecord":
        """A site that sent no report is taken to have spent all that it `reserved`."""
        rows = []
        charged = {name: signed.read().charged_plan for name, signed in reports.items()}
        plans = {**reserved, **charged}
        for name, plan in plans.items():
            rounds = {release.round for release in plan.releases}
            epsilons = {round: model_epsilon(plan, round) for round in rounds}
            rows += [
                ReleaseRow(
                    site=name,
                    sampler=release.sampler,
                    q=release.sampling_rate,
                    epsilon=epsilons[release.round],
                    delta=plan.model_delta,
                    **release.model_dump(
                        include={"round", "kind", "sigma", "clip", "steps", "honest_sites"}
                    ),
                )
                for release in plan.releases
            ]
        replaces = guarantee.adjacency == "replace_one"
        nothing = Guarantee(epsilon=0, delta=guarantee.delta, epsilon_alone=0)
        return cls(
            **dict(guarantee_of(plans.values()) if rows else nothing),
            adjacency="replace one unit" if replaces else "add or remove one unit",
            rounds=sorted(rows, key=lambda row: row.round),
            recipe=recipe,
            sites=dict(reports),
            lineage=lineage,
        )
