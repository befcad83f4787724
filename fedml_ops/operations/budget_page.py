"""`budget --html`: this machine's ledger, and for other hospitals what they have signed."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from fedml_ops.common.errors import writing
from fedml_ops.config.settings import Settings
from fedml_ops.privacy.totals import History
from fedml_ops.site.ledger import Ledger
from fedml_ops.site.ledger.history import make_statement
from fedml_ops.tracking import store as tracking
from fedml_ops.tracking.budget_page import AccountSummary, Use, all_signed, page_html, signed_sheets


def write_page(file: Path, ledger: Ledger) -> None:
    settings = Settings.load()
    store = tracking.Store(settings) if tracking.exists(settings) else None
    signed = all_signed(store) if store else []
    histories = [h for h in ledger.histories() if h.has_released or (h.budget and not h.is_cohort)]
    here = {(entry.run_id, entry.plan.site) for history in histories for entry in history.entries}
    names = {one.run_id: one.run_name for one in signed}
    sheets = [_sheet(history, names) for history in histories]
    sheets += signed_sheets(one for one in signed if (one.run_id, one.site) not in here)
    page = page_html(sheets, store)
    with writing(file):
        file.write_bytes(page)


def _sheet(history: History, names: Mapping[str, str]) -> AccountSummary:
    uses: list[Use] = []
    for run in make_statement(history).runs:
        so_far = {run.run_id, *(use.run_id for use in uses)}
        total = history.spending([charge for charge in history.charged if charge.run_id in so_far])
        title = names.get(run.run_id, "")
        name = run.name if run.name.endswith(title) else f"{run.name}: {title}"
        uses.append(Use(run.run_id, name, run.started, max(run.sites.values()), total.epsilon))
    return AccountSummary(
        hospitals=tuple(dict.fromkeys(entry.plan.site for entry in history.entries)),
        account=history.account,
        spent=history.spent,
        room=history.room,
        uses=tuple(uses),
        source="the ledger on this machine.",
        as_of=datetime.now(UTC),
        is_cohort=history.is_cohort,
    )
