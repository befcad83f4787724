"""What a search leaves in MLflow: the parent's files and metrics, and the front's tags."""

import time

import yaml
from mlflow.entities import Metric, RunTag

from fedml_ops import figures
from fedml_ops.privacy.accounting import round_up
from fedml_ops.protocol.charges import Spending
from fedml_ops.search.config import title
from fedml_ops.search.findings import Findings
from fedml_ops.search.page import figure_text, page_html
from fedml_ops.search.picture import front_png
from fedml_ops.search.results import SearchResult
from fedml_ops.search.session import Session
from fedml_ops.tracking import budget_page, links, markdown
from fedml_ops.tracking.names import PARENT, TAG
from fedml_ops.tracking.spreadsheet import csv_bytes


def publish(session: Session, result: SearchResult) -> None:
    """Replaces the report of any earlier search on the study."""
    findings, parent = Findings.of(result, session.definition.space), session.parent

    def run_url(run_id: str) -> str:
        return links.url(session.store, links.run(parent.experiment_id, run_id))

    everything = findings.rows(result.history)
    columns = list(everything[0]) if everything else ["trial"]
    files = {
        "trials.csv": csv_bytes(columns, everything),
        "front.csv": csv_bytes(columns, findings.rows(result.front)),
        "front.png": front_png(findings, cost(result)),
        "front.html": page_html(findings, _summary(result), run_url),
    }
    if winner := result.recommended:
        config = session.pipeline(winner.params, final=True).to_config()
        heading = (
            f"# The settings of trial {winner.number}. Running this is charged anew.\n"
            f"# {cost(result)}\n"
        )
        text = heading + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        files["recommended.yaml"] = text.encode()
        parent.log_tags({"recommended_run_id": winner.run_id})
    if result.final:
        parent.log_tags({"final_run_id": result.final.run_id})
    parent.log_files(files)
    metrics = {
        "search_epsilon": result.spent.epsilon,
        "total_epsilon": result.total.epsilon,
        "trials": result.trials,
        "front_size": len(result.front),
        "hypervolume": max(findings.hypervolumes.values(), default=0),
    }
    parent.log_metrics(metrics, step=len(result.history))
    parent.log_tags({"search_epsilon_is": findings.cost_is})
    parent.log_tags({"total_epsilon_at": figures.moment()})
    parent.describe(_description(session, result))
    _mark_runs(session, findings)


def _description(session: Session, result: SearchResult) -> str:
    parent, winner = session.parent, result.recommended
    facts: list[tuple[str, object]] = [
        ("Trials", f"{result.trials}, of which {len(result.front)} on the front; {result.ended}"),
        (
            "The whole search",
            result.spent if result.spent.epsilon else "nothing: its data is public",
        ),
        ("All runs on the data", result.total.epsilon and f"{result.total}, at {figures.moment()}"),
    ]
    facts.append(("Warning", result.warning))
    trials = links.experiment(
        parent.experiment_id,
        searchFilter=f"tags.`{PARENT}`='{parent.id}'",
        orderByKey=f"metrics.`trial/{result.objectives[0]}`",  # By date, MLflow folds them away.
    )
    pages = [("Front", parent.path("front.html")), ("Trials", trials)]
    if winner:
        values = ", ".join(f"{title(name)} {figure_text(name, winner)}" for name in winner.values)
        facts.insert(0, ("Recommended", f"trial {winner.number}: {values}"))
    for name, run in (("Recommended run", winner), ("Final run", result.final)):
        if run and run.run_id:
            pages.append((name, links.run(parent.experiment_id, run.run_id)))
    if budget := budget_page.page_path(session.store):
        pages.append(("Privacy budget today", budget))
    return markdown.description(facts, pages)


def cost(result: SearchResult) -> str:
    if result.scope == "public":
        after = f" The private run cost {_spending(result.spent)}." if result.final else ""
        return f"The trials ran on public data, and cost nothing.{after}"
    return f"The whole search cost {_spending(result.spent)}."


def _spending(spent: Spending) -> str:
    kind = f"within a budget of {spent.limit:g}" if spent.certified else "an estimate"
    if spent.honest_sites > 1:
        kind += f", if {spent.honest_sites} sites are honest; {spent.accepting(1):g} alone"
    return f"ε = {round_up(spent.epsilon, 3):g} at δ = {spent.delta:g} ({kind})"


def _summary(result: SearchResult) -> list[str]:
    lines = [f"{result.trials} trials, {len(result.front)} on the front; {result.ended}."]
    lines.append(cost(result))
    if result.total.epsilon:
        lines[-1] += (
            f" At {figures.moment()}, all runs on the data had cost {_spending(result.total)}."
        )
    if result.warning:
        lines.append(result.warning)
    if result.recommended is None:
        lines.append("No trial is feasible.")
    if final := result.final:
        test = (
            "" if final.test_accuracy is None else f" and test accuracy {final.test_accuracy:.3f}"
        )
        lines.append(
            f"The final run is {final.run_id}, with ε = {round_up(final.epsilon, 3):g}{test}."
        )
    return lines


def _mark_runs(session: Session, findings: Findings) -> None:
    """Brings each nested run up to date, and ends those of lost trials.

    A model is picked from all trials, so even the first one's run carries the whole search's ε.
    """
    client, result = session.store.client, findings.result
    marks = {
        trial.run_id: {
            "trial_state": trial.state,
            "front": str(trial in result.front).lower(),
            "recommended": str(trial == result.recommended).lower(),
        }
        for trial in result.history
        if trial.run_id and trial.state != "running"
    }
    if result.final:
        marks[result.final.run_id] = {}
    total = Metric(
        "search_epsilon", result.spent.epsilon, int(time.time() * 1000), len(result.history)
    )
    with session.store.explaining_faults():
        for run_id, tags in marks.items():
            run = client.get_run(run_id)
            if run.info.lifecycle_stage == "deleted":
                continue
            if run.info.status == "RUNNING":
                client.set_terminated(run_id, "KILLED")
            tags["search_epsilon_is"] = findings.cost_is
            client.log_batch(
                run_id,
                metrics=[total] * (run.data.metrics.get(total.key) != total.value),
                tags=[RunTag(f"{TAG}{key}", value) for key, value in tags.items()],
            )
