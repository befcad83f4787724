"""Whether a model that passes the gate is better than the champion."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.common.text import label_key
from fedml_ops.config.data import Place
from fedml_ops.config.policy import Policy
from fedml_ops.model.adapter import spec_of
from fedml_ops.model.continuation import counts_alike
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.reports import SiteReport, authentic
from fedml_ops.protocol.scores import Estimate, PairedCounts, summed
from fedml_ops.registry import files, forms, public
from fedml_ops.registry.certificate import Account
from fedml_ops.registry.evidence import Evidence
from fedml_ops.registry.gate import Candidate, Gate
from fedml_ops.registry.verification import check, require
from fedml_ops.registry.versions import Versions
from fedml_ops.tasks import all_metrics, ranking_metrics, task_named
from fedml_ops.tasks.base import Labels
from fedml_ops.tasks.paired import PairedLayout, PairedScores, exact_pair, is_gain, signed
from fedml_ops.tracking.lookup import StoredRun, named_run
from fedml_ops.tracking.store import Store

_LEAD = 1.645
"""In standard errors. Chance gives an equal model such a lead once in twenty times."""
_OVERRULE = "; --promote moves the alias all the same"
_EVALUATE = f"; give --evaluation or --public-validation to compare them{_OVERRULE}"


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
        for site, report in record.sites.items():
            if policy.site_keys and policy.site_keys.get(site) != report.public_key:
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


def challenge(
    versions: Versions,
    champion: int,
    new: Candidate,
    gate: Gate,
    evaluation: SignedEvaluation | None,
) -> tuple[bool, str]:
    """Whether `new`, which passes the gate, is better than the champion, and why."""
    holder, metric = f"version {champion}", gate.metric
    with versions.fetched(champion) as folder:
        try:
            certificate, evidence = check(folder, (versions.name, champion))
            accounts = gate.ledger.accounts_of(evidence)
        except RefusedError as error:
            return False, f"{holder} cannot be compared with it, since {error}{_OVERRULE}"
        spec, shares_records = spec_of(new.adapter), bool(evaluation or gate.public_validation)
        old, own = ({*map(label_key, labels)} for labels in (certificate.labels, spec.labels))
        has_labels = old <= own if shares_records else old == own
        if not has_labels or (spec.pairs, spec.task) != (certificate.pairs, certificate.task):
            advice = _EVALUATE if old < own else _OVERRULE
            return False, f"{holder} has another task, so their scores do not compare{advice}"
        its_spec = spec_of(files.read_adapter(folder / files.PAYLOAD / "adapter"))
        if not counts_alike(spec, its_spec):
            return False, f"{holder} has other tokens, so their scores do not compare{_OVERRULE}"
        if not shares_records and data_of(evidence, accounts) != data_of(
            new.evidence, new.accounts
        ):
            return False, f"{holder} has other data, so their scores do not compare{_EVALUATE}"
        try:
            require(gate.policy, certificate, evidence)
        except RefusedError as error:
            return True, f"{holder} is no longer fit, since {error}"
        if evaluation:
            pair = certificate.adapter_sha256, new.evidence.adapters[new.round]
            return _by_evaluation(evaluation, pair, metric, holder)
        if gate.public_validation:
            paired = _on_public_file(folder, new, gate.public_validation, metric)
            return _by_pair(paired, 0, 1, metric, holder)
    scores = (
        each and each.get(metric) for each in (evidence.scores(certificate.round), new.scores)
    )
    theirs, ours = scores
    if not (theirs and ours):
        return False, f"it and {holder} need --public-validation to be compared{_OVERRULE}"
    return _verdict(_beats(ours, theirs, metric), metric, ours, theirs, holder)


def _by_evaluation(
    evaluation: SignedEvaluation, pair: tuple[str, str], metric: str, holder: str
) -> tuple[bool, str]:
    name, models = f"evaluation {evaluation.run_id[:8]}", evaluation.models
    if pair[1] not in models:
        raise InputError(
            f"The {name} did not score the adapter of this run and round. Name one that did, or "
            "make one with `fedml-ops evaluate`. Nothing was registered."
        )
    if pair[0] not in models or models[0] not in pair:
        return False, (
            f"{name} does not pair {holder} with the adapter of this run and round; give "
            "`evaluate` the champion first, and then this run"
        )
    if evaluation.scores.scores(0).get(metric) is None:
        return False, (
            f"{name} did not measure {metric}; set training.metric for it, or give "
            "--metric accuracy"
        )
    old, new = map(models.index, pair)
    is_better, reason = _by_pair(evaluation.scores, old, new, metric, holder)
    return is_better, f"in {name}, {reason}"


def _by_pair(
    paired: PairedScores, old: int, new: int, metric: str, holder: str
) -> tuple[bool, str]:
    """One of the two is the first model."""
    theirs, ours = (paired.scores(model).get(metric) for model in (old, new))
    if not (theirs and ours):
        raise ValueError(f"{metric} was not measured")
    if (difference := paired.difference(max(old, new), metric)) is None:
        return _verdict(_beats(ours, theirs, metric), metric, ours, theirs, holder)
    difference = difference.mirrored() if old > new else difference
    is_better = is_gain(all_metrics()[metric].gain(difference))
    _, reason = _verdict(is_better, metric, ours, theirs, holder)
    return is_better, f"{reason}; on the same records, the difference is {signed(difference)}"


def _beats(ours: Estimate, theirs: Estimate, metric: str) -> bool:
    merit = all_metrics()[metric].merit
    return merit(ours).beats(merit(theirs), _LEAD)


def _verdict(
    is_better: bool, metric: str, ours: Estimate, theirs: Estimate, holder: str
) -> tuple[bool, str]:
    verb = "beats" if is_better else "does not clearly beat"
    return is_better, f"its {ranking_metrics()[metric]}, {ours}, {verb} the {theirs} of {holder}"


def data_of(evidence: Evidence, accounts: Sequence[Account]) -> frozenset[str]:
    """Equal for runs on the same data. Accounts can be renamed, so the ledger's names come first.

    Public data has no account and is known by its size. Synthetic cohorts each have a fresh
    account, and are all drawn from one distribution.
    """
    if evidence.public_data:
        return frozenset({f"{sum(evidence.units.values())} public units"})
    reports = evidence.reports.values()
    if all(report.is_synthetic for report in reports):
        return frozenset()
    signed = [name for report in reports for name in report.accounts]
    return frozenset([account.name for account in accounts] or signed)


def _on_public_file(champion: Path, new: Candidate, place: Place, metric: str) -> PairedScores:
    spec = spec_of(new.adapter)
    task, classes = task_named(spec.task), len(spec.labels)
    columns = public.columns_of(public.logged_pipeline(new.run), spec)
    records = task.scored(public.read(place, columns, spec.labels, task))
    positions = {label_key(label): at for at, label in enumerate(spec.labels)}

    def answers(folder: Path) -> Labels:
        predictor = forms.load_predictor(folder)
        predicted = predictor.outcomes(records.texts, records.labels)
        order = [positions[label_key(label)] for label in predictor.labels]
        return task.comparable(predicted, order, classes)

    with tempfile.TemporaryDirectory() as scratch:
        forms.write_adapter_form(new.adapter, [], Path(scratch), columns)
        given = [answers(champion / files.PAYLOAD), answers(Path(scratch))]
    return exact_pair(task, records, given, metric, classes)
