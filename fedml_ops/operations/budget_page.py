"""`budget --html`: this machine's ledger, and for other hospitals what they have signed."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from fedml_ops.config.settings import Settings
from fedml_ops.errors import writing
from fedml_ops.privacy.history import History
from fedml_ops.site.ledger import Ledger
from fedml_ops.site.ledger.statement import make_statement
from fedml_ops.tracking import store as tracking
from fedml_ops.tracking.budget_page.drawing import page_html
from fedml_ops.tracking.budget_page.publishing import all_signed
from fedml_ops.tracking.budget_page.sheets import Sheet, Use, signed_sheets


def write_page(file: Path, ledger: Ledger) -> None:
    settings = Settings.load()
    store = tracking.Store(settings) if tracking.exists(settings) else None
    signed = all_signed(store, anew=True) if store else []
    histories = [h for h in ledger.histories() if h.has_released or (h.budget and not h.is_cohort)]
    here = {(line.run_id, line.plan.site) for history in histories for line in history.lines}
    names = {one.run_id: one.run_name for one in signed}
    sheets = [_sheet(history, names) for history in histories]
    sheets += signed_sheets(one for one in signed if (one.run_id, one.site) not in here)
    page = page_html(sheets, store)
    with writing(file):
        file.write_bytes(page)


def _sheet(history: History, names: Mapping[str, str]) -> Sheet:
    uses: list[Use] = []
    for run in make_statement(history).runs:
        so_far = {run.run_id, *(use.run_id for use in uses)}
        total = history.spending([entry for entry in history.charged if entry.run_id in so_far])
        title = names.get(run.run_id, "")
        name = run.name if run.name.endswith(title) else f"{run.name}: {title}"
        uses.append(Use(run.run_id, name, run.started, max(run.sites.values()), total.epsilon))
    return Sheet(
        hospitals=tuple(dict.fromkeys(line.plan.site for line in history.lines)),
        account=history.account,
        spent=history.spent,
        room=history.room,
        uses=tuple(uses),
        source="the ledger on this machine.",
        as_of=datetime.now(UTC),
        is_cohort=history.is_cohort,
    )
