"""What a prepared run would add to the ledger, for callers that must know before they start."""

from fedml_ops.privacy.budget import Entry
from fedml_ops.privacy.ledger import Claim
from fedml_ops.privacy.ledger.history import Line
from fedml_ops.workflows.preparation import PreparedRun


def planned_entries(prepared: PreparedRun, claim: Claim, run_id: str = "planned") -> list[Entry]:
    """Of the sites that hold `claim`, which is one of the workspace's claims."""
    return [
        Line(
            run_id=run_id,
            run_name=prepared.plan.name,
            part=holding.part,
            scope="",
            plan=prepared.plan.sites[name].plan,
            positions=(),
            is_open=True,
            created_at=0,
        ).committed
        for name, holding in prepared.workspace.holdings.items()
        if holding.claim is claim
    ]
