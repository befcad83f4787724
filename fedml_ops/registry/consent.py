"""Whether a model has learned from someone who has since withdrawn.

Only a ledger on this machine can tell. The answer is for the terminal: it is never stored or sent.
"""

from fedml_ops.config.settings import Settings
from fedml_ops.errors import RefusedError
from fedml_ops.protocol.lineage import Lineage
from fedml_ops.site.ledger import open_ledger


def withdrawal_note(run_id: str, lineage: Lineage) -> str | None:
    settings, ancestors = Settings.load(), [one.run_id for one in lineage]
    if not settings.has_ledger:
        return None
    found = open_ledger(settings).register.trained_on_withdrawn([run_id, *ancestors])
    if not found:
        return None
    who = f"Run {run_id}" if run_id in found else f"Its ancestor, run {min(found)},"
    return f"{who} was trained on someone who has since withdrawn."


def require_consent(run_id: str, lineage: Lineage) -> None:
    if note := withdrawal_note(run_id, lineage):
        raise RefusedError(
            f"{note} Nothing was changed. If the withdrawal does not cover earlier models, add "
            "--allow-withdrawn."
        )
