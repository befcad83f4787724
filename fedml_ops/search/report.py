"""What a search leaves in MLflow: the parent's files and metrics, and the front's tags."""

import yaml

from fedml_ops.privacy.accounting import round_up
from fedml_ops.schema.release import Spending
from fedml_ops.schema.search_results import SearchResult
from fedml_ops.search.findings import Findings
from fedml_ops.search.page import page_html
from fedml_ops.search.picture import front_png
from fedml_ops.search.session import Session
from fedml_ops.tracking.keys import TAG
from fedml_ops.tracking.spreadsheet import csv_bytes


def publish(session: Session, result: SearchResult) -> None:
    """Replaces the report of any earlier search on the study."""
    findings, parent = Findings.of(result, session.definition.space), session.parent
    everything = findings.rows(result.history)
    columns = list(everything[0]) if everything else ["trial"]
    files = {
        "trials.csv": csv_bytes(columns, everything),
        "front.csv": csv_bytes(columns, findings.rows(result.front)),
        "front.png": front_png(findings, cost(result)),
        "front.html": page_html(findings, _summary(result)),
    }
    if winner := result.recommended:
        config = session.pipeline(winner.params, final=True).to_config()
        heading = f"# The settings of trial {winner.number}. Running this is charged anew.\n"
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
    parent.log_tags({"search_epsilon_is": "certified" if result.spent.certified else "estimate"})
    _mark_trials(session, result)


def cost(result: SearchResult) -> str:
    if result.scope == "public":
        after = f" The private run cost {_spending(result.spent)}." if result.final else ""
        return f"The trials ran on public data, and cost nothing.{after}"
    return f"The whole search cost {_spending(result.spent)}."


def _spending(spent: Spending) -> str:
    kind = f"within a budget of {spent.limit:g}" if spent.certified else "an estimate"
    return f"ε = {round_up(spent.epsilon, 3):g} at δ = {spent.delta:g} ({kind})"


def _summary(result: SearchResult) -> list[str]:
    lines = [f"{result.trials} trials, {len(result.front)} on the front; {result.ended}."]
    lines.append(cost(result))
    if result.total.epsilon:
        lines[-1] += f" All runs on the data have cost {_spending(result.total)}."
    if result.recommended is None:
        lines.append("No trial is feasible.")
    if final := result.final:
        lines.append(f"The final run is {final.run_id}, with ε = {round_up(final.epsilon, 3):g}.")
    return lines


def _mark_trials(session: Session, result: SearchResult) -> None:
    """Also unmarks the trials that a resumed search has beaten, and ends the runs of lost ones."""
    client = session.store.client
    with session.store.explaining_faults():
        for trial in result.history:
            if trial.run_id is None or trial.state == "running":
                continue
            run = client.get_run(trial.run_id)
            if run.info.lifecycle_stage == "deleted":
                continue
            if run.info.status == "RUNNING":
                client.set_terminated(trial.run_id, "KILLED")
            tags = {
                "trial_state": trial.state,
                "front": str(trial in result.front).lower(),
                "recommended": str(trial == result.recommended).lower(),
            }
            for key, value in tags.items():
                if run.data.tags.get(f"{TAG}{key}") != value:
                    client.set_tag(trial.run_id, f"{TAG}{key}", value)
