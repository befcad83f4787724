"""The model card: a certificate in words."""

from collections.abc import Callable

from fedml_ops import figures
from fedml_ops.display import Facts
from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.privacy.inheritance import model_epsilon
from fedml_ops.protocol.release import Release, counted_together
from fedml_ops.registry.certificate import Certificate
from fedml_ops.tasks import task_named, wording
from fedml_ops.tracking import markdown

_LEFT_OUT = ", since the sites leave out each unit that cannot afford a run"


def model_card(certificate: Certificate) -> str:
    sections: tuple[Callable[[Certificate], list[str]], ...] = (
        _summary,
        _guarantee,
        _scores,
        _forms,
        _releases,
        _lineage,
        _assumptions,
    )
    sections += (_policy, _hashes)
    return "\n\n".join(part for section in sections for part in section(certificate)) + "\n"


def headline(c: Certificate) -> Facts:
    """What the terminal, MLflow and a notebook all say of a registered model."""
    scores, attack = c.deciding_scores, c.attack.true_positives_at_1_percent
    total = "not counted: the data is marked public"
    where = f", at up to {c.sites_per_person} sites" if c.sites_per_person > 1 else ""
    yield "This model", f"{c.in_words()}, for each {c.unit}{where}"
    if c.lineage:
        yield "Continues", f"run {c.lineage[-1].run_id}; ε covers all {len(c.lineage) + 1} runs"
    yield "All runs on the data", total if c.public_data else f"{c.total}, {c.total_taken}"
    yield "Accounting", f"{c.accountant.upper()}; {' and '.join(c.samplers)} batches; {c.adjacency}"
    yield "Membership attack", f"finds at most {attack:.2%} of members at 1% false alarms{_if(c)}"
    yield from wording.score_facts(
        "Public" if c.public_validation else "Validation", scores, task_named(c.task)
    )
    yield "Lowest recall", wording.weakest_classes(scores, c.labels)
    limits = c.policy.model_dump(exclude_defaults=True, exclude={"site_keys"})
    yield "Policy", "met: " + ", ".join(f"{key} = {value}" for key, value in limits.items())


def _if(c: Certificate) -> str:
    """What the bounds on an attack rest on."""
    honest = f", if {c.honest_sites} sites are honest" * (c.honest_sites > 1)
    return honest + " (a looser bound, from ε alone, where its runs share units)" * bool(c.lineage)


def _summary(c: Certificate) -> list[str]:
    return [
        f"# {markdown.text(c.name)}" + (f", version {c.version}" if c.version else ""),
        f"{task_named(c.task).purpose(markdown.text(', '.join(c.labels)), pairs=c.pairs)}. "
        f"It is the adapter of round {c.round} of run "
        f"{c.run_id}, trained by {len(c.sites)} site(s) on top of "
        f"{markdown.text(c.base_model.name)}. `fedml-ops verify` rechecks it from "
        "`certificate.json`.",
    ]


def _guarantee(c: Certificate) -> list[str]:
    rows = [
        ("This model", f"ε = {c.epsilon:g} at δ = {c.delta:g}"),
        *(
            [
                ("Honest sites assumed", c.honest_sites),
                ("If all others collude", f"ε = {c.epsilon_alone}"),
            ]
            * (c.honest_sites > 1)
        ),
        ("All runs on its data", _total(c)),
        ("Protected unit", c.unit),
        ("Sites for each person, at most", c.sites_per_person),
        ("Adjacency", c.adjacency),
        ("Sampling", ", ".join(c.samplers)),
        ("Accountant", c.accountant),
    ]
    return [
        "## Privacy",
        markdown.table(("Guarantee", "Value"), rows),
        "Take an attacker who knows every other unit, sees all that this run released, and asks "
        "whether one unit was in the data. If they wrongly accuse 1% of those who were not, they "
        f"find at most {c.attack.true_positives_at_1_percent:.2%} of those who were{_if(c)}. "
        f"At any threshold, the two rates differ by at most {100 * c.attack.advantage:.2f} points. "
        "Someone who also sees the other runs is bounded by the total instead.",
    ]


