"""One evaluation, from its price to its signed scores."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from fedml_ops.config.pipeline import Pipeline
from fedml_ops.config.policy import Policy
from fedml_ops.coordinator.evaluation import EvaluationCoordinator
from fedml_ops.errors import FedmlOpsError, InputError
from fedml_ops.evaluation import log, scoring
from fedml_ops.evaluation.results import EvaluatedModel, Evaluation
from fedml_ops.model.backbone import backbone_of
from fedml_ops.model.continuation import counts_alike, label_positions
from fedml_ops.model.engines import Engine, checked_engine
from fedml_ops.planning import recipes
from fedml_ops.privacy.totals import overall
from fedml_ops.protocol.charges import weakest
from fedml_ops.protocol.messages import OpenEvaluation, Transport
from fedml_ops.protocol.receipts import Receipts
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.reports import authentic
from fedml_ops.registry.evaluations import doubts, released
from fedml_ops.registry.rules import Violation
from fedml_ops.registry.trained import TrainedModel
from fedml_ops.runs.checkpoint import Checkpoint, simulated_journals
from fedml_ops.runs.preflight import refuse
from fedml_ops.runs.preparation import simulation
from fedml_ops.runs.sites import RemoteSites, Sites
from fedml_ops.tasks import task_named, task_of
from fedml_ops.tracking.privacy_record import PrivacyRecord
from fedml_ops.tracking.tracked_run import TrackedRun


class EvaluationSession:
    """Making one checks and prices the evaluation, as `plan`, and spends nothing.

    One that is resumed keeps its `earlier` plan.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        sites: Sites,
        models: Sequence[TrainedModel],
        allow_non_private: bool,
        policy: Policy | None = None,
        earlier: Evaluation | None = None,
    ) -> None:
        self._pipeline, self._sites, self._models = pipeline, sites, models
        data, dataset, told = pipeline.data, sites.dataset, list[str]()
        self._public = dataset.public_validation or dataset.public_test
        self._require_records()
        for model in models:
            pairs = len(data.text) == 2
            label_positions(model.spec, dataset.labels, pipeline.task, pairs=pairs, who=model.title)
        if not all(counts_alike(model.spec, models[0].spec) for model in models):
            raise InputError(
                "The models have different tokenizers, so their scores for each token do not "
                "compare. Evaluate each alone, or compare their runs' BLEU on a public test set."
            )
        scale, compute = recipes.scale_of(pipeline, sites.sizes), recipes.compute_of(pipeline)
        metric = pipeline.training.metric or task_of(pipeline).metrics[0].name

        @cache
        def engine_for(spec: ModelSpec) -> Engine:
            backbone = backbone_of(spec, compute.device)
            return checked_engine(
                backbone, spec, compute, task_named(spec.task).loss, sites.cache, lora=False
            )

        self._engine_for, self._guarantee = engine_for, scale.guarantee
        if isinstance(sites, RemoteSites):
            transport: Transport = sites.transport
        else:
            allowed, journals = (
                allow_non_private or data.is_stand_in,
                simulated_journals(sites.settings),
            )
            transport = simulation(
                sites, sites.data, lambda r: engine_for(r.model), allowed, journals, told.append
            )
        requests = {
            site: OpenEvaluation(
                run_id="",
                run_name="",
                models=tuple(model.lineage for model in models),
                labels=dataset.labels,
                metric=metric,
                guarantee=guarantee,
                compute=compute,
                sharing=scale.sharing,
                roster=tuple(sites.sizes),
            )
            for site, guarantee in zip(sites.sizes, scale.guarantees, strict=True)
        }
        receipts = Receipts(sites.settings.home, real=pipeline.federation is not None)
        adapters = [model.adapter for model in models]
        self._coordinator = EvaluationCoordinator(transport, requests, adapters, receipts)
        self.plan = earlier or self._priced(metric, told, policy)

    def _priced(self, metric: str, told: list[str], policy: Policy | None) -> Evaluation:
        models, quotes = self._models, self._coordinator.quote()
        titles, unsure = (
            Counter(m.title for m in models),
            list(doubts(q.plan for q in quotes.values())),
        )
        plan = Evaluation(
            run_id=None,
            metric=metric,
            **dict(weakest(quotes.values())),
            total=overall({site: quote.after for site, quote in quotes.items()}),
            models=tuple(
                EvaluatedModel(
                    name=model.title + f" {model.run_id[:8]}" * (titles[model.title] > 1),
                    run_id=model.run_id,
                )
                for model in models
            ),
            warnings=(
                *self._sites.notes,
                *told,
                *(f"`register` will refuse this evaluation: {doubt}." for doubt in unsure),
            ),
        )
        if policy:
            refuse([Violation(reason) for reason in (*unsure, *self._violations(policy, plan))])
        return plan

    def _violations(self, policy: Policy, plan: Evaluation) -> Iterator[str]:
        """Why `register` could not promote a model by this evaluation, as clauses."""
        if plan.metric == "accuracy" and policy.metric not in (None, "accuracy"):
            wanted = "macro_f1" if policy.metric == "worst_recall" else policy.metric
            yield (
                f"the policy goes by {policy.metric}, which accuracy "
                f"does not give (set training.metric: {wanted})"
            )
        for site in self._sites.sizes if policy.site_keys else ():
            if policy.site_keys.get(site) != self._sites.public_key(site):
                yield f"site {site!r} does not sign with a key that site_keys pins for it"
        if (total := plan.total.accepting(policy.honest_sites)) > (
            policy.total_epsilon or math.inf
        ):
            yield f"the total ε would be {total:g}, above total_epsilon = {policy.total_epsilon:g}"

    def carry_out(self, run: TrackedRun, checkpoint: Checkpoint) -> Evaluation:
        """However it ends, the sites free what they did not spend, and `run` has their reports."""
        plan, coordinator, public = self.plan, self._coordinator, None
        if not checkpoint.progress.exists():
            log.log_start(run, self._pipeline, plan)
        if self._public:
            labels = self._sites.dataset.labels
            public = scoring.on_public_records(
                self._models, self._engine_for, self._public, labels, plan.metric
            )
        run.outlast_outages(run.store.warn)
        run.clock = None if self._pipeline.data.is_stand_in else time.time()
        try:
            coordinator.open(run.id, f"{self._pipeline.name}: {run.name}")
            checkpoint.progress.touch()
            coordinator.score()
        finally:
            record = PrivacyRecord.of(self._guarantee, coordinator.close(), coordinator.plans)
            run.log_spending(record)
        try:
            counts, together = released(authentic(run.id, record.sites))
        except FedmlOpsError as error:
            raise FedmlOpsError(f"The evaluation {run.id} failed: {error}.") from None
        scored = {
            "run_id": run.id,
            "url": run.url,
            "total": record.total,
            "models": tuple(scoring.by_place(plan.models, counts, together, public)),
            "notes": tuple(scoring.outliers(plan.models, counts)),
        }
        log.log_scores(run, evaluation := plan.model_copy(update=scored))
        return evaluation

    def _require_records(self) -> None:
        has_units = any(size.validation for size in self._sites.sizes.values())
        if not (has_units or self._public or self._pipeline.data.public):
            raise InputError(
                "No site holds back a unit to score. Set data.validation above 0, or give "
                "data.public_validation."
            )
