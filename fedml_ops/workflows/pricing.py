"""What a prepared run would add to the ledger, for callers that must know before they start."""

from fedml_ops.privacy.budget import Entry
from fedml_ops.privacy.ledger import Claim
from fedml_ops.privacy.ledger.history import Line
from fedml_ops.workflows.preparation import PreparedRun


def planned_lines(prepared: PreparedRun, claim: Claim, run_id: str = "planned") -> list[Line]:
    """Of the sites that hold `claim`, which is one of the workspace's claims."""
    plans = {name: site.plan for name, site in prepared.plan.sites.items()}
    workspace = prepared.workspace
    held = {name: site for name, site in workspace.holdings.items() if site.claim is claim}
    unit = workspace.ledger.unit_of(claim, plans[next(iter(held))].unit)
    return [Line(run_id, site.part, plans[name], unit) for name, site in held.items()]


def planned_entries(prepared: PreparedRun, claim: Claim, run_id: str = "planned") -> list[Entry]:
    return [line.planned for line in planned_lines(prepared, claim, run_id)]
