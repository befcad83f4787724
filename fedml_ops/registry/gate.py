"""Judges tracked runs against a policy, and finds the best round of each.

It believes the sites' signatures, the hashes that they signed, and the ledger. It reads no metric,
param or tag, and a run's status can only count against it.
"""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mlflow.entities import Run

from fedml_ops.common.errors import RefusedError
from fedml_ops.config.data import Place
from fedml_ops.config.policy import Policy
from fedml_ops.model.adapter import spec_of
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.release import BREACHES
from fedml_ops.protocol.reports import Logits, SignedReport
from fedml_ops.protocol.scores import Scores
from fedml_ops.registry import forms, public, rules
from fedml_ops.registry.certificate import Account, PublicScores
from fedml_ops.registry.evidence import Evidence, examine
from fedml_ops.registry.results import Verdict
from fedml_ops.registry.rules import Violation
from fedml_ops.registry.totals import LedgerSnapshot
from fedml_ops.tasks import all_metrics, ranking_metrics
from fedml_ops.tasks.scores import best_position, least
from fedml_ops.tracking import privacy_record
from fedml_ops.tracking.lookup import StoredRun
from fedml_ops.tracking.names import PARENT, TAG, round_folder
from fedml_ops.tracking.privacy_record import PrivacyRecord
from fedml_ops.tracking.revocations import RevokedRuns
from fedml_ops.tracking.store import Store


@dataclass(frozen=True)
class Candidate:
    """The best round of a run whose records are sound, with the adapter that its sites signed."""

    run: StoredRun
    signed: Mapping[str, SignedReport]
    evidence: Evidence
    accounts: tuple[Account, ...]
    round: int
    adapter: dict[str, bytes]
    public_validation: PublicScores | None
    violations: tuple[Violation, ...]

    @property
    def scores(self) -> Scores | None:
        scored = self.public_validation
        return scored.scores if scored else self.evidence.scores(self.round)

    def at_least(self, metric: str) -> float:
        scores, z = self.scores, rules.margin(self.evidence, self.round)
        if not (scores and (estimate := scores.get(metric))):
            return -math.inf
        return least(scores, all_metrics()[metric].merit(estimate), z)

    @property
    def verdict(self) -> Verdict:
        return Verdict(
            run_id=self.run.id,
            name=self.run.name,
            epsilon=self.evidence.guarantee.epsilon,
            round=self.round,
            scores=self.scores,
            reasons=tuple(violation.reason for violation in self.violations),
        )


@dataclass(frozen=True)
class Gate:
    policy: Policy
    ledger: LedgerSnapshot
    public_validation: Place | None = None
    """A public file on which to score each run's own choice of round, in place of the counts."""
    metric: str = "accuracy"
    revoked: RevokedRuns = field(default_factory=RevokedRuns)

    def judge(self, run: StoredRun) -> Candidate:
        """Raises `RefusedError`, with the reason as a clause, if the run's records are unsound."""
        signed, evidence = _evidence(run)
        if objection := self.revoked.objection([run.id, *(a.run_id for a in evidence.ancestors)]):
            raise RefusedError(objection)
        accounts = self.ledger.accounts_of(evidence)
        result = run.adapter("adapter")
        if not (rounds := evidence.rounds_of(result)):
            raise RefusedError("its adapter was swapped or removed: no site signed its hash")
        violations = (
            *_partition_violations(run, evidence),
            *rules.run_violations(self.policy, evidence, accounts),
        )
        spec, round, scored = spec_of(result), rounds[-1], None
        if self.public_validation is None and any(map(evidence.scores, evidence.adapters)):
            round = self._best_round(evidence, spec)
        adapter = run.adapter(f"{round_folder(round)}/adapter")
        if round not in evidence.rounds_of(adapter):
            raise RefusedError(
                f"the adapter of round {round} was swapped or removed: no site signed its hash"
            )
        if self.public_validation is None:
            violations += self._score_violations(evidence, round, evidence.scores(round), spec)
        elif not violations:
            scored = _scored(run, adapter, evidence.logits(round), self.public_validation)
            violations += self._score_violations(evidence, round, scored.scores, spec)
        return Candidate(run, signed, evidence, accounts, round, adapter, scored, violations)

    def _best_round(self, evidence: Evidence, spec: ModelSpec) -> int:
        """The last that passes, unless another beats it by more than noise; or the nearest miss."""
        scores = {round: found for round in evidence.adapters if (found := evidence.scores(round))}
        violations = {r: self._score_violations(evidence, r, scores[r], spec) for r in scores}
        if passing := [round for round in scores if not violations[round]]:
            metric = all_metrics()[self.metric]
            return passing[best_position([scores[round] for round in passing], metric)]
        return min(reversed(violations), key=lambda round: rules.distance(violations[round]))

    def _score_violations(
        self, evidence: Evidence, round: int, scores: Scores | None, spec: ModelSpec
    ) -> tuple[Violation, ...]:
        return tuple(rules.score_violations(self.policy, evidence, round, scores, spec))


