"""When the `champion` alias moves: forwards to a better model, or back to the one before."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedml_ops.config.frames import Place
from fedml_ops.config.policy import PolicySource, load_policy
from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError, RefusedError
from fedml_ops.protocol.scores import METRIC_TITLES, Scores
from fedml_ops.registry import files, forms, public
from fedml_ops.registry.certificate import Account
from fedml_ops.registry.evidence import Evidence
from fedml_ops.registry.gate import Candidate, Gate
from fedml_ops.registry.results import Promotion
from fedml_ops.registry.verification import check, require
from fedml_ops.registry.versions import Versions
from fedml_ops.tracking import budget_page
from fedml_ops.tracking.store import Store

_LEAD = 1.645
"""In standard errors. Chance gives an equal model such a lead once in twenty times."""
_OVERRULE = "; --promote moves the alias all the same"


def rollback(name: str, *, policy: PolicySource | None = None, dry_run: bool = False) -> Promotion:
    """Gives `champion` back to the version that held it before. Each call goes one further back.

    That version must verify, and meet `policy`, or else the policy of the present champion.

    Raises:
        InputError: The model has no champion.
        RefusedError: There is no such version. The alias stays.
    """
    limits = None if policy is None else load_policy(policy)
    settings = Settings.load()
    versions = Versions(store := Store(settings), name)
    with versions.lock(settings):
        if (champion := versions.holder()) is None:
            raise InputError(f"No model {name!r} has a champion to roll back. Check the name.")
        if (earlier := versions.replaced_by(champion)) is None:
            raise RefusedError(f"Version {champion} of {name!r} replaced no other champion.")
        if limits is None:  # A damaged champion is the very one to roll back.
            with versions.fetched(champion) as folder, suppress(RefusedError):
                limits = files.read_certificate(folder).policy
        with versions.fetched(earlier) as folder:
            try:
                certificate, evidence = check(folder, (name, earlier))
                require(limits or certificate.policy, certificate, evidence)
            except RefusedError as error:
                raise RefusedError(
                    f"Version {earlier} of {name!r} cannot be champion again: {error}. "
                    f"Version {champion} keeps the alias."
                ) from None
        if not dry_run:
            versions.roll_back(champion, earlier)
            budget_page.refresh(store)
    decision = f"it was champion before version {champion}"
    return Promotion(
        name=name,
        champion=earlier,
        promoted=True,
        decision=decision,
        dry_run=dry_run,
        url=versions.url(earlier),
    )


def challenge(versions: Versions, champion: int, new: Candidate, gate: Gate) -> tuple[bool, str]:
    """Whether `new`, which passes the gate, is better than the champion, and why."""
    holder = f"version {champion}"
    with versions.fetched(champion) as folder:
        try:
            certificate, evidence = check(folder, (versions.name, champion))
            accounts = gate.ledger.accounts_of(evidence)
        except RefusedError as error:
            return False, f"{holder} cannot be compared with it, since {error}{_OVERRULE}"
        spec = files.spec_of(new.adapter)
        theirs = set(certificate.labels), certificate.pairs, certificate.task
        if (set(spec.labels), spec.pairs, spec.task) != theirs:
            return False, f"{holder} has another task, so their scores do not compare{_OVERRULE}"
        if data_of(evidence, accounts) != data_of(new.evidence, new.accounts):
            return False, f"{holder} has other data, so their scores do not compare{_OVERRULE}"
        try:
            require(gate.policy, certificate, evidence)
        except RefusedError as error:
            return True, f"{holder} is no longer fit, since {error}"
        scores = evidence.scores(certificate.round)
        if gate.public_validation:
            scores = _public_scores(folder, new, gate.public_validation)
    old, own = (each and each.estimate(gate.metric) for each in (scores, new.scores))
    if not (old and own):
        return False, f"it and {holder} need --public-validation to be compared{_OVERRULE}"
    is_better = own.beats(old, _LEAD)
    verb = "beats" if is_better else "does not clearly beat"
    return is_better, f"its {METRIC_TITLES[gate.metric]}, {own}, {verb} the {old} of {holder}"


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


def _public_scores(folder: Path, new: Candidate, path: Place) -> Scores:
    columns = public.columns_of(public.logged_pipeline(new.run), files.spec_of(new.adapter))
    return public.score(forms.load_predictor(folder / files.PAYLOAD), path, columns).scores
