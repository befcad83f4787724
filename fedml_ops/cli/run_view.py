"""A run at the terminal: its plan, progress, rounds and result."""

import gc
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from fedml_ops import figures
from fedml_ops.cli import output
from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.model.adapter import trained_parts
from fedml_ops.runs.results import RunListener, RunPlan, RunResult, continuing, summary
from fedml_ops.tasks import task_named, wording

_MOST_SITES = 20


class RunView(RunListener):
    def __init__(self, console: Console, *, resumes: bool = False) -> None:
        self._console, self._resumes = console, resumes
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
        gc.disable()  # The imports that come first leave no garbage, and looking takes a second.
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        gc.enable()
        if not self._progress.disable:
            self._progress.stop()

    def on_plan(self, plan: RunPlan) -> None:
        self._plan, say, model = plan, self._console.print, plan.recipe.model
        adapter = trained_parts(model)
        say(f"Plan for {plan.name}" + ", as when the run began" * self._resumes, style="bold")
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
                *map(figures.epsilon, (site.epsilon, site.before.epsilon, site.after.epsilon)),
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
            if len(plan.sites) > 1 and not plan.public_data:
                most = first.sites_per_person
                where = "one site" if most == 1 else f"up to {most} sites"
                say(f"It assumes that each person's records are at {where}.")
        if plan.honest_sites > 1:
            say(f"The model has {plan.in_words()}. σ is each site's share of the noise.")
        if plan.parent:
            say(f"It continues {continuing(plan.parent, plan.run_epsilon)}.")
        if plan.public_data:
            say("The data is marked public: metrics are exact, and nothing is charged.")
        elif plan.total:
            say("Before and after give the ε of all runs on a site's data.")
            say(f"They will have cost {plan.total}.")
        for warning in plan.warnings:
            self.on_warning(warning)

    def on_warning(self, warning: str) -> None:
        self._console.print(f"warning: {warning}", style="yellow")

    def on_start(self, run_id: str) -> None:
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        rounds = self._plan.recipe.rounds
        self._console.print(f"{'Resumed' if self._resumes else 'Started'} run {run_id}")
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
        parts = [f"Round {record.round}/{rounds}".ljust(7 + 2 * len(str(rounds)))]
        if scores:
            title, loss = (
                task_named(self._plan.recipe.model.task).metric("accuracy").title,
                scores.get("loss"),
            )
            parts += [f"{title} {scores['accuracy']}", f"loss {loss}" if loss else ""]
        parts += [f"ε {figures.epsilon(record.epsilon)}", f"{record.seconds:.1f} s"]
        parts += [
            figures.size(record.bytes_up + record.bytes_down),
            "LoRA" * (record.trained_lora and len(self._plan.recipe.phases) > 1),
        ]
        self._console.print("   ".join(filter(None, parts)))

    def show_result(self, result: RunResult) -> None:
        say = self._console.print
        if len(result.sites) <= _MOST_SITES:
            rows = [
                (
                    name,
                    site.scores and site.scores["accuracy"],
                    figures.epsilon(site.epsilon),
                    None if site.sigma is None else f"{site.sigma:.3f}",
                )
                for name, site in result.sites.items()
            ]
            say()
            say(
                output.table(
                    ("site", task_named(result.task).metric("accuracy").title, "ε", "σ"), rows
                )
            )
        say(
            f"\nRun {result.run_id} ({result.name}), with the adapter of round {result.round}",
            style="bold",
        )
        output.facts(self._console, summary(result))
        if result.scores or result.test_scores:
            say(wording.INTERVALS, style="dim")
        output.link(self._console, result.url)


def plan_summary(plan: RunPlan) -> dict[str, Any]:
    """What `run --dry-run --json` prints."""
    return {
        "run_id": None,
        **dict(plan.guarantee),
        "run_epsilon": plan.run_epsilon,
        "parent": plan.parent,
        "rounds": plan.recipe.rounds,
        "total": plan.total and plan.total.model_dump(),
        "warnings": plan.warnings,
        "sites": {
            name: {
                "epsilon": site.epsilon,
                "epsilon_alone": site.epsilon_alone,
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