def _total(c: Certificate) -> str:
    if c.public_data and not c.total.epsilon:
        return "not counted, since the data is marked public"
    cost = f"ε = {c.total.epsilon:g} at δ = {c.total.delta:g} {c.total_taken}"
    if c.total.honest_sites > 1:
        cost += f", if {c.total.honest_sites} sites are honest ({c.total.epsilon_alone} alone)"
    if c.total.certified:
        budget = f"the budget of {c.total.search}" if c.total.search else "a budget set beforehand"
        return f"{cost}; {budget} guarantees ε ≤ {c.total.limit:g}" + _LEFT_OUT * c.total.per_unit
    return f"{cost}; an estimate: {c.total.doubt}"


def _scores(c: Certificate) -> list[str]:
    if (scores := c.deciding_scores) is None:
        return []
    rows = list(wording.score_facts("Overall", scores, task_named(c.task)))
    recalls, precisions = (scores.of_classes(kind, c.labels) for kind in ("recall", "precision"))
    classes = [(label, recall, precisions.get(label, "")) for label, recall in recalls.items()]
    source = "a public file" if c.public_validation else "the sites' validation units"
    parts = [
        "## Scores",
        f"On {source}. The model was chosen by them, so they may be slightly high.",
        markdown.text(wording.INTERVALS),
        markdown.table(("Score", "Value"), rows),
        classes and markdown.table(("Label", "Recall", "Precision"), classes),
        markdown.text(wording.missed_classes(scores, c.labels) or ""),
    ]
    return [str(part) for part in parts if part]


def _forms(c: Certificate) -> list[str]:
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
    timed = task.latency_title
    return [
        "## Forms",
        markdown.table(("Form", "MB", timed, f"Public {task.metric('accuracy').title}"), rows),
    ]


def _releases(c: Certificate) -> list[str]:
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
    return [
        "## Sites and their releases",
        markdown.table(
            ("Site", "Training units", "Validation units", "ε", "δ", "Public key"), sites
        ),
        markdown.table(("Site", "Release", "Steps", "Batch", "σ", "Clip"), releases),
    ]


def _lineage(c: Certificate) -> list[str]:
    rows = []
    for generation in c.lineage:
        plans = [signed.read().covered_plan for signed in generation.sites.values()]
        costs = (figures.epsilon(max(map(cost, plans))) for cost in (plan_epsilon, model_epsilon))
        rows.append((generation.run_id, generation.round, ", ".join(generation.sites), *costs))
    headers = ("Run", "Round", "Sites", "ε of the run", "ε of its model")
    about = "It continues these models, the oldest first. Its ε includes their releases."
    return ["## Lineage", about, markdown.table(headers, rows)] if rows else []


def _batch(release: Release) -> str:
    rate = f", rate {release.sampling_rate:.4g}" if release.sampler != "full" else ""
    return release.sampler + rate + (f", at most {release.max_batch}" if release.max_batch else "")


def _assumptions(c: Certificate) -> list[str]:
    return ["## Assumptions", "\n".join(f"- {markdown.text(line)}" for line in c.assumptions)]


def _policy(c: Certificate) -> list[str]:
    limits = c.policy.model_dump(exclude_defaults=True, exclude={"site_keys"})
    keys = "pinned" if c.policy.site_keys else "not pinned"
    return ["## Policy", markdown.table(("Key", "Value"), [*limits.items(), ("site_keys", keys)])]


def _hashes(c: Certificate) -> list[str]:
    rows = [
        ("Adapter", c.adapter_sha256),
        ("Base model's weights", c.base_model.sha256),
        ("Base model's revision", c.base_model.revision or "a local folder"),
    ]
    return ["## Hashes", markdown.table(("Of", "Value"), rows)]
