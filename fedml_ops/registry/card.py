"""A certificate in words: the model card, and the report that a privacy officer signs."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.privacy.totals import model_epsilon, overall
from fedml_ops.protocol.release import Release, counted_together
from fedml_ops.protocol.reports import Lineage, SignedModel, SignedReport
from fedml_ops.protocol.scores import Scores
from fedml_ops.registry.certificate import Certificate
from fedml_ops.reporting import figures, markdown
from fedml_ops.reporting.report import (
    Blanks,
    Fact,
    Grid,
    Paragraph,
    Report,
    heading,
)
from fedml_ops.tasks import task_named
from fedml_ops.tasks.scores import INTERVALS, missed_classes, score_facts, weakest_classes


def headline(c: Certificate) -> Report:
    """What the terminal, MLflow and a notebook all say of a registered model."""
    scores = c.deciding_scores
    yield from _privacy(c)
    yield from score_facts(
        "Public" if c.public_validation else "Validation", scores, task_named(c.task)
    )
    yield "Lowest recall", weakest_classes(scores, c.labels)
    limits = c.policy.model_dump(exclude_defaults=True, exclude={"site_keys"})
    yield "Policy", "met: " + ", ".join(f"{key} = {value}" for key, value in limits.items())


def model_card(c: Certificate) -> str:
    title = f"{c.name}, version {c.version}" if c.version else c.name
    return markdown.document(title, _sections(c))


class Standing(NamedTuple):
    """What the registry knows of a version today. An exported folder has none."""

    aliases: tuple[str, ...]
    promoted: str | None
    """Why it became champion."""
    evaluation: str | None
    """The run that compared it with the champion before."""
    revoked: str | None
    others_revoked: tuple[str, ...]


def officers_report(c: Certificate, sha256: str, standing: Standing | None) -> Report:
    """The card, with the data, the budgets, its standing and a place to sign."""
    if standing and standing.revoked:
        yield Paragraph(f"Do not use this model: {standing.revoked}.", "warning")
    yield heading("Purpose")
    yield _purpose(c)
    yield from _data(c)
    yield from _guarantee(c)
    yield from _budgets(c)
    yield from _judgement(c)
    yield from _standing(standing)
    yield heading("Decision")
    yield Paragraph(
        "This report is of the certificate with the SHA-256 below. fedml-ops verify rechecks it "
        "and prints the same hash. It does not say that any law is satisfied."
    )
    yield "Certificate SHA-256", sha256
    yield "Report made", figures.moment()
    yield Blanks(("Approved for", "Name and role", "Date", "Signature"))
    yield heading("Appendix: technical details")
    yield from _details(c)


def _data(c: Certificate) -> Report:
    former = {site: None for model in c.lineage for site in model.sites if site not in c.sites}
    units = sum(signed.read().plan.size.total for signed in c.sites.values())
    names = c.unit.replace("group:", "")
    protected = (
        "each record by itself. A person with several records is less well protected"
        if "record" in c.unit.split(", ")
        else f"all the records of one {names} together"
    )
    yield heading("Data")
    yield Paragraph(
        f"The sites are {', '.join(c.sites)}. They declared {units:,} units, and no record left "
        f"them. A unit is what the guarantee protects: here, {protected}."
    )
    yield "Also in it, through earlier models", ", ".join(former)


def _budgets(c: Certificate) -> Report:
    rows, last = [], {s: r for model in _models(c) for s, r in model.sites.items()}
    for name, signed in last.items():
        report = signed.read()
        own = {account.name: account.spent for account in c.accounts if name in account.sites}
        spent = overall(own, "account") if own else report.spent
        limit = "none" if spent.limit is None or spent.search else f"{spent.limit:g}"
        status = "guaranteed" if spent.certified else f"an estimate: {spent.doubt}"
        status += f", if {spent.honest_sites} sites are honest" * (spent.honest_sites > 1)
        status += "; it was lost, so its whole plan is counted" * report.is_pledge
        status += "; as of its last run, in the lineage" * (name not in c.sites)
        costs = map(figures.epsilon, (model_epsilon(report.covered_plan), spent.epsilon))
        rows.append((name, f"{report.plan.size.total:,}", *costs, limit, status))
    yield heading("Each hospital's budget")
    if c.public_data:
        yield Paragraph("The data was marked public, so nothing was charged.")
        return
    yield Paragraph(
        f"Every run on a hospital's data adds to its total, which was taken {c.total_taken}."
    )
    yield Grid(("Hospital", "Units", "This model's ε", "Total ε", "Limit", "The total is"), rows)


def _standing(standing: Standing | None) -> Report:
    yield heading("Promotion and revocations")
    if standing is None:
        yield Paragraph("A folder cannot know these. Make the report of its models:/ address.")
        return
    yield "In use as", ", ".join(standing.aliases) or "nothing: it has no alias"
    yield "Made champion because", standing.promoted or "it never was"
    yield "Evaluation", standing.evaluation or "none was given"
    yield "Revoked", standing.revoked or "no, and neither is any model that it continues"
    yield "Other revoked versions", "; ".join(standing.others_revoked)


def forms_table(c: Certificate) -> Grid:
    rows = [
        (
            f"{form} (this one)" if form == c.form else form,
            f"{m.size_mb:.1f}",
            "not measured" if m.latency_ms is None else f"{m.latency_ms:.1f}",
            "not measured" if m.accuracy is None else f"{m.accuracy:.3f} on {m.records:,}",
        )
        for form, m in c.forms.items()
    ]
    task = task_named(c.task)
    return Grid(("Form", "MB", task.latency_title, f"Public {task.metric('accuracy').title}"), rows)


def _sections(c: Certificate) -> Report:
    yield _purpose(c)
    yield from chain(_guarantee(c), _judgement(c), _details(c))


def _purpose(c: Certificate) -> Paragraph:
    return Paragraph(
        f"{task_named(c.task).purpose(', '.join(c.labels), pairs=c.pairs)}. It is the adapter of "
        f"round {c.round} of run {c.run_id}, trained by {figures.count(len(c.sites), 'site')} on "
        f"top of {c.base_model.name}. fedml-ops verify rechecks it from certificate.json."
    )


def _guarantee(c: Certificate) -> Report:
    yield heading("Privacy")
    yield Paragraph(
        "Differential privacy limits how much the model can depend on any one unit. The limit is ε "
        "(epsilon), and smaller is more private. δ (delta) allows for a small chance of passing it."
    )
    if c.honest_sites > 1:
        yield Paragraph(
            "The sites shared the noise that protects the data. An honest site adds its share and "
            "keeps its keys. The ε marked “alone” holds for a site even if no other is honest."
        )
    yield Grid(("Guarantee", "Value"), [fact for fact in _privacy(c) if fact[1]])
    runs = "this run and its ancestors" if c.lineage else "this run"
    yield Paragraph(
        f"Take an attacker who knows every other unit, sees all that {runs} released, and asks "
        "whether one unit was in the data. If they wrongly accuse 1% of those who were not, they "
        f"find at most {c.attack.true_positives_at_1_percent:.2%} of those who were{_basis(c)}. "
        f"At any threshold, the two rates differ by at most {100 * c.attack.advantage:.2f} points. "
        "Someone who also sees the other runs is bounded by the total instead."
    )
    yield heading("Assumptions")
    yield from map(Paragraph, c.assumptions)


def _judgement(c: Certificate) -> Report:
    if scores := c.deciding_scores:
        yield from _scores(c, scores)
    if c.lineage:
        yield from _lineage(c)
    limits = c.policy.model_dump(exclude_defaults=True, exclude={"site_keys"})
    limits["site_keys"] = "pinned" if c.policy.site_keys else "not pinned"
    yield from (heading("Policy"), Paragraph("It met these limits when it was registered."))
    yield Grid(("Key", "Value"), list(limits.items()))


def _details(c: Certificate) -> Report:
    yield from (heading("Forms"), forms_table(c))
    yield from _releases(c)
    hashes = [
        ("Adapter", c.adapter_sha256),
        ("Base model's weights", c.base_model.sha256),
        ("Base model's revision", c.base_model.revision or "a local folder"),
    ]
    yield from (heading("Hashes"), Grid(("Of", "Value"), hashes))


def _privacy(c: Certificate) -> Iterator[Fact]:
    where = f", at up to {c.sites_per_person} sites" if c.sites_per_person > 1 else ""
    yield "This model", f"{c.in_words()}, for each {c.unit.replace('group:', '')}{where}"
    if c.lineage:
        yield "Continues", f"run {c.lineage[-1].run_id}; ε covers the whole lineage"
    yield "Honest sites", c.lineage and c.honest_sites > 1 and _honest_by_run(c)
    yield "Missing sites", figures.absences(c.absences)
    total = "not counted: the data is marked public"
    yield "All runs on the data", total if c.public_data else f"{c.total}, {c.total_taken}"
    yield "Accounting", f"{c.accountant.upper()}; {' and '.join(c.samplers)} batches; {c.adjacency}"
    found = f"{c.attack.true_positives_at_1_percent:.2%} of members at 1% false alarms"
    yield "Membership attack", f"finds at most {found}{_basis(c)}"


def _models(c: Certificate) -> Lineage:
    return *c.lineage, SignedModel(run_id=c.run_id, round=c.round, sites=c.sites)


def _honest_by_run(c: Certificate) -> str:
    def assumed(sites: Mapping[str, SignedReport]) -> str:
        plan = next(iter(sites.values())).read().plan
        return f"{max((r.honest_sites for r in plan.releases), default=1)} of {len(sites)}"

    each = (f"{assumed(model.sites)} in run {model.run_id[:8]}" for model in _models(c))
    return f"each run needs only its own: {', '.join(each)}"


def _basis(c: Certificate) -> str:
    """What the bounds on an attack rest on."""
    return f", if {c.honest_sites} sites are honest" if c.honest_sites > 1 else ""


def _scores(c: Certificate, scores: Scores) -> Report:
    source = "a public file" if c.public_validation else "the sites' validation units"
    away = [site for site, rounds in c.absences.items() if c.round in rounds]
    source += f", without those of {', '.join(away)}" if away and not c.public_validation else ""
    yield heading("Scores")
    yield Paragraph(f"On {source}. The model was chosen by them, so they may be slightly high.")
    yield INTERVALS
    yield Grid(("Score", "Value"), list(score_facts("Overall", scores, task_named(c.task))))
    recalls, precisions = (scores.of_classes(kind, c.labels) for kind in ("recall", "precision"))
    classes = [(label, recall, precisions.get(label, "")) for label, recall in recalls.items()]
    yield Grid(("Label", "Recall", "Precision"), classes)
    yield "Warning", missed_classes(scores, c.labels)


def _releases(c: Certificate) -> Report:
    sites, releases = [], []
    for name, signed in c.sites.items():
        plan = signed.read().plan
        guarantee = figures.epsilon(c.site_epsilons[name]), f"{plan.delta:g}"
        sites.append((name, plan.size.train, plan.size.validation, *guarantee, signed.public_key))
        for prefix, made in (("reused ", plan.reused), ("", plan.releases)):
            releases += [
                (name, prefix + r.kind, r.steps, _batch(r), f"{r.sigma:.4g}", r.clip or "none")
                for r in counted_together(made)
            ]
    yield heading("Sites and their releases")
    yield Grid(("Site", "Training units", "Validation units", "ε", "δ", "Public key"), sites)
    yield Grid(("Site", "Release", "Steps", "Batch", "σ", "Clip"), releases)


def _lineage(c: Certificate) -> Report:
    rows = []
    for model in c.lineage:
        plans = [signed.read().covered_plan for signed in model.sites.values()]
        costs = (figures.epsilon(max(map(cost, plans))) for cost in (plan_epsilon, model_epsilon))
        rows.append((model.run_id, model.round, ", ".join(model.sites), *costs))
    yield heading("Lineage")
    yield Paragraph("It continues these models, the oldest first. Its ε includes their releases.")
    yield Grid(("Run", "Round", "Sites", "ε of the run", "ε of its model"), rows)


def _batch(release: Release) -> str:
    rate = f", rate {release.sampling_rate:.4g}" if release.sampler != "full" else ""
    return release.sampler + rate + (f", at most {release.max_batch}" if release.max_batch else "")
