"""`--policy`: refuses, before anything is spent, a run that `register` would refuse."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedml_ops.common.errors import RefusedError
from fedml_ops.config.policy import Policy
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.totals import History
from fedml_ops.protocol.charges import LIFETIME
from fedml_ops.protocol.compression import Compressor
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Release
from fedml_ops.protocol.reports import SiteReport, ancestors
from fedml_ops.protocol.scores import Estimate, Scores
from fedml_ops.registry import forms, rules, totals
from fedml_ops.registry.certificate import Account
from fedml_ops.registry.evidence import Evidence, inherited_obstacles, obstacles
from fedml_ops.registry.rules import Violation
from fedml_ops.runs.preparation import PreparedRun
from fedml_ops.serving.runtime import COLUMNS
from fedml_ops.site.ledger import open_ledger
from fedml_ops.tasks import count_layout, task_named


def require_policy(policy: Policy, prepared: PreparedRun, *, repeats: int = 1) -> None:
    """Raises `RefusedError`, with every reason that is known before training."""
    refuse(
        plan_violations(policy, prepared, repeats=repeats) or package_violations(policy, prepared)
    )


def refuse(violations: Sequence[Violation]) -> None:
    if reasons := [violation.reason for violation in violations]:
        raise RefusedError(
            f"The plan cannot meet the policy, and nothing was spent: {'; '.join(reasons)}. Change "
            "the settings, or the policy."
        )


def plan_violations(
    policy: Policy,
    prepared: PreparedRun,
    *,
    repeats: int = 1,
    instead: Release | None = None,
    scope: str = LIFETIME,
    budget: Budget | None = None,
) -> list[Violation]:
    """The total counts the run `repeats` times, or `instead`, which stands for a whole search.

    That search has the `budget` in its `scope`.
    """
    plan, sites = prepared.plan, prepared.sites
    reports = {site: _report(prepared, site) for site in plan.sites}
    keys, lineage = (
        {site: sites.public_key(site) for site in plan.sites},
        prepared.coordinator.lineage,
    )
    evidence = Evidence("planned", keys, reports, {plan.recipe.rounds: ""}, ancestors(lineage))
    found = [reason for report in reports.values() for reason in obstacles(report)]
    if found := [*found, *inherited_obstacles(evidence.counted_ancestors)]:
        return list(map(Violation, dict.fromkeys(found)))
    accounts = list(_accounts(prepared, repeats, instead, scope, {scope: budget} if budget else {}))
    is_public = sites.dataset.public_validation is not None
    scores = map(Violation, _score_violations(policy, plan.recipe, evidence, is_public))
    return [*rules.run_violations(policy, evidence, accounts), *scores]


def package_violations(policy: Policy, prepared: PreparedRun) -> list[Violation]:
    """Packages the untrained model, whose size and latency training does not change."""
    engine, weights, form = prepared.engine, prepared.weights, policy.form or "adapter"
    logits = engine.signed_logits(weights)
    columns = forms.Columns(COLUMNS[: 1 + engine.spec.pairs], "label")
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = Path(scratch, "source"), Path(scratch, form)
        try:
            forms.write_adapter_form(engine.network.adapter(weights), [logits], source, columns)
            forms.convert(source, form, folder)
            measured = forms.measure(forms.load_predictor(folder), folder, None)
        except RefusedError as error:
            return [Violation(str(error))]
    return list(rules.cost_violations(policy, form, measured))


def _score_violations(
    policy: Policy, recipe: Recipe, evidence: Evidence, has_public_validation: bool
) -> Iterator[str]:
    """What even a model that is never wrong would fail."""
    labels, last = recipe.model.labels, recipe.rounds
    scores = evidence.scores(last)
    if has_public_validation:
        metrics = task_named(recipe.model.task).metrics
        scores = Scores(
            metrics={m.name: Estimate.of(0 if m.lower_is_better else m.span) for m in metrics},
            by_class={"recall": (Estimate.of(1),) * len(labels)},
        )
    for violation in rules.score_violations(policy, evidence, last, scores, recipe.model):
        yield f"even if it is never wrong, {violation.reason}" if scores else violation.reason


def _report(prepared: PreparedRun, site: str) -> SiteReport:
    """The best that the site could sign."""
    recipe, quote = prepared.plan.recipe, prepared.plan.sites[site]
    plan, booked = quote.plan, prepared.coordinator.session.receipts.booked.get(site)
    units = plan.size.validation
    return SiteReport(
        run_id="planned",
        plan=plan,
        charged=tuple(range(len(plan.releases))),
        counts={
            r.round: count_layout(recipe, r.round, own=True).flawless(units, r.deviation)
            for r in plan.of_kind("metrics")
        },
        summed_counts={
            r.round: count_layout(recipe, r.round).flawless(units, r.deviation)
            for r in plan.of_kind("metrics_sum")
        },
        adapters={},
        public_data=plan.public,
        synthetic=prepared.pipeline.data.synthetic is not None,
        repeatable_noise=recipe.guarantee.repeatable_seed is not None,
        accounts=booked.accounts if booked else (),
        spent=quote.after,
        traffic=least_traffic(prepared, site),
    )


def least_traffic(prepared: PreparedRun, site: str) -> int:
    """In each of its rounds a site sends one update, and is sent the weights that it changed."""
    recipe, network = prepared.plan.recipe, prepared.engine.network
    costs = {}
    for lora in {phase.lora for phase in recipe.phases}:
        size = sum(prepared.weights[name].size for name in network.trained_names(lora=lora))
        update = Compressor(recipe.compression).compress(np.ones(size, np.float32))
        costs[lora] = 4 * size + sum(array.nbytes for array in update.values())
    turns = prepared.plan.sites[site].plan.of_kind("gradient")
    return sum(costs[recipe.phase(release.round).lora] for release in turns)


def _accounts(
    prepared: PreparedRun,
    repeats: int,
    instead: Release | None,
    scope: str,
    searches: Mapping[str, Budget],
) -> Iterator[Account]:
    """As `register` would find them here afterwards. It cannot see a real site's own ledger."""
    sites, booked = prepared.sites, prepared.coordinator.session.receipts.booked
    here = open_ledger(sites.settings).id
    for payer in () if prepared.plan.public_data else sites.payers:
        entries = [x for n in range(repeats) for x in prepared.planned_entries(payer, f"plan {n}")]
        names = list(dict.fromkeys(entry.plan.site for entry in entries))
        if any(site in booked and booked[site].ledger != here for site in names):
            continue
        if instead:
            only = {"releases": (instead,)}
            entries = [
                replace(x, plan=x.plan.model_copy(update=only), scope=scope) for x in entries
            ]
        entries = [replace(x, positions=tuple(range(len(x.plan.releases)))) for x in entries]
        known = {history.account: history for history in sites.histories(payer)}
        paying = booked[payer].accounts if payer in booked else [*known] or ["new"]
        for history in (known.get(name, History(name)) for name in paying):
            limits = {**searches, **history.searches}
            after = replace(history, entries=[*history.entries, *entries], searches=limits)
            yield totals.account_of(after, names)
