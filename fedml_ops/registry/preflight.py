"""Holds a run that has not started to a policy, by the gate's own rules."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fedml_ops.config.policy import Policy
from fedml_ops.errors import RefusedError
from fedml_ops.model.adapter import spec_of
from fedml_ops.protocol.lineage import Lineage, ancestors
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.reports import Logits, SignedReport, SiteReport
from fedml_ops.protocol.scores import Estimate, Scores
from fedml_ops.registry import forms, rules
from fedml_ops.registry.certificate import Account
from fedml_ops.registry.evidence import Evidence, inherited_obstacles, obstacles
from fedml_ops.registry.rules import Violation
from fedml_ops.serving.runtime import COLUMNS
from fedml_ops.tasks import task_named


def plan_violations(
    policy: Policy,
    recipe: Recipe,
    reports: Mapping[str, SiteReport],
    keys: Mapping[str, str],
    accounts: Sequence[Account],
    *,
    has_public_validation: bool,
    lineage: Lineage,
) -> list[Violation]:
    """`reports` and `accounts` are as they would be once the run had finished."""
    unsigned = {s: SignedReport(report={}, public_key=key, signature="") for s, key in keys.items()}
    evidence = Evidence("planned", unsigned, reports, {recipe.rounds: ""}, ancestors(lineage))
    found = [reason for report in reports.values() for reason in obstacles(report)]
    if found := [*found, *inherited_obstacles(evidence.counted_ancestors)]:
        return list(map(Violation, dict.fromkeys(found)))
    scores = map(Violation, _score_violations(policy, recipe, evidence, has_public_validation))
    return [*rules.run_violations(policy, evidence, accounts), *scores]


def package_violations(
    policy: Policy, adapter: Mapping[str, bytes], logits: Logits
) -> list[Violation]:
    """Packages the untrained model, whose size and latency training does not change."""
    form, columns = (
        policy.form or "adapter",
        forms.Columns(COLUMNS[: 1 + spec_of(adapter).pairs], "label"),
    )
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = Path(scratch, "source"), Path(scratch, form)
        try:
            forms.write_adapter_form(adapter, [logits], source, columns)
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
