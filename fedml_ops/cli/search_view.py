"""A search at the terminal: its plan, its trials and its front."""

from collections import Counter
from typing import Any

from rich.console import Console

from fedml_ops import figures
from fedml_ops.cli import output
from fedml_ops.search.config import Measure, score_measures
from fedml_ops.search.results import SearchListener, SearchPlan, SearchResult, Trial
from fedml_ops.tasks import wording


class SearchView(SearchListener):
    def __init__(self, console: Console) -> None:
        self._console, self._say = console, console.print
        self._has_total = False

    def on_plan(self, plan: SearchPlan) -> None:
        self._has_total = plan.scope == "total"
        budget = f"ε = {plan.epsilon:g} at δ = {plan.delta:g}"
        promise = {
            "total": f"All trials together stay within {budget}.",
            "per_trial": f"Each trial stays within {budget}. Together they cost more.",
            "public": "The trials run on public data, and cost nothing.",
        }
        self._say(f"Search {plan.study}", style="bold")
        self._say(promise[plan.scope])
        if plan.trials_done:
            self._say(f"Resuming after {plan.trials_done} of {plan.trials} trials.")
        if (wanted := plan.trials - plan.trials_done) > 0:
            most = f" The next may take up to ε = {plan.largest_epsilon:.3g}."
            fit = f"About {plan.trials_that_fit} of the {wanted} trials to run will fit."
            self._say(fit + most * bool(plan.trials_that_fit))
        for warning in plan.warnings:
            self._say(f"warning: {warning}", style="yellow")
        self._say()

    def on_trial(self, trial: Trial) -> None:
        params = ", ".join(f"{key}={value}" for key, value in trial.params.items())
        self._say(f"Trial {trial.number}: {params}")
        facts = [f"{name} {_figure(trial, name)}" for name in _shown(tuple(trial.values), trial)]
        if trial.state != "finished":
            facts.append(f"{trial.state}: {trial.reason}")
        elif not trial.feasible:
            facts.append("breaks a constraint")
        if trial.epsilon_spent and trial.run_id:
            label = "" if self._has_total else " (estimate)"
            facts.append(f"search ε {figures.epsilon(trial.epsilon_spent)}{label}")
        self._say(f"  {', '.join(facts)}", style=None if trial.feasible else "dim")

    def show_result(self, result: SearchResult) -> None:
        say = self._say
        say(f"\n{_tally(result)}; {result.ended}.\n")
        if winner := result.recommended:
            names = _shown(result.objectives, winner)
            varied = [
                key
                for key, value in winner.params.items()
                if any(trial.params[key] != value for trial in result.history)
            ]
            rows = [
                (
                    f"{trial.number}{' *' * (trial == winner)}",
                    *(trial.params[key] for key in varied),
                    *(_figure(trial, name) for name in names),
                    (trial.run_id or "")[:8],
                )
                for trial in result.front
            ]
            keys = [key.partition(".")[2].replace("epsilon", "ε asked") for key in varied]
            say(output.table(("front", *keys, *names, "run"), rows))
            say(f"\n* is recommended. {wording.INTERVALS}")
        if result.warning:
            say(f"warning: {result.warning}", style="yellow")
        if final := result.final:
            accuracy = str(final.scores["accuracy"]) if final.scores else "–"
            if final.test_accuracy is not None:
                accuracy = f"{accuracy}, test {figures.score(final.test_accuracy)}"
            epsilon = figures.epsilon(final.epsilon)
            say(f"Final run            {final.run_id}: accuracy {accuracy}, ε = {epsilon}")
        if result.spent.epsilon:
            say(f"The whole search     {result.spent}")
            say(f"All runs on the data {result.total}")
        files = "front.html, front.csv and recommended.yaml" if winner else "trials.csv"
        say(f"\nThe run {result.run_id} holds {files}.")
        output.link(self._console, result.url)


def summary(result: SearchResult) -> dict[str, Any]:
    """What `search --json` prints."""
    return result.model_dump() | {"epsilon_spent": result.epsilon_spent}


def no_front(result: SearchResult) -> str:
    last = next((trial.reason for trial in reversed(result.history) if trial.reason), None)
    if any(trial.measures for trial in result.history):
        advice = "None met every constraint. Loosen them under a new `name`, or raise `trials`."
    else:
        advice = f"The last reason was: {last}" if last else f"It ended because {result.ended}."
    return f"No trial is feasible ({_tally(result)}). {advice}"


def _tally(result: SearchResult) -> str:
    states = Counter(trial.state for trial in result.history)
    return ", ".join(f"{count} {state}" for state, count in states.most_common()) or "0 trials"


def _shown(objectives: tuple[Measure, ...], trial: Trial) -> list[Measure]:
    """A model's ε is always among them."""
    names: list[Measure] = [*objectives, "epsilon"]
    return [name for name in dict.fromkeys(names) if name in trial.measures]


def _figure(trial: Trial, name: Measure) -> str:
    value = trial.measures[name]
    if name in score_measures():
        return str(trial.estimate(name))
    if name == "epsilon":
        alone = trial.epsilon_alone or value
        return figures.epsilon(value) + f" ({figures.epsilon(alone)} alone)" * (alone > value)
    return figures.size(value) if name == "bytes" else f"{value:g}"
