"""A registered model at the terminal."""

from typing import Any

from rich.console import Console

from fedml_ops import figures
from fedml_ops.cli import output
from fedml_ops.protocol.scores import Scored
from fedml_ops.registry.card import headline
from fedml_ops.registry.certificate import Certificate
from fedml_ops.registry.results import Promotion, Registration, Verification
from fedml_ops.tasks import ranking_metrics

_SUMMARY = {"name", "version", "run_id", "round", "epsilon", "delta", "total", "unit", "attack"}
_SUMMARY |= {"adjacency", "samplers", "accountant", "adapter_sha256", "form", "forms"}


def summary(certificate: Certificate) -> dict[str, Any]:
    """What `--json` prints of a certificate."""
    figures = Scored(scores=certificate.deciding_scores).figures
    return certificate.model_dump(include=_SUMMARY) | {
        "epsilon_alone": certificate.accepting(1),
        "honest_sites": certificate.honest_sites,
        "lineage": [generation.run_id for generation in certificate.lineage],
        "total_epsilon": certificate.total.epsilon,
        **figures,
    }


def show_registration(console: Console, result: Registration) -> None:
    say, certificate = console.print, result.certificate
    rows = [
        (
            f"{run.run_id[:8]} {run.name}",
            run.round,
            run.scores and run.scores.get(result.metric),
            None if run.epsilon is None else figures.epsilon(run.epsilon),
            "refused" if run.reasons else "ranks lower" if place else "chosen",
        )
        for place, run in enumerate(result.runs)
    ]
    say(output.table(("run", "round", ranking_metrics()[result.metric], "ε", "verdict"), rows))
    if refused := [run for run in result.runs if run.reasons]:
        say("".join(f"\n{run.run_id[:8]}: {'; '.join(run.reasons)}." for run in refused))
    adapter = f"round {certificate.round} of run {certificate.run_id}"
    if result.version is None:
        say(f"\nWould register {adapter} as {result.name}", style="bold")
    else:
        verb = "is now" if result.created else "is already"
        say(f"\n{adapter.capitalize()} {verb} models:/{result.name}/{result.version}", style="bold")
    _show_guarantee(console, certificate, result.certificate_sha256)
    say()
    show_forms(console, certificate)
    say()
    show_promotion(console, result)
    for note in result.notes:
        say(f"note: {note}", style="yellow")
    output.link(console, result.url)


def show_promotion(console: Console, result: Promotion) -> None:
    verbs = ("would move to", "would stay at") if result.dry_run else ("moves to", "stays at")
    holder = f"version {result.champion}" if result.champion else "the new version"
    console.print(f"The champion alias {verbs[not result.promoted]} {holder}: {result.decision}.")


def show_verification(console: Console, result: Verification, *, keys_pinned: bool) -> None:
    say, certificate = console.print, result.certificate
    say(f"Verified {certificate.name}, version {certificate.version}", style="bold")
    say(
        f"Its {len(certificate.files)} files, the signed reports of {len(certificate.sites)} "
        f"site(s) and the adapter of round {certificate.round} agree, and it meets the policy.\n"
    )
    _show_guarantee(console, certificate, result.certificate_sha256)
    registered = certificate.policy.form or "adapter"
    if certificate.form != registered and result.policy is certificate.policy:
        say(
            f"\nnote: The certificate's policy judged it as {registered}. To judge this "
            f"{certificate.form} export, give --policy.",
            style="yellow",
        )
    for note in result.notes:
        say(f"\nnote: {note}", style="yellow")
    if not keys_pinned:
        say("\nnote: To check who signed, give --policy with the sites' keys.", style="yellow")


def show_forms(console: Console, certificate: Certificate) -> None:
    rows = [
        (form, f"{m.size_mb:.1f} MB", f"{m.latency_ms:.1f} ms", figures.score(m.accuracy))
        for form, m in certificate.forms.items()
    ]
    console.print(output.table(("form", "size", "latency", "public accuracy"), rows))


def _show_guarantee(console: Console, certificate: Certificate, digest: str | None) -> None:
    output.facts(console, [*headline(certificate), ("Certificate SHA-256", digest)])
