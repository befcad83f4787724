"""Registers the best run that meets a policy."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.config.data import Table, table_or_path
from fedml_ops.config.policy import Policy, PolicySource
from fedml_ops.config.settings import Settings
from fedml_ops.model.adapter import refuse_personal, spec_of
from fedml_ops.registry import files, rules, totals
from fedml_ops.registry.certificate import Certificate
from fedml_ops.registry.gate import Candidate, Gate, RankingKey
from fedml_ops.registry.locations import refuse_revoked, require_consent, withdrawal_note
from fedml_ops.registry.officers_report import keep_in_mlflow
from fedml_ops.registry.packaging import Certifier
from fedml_ops.registry.promotion import challenge, data_of, read_evaluation
from fedml_ops.registry.results import Registration, Verdict
from fedml_ops.registry.verification import check, require
from fedml_ops.registry.versions import Versions, log_forms
from fedml_ops.reporting import figures
from fedml_ops.site.ledger import open_ledger
from fedml_ops.tasks import checked_policy, ranking_metrics, require_ranking_metric, scores
from fedml_ops.tracking import budget_page
from fedml_ops.tracking.lookup import StoredRun, experiment_runs, named_run, study_runs
from fedml_ops.tracking.names import KIND, TAG
from fedml_ops.tracking.revocations import revoked_runs
from fedml_ops.tracking.store import Store


def register(
    name: str,
    *,
    policy: PolicySource,
    experiment: str | None = None,
    study: str | None = None,
    run_id: str | None = None,
    public_validation: Table | None = None,
    promote: bool = False,
    dry_run: bool = False,
    metric: str | None = None,
    evaluation: str | None = None,
    allow_withdrawn: bool = False,
) -> Registration:
    """Makes the best run and round that meets `policy` a version of the registered model `name`.

    An adapter that already is a version, in the same form, is not registered again. The version
    becomes `champion` if it is better than the present one: by an `evaluation`, on
    `public_validation`, or else by their validation scores on the same data.

    Args:
        name: The registered model, which is created if need be.
        policy: A YAML file, or a mapping with the same keys.
        experiment: Choose among the runs of this MLflow experiment,
        study: or among the runs of this search,
        run_id: or take this run, by its id, the start of its id, or its name.
        public_validation: A labelled file, never private records, on which to score the runs
            exactly, in place of their sites' validation counts.
        promote: Make the version champion even if it is not shown to be better.
        dry_run: Make every check, and change nothing.
        metric: What to rank by: `accuracy`, `macro_f1`, `micro_f1`, `worst_recall` or `loss`.
            By default the policy's, or the search's first objective, or the runs' own.
        evaluation: A run of `evaluate` that scored the champion and the chosen run together.
        allow_withdrawn: Accept a run that was trained on someone who has since withdrawn.

    Raises:
        RefusedError: No run meets the policy. It says why each fails. Nothing has changed.
        InputError: The policy is wrong, or the runs or their base model cannot be found.
    """
    if sum(source is not None for source in (experiment, study, run_id)) != 1:
        raise InputError("Give exactly one of --experiment, --study and --run.")
    refuse_personal(run_id or experiment or study or "")
    limits, settings = checked_policy(policy), Settings.load()
    store = Store(settings)
    store.catch_up()
    versions = Versions(store, name)
    if run_id is not None:
        found = [named_run(store, run_id)]
    else:
        found = study_runs(store, study) if study else experiment_runs(store, experiment or "")
        found = [run for run in found if run.data.tags.keys().isdisjoint({f"{TAG}search", KIND})]
    if not (runs := [StoredRun.of(store, run) for run in found]):
        raise InputError(
            f"The experiment {experiment!r} has no runs. Start one with `fedml-ops run`."
        )
    require_ranking_metric(metric, "--metric")
    signed = None if evaluation is None else read_evaluation(store, evaluation, limits)
    if stated := metric or limits.metric:
        ranking_key = RankingKey(stated)
    else:
        ranking_key = RankingKey.of_study(store, found) if study else RankingKey.of_runs(found)
    with versions.lock(settings), tempfile.TemporaryDirectory() as scratch:
        scored_on = (
            None
            if public_validation is None
            else table_or_path(public_validation, "public_validation")
        )
        ledger = totals.LedgerSnapshot(open_ledger(settings))
        gate = Gate(limits, ledger, scored_on, ranking_key.metric, revoked_runs(store))
        if not dry_run:
            versions.tidy()
        ranking = _Ranking(gate, runs, ranking_key)
        chosen, certificate, folder = ranking.winner(versions, Path(scratch))
        is_new = certificate.version is None
        champion = versions.holder()
        if champion and versions.revoked(champion):
            champion = None
        moves, decision = _unopposed(versions, champion, certificate.version, promote) or challenge(
            versions, champion or 0, chosen, gate, signed
        )
        # Packaging takes long enough for a `revoke` to have run meanwhile.
        refuse_revoked(f"Run {chosen.run.id}", chosen.run.id, certificate.lineage)
        if (is_new or moves) and not allow_withdrawn:
            require_consent(chosen.run.id, ())
        if is_new and not dry_run:
            certificate = versions.create(chosen.run, folder, certificate)
            log_forms(store, certificate)
        version = certificate.version
        if signed and version and (is_new or moves) and not dry_run:
            versions.note_evaluation(version, signed.run_id)
        if moves and version and not dry_run:
            versions.promote(version, decision)
        elif version and not dry_run:
            versions.require_in_use(version)
        if not dry_run:
            for changed in filter(None, [version, champion] if moves else [version] * is_new):
                keep_in_mlflow(versions, changed)
            budget_page.refresh(store)
        return Registration(
            url=versions.url(version) if version else None,
            name=name,
            champion=version if moves else champion,
            promoted=moves,
            decision=decision,
            dry_run=dry_run,
            version=version,
            created=is_new and not dry_run,
            certificate=certificate,
            certificate_sha256=files.sha256(folder / files.CERTIFICATE) if version else None,
            metric=ranking_key.metric,
            runs=ranking.verdicts,
            notes=tuple(_notes(ranking.passing, limits, certificate, ranking_key.metric)),
        )


class _Ranking:
    """The runs as the gate judged them; `passing` has the best first."""

    def __init__(self, gate: Gate, runs: Sequence[StoredRun], ranking_key: RankingKey) -> None:
        self._policy = gate.policy
        self.passing: list[Candidate] = []
        self._failing: list[Candidate] = []
        self._unsound: list[Verdict] = []
        for run in runs:
            try:
                candidate = gate.judge(run)
                (self._failing if candidate.violations else self.passing).append(candidate)
            except RefusedError as error:
                self._unsound.append(Verdict(run_id=run.id, name=run.name, reasons=(str(error),)))
        self.passing.sort(key=ranking_key, reverse=True)
        if len(self.passing) > 1 and self.passing[0].scores is None:
            raise InputError(
                f"{len(self.passing)} runs pass, but their sites signed no validation counts to "
                "rank them by. Give --public-validation FILE, or name one with --run."
            )

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        misses = sorted(self._failing, key=lambda candidate: rules.distance(candidate.violations))
        return (*(candidate.verdict for candidate in (*self.passing, *misses)), *self._unsound)

    def winner(self, versions: Versions, scratch: Path) -> tuple[Candidate, Certificate, Path]:
        """The best run that also passes once it is packaged, and the folder of its model."""
        certifier = Certifier(versions.name, self._policy)
        while self.passing:
            best = self.passing[0]
            folder = scratch / best.run.id
            existing = self._registered(versions, best, certifier, folder)
            outcome = existing or certifier.certify(best, folder)
            if isinstance(outcome, Certificate):
                return best, outcome, folder
            shutil.rmtree(folder, ignore_errors=True)
            self._failing.append(replace(self.passing.pop(0), violations=outcome))
        raise RefusedError(_refusal(self.verdicts))

    def _registered(
        self, versions: Versions, candidate: Candidate, certifier: Certifier, folder: Path
    ) -> Certificate | None:
        """That of an intact version that already holds this adapter; it is copied to `folder`."""
        for number in versions.numbers(candidate.run.id):
            with versions.fetched(number) as fetched, suppress(RefusedError):
                certificate, evidence = check(fetched, (versions.name, number))
                require(self._policy, certificate, evidence)
                if (certificate.round, certificate.form) == (candidate.round, certifier.form):
                    folder.mkdir()
                    shutil.copy(fetched / files.CERTIFICATE, folder)
                    return certificate
        return None


def _unopposed(
    versions: Versions, champion: int | None, version: int | None, promote: bool
) -> tuple[bool, str] | None:
    """Whether the alias moves and why, where that needs no comparison."""
    if champion is None:
        return True, "there was no champion"
    if champion == version:
        return False, "it is the champion already"
    if promote:
        return True, "--promote was given"
    if version and versions.was_rolled_back(version):
        return False, f"version {version} was rolled back; --promote makes it champion again"
    return None


def _refusal(verdicts: Sequence[Verdict]) -> str:
    nearest, *others = (f"{v.run_id} ({v.name}): {'; '.join(v.reasons)}." for v in verdicts)
    lines = ["No run meets the policy, and nothing was changed.", f"Nearest miss: {nearest}"]
    return "\n".join([*lines, *(f"Also refused: {line}" for line in others)])


def _notes(
    passing: Sequence[Candidate], policy: Policy, certificate: Certificate, metric: str
) -> Iterator[str]:
    chosen = passing[0]
    if (score := chosen.scores and chosen.scores.get(metric)) and not score.is_known:
        yield (
            f"Its {ranking_metrics()[metric]} is unknown, since noise has drowned it, so that says "
            "little of which run is best. --public-validation FILE measures it exactly."
        )
    if warning := scores.missed_classes(certificate.deciding_scores, certificate.labels):
        yield warning
    kinds = {(spec_of(c.adapter).labels, data_of(c.evidence, c.accounts)) for c in passing}
    if len(kinds) > 1:
        yield "The runs that pass differ in their labels or data, so their scores may not compare."
    if totals.unaccounted(chosen.evidence, chosen.accounts):
        yield "This ledger did not pay for the run, so the total is the one its sites signed."
    now = totals.total(chosen.evidence, chosen.accounts)
    if now.epsilon > certificate.total.epsilon:
        yield f"Since it was registered, the total has risen to ε = {figures.epsilon(now.epsilon)}."
    if note := withdrawal_note(chosen.run.id, certificate.lineage):
        yield note
    if not policy.site_keys:
        yield "The policy pins no site_keys, so the signatures do not show who signed."
    if certificate.form == "int8" and certificate.forms["int8"].accuracy is None:
        yield "The run's public test records cannot be read, so int8's accuracy was not measured."