def _evidence(run: StoredRun) -> tuple[Mapping[str, SignedReport], Evidence]:
    if run.status != "FINISHED":
        is_going = run.status in ("RUNNING", "SCHEDULED")
        state = "is still running" if is_going else f"ended as {run.status}"
        raise RefusedError(f"it is unfinished: it {state}")
    if (content := run.file(privacy_record.FILE)) is None:
        raise RefusedError(f"it has no {privacy_record.FILE}, so nothing shows what it released")
    try:
        record = PrivacyRecord.model_validate_json(content)
    except ValueError:
        raise RefusedError(f"its {privacy_record.FILE} is damaged or of a later format") from None
    evidence = examine(run.id, record.sites, record.lineage)
    _require_same_rows(record, evidence)
    stored = run.listing("rounds")
    for round in range(1, evidence.last_round + 1):
        if round_folder(round) not in stored:
            raise RefusedError(f"round {round} was removed from its artifacts")
    return record.sites, evidence


def _require_same_rows(record: PrivacyRecord, evidence: Evidence) -> None:
    """The rows decide nothing, but people read them, so a run in which they lie is refused."""
    shown = [(r.round, r.site, r.kind, r.sigma, r.clip, r.q, r.steps) for r in record.rounds]
    signed = [
        (r.round, site, r.kind, r.sigma, r.clip, r.sampling_rate, r.steps)
        for site, report in evidence.reports.items()
        for r in report.charged_plan.releases
    ]
    if differing := set(shown) ^ set(signed):
        round, site, *_ = min(differing, key=lambda row: row[:2])
        change = "removed from" if len(shown) < len(signed) else "changed in"
        raise RefusedError(
            f"a release of round {round} was {change} {privacy_record.FILE}: its rows differ "
            f"from what site {site!r} signed"
        )


def _partition_violations(run: StoredRun, evidence: Evidence) -> Iterator[Violation]:
    """Reports of format 1 sign no breach, but the logged pipeline may count against a run."""
    is_old = any(report.format_version == 1 for report in evidence.reports.values())
    pipeline = public.logged_pipeline(run) if is_old and not evidence.public_data else None
    if pipeline and pipeline.data.sizes_depend_on_labels:
        yield Violation(BREACHES["sizes_depend_on_labels"])


def _scored(
    run: StoredRun, adapter: dict[str, bytes], logits: list[Logits], path: Place
) -> PublicScores:
    columns = public.columns_of(public.logged_pipeline(run), spec_of(adapter))
    with tempfile.TemporaryDirectory() as scratch:
        forms.write_adapter_form(adapter, logits, Path(scratch), columns)
        return public.score(forms.load_predictor(Path(scratch)), path, columns)


@dataclass(frozen=True)
class RankingKey:
    metric: str
    first: dict[str, tuple[bool, float]] = field(default_factory=dict)
    """By a search's run: whether it is on the front, and then an objective that is no `str`."""

    def __call__(self, candidate: Candidate) -> tuple[object, ...]:
        """Higher is better: the score that it has at least, then its accuracy, then a lower ε."""
        first = self.first.get(candidate.run.id, ())
        sure = candidate.at_least(self.metric), candidate.at_least("accuracy")
        return *first, *sure, -candidate.evidence.guarantee.epsilon

    @classmethod
    def of_runs(cls, runs: Sequence[Run]) -> "RankingKey":
        """The metric that the latest of them was trained for."""
        trained_for = runs[-1].data.params.get("training.metric")
        return cls(
            next((metric for metric in ranking_metrics() if metric == trained_for), "accuracy")
        )

    @classmethod
    def of_study(cls, store: Store, runs: Sequence[Run]) -> "RankingKey":
        """Its first objective, with the front and the final run before all others."""
        objectives = ["accuracy"]
        if (id := runs[-1].data.tags.get(PARENT)) and (parent := store.find_run(id)):
            with suppress(KeyError, ValueError):
                objectives = json.loads(parent.data.params["objectives"])
        scores = (metric for name in objectives for metric in ranking_metrics() if metric == name)
        metric, objective = next(scores, cls.of_runs(runs).metric), objectives[0]

        def first(run: Run) -> tuple[bool, float]:
            tags, value = run.data.tags, run.data.metrics.get(f"trial/{objective}")
            is_final = f"{TAG}final_of_trial" in tags
            sign = 1 if objective == "worst_site_accuracy" else -1
            own = 0 if objective == metric else float("inf") if value is None else sign * value
            return is_final or tags.get(f"{TAG}front") == "true", own

        return cls(metric, {run.info.run_id: first(run) for run in runs})
