"""The planner at the terminal: its questions, and its answer."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from fedml_ops import figures
from fedml_ops.cli import output
from fedml_ops.planning.proposal import Proposal

_GOALS: dict[str, dict[str, tuple[str, str | None]]] = {
    "Someone could tell who took part (limit their advantage over guessing)": {
        "max_advantage": ("The largest advantage", "0.1"),
    },
    "Someone could pick out a few who took part, with confidence": {
        "at_fpr": ("The share of others that they may accuse wrongly", "0.01"),
        "max_tpr": ("The largest share of participants that they may find", "0.05"),
    },
    "Someone could reconstruct a record": {
        "prior": ("The chance that a blind guess at a record is right", "0.0001"),
        "max_reconstruction": ("The largest chance of reconstructing it", "0.1"),
    },
    "A regulation or policy states ε": {
        "epsilon": ("ε", None),
        "source": ("Its name", ""),
    },
}
_GOAL_KEYS = {"max_advantage", "max_tpr", "max_reconstruction", "epsilon"}
_FACTS = {
    "records": ("Records at each site, such as 1000,4000", None),
    "memory_mb": ("Memory at each site in MB (Enter for no limit)", ""),
    "rounds": ("Rounds (Enter to have them chosen)", ""),
    "target_accuracy": ("The accuracy that you need, such as 0.9 (Enter for none)", ""),
}


def listed(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",")]


def is_complete(values: Mapping[str, Any]) -> bool:
    return "records" in values and bool(values.keys() & _GOAL_KEYS)


def ask(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the answers to questions about the rest. They are asked on stderr."""
    questions: dict[str, tuple[str, str | None]] = {}
    if not given.keys() & _GOAL_KEYS:
        choices = {str(number): goal for number, goal in enumerate(_GOALS, 1)}
        menu = "".join(f"  {number}. {goal}\n" for number, goal in choices.items())
        typer.echo(f"What must the run guard against?\n{menu}", err=True, nl=False)
        while (choice := _prompt(f"Choose 1 to {len(choices)}", "1")) not in choices:
            pass
        questions |= _GOALS[choices[choice]]
    values = dict(given)
    for key, (question, default) in (questions | _FACTS).items():
        if key not in given and (answer := _prompt(question, default)):
            values[key] = listed(answer) if key in ("records", "memory_mb") else answer
    return values


def ask_for_output() -> Path | None:
    answer = _prompt("A file for the pipeline, such as planned.yaml (Enter for none)", "")
    return Path(answer) if answer else None


def _prompt(question: str, default: str | None) -> str:
    return str(typer.prompt(question, default, show_default=bool(default), err=True)).strip()


def show(proposal: Proposal, written: Path | None) -> None:
    say = output.console(as_json=False).print
    adjacency = {"add_remove": "add/remove", "replace_one": "replace-one"}[proposal.adjacency]
    basis = f"{proposal.accountant.upper()}, {adjacency}"
    if (shared := proposal.shared_noise) and shared.is_planned:
        basis += f"; if {shared.honest_sites} sites are honest, and {shared.epsilon_alone:g} alone"
    say(f"ε = {proposal.epsilon:g} at δ = {proposal.delta:g} ({basis})", style="bold")
    say(f"{proposal.model}, {proposal.rounds} rounds\n")
    headers = ("site", "records", "ε", "δ", "sampler", "batch", "steps", "σ", "traffic", "memory")
    rows = [
        (
            name,
            f"{site.records:,}",
            f"{site.epsilon:g}",
            f"{site.delta:.3g}",
            site.sampler,
            f"{site.batch_size:,}",
            site.steps,
            f"≈{site.sigma:.2f}" if site.sigma_is_estimate else f"{site.sigma:.3f}",
            figures.size(site.bytes_up + site.bytes_down),
            f"{site.memory_mb:,.0f} MB",
        )
        for name, site in proposal.sites.items()
    ]
    say(output.table(headers, rows))
    runs, (low, high) = proposal.comparable_runs, proposal.accuracy_range
    accuracy = (
        f"{low:.2f} to {high:.2f}, from {runs} comparable run{'s' * (runs > 1)}"
        if runs
        else f"not known before a first run: anything from {low:.2f}, by chance, to {high:.2f}"
    )
    say(f"\nAll sites in one process  {proposal.memory_mb:,.0f} MB")
    say(f"Accuracy                  {accuracy}\n")
    if proposal.samplers:
        options = [
            (
                option.sampler,
                f"{option.batch_size:,}",
                f"{option.max_batch_size:,}",
                f"{option.step_memory_mb:,.0f} MB",
                f"{option.sigma:.3f}",
                f"{option.accuracy:.2f}" if runs else None,
            )
            for option in proposal.samplers
        ]
        columns = ("noisiest site", "batch", "largest", "if held at once", "σ", "accuracy")
        say(output.table(columns, options))
        say()
    for paragraph in filter(None, (*proposal.meaning, str(proposal.shared_noise or ""))):
        say(textwrap.fill(paragraph, 96) + "\n")
    for verdict in proposal.requirements:
        say(f"Expected: {verdict}")
    for warning in proposal.warnings:
        say(f"\nwarning: {warning}", style="yellow")
    if written:
        say(f"\nWrote {written} and {written.with_suffix('.png')}. Next: fedml-ops run {written}")
    else:
        say("\nAdd --output planned.yaml for the pipeline file and a plot of the attack curve.")
