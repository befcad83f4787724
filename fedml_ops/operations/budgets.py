"""What data sets have spent, and their lifetime limits."""

import difflib
from pathlib import Path

from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError
from fedml_ops.privacy.budget import Budget
from fedml_ops.runs.sites import local_sites
from fedml_ops.site.ledger import DataIdentity, Statement, open_ledger


def budget(
    target: Path | str | None = None, *, data_folder: Path | str | None = None
) -> list[Statement]:
    """The accounts of a pipeline file's data, the account of that name, or else every account.

    Raises:
        InputError: There is no account of that name.
    """
    ledger = open_ledger(Settings.load())
    if target is None:
        return ledger.statements()
    found = _distinct(
        [ledger.statements(identity) for identity in _identities(target, data_folder)]
    )
    if not found and not _is_pipeline(target):
        names = [history.account for history in ledger.histories()]
        close = difflib.get_close_matches(str(target), names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "`fedml-ops budget` lists them all."
        raise InputError(f"The ledger has no account {str(target)!r}. {hint}")
    return found


def set_budget(
    target: Path | str,
    *,
    epsilon: float,
    delta: float = 1e-5,
    replace: bool = False,
    data_folder: Path | str | None = None,
) -> list[Statement]:
    """Limits all runs, past and future, on a pipeline file's data or on the account of that name.

    Raises:
        RefusedError: An earlier limit has been drawn on, and `replace` is not set.
    """
    limit = Budget.of(epsilon, delta)
    ledger = open_ledger(Settings.load())
    identities = _identities(target, data_folder)
    return _distinct(
        [ledger.set_budget(identity, limit, replace=replace) for identity in identities]
    )


def _is_pipeline(target: Path | str) -> bool:
    return isinstance(target, Path) or target.casefold().endswith((".yaml", ".yml"))


def _identities(target: Path | str, data_folder: Path | str | None) -> list[DataIdentity]:
    if not _is_pipeline(target):
        return [DataIdentity(str(target))]
    pipeline = load_pipeline(target, data_folder=data_folder)
    if pipeline.data.public or pipeline.data.synthetic:
        raise InputError(
            f"{target} has no lasting account: public data is never charged, and a synthetic "
            "cohort gets a fresh account for each run. Name a pipeline that reads private files."
        )
    return local_sites(pipeline).identities


def _distinct(groups: list[list[Statement]]) -> list[Statement]:
    return list({statement.account: statement for group in groups for statement in group}.values())
