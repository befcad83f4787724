"""A run as its sites signed it: the only account of it that the gate believes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fedml_ops.errors import RefusedError
from fedml_ops.model.adapter import adapter_digest
from fedml_ops.privacy.inheritance import guarantee_of, model_epsilon
from fedml_ops.protocol.charges import Guarantee
from fedml_ops.protocol.lineage import Ancestor, Lineage, ancestors, counted, require_parent
from fedml_ops.protocol.release import BREACHES, SitePlan
from fedml_ops.protocol.reports import Logits, SignedReport, SiteReport, authentic
from fedml_ops.protocol.scores import Scores, summed
from fedml_ops.tasks.old_scores import as_first_certified
from fedml_ops.tasks.scores import estimate_scores


@dataclass(frozen=True)
class Evidence:
    """The complete, validly signed reports of a finished private run. Made by `examine`."""

    run_id: str
    keys: Mapping[str, str]
    """The public key with which each site signs."""
    reports: Mapping[str, SiteReport]
    adapters: Mapping[int, str]
    """In order, the rounds whose adapter every site signed, and its hash. They include the last."""
    ancestors: Sequence[Ancestor] = ()
    certificate_format: int = 4
    """A stored certificate is checked by the rules and scores of its own format."""

    @cached_property
    def plans(self) -> dict[str, SitePlan]:
        return {name: report.covered_plan for name, report in self.reports.items()}

    @property
    def counted_ancestors(self) -> list[Ancestor]:
        is_stand_in = all(report.is_stand_in for report in self.reports.values())
        return counted(self.ancestors, is_stand_in=is_stand_in)

    @cached_property
    def every_plan(self) -> list[SitePlan]:
        """With those of the ancestors, on which the guarantee rests too."""
        earlier = (r.covered_plan for one in self.counted_ancestors for r in one.reports.values())
        return [*self.plans.values(), *earlier]

    @cached_property
    def epsilons(self) -> dict[str, float]:
        return {name: model_epsilon(plan) for name, plan in self.plans.items()}

    @cached_property
    def guarantee(self) -> Guarantee:
        own = guarantee_of(self.plans.values())
        delta = max(plan.delta for plan in self.every_plan)
        return own.model_copy(update={"delta": delta, "epsilon_alone": own.shared_epsilon_alone})

    def epsilon_with(self, honest_sites: int) -> float:
        """If only so many sites of each run are honest."""
        return max(model_epsilon(plan, honest_sites=honest_sites) for plan in self.plans.values())

    @property
    def sites_per_person(self) -> int:
        return min(plan.sites_per_person for plan in self.every_plan if plan.releases)

    @property
    def units(self) -> dict[str, int]:
        return {name: plan.size.train + plan.size.validation for name, plan in self.plans.items()}

    @property
    def public_data(self) -> bool:
        return any(report.public_data for report in self.reports.values())

    @property
    def last_round(self) -> int:
        return max(self.adapters)

    def scores(self, round: int, site: str | None = None) -> Scores | None:
        """Of one site or of all together; None if there is none, or one is missing."""
        if site is None and self._sums_scores:
            shares = [report.summed_counts.get(round) for report in self.reports.values()]
            return None if None in shares else estimate_scores(summed([*filter(None, shares)]))
        reports = [self.reports[site]] if site else self.reports.values()
        counts = [report.counts[round] for report in reports if round in report.counts]
        estimate = as_first_certified if self.certificate_format < 3 else estimate_scores
        return estimate(counts) if counts and (site or not self.unscored(round)) else None

    def unscored(self, round: int) -> list[str]:
        """The sites that have validation units, and signed no counts for the round."""
        reports = self.reports.items()
        if self._sums_scores:
            return [name for name, report in reports if round not in report.summed_counts]
        return [name for name, r in reports if r.plan.size.validation and round not in r.counts]

    @cached_property
    def _sums_scores(self) -> bool:
        return any(report.plan.of_kind("metrics_sum") for report in self.reports.values())

    def logits(self, round: int) -> list[Logits]:
        """What the sites' own copies of the model answered. Format 1 has none."""
        return [report.logits[round] for report in self.reports.values() if round in report.logits]

    def rounds_of(self, adapter: Mapping[str, bytes]) -> list[int]:
        """The rounds for which the sites signed exactly these files."""
        digest = adapter_digest(adapter)
        return [round for round, signed in self.adapters.items() if signed == digest]


def examine(run_id: str, signed: Mapping[str, SignedReport], lineage: Lineage = ()) -> Evidence:
    """Raises `RefusedError`, with the reason as a clause, for a run that no policy can accept."""
    reports, earlier = authentic(run_id, signed), ancestors(lineage)
    require_parent(reports, earlier)
    for report in reports.values():
        for reason in obstacles(report):
            raise RefusedError(reason)
        _require_charges(report)
    keys = {site: one.public_key for site, one in signed.items()}
    _require_equal_shares(keys, reports)
    evidence = Evidence(run_id, keys, reports, _signed_adapters(reports), earlier)
    for reason in inherited_obstacles(evidence.counted_ancestors):
        raise RefusedError(reason)
    return evidence


def inherited_obstacles(lineage: Sequence[Ancestor]) -> Iterator[str]:
    for ancestor in lineage:
        for report in ancestor.reports.values():
            yield from (f"of its ancestor {ancestor.run_id}, {x}" for x in obstacles(report))


def obstacles(report: SiteReport) -> Iterator[str]:
    """Why no policy accepts a run with this plan, as clauses."""
    plan = report.covered_plan
    if any(release.sigma == 0 for release in (*plan.reused, *plan.releases)):
        yield "it is not private: it ran without noise, so ε = ∞"
    if report.repeatable_noise:
        yield BREACHES["repeatable_noise"]
    yield from (BREACHES[breach] for breach in plan.breaches)


def _require_charges(report: SiteReport) -> None:
    scored = [("metrics", round) for round in report.counts]
    for kind, round in (*scored, *(("metrics_sum", round) for round in report.summed_counts)):
        if not set(report.plan.find(kind, round)) <= set(report.charged):
            raise RefusedError(
                f"the ledger of site {report.plan.site!r} had lost the charges of round {round}"
            )


def _require_equal_shares(keys: Mapping[str, str], reports: Mapping[str, SiteReport]) -> None:
    shares = {tuple(r for r in one.plan.releases if r.honest_sites > 1) for one in reports.values()}
    assumed = max((release.honest_sites for own in shares for release in own), default=1)
    if len(shares) > 1 or len(set(keys.values())) < assumed:
        raise RefusedError(f"fewer than {assumed} sites signed the same share of the noise")


def _signed_adapters(reports: Mapping[str, SiteReport]) -> dict[int, str]:
    trained = {r.round for report in reports.values() for r in report.plan.of_kind("gradient")}
    last = max(trained, default=1)
    for name, report in reports.items():
        # A site may have missed a round. ε is that of its whole plan all the same.
        if last not in report.adapters:
            done = max(report.adapters, default=0)
            raise RefusedError(f"it is unfinished: site {name!r} stopped at round {done} of {last}")
    adapters = {}
    for round in range(1, last + 1):
        hashes = [report.adapters[round] for report in reports.values() if round in report.adapters]
        if round not in trained:
            raise RefusedError(f"round {round} is missing from the sites' reports")
        if len(set(hashes)) > 1:
            raise RefusedError(f"the sites signed different adapters for round {round}")
        if len(hashes) == len(reports):
            adapters[round] = hashes[0]
    return adapters
