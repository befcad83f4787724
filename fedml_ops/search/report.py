"""What a search leaves in MLflow: the parent's files and metrics, and the front's tags."""

import time

import yaml
from mlflow.entities import Metric, RunTag

from fedml_ops.reporting import figures, html, markdown
from fedml_ops.reporting.png import png
from fedml_ops.reporting.spreadsheet import csv_bytes
from fedml_ops.search.findings import Findings
from fedml_ops.search.results import SearchResult
from fedml_ops.search.session import Session
from fedml_ops.tracking import budget_page, links
from fedml_ops.tracking.names import PARENT, TAG


def publish(session: Session, result: SearchResult) -> None:
    """Replaces the report of any earlier search on the study."""
    parent = session.parent

    def run_url(run_id: str) -> str:
        return links.url(session.store, links.run(parent.experiment_id, run_id))

    findings = Findings(result, session.definition.space, run_url)
    rows = {row["trial"]: row for row in findings.rows()}
    columns = list(dict.fromkeys(["trial", *(column for row in rows.values() for column in row)]))
    cost = f"The whole search cost {result.cost}."
    files = {
        "trials.csv": csv_bytes(list(rows.values()), columns),
        "front.csv": csv_bytes([rows[trial.number] for trial in result.front], columns),
        "front.png": png(*findings.front_plots(), caption=cost),
        "front.html": html.page(f"Search {result.study}", findings.page()),
    }
    if winner := result.recommended:
        config = session.pipeline(winner.params, final=True).to_config()
        heading = (
            f"# The settings of trial {winner.number}. Running this is charged anew.\n# {cost}\n"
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
    trials = links.experiment(
        parent.experiment_id,
        searchFilter=f"tags.`{PARENT}`='{parent.id}'",
        orderByKey=f"metrics.`trial/{result.objectives[0]}`",  # By date, MLflow folds them away.
    )
    pages = [("Front", parent.path("front.html")), ("Trials", trials)]
    for name, run in (("Recommended run", winner), ("Final run", result.final)):
        if run and run.run_id:
            pages.append((name, links.run(parent.experiment_id, run.run_id)))
    if budget := budget_page.page_path(session.store):
        pages.append(("Privacy budget today", budget))
    return markdown.description([*result.report(), ("Total as of", figures.moment())], pages)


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
