"""What an account has spent and has left, and on what."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from fedml_ops.privacy.budget import total_epsilon
from fedml_ops.privacy.history import History
from fedml_ops.protocol.charges import LedgerEntry, Spending
from fedml_ops.reporting import figures
from fedml_ops.reporting.report import Grid, Paragraph, Report, Result, heading
from fedml_ops.schema import Epsilon, Schema


class RunCost(Schema):
    """What one run released from an account."""

    run_id: str
    name: str
    started: datetime
    running: bool
    unit: str
    delta: float
    sites: dict[str, Epsilon]
    """ε by site, with as many honest sites as the budget accepts."""


class Statement(Schema, Result):
    """One data set's account."""

    account: str
    spent: Spending
    room: float | None
    """Under a budget: the ε of the largest full-batch run that still fits."""
    runs: list[RunCost]

    @property
    def left(self) -> str | None:
        if self.spent.per_unit:
            return "all of the budget for a new unit; `fedml-ops budget --unit ID` shows any other"
        return None if self.room is None else f"a full-batch run of up to ε = {self.room:g}"

    def report(self) -> Report:
        yield heading(f"Account {self.account}")
        yield Paragraph(f"Spent: {self.spent}")
        if self.left:
            yield Paragraph(f"Left:  {self.left}")
        if self.spent.limit and not self.spent.certified:
            yield Paragraph(
                "The limit binds every later run, and what was spent counts against it."
            )
        rows = [
            (
                f"{run.name} {run.run_id[:8]}" + (" (running)" if run.running else ""),
                f"{run.started:%Y-%m-%d %H:%M}",
                site,
                run.unit,
                figures.epsilon(epsilon),
                f"{run.delta:g}",
            )
            for run in self.runs
            for site, epsilon in run.sites.items()
        ]
        yield Grid(("run", "started (UTC)", "site", "unit", "ε", "δ"), rows)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for run in self.runs:
            facts = run.model_dump(exclude={"sites"})
            yield from (facts | {"site": site, "epsilon": cost} for site, cost in run.sites.items())


def make_statement(history: History) -> Statement:
    runs: dict[str, list[LedgerEntry]] = defaultdict(list)
    for line in history.lines:
        if line.committed.releases:
            runs[line.run_id].append(line)
    return Statement(
        account=history.account,
        spent=history.spent,
        room=history.room,
        runs=[_run_cost(lines, history.spent.honest_sites) for lines in runs.values()],
    )


def _run_cost(lines: list[LedgerEntry], honest_sites: int) -> RunCost:
    first = lines[0]
    return RunCost(
        run_id=first.run_id,
        name=first.run_name,
        started=datetime.fromtimestamp(int(first.created_at), UTC),
        running=any(line.is_open for line in lines),
        unit=first.plan.unit,
        delta=first.plan.delta,
        sites={
            line.plan.site: total_epsilon([line.charged], line.plan.delta, None, honest_sites)
            for line in lines
        },
    )
