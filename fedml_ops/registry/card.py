"""The model card: a certificate in words."""

from collections.abc import Iterator

from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.privacy.inheritance import model_epsilon
from fedml_ops.protocol.release import Release, counted_together
from fedml_ops.protocol.scores import Scores
from fedml_ops.registry.certificate import Certificate
from fedml_ops.reporting import figures, markdown
from fedml_ops.reporting.report import Fact, Grid, Paragraph, Report, heading
from fedml_ops.tasks import task_named, wording


def headline(c: Certificate) -> Report:
    """What the terminal, MLflow and a notebook all say of a registered model."""
    scores = c.deciding_scores
    yield from _privacy(c)
    yield from wording.score_facts(
        "Public" if c.public_validation else "Validation", scores, task_named(c.task)
    )
    yield "Lowest recall", wording.weakest_classes(scores, c.labels)
    limits = c.policy.model_dump(exclude_defaults=True, exclude={"site_keys"})
    yield "Policy", "met: " + ", ".join(f"{key} = {value}" for key, value in limits.items())


def model_card(c: Certificate) -> str:
    title = f"{c.name}, version {c.version}" if c.version else c.name
    return markdown.document(title, _sections(c))


def forms_table(c: Certificate) -> Grid:
    rows = [
        (
            f"{form} (this one)" if form == c.form else form,
            f"{m.size_mb:.1f}",
            f"{m.latency_ms:.1f}",
            "not measured" if m.accuracy is None else f"{m.accuracy:.3f} on {m.records:,}",
        )
        for form, m in c.forms.items()
    ]
    task = task_named(c.task)
    return Grid(("Form", "MB", task.latency_title, f"Public {task.metric('accuracy').title}"), rows)


def _sections(c: Certificate) -> Report:
    yield Paragraph(
        f"{task_named(c.task).purpose(', '.join(c.labels), pairs=c.pairs)}. It is the adapter of "
        f"round {c.round} of run {c.run_id}, trained by {len(c.sites)} site(s) on top of "
        f"{c.base_model.name}. fedml-ops verify rechecks it from certificate.json."
    )
    yield heading("Privacy")
    yield Grid(("Guarantee", "Value"), list(_privacy(c)))
    yield Paragraph(
        "Take an attacker who knows every other unit, sees all that this run released, and asks "
        "whether one unit was in the data. If they wrongly accuse 1% of those who were not, they "
        f"find at most {c.attack.true_positives_at_1_percent:.2%} of those who were{_basis(c)}. "
        f"At any threshold, the two rates differ by at most {100 * c.attack.advantage:.2f} points. "
        "Someone who also sees the other runs is bounded by the total instead."
    )
    if scores := c.deciding_scores:
        yield from _scores(c, scores)
    yield from (heading("Forms"), forms_table(c))
    yield from _releases(c)
    if c.lineage:
        yield from _lineage(c)
    yield heading("Assumptions")
    yield from map(Paragraph, c.assumptions)
    limits = c.policy.model_dump(exclude_defaults=True, exclude={"site_keys"})
    limits["site_keys"] = "pinned" if c.policy.site_keys else "not pinned"
    yield from (heading("Policy"), Grid(("Key", "Value"), list(limits.items())))
    hashes = [
        ("Adapter", c.adapter_sha256),
        ("Base model's weights", c.base_model.sha256),
        ("Base model's revision", c.base_model.revision or "a local folder"),
    ]
    yield from (heading("Hashes"), Grid(("Of", "Value"), hashes))


def _privacy(c: Certificate) -> Iterator[Fact]:
    where = f", at up to {c.sites_per_person} sites" if c.sites_per_person > 1 else ""
    yield "This model", f"{c.in_words()}, for each {c.unit}{where}"
    if c.lineage:
        yield "Continues", f"run {c.lineage[-1].run_id}; ε covers all {len(c.lineage) + 1} runs"
    total = "not counted: the data is marked public"
    yield "All runs on the data", total if c.public_data else f"{c.total}, {c.total_taken}"
    yield "Accounting", f"{c.accountant.upper()}; {' and '.join(c.samplers)} batches; {c.adjacency}"
    found = f"{c.attack.true_positives_at_1_percent:.2%} of members at 1% false alarms"
    yield "Membership attack", f"finds at most {found}{_basis(c)}"


def _basis(c: Certificate) -> str:
    """What the bounds on an attack rest on."""
    honest = f", if {c.honest_sites} sites are honest" if c.honest_sites > 1 else ""
    looser = " (a looser bound, from ε alone, where its runs share units)" if c.lineage else ""
    return honest + looser


def _scores(c: Certificate, scores: Scores) -> Report:
    source = "a public file" if c.public_validation else "the sites' validation units"
    yield heading("Scores")
    yield Paragraph(f"On {source}. The model was chosen by them, so they may be slightly high.")
    yield wording.INTERVALS
    yield Grid(("Score", "Value"), list(wording.score_facts("Overall", scores, task_named(c.task))))
    recalls, precisions = (scores.of_classes(kind, c.labels) for kind in ("recall", "precision"))
    classes = [(label, recall, precisions.get(label, "")) for label, recall in recalls.items()]
    yield Grid(("Label", "Recall", "Precision"), classes)
    yield "Warning", wording.missed_classes(scores, c.labels)


def _releases(c: Certificate) -> Report:
    sites, releases = [], []
    for name, signed in c.sites.items():
        plan = signed.read().plan
        guarantee = f"{c.site_epsilons[name]:g}", f"{plan.delta:g}"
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
    for generation in c.lineage:
        plans = [signed.read().covered_plan for signed in generation.sites.values()]
        costs = (figures.epsilon(max(map(cost, plans))) for cost in (plan_epsilon, model_epsilon))
        rows.append((generation.run_id, generation.round, ", ".join(generation.sites), *costs))
    yield heading("Lineage")
    yield Paragraph("It continues these models, the oldest first. Its ε includes their releases.")
    yield Grid(("Run", "Round", "Sites", "ε of the run", "ε of its model"), rows)


def _batch(release: Release) -> str:
    rate = f", rate {release.sampling_rate:.4g}" if release.sampler != "full" else ""
    return release.sampler + rate + (f", at most {release.max_batch}" if release.max_batch else "")
