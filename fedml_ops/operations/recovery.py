"""Backs the ledger up, and repairs it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError, writing
from fedml_ops.protocol.receipts import KeptReceipt, ReceiptFile, Receipts
from fedml_ops.protocol.reports import SignedReport
from fedml_ops.site.ledger import open_ledger, recovery
from fedml_ops.site.ledger.recovery import Repair


def back_up_ledger(file: Path | str) -> Path:
    """Writes the ledger to a new SQLite file, safely even while runs go on, and returns its path.

    The file holds the ledger's key and keyed hashes of the records, so it must stay at the site.

    Raises:
        InputError: The file exists, or cannot be written.
        RefusedError: The ledger may have lost charges.
    """
    path, ledger = Path(file).expanduser().absolute(), open_ledger(Settings.load())
    if path.exists():
        raise InputError(f"{path} already exists. Choose a new name, such as one with the date.")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    ledger.back_up(path)
    return path


def repair_ledger(
    backup: Path | str | None = None, *, reports: Sequence[Path | str] = ()
) -> Repair:
    """Charges again whatever the ledger has lost. It never lowers a total, and may be repeated.

    It reads the ledger's journal, and the reports that this site signed in MLflow.

    Args:
        backup: A file of `back_up_ledger`, or a copy of `ledger.db`. It is used if it holds more.
        reports: More files with signed reports: a `privacy.json`, a `certificate.json`, or a
            coordinator's `receipts/sites.json`.

    Raises:
        InputError: A file cannot be used.
        RefusedError: Runs are known to be missing still. Nothing has changed.
    """
    settings = Settings.load()
    signed: list[SignedReport] = []
    receipts: list[KeptReceipt] = [
        *Receipts(settings.home).read(),
        *Receipts(settings.home, real=True).read(),
    ]
    for path in (Path(report).expanduser() for report in reports):
        try:
            if "receipts" in (document := json.loads(path.read_bytes())):
                receipts += ReceiptFile.model_validate(document).receipts
            else:
                signed += map(SignedReport.model_validate, document["sites"].values())
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{path} is missing, or holds no signed reports. Give a run's privacy.json, a "
                "model's certificate.json, or the coordinator's receipts/sites.json."
            ) from None
    start = Path(backup).expanduser() if backup else None
    return recovery.repair(settings, start, [*_tracked(settings), *signed], receipts)


def _tracked(settings: Settings) -> Iterator[SignedReport]:
    from mlflow.entities import ViewType

    from fedml_ops.tracking import store
    from fedml_ops.tracking.lookup import every_run
    from fedml_ops.tracking.stored_run import StoredRun

    if not store.exists(settings):
        return
    for run in every_run(opened := store.Store(settings), ViewType.ALL):
        if record := StoredRun.of(opened, run).privacy_record():
            yield from record.sites.values()
