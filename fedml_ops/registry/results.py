"""What the registry's commands return, and the model card: a certificate in words."""

from collections.abc import Iterable, Iterator
from typing import Any

from fedml_ops.common.schema import Epsilon, Schema
from fedml_ops.config.policy import Policy
from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.privacy.totals import model_epsilon
from fedml_ops.protocol.release import Release, counted_together
from fedml_ops.protocol.scores import Scored, Scores
from fedml_ops.registry.certificate import Certificate
from fedml_ops.reporting import figures, markdown
from fedml_ops.reporting.report import Fact, Grid, Paragraph, Report, Result, as_notes, heading
from fedml_ops.tasks import all_metrics, task_named
from fedml_ops.tasks.scores import INTERVALS, missed_classes, score_facts, weakest_classes
from fedml_ops.tracking.model_version import ModelVersion


class Verdict(Scored):
    """What the gate found for one run. A figure is None if the run's records did not give it."""

    run_id: str
    name: str
    epsilon: Epsilon | None = None
    round: int | None = None
    reasons: tuple[str, ...] = ()
    """Why it fails; empty if nothing was found against it."""


class Promotion(Schema, Result):
    """Where the `champion` alias of a registered model is, or on a dry run would be."""

    name: str
    champion: int | None
    """The version that holds it afterwards; None for one that a dry run did not create."""
    promoted: bool
    """Whether it moved."""
    decision: str
    dry_run: bool
    url: str | None = None
    """Of the version's page in MLflow."""

    def report(self) -> Report:
        verbs = ("would move to", "would stay at") if self.dry_run else ("moves to", "stays at")
        holder = f"version {self.champion}" if self.champion else "the new version"
        yield Paragraph(f"The champion alias {verbs[not self.promoted]} {holder}: {self.decision}.")

    def _rows(self) -> Iterable[dict[str, Any]]:
        return [self.model_dump()]


class Registration(Promotion):
    """What `register` did, or on a dry run would do. `to_frame` has a row for each run."""

    version: int | None
    """None on a dry run, unless the version exists."""
    created: bool
    metric: str = "accuracy"
    """That the runs were ranked by, and that judged the champion."""
    certificate: Certificate
    certificate_sha256: str | None
    """None with `version`."""
    runs: tuple[Verdict, ...]
    """The chosen run, then the others that pass, then those that fail, nearest miss first."""
    notes: tuple[str, ...]

    def report(self) -> Report:
        certificate = self.certificate
        rows = [
            (
                f"{run.run_id[:8]} {run.name}",
                run.round,
                run.scores and run.scores.get(self.metric),
                None if run.epsilon is None else figures.epsilon(run.epsilon),
                "refused" if run.reasons else "ranks lower" if place else "chosen",
            )
            for place, run in enumerate(self.runs)
        ]
        yield Grid(("run", "round", all_metrics()[self.metric].title, "ε", "verdict"), rows)
        for run in (run for run in self.runs if run.reasons):
            yield Paragraph(f"{run.run_id[:8]}: {'; '.join(run.reasons)}.")
        adapter = f"round {certificate.round} of run {certificate.run_id}"
        if self.version is None:
            yield heading(f"Would register {adapter} as {self.name}")
        else:
            verb = "is now" if self.created else "is already"
            yield heading(f"{adapter.capitalize()} {verb} models:/{self.name}/{self.version}")
        yield from headline(certificate)
        yield "Certificate SHA-256", self.certificate_sha256
        yield forms_table(certificate)
        yield from super().report()
        yield from as_notes(self.notes)

    def _rows(self) -> Iterator[dict[str, Any]]:
        return (
            run.model_dump(exclude={"scores"}) | {"reasons": "; ".join(run.reasons)}
            for run in self.runs
        )


class Verification(Schema, Result):
    """A model whose certificate holds. `to_frame` has a row for each site."""

    certificate: Certificate
    certificate_sha256: str
    policy: Policy
    """The one that it was held to."""
    notes: tuple[str, ...] = ()

    def report(self) -> Report:
        certificate = self.certificate
        yield heading(f"Verified {certificate.name}, version {certificate.version}")
        yield Paragraph(
            f"Its {len(certificate.files)} files, each site's signed report and the adapter of "
            f"round {certificate.round} agree, and it meets the policy."
        )
        yield from headline(certificate)
        yield "Certificate SHA-256", self.certificate_sha256
        registered = certificate.policy.form or "adapter"
        if certificate.form != registered and self.policy is certificate.policy:
            yield Paragraph(
                f"The certificate's policy judged it as {registered}. To judge this "
                f"{certificate.form} export, give --policy.",
                "note",
            )
        yield from as_notes(self.notes)
        if not self.keys_pinned:
            yield Paragraph("To check who signed, give --policy with the sites' keys.", "note")

    @property
    def keys_pinned(self) -> bool:
        """By a policy of the verifier's own."""
        return self.policy is not self.certificate.policy and bool(self.policy.site_keys)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for site, epsilon in self.certificate.site_epsilons.items():
            key = self.certificate.sites[site].public_key
            yield {"site": site, "epsilon": epsilon, "public_key": key}


class Revocation(Schema, Result):
    """What `revoke` did, or on a dry run would do. `to_frame` has a row for each version."""

    reason: str
    revoked: tuple[ModelVersion, ...]
    """With the aliases that they had."""
    descendants: tuple[ModelVersion, ...]
    """They were continued from it, and hold what it learned, so they are revoked with it."""
    dry_run: bool
    url: str

    def report(self) -> Report:
        for version in (*self.revoked, *self.descendants):
            yield heading(f"{'Would revoke' if self.dry_run else 'Revoked'} {version.reference}")
            if "champion" in version.aliases and not self.dry_run:
                yield Paragraph(
                    f"{version.name!r} has no champion now. `fedml-ops register --rollback` gives "
                    "the alias to the last one that is not revoked, if there is one."
                )
        yield "Reason", self.reason
        yield "Descendants", ", ".join(version.reference for version in self.descendants) or "none"
        yield Paragraph("Copies and exports still work, and no ε comes back.")

    def _rows(self) -> Iterator[dict[str, Any]]:
        for role, versions in (("revoked", self.revoked), ("descendant", self.descendants)):
            yield from ({"role": role, "model": v.reference, "run_id": v.run_id} for v in versions)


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
    yield Paragraph(
        f"{task_named(c.task).purpose(', '.join(c.labels), pairs=c.pairs)}. It is the adapter of "
        f"round {c.round} of run {c.run_id}, trained by {figures.count(len(c.sites), 'site')} on "
        f"top of {c.base_model.name}. fedml-ops verify rechecks it from certificate.json."
    )
    yield heading("Privacy")
    yield Grid(("Guarantee", "Value"), list(_privacy(c)))
    runs = "this run and its ancestors" if c.lineage else "this run"
    yield Paragraph(
        f"Take an attacker who knows every other unit, sees all that {runs} released, and asks "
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
    yield "This model", f"{c.in_words()}, for each {c.unit.replace('group:', '')}{where}"
    if c.lineage:
        yield "Continues", f"run {c.lineage[-1].run_id}; ε covers the whole lineage"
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
