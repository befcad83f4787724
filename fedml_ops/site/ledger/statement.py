"""What an account has spent and has left, and on what."""

from collections import defaultdict
from datetime import UTC, datetime

from fedml_ops.privacy.budget import total_epsilon
from fedml_ops.privacy.history import History, Line
from fedml_ops.protocol.release import Spending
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
    """ε by site."""


class Statement(Schema):
    """One data set's account."""

    account: str
    spent: Spending
    room: float | None
    """Under a budget: the ε of the largest full-batch run that still fits."""
    runs: list[RunCost]


def make_statement(history: History) -> Statement:
    runs: dict[str, list[Line]] = defaultdict(list)
    for line in history.lines:
        if line.committed.releases:
            runs[line.run_id].append(line)
    return Statement(
        account=history.account,
        spent=history.spent,
        room=_room(history) if history.budget else None,
        runs=[_run_cost(lines) for lines in runs.values()],
    )


def _room(history: History) -> float:
    if history.budget is None or history.is_closed:
        return 0.0
    if not any(entry.releases for entry in history.committed):
        return history.budget.epsilon
    return int(history.budget.room(history.committed) * 1e4) / 1e4


def _run_cost(lines: list[Line]) -> RunCost:
    first = lines[0]
    return RunCost(
        run_id=first.run_id,
        name=first.run_name,
        started=datetime.fromtimestamp(int(first.created_at), UTC),
        running=any(line.is_open for line in lines),
        unit=first.plan.unit,
        delta=first.plan.delta,
        sites={line.plan.site: total_epsilon([line.charged], line.plan.delta) for line in lines},
    )
