"""An evaluation as its sites signed it, for the comparison with the champion."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedml_ops.config.policy import Policy
from fedml_ops.errors import InputError, RefusedError
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.reports import SiteReport, authentic
from fedml_ops.protocol.scores import PairedCounts, summed
from fedml_ops.tasks.paired import PairedLayout, PairedScores
from fedml_ops.tracking.lookup import named_run
from fedml_ops.tracking.store import Store
from fedml_ops.tracking.stored_run import StoredRun


@dataclass(frozen=True)
class SignedEvaluation:
    run_id: str
    models: tuple[str, ...]
    """The SHA-256 of each adapter."""
    scores: PairedScores


def read_evaluation(store: Store, reference: str, policy: Policy) -> SignedEvaluation:
    """Raises `InputError` if that run is no evaluation, and `RefusedError` if it is unsound."""
    run = StoredRun.of(store, named_run(store, reference))
    record = run.privacy_record()
    if record is None or record.recipe:
        raise InputError(f"Run {run.id} is no evaluation. Give the id that `evaluate` printed.")
    try:
        _, counts = released(reports := authentic(run.id, record.sites))
        for doubt in doubts(report.plan for report in reports.values()):
            raise RefusedError(doubt)
        for site, signed in record.sites.items():
            if policy.site_keys and policy.site_keys.get(site) != signed.public_key:
                raise RefusedError(f"site {site!r} did not sign with a key that site_keys pins")
        if not counts:
            raise RefusedError(
                "no site scored the models; for public files, use --public-validation"
            )
    except RefusedError as error:
        raise RefusedError(f"The evaluation {run.id} is refused: {error}.") from None
    return SignedEvaluation(run.id, counts[0].models, PairedScores(counts))


def doubts(plans: Iterable[SitePlan]) -> Iterator[str]:
    """Why an evaluation cannot promote a model, as clauses."""
    for plan in plans:
        for run_id in plan.unsure_of:
            yield (
                f"site {plan.site!r} cannot tell which of its units run {run_id} was trained on, "
                "so that model's score may be too high"
            )


def released(
    reports: Mapping[str, SiteReport],
) -> tuple[dict[str, PairedCounts], Sequence[PairedCounts]]:
    """Each site's own counts, and those that add up to all sites'.

    Raises:
        RefusedError: Not every site with validation units scored the same models.
    """
    found = {site: report.evaluation for site, report in reports.items() if report.evaluation}
    for site, report in reports.items():
        if report.plan.releases and not (report.evaluation or report.summed_evaluation):
            raise RefusedError(f"it is unfinished: site {site!r} signed no scores")
    if len({(counts.models, PairedLayout.of(counts)) for counts in found.values()}) > 1:
        raise RefusedError("its sites scored different models")
    shares = [report.summed_evaluation for report in reports.values() if report.summed_evaluation]
    return found, summed(shares) if shares else list(found.values())
