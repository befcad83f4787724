"""A run at the terminal: its plan, progress, rounds and result."""

import os
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from fedml_ops.cli import output
from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.runs.results import RunListener, RunPlan, RunResult

_MOST_SITES_A_ROUND = 8


class RunView(RunListener):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[count]}"),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._work = self._progress.add_task("Reading data and model", total=None, count="")
        self._records = 0

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def on_plan(self, plan: RunPlan) -> None:
        self._plan, say, model = plan, self._console.print, plan.recipe.model
        adapter = f"LoRA rank {model.rank} and the head" if model.rank else "the head alone"
        say(f"Plan for {plan.name}", style="bold")
        say(
            f"{model.name}, {adapter}: {plan.trained_parameters:,} of "
            f"{plan.total_parameters:,} weights, {plan.recipe.rounds} rounds\n"
        )
        headers = ("site", "train", "validation", "steps", "σ", "ε", "before", "after")
        rows = [
            (
                name,
                f"{site.plan.size.train:,}",
                f"{site.plan.size.validation:,}",
                site.steps,
                " → ".join(dict.fromkeys(f"{r.sigma:.3f}" for r in site.plan.of_kind("gradient"))),
                *map(output.epsilon, (site.epsilon, site.before.epsilon, site.after.epsilon)),
            )
            for name, site in plan.sites.items()
        ]
        say(output.table(headers, rows))
        first = next(iter(plan.sites.values())).plan
        if plan.recipe.guarantee.epsilon is None:
            say("\nPrivacy is off: nothing is clipped or noised.")
        else:
            unit = first.unit.replace("group:", "")
            basis = first.accountant.upper() + ", replace-one" * (first.adjacency == "replace_one")
            say(f"\nε protects each {unit} at δ = {plan.delta:g} ({basis}).")
        if plan.public_data:
            say("The data is marked public: metrics are exact, and nothing is charged.")
        elif plan.total:
            say("Before and after give the ε of all runs on a site's data.")
            say(f"They will have cost {output.spending(plan.total)}.")
        for warning in plan.warnings:
            self.on_warning(warning)

    def on_warning(self, warning: str) -> None:
        self._console.print(f"warning: {warning}", style="yellow")

    def on_start(self, run_id: str) -> None:
        rounds = self._plan.recipe.rounds
        self._console.print(f"Started run {run_id}")
        self._rounds = self._progress.add_task("Rounds", total=rounds, count=f"0/{rounds}")
        self._progress.update(self._work, description="Encoding")

    def on_records(self, count: int) -> None:
        self._records += count
        self._progress.update(self._work, count=f"{self._records:,} records")

    def on_round(self, record: RoundRecord) -> None:
        rounds, scores = self._plan.recipe.rounds, record.scores
        self._progress.update(
            self._rounds, completed=record.round, count=f"{record.round}/{rounds}"
        )
        rows = [
            (
                name,
                output.accuracy(site.scores.accuracy, site.scores.accuracy_noise)
                if site.scores
                else None,
                output.epsilon(site.epsilon),
                None if site.sigma is None else f"{site.sigma:.3f}",
                output.size(site.bytes_up),
                output.size(site.bytes_down),
                site.train_seconds,
            )
            for name, site in record.sites.items()
            if len(record.sites) <= _MOST_SITES_A_ROUND
        ]
        overall = (
            "all sites",
            output.accuracy(scores.accuracy, scores.accuracy_noise) if scores else None,
            output.epsilon(record.epsilon),
            None,
            output.size(record.bytes_up),
            output.size(record.bytes_down),
            record.seconds,
        )
        title = f"Round {record.round}/{rounds}" + (", LoRA" if record.trained_lora else "")
        headers = (title, "accuracy", "ε", "σ", "up", "down", "seconds")
        self._console.print()
        self._console.print(output.table(headers, [*rows, overall]))

    def show_result(self, result: RunResult) -> None:
        say = self._console.print
        say(f"\nRun {result.run_id}, with the adapter of round {result.round}", style="bold")
        if result.accuracy is not None:
            band = " (± is the 95% interval of the privacy noise)" if result.accuracy_noise else ""
            accuracy = output.accuracy(result.accuracy, result.accuracy_noise)
            say(f"Validation accuracy  {accuracy}{band}")
        if result.test_accuracy is not None:
            say(f"Test accuracy        {output.accuracy(result.test_accuracy)}")
        say(f"This model           ε = {output.epsilon(result.epsilon)} at δ = {result.delta:g}")
        if not self._plan.public_data:
            say(f"All runs on the data {output.spending(result.total)}")
        say(f"Traffic              {output.size(result.bytes)}")
        for verdict in result.requirements:
            say(f"Requirement          {verdict}", style=None if verdict.met else "yellow")
        say(f"\nOpen it in MLflow with: {os.environ.get('FEDML_OPS_COMMAND', 'fedml-ops')} ui")


def plan_summary(plan: RunPlan) -> dict[str, Any]:
    """What `run --dry-run --json` prints."""
    return {
        "run_id": None,
        "epsilon": plan.epsilon,
        "delta": plan.delta,
        "rounds": plan.recipe.rounds,
        "total": plan.total and plan.total.model_dump(),
        "warnings": plan.warnings,
        "sites": {
            name: {
                "epsilon": site.epsilon,
                "delta": site.plan.delta,
                "sigma": site.plan.last_sigma,
                "steps": site.steps,
                "units": site.plan.size.model_dump(),
                "before": site.before.model_dump(),
                "after": site.after.model_dump(),
            }
            for name, site in plan.sites.items()
        },
    }
