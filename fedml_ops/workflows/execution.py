"""Carries out a prepared run, and tracks it."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.numpy

from fedml_ops import process
from fedml_ops.data.records import Records
from fedml_ops.federation.coordinator import Round
from fedml_ops.planning import outcomes
from fedml_ops.privacy import scoring
from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.schema.listener import RunListener
from fedml_ops.schema.messages import Weights
from fedml_ops.schema.results import RoundRecord, RunResult, Scores, SiteResult
from fedml_ops.tracking.privacy_record import PrivacyRecord
from fedml_ops.tracking.run_log import RunLog
from fedml_ops.tracking.tracked_run import TrackedRun
from fedml_ops.training import latency
from fedml_ops.training.adapter import adapter_files
from fedml_ops.training.engines import Engine
from fedml_ops.training.learner import Learner
from fedml_ops.workflows.preparation import PreparedRun


def execute(
    prepared: PreparedRun,
    run: TrackedRun,
    listener: RunListener,
    *,
    stop_after: Callable[[Round], bool] = lambda round: False,
    measure_speed: Callable[[Engine, Weights], latency.Speed] = latency.measure_speed,
    plots: bool = True,
) -> RunResult:
    """Trains until the last round, or until `stop_after` says so, and logs to `run`.

    However it ends, the sites free what they did not spend, and `run` records what they did.
    """
    engine, coordinator, dataset = prepared.engine, prepared.coordinator, prepared.workspace.dataset
    log, watch = RunLog(run, prepared.plan), prepared.watch
    log.started(prepared.pipeline, {"engine": engine.name, "device": str(engine.backbone.device)})
    engine.on_progress = listener.on_records
    score_publicly = (
        _scorer(engine, dataset.public_validation) if dataset.public_validation else None
    )
    records: list[RoundRecord] = []
    with tempfile.TemporaryDirectory() as kept:
        try:
            coordinator.open(run.id)
            listener.on_start(run.id)
            for round in coordinator.rounds(prepared.weights, engine.classifier, score_publicly):
                safetensors.numpy.save_file(round.weights, Path(kept, str(round.record.round)))
                log.round(round.record, round.adapter)
                records.append(round.record)
                listener.on_round(round.record)
                if warning := watch.during(records):
                    listener.on_warning(warning)
                if stop_after(round):
                    break
        finally:
            spending = log.spending(coordinator.close(), len(records))
        chosen = scoring.chosen_round(records)
        weights = safetensors.numpy.load_file(Path(kept, str(chosen.round)))

    test = _scorer(engine, dataset.public_test)(weights) if dataset.public_test else None
    speed = dataclasses.asdict(measure_speed(engine, weights))
    result = _result(run.id, records, chosen, spending, test, speed)
    charged = [signed.read().charged_plan for signed in spending.sites.values()]
    result = result.model_copy(update={"requirements": watch.verdicts(result, records, charged)})
    log.requirements(result.requirements, watch.warnings)
    outcome = watch.outcome(result, len(dataset.public_test or ()))
    if outcome and len(records) == prepared.plan.recipe.rounds:
        outcomes.remember(prepared.workspace.settings.home, outcome)
    log.finished(result, records, adapter_files(engine.spec, weights), test, speed)
    if plots:
        log.plots(records)
    return result


def _scorer(engine: Engine, public: Records) -> Callable[[Weights], Scores]:
    learner = Learner(engine, public)
    classes = len(engine.spec.labels)
    return lambda w: scoring.exact_scores(public, learner.predict(engine.tensors(w)), classes)


def _result(
    run_id: str,
    records: list[RoundRecord],
    chosen: RoundRecord,
    spending: PrivacyRecord,
    test: Scores | None,
    speed: Mapping[str, float],
) -> RunResult:
    reports = {name: signed.read() for name, signed in spending.sites.items()}
    sites = {}
    for name, report in reports.items():
        plan, scores = report.charged_plan, chosen.sites[name].scores
        sites[name] = SiteResult(
            epsilon=plan_epsilon(plan),
            sigma=plan.last_sigma,
            accuracy=scores.accuracy if scores else None,
        )
    return RunResult(
        run_id=run_id,
        epsilon=spending.epsilon,
        delta=spending.delta,
        total=spending.total,
        round=chosen.round,
        accuracy=chosen.scores.accuracy if chosen.scores else None,
        accuracy_noise=chosen.scores.accuracy_noise if chosen.scores else None,
        macro_f1=chosen.scores.macro_f1 if chosen.scores else None,
        test_accuracy=test.accuracy if test else None,
        bytes=sum(record.bytes_up + record.bytes_down for record in records),
        train_seconds=round(sum(record.seconds for record in records), 1),
        latency_p50_ms=speed["latency_p50_ms"],
        peak_memory_mb=process.peak_memory_mb(),
        sites=sites,
    )
