"""Backs the ledger up, and repairs it."""

import json
from collections.abc import Sequence
from pathlib import Path

from fedml_ops.common.errors import FedmlOpsError, InputError, writing
from fedml_ops.common.text import suggestion
from fedml_ops.config.settings import Settings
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
    backup: Path | str | None = None,
    *,
    reports: Sequence[Path | str] = (),
    sites: Sequence[str] = (),
) -> Repair:
    """Charges again whatever the ledger has lost. It never lowers a total, and may be repeated.

    It reads the ledger's journal, and the reports that this site signed in MLflow.

    Args:
        backup: A file of `back_up_ledger`, or a copy of `ledger.db`. It is used if it holds more.
        reports: More files with signed reports: a `privacy.json`, a `certificate.json`, or a
            coordinator's `receipts/sites.json`.
        sites: Sites whose ledger was lost with its key. This one takes over what that had charged.

    Raises:
        InputError: A file cannot be used.
        RefusedError: Runs are known to be missing still. Nothing has changed.
    """
    settings = Settings.load()
    signed: list[SignedReport] = []
    simulated = Receipts(settings.home).read()
    receipts = [*simulated, *Receipts(settings.home, real=True).read()]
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
    tracked, notes = _tracked(settings)
    if not (sites or backup or recovery.has_history(settings)):
        sites = [receipt.site for receipt in simulated]  # The whole home is gone.
    lost = {id for site in sites for id in _ledgers_of(site, receipts, signed, tracked)}
    start = Path(backup).expanduser() if backup else None
    done = recovery.repair(settings, start, [*signed, *tracked], receipts, lost)
    return done.model_copy(update={"notes": (*notes, *done.notes)})


def declare_new_sites(*sites: str) -> None:
    """Has this coordinator forget its receipts of these sites, so that they may have a new ledger.

    Do this only for other hospitals with the same names. What their people spent is not carried
    over: for a site that has lost its ledger, use `repair_ledger`.

    Raises:
        InputError: It has no receipt of one of them.
    """
    home = Settings.load().home
    files = [kept for kept in (Receipts(home), Receipts(home, real=True)) if kept.read()]
    known = {receipt.site for kept in files for receipt in kept.read()}
    for site in (site for site in sites if site not in known):
        raise InputError(
            f"{home} has no receipt of a site {site!r}.{suggestion(site, known)} Run this where "
            "the coordinator runs."
        )
    for kept in files:
        kept.forget(sites)


def _ledgers_of(
    site: str,
    receipts: Sequence[KeptReceipt],
    given: Sequence[SignedReport],
    tracked: Sequence[SignedReport],
) -> set[str]:
    """A shared store may have others' sites of that name, so it is the last resort."""

    def signed_in(reports: Sequence[SignedReport]) -> set[str]:
        read = map(SignedReport.read, reports)
        return {report.ledger for report in read if report.plan.site == site and report.ledger}

    ids = {r.ledger for r in receipts if r.site == site} | signed_in(given) or signed_in(tracked)
    if not ids:
        raise InputError(
            f"No report or receipt of a site {site!r} was found. Give the coordinator's "
            "receipts/sites.json and each run's privacy.json with --reports."
        )
    return ids


def _tracked(settings: Settings) -> tuple[list[SignedReport], list[str]]:
    """The reports in MLflow; or while that is down, a note."""
    from mlflow.entities import ViewType

    from fedml_ops.tracking import store
    from fedml_ops.tracking.lookup import StoredRun, every_run

    if not store.exists(settings):
        return [], []
    try:
        runs = every_run(opened := store.Store(settings), ViewType.ALL)
        records = [StoredRun.of(opened, run).privacy_record() for run in runs]
    except FedmlOpsError as error:
        return [], [
            f"The reports in MLflow were not read, so repair again once it is back. {error}"
        ]
    return [signed for record in records if record for signed in record.sites.values()], []
