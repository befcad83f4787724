"""The page on which a privacy officer sees each hospital's budget, from what the sites signed.

It is one HTML file, with no script and nothing to fetch. MLflow keeps a current copy in a run of
its own, which outlives the sites' runs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Literal

from filelock import FileLock
from mlflow.entities import Run, ViewType

from fedml_ops.common.errors import FedmlOpsError, InputError
from fedml_ops.common.schema import Epsilon, Schema
from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.protocol.charges import Spending
from fedml_ops.protocol.reports import is_signed
from fedml_ops.reporting import html, markdown
from fedml_ops.tracking import links
from fedml_ops.tracking.lookup import StoredRun, every_run
from fedml_ops.tracking.model_version import ModelVersion
from fedml_ops.tracking.names import DESCRIPTION, TAG
from fedml_ops.tracking.outbox import Write
from fedml_ops.tracking.revocations import every_version
from fedml_ops.tracking.store import Store
from fedml_ops.tracking.tracked_run import provenance

_MOST_COHORTS, _MOST_LINKED = 3, 20
_WIDTH, _HEIGHT = 640, 150
_EXPERIMENT, _PAGE, _INDEX = "Privacy budget", "budget.html", "budget.json"
_ABOUT = "What each hospital has spent and has left, from the reports that the sites have signed."
_LATE = timedelta(days=7)
"""A run may reach the store this long after a later one, as after an outage."""


@dataclass(frozen=True)
class Use:
    run_id: str
    name: str
    when: datetime
    epsilon: float
    total: float
    """Of the account, with this run."""


@dataclass(frozen=True)
class AccountSummary:
    hospitals: tuple[str, ...]
    """Several, if their records were pooled in one account."""
    account: str
    spent: Spending
    room: float | None
    uses: tuple[Use, ...]
    source: str
    as_of: datetime
    is_cohort: bool


class Attestation(Schema):
    """What one site signed when one run ended."""

    run_id: str
    run_name: str
    ended: datetime
    site: str
    public_key: str
    ledger: str | None
    accounts: tuple[str, ...]
    epsilon: Epsilon
    spent: Spending
    room: float | None
    is_cohort: bool


def ended(run: Run) -> datetime:
    return datetime.fromtimestamp((run.info.end_time or run.info.start_time) / 1000, UTC)


def attestations(store: Store, run: Run) -> Iterator[Attestation]:
    """A report whose signature does not fit, or that is another run's, is left out."""
    record = StoredRun.of(store, run).privacy_record()
    for signed in record.sites.values() if record else ():
        if is_signed(signed.report, public_key=signed.public_key, signature=signed.signature):
            report = signed.read()
            if report.run_id == run.info.run_id and report.charged and not report.public_data:
                yield Attestation(
                    run_id=report.run_id,
                    run_name=run.info.run_name or "",
                    ended=ended(run),
                    site=report.plan.site,
                    public_key=signed.public_key,
                    epsilon=plan_epsilon(
                        report.charged_plan, honest_sites=report.spent.honest_sites
                    ),
                    is_cohort=report.is_synthetic,
                    **{
                        key: getattr(report, key) for key in ("ledger", "accounts", "spent", "room")
                    },
                )


def signed_sheets(signed: Iterable[Attestation]) -> list[AccountSummary]:
    # A private run's end is stored by its logged times, so its total tells its turn better.
    signed = sorted(signed, key=lambda one: (one.spent.epsilon, one.ended))
    ledgers = {one.public_key: one.ledger for one in signed}  # Format 1 names none.
    accounts = defaultdict(list)
    for one in signed:
        accounts[one.ledger or ledgers[one.public_key], one.accounts].append(one)
    return list(map(_sheet, accounts.values()))


def _sheet(signed: list[Attestation]) -> AccountSummary:
    runs = defaultdict(list)
    for one in signed:
        runs[one.run_id].append(one)
    uses = (
        Use(id, of[0].run_name, of[0].ended, max(x.epsilon for x in of), of[-1].spent.epsilon)
        for id, of in runs.items()
    )
    last = signed[-1]
    return AccountSummary(
        hospitals=tuple(dict.fromkeys(one.site for one in signed)),
        account=", ".join(last.accounts),
        spent=last.spent,
        room=last.room,
        uses=tuple(uses),
        source=f"the reports that {last.site} signed, with the key {last.public_key[:16]}…",
        as_of=last.ended,
        is_cohort=last.is_cohort,
    )


def page_html(sheets: Sequence[AccountSummary], store: Store | None) -> bytes:
    """Each synthetic cohort has a fresh account, so only the latest are shown."""
    cohorts = sorted((s for s in sheets if s.is_cohort), key=lambda s: s.uses[-1].when)
    lasting = sorted((s for s in sheets if not s.is_cohort), key=lambda s: (s.hospitals, s.as_of))
    return (
        html.template("budget.html")
        .render(
            sheets=[*lasting, *reversed(cohorts[-_MOST_COHORTS:])],
            older_cohorts=max(0, len(cohorts) - _MOST_COHORTS),
            dependents=partial(_dependents, every_version(store)) if store else None,
            chart=_chart,
        )
        .encode()
    )


def _dependents(versions: Sequence[ModelVersion], sheet: AccountSummary) -> list[ModelVersion]:
    run_ids = {use.run_id for use in sheet.uses}
    return [version for version in versions if version.depends_on(run_ids)]


def _chart(sheet: AccountSummary) -> dict[str, Any] | None:
    """The total as a staircase over time, in the coordinates of the page's SVG."""
    top = 1.1 * max(sheet.spent.limit or 0, sheet.spent.epsilon, *(u.total for u in sheet.uses))
    if not sheet.uses or not 0 < top < math.inf:
        return None
    start, span = sheet.uses[0].when, (sheet.uses[-1].when - sheet.uses[0].when).total_seconds()

    def y(value: float) -> float:
        return round(_HEIGHT * (1 - value / top), 1)

    points = []
    for use in sheet.uses:
        share = (use.when - start).total_seconds() / span if span else 0
        points.append((round(_WIDTH * (0.04 + 0.92 * share), 1), y(use.total), use))
    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "points": points,
        "path": f"M0 {_HEIGHT}" + "".join(f"H{x}V{at}" for x, at, _ in points) + f"H{_WIDTH}",
        "limit": sheet.spent.limit and y(sheet.spent.limit),
    }


class _Index(Schema):
    format_version: Literal[1] = 1
    signed: tuple[Attestation, ...] = ()


def page_path(store: Store) -> str | None:
    """None if the user has deleted its experiment."""
    run = _holder(store)
    return links.run(run.info.experiment_id, run.info.run_id, _PAGE) if run else None


def require_access(store: Store) -> None:
    """Raises `FedmlOpsError` if this user's spending could not be put on the page."""
    if store.is_server and (holder := _holder(store)):
        with store.explaining_faults():
            store.client.set_tag(holder.info.run_id, f"{TAG}kind", "budget")


def about_experiment(store: Store, summary: str) -> str:
    path = page_path(store)
    return f"{markdown.text(summary)}." + (f" See the [privacy budget]({path})." if path else "")


def refresh(store: Store) -> None:
    """Brings MLflow's copy up to date. A fault is a warning, since the next run makes up for it."""
    try:
        if holder := _holder(store):
            with store.explaining_faults(), FileLock(store.settings.home / ".budget.lock"):
                signed = _all_signed(store, holder, anew=False)
                index = _Index(signed=tuple(signed)).model_dump_json().encode()
                files = {_INDEX: index, _PAGE: page_html(signed_sheets(signed), store)}
                tags = {DESCRIPTION: _about(holder, every_version(store))}
                Write(holder.info.run_id, tags=tags, files=files).make(store.client)
    except FedmlOpsError as error:
        store.warn(f"The budget page in MLflow is not up to date. {error}")


def all_signed(store: Store) -> list[Attestation]:
    """Reads every run that the store still has, and believes the index for the others."""
    return _all_signed(store, _holder(store), anew=True)


def _all_signed(store: Store, holder: Run | None, *, anew: bool) -> list[Attestation]:
    known: tuple[Attestation, ...] = ()
    if holder:
        with suppress(ValueError):
            known = _Index.model_validate_json(
                StoredRun.of(store, holder).file(_INDEX) or ""
            ).signed
    condition, seen = "metrics.total_epsilon > 0", {}
    if known and not anew:
        seen = {one.run_id: one.ended for one in known}
        since = max(seen.values()) - _LATE
        condition += f" and attributes.end_time > {int(1000 * since.timestamp())}"
    runs = every_run(store, ViewType.ALL, condition)
    read = {r.info.run_id: r for r in runs if seen.get(r.info.run_id) != ended(r)}
    fresh = [one for run in read.values() for one in attestations(store, run)]
    return [*(one for one in known if one.run_id not in read), *fresh]


def _holder(store: Store) -> Run | None:
    try:
        experiment = store.experiment_id(_EXPERIMENT, _ABOUT)
    except InputError:
        return None
    client, tags = store.client, {f"{TAG}kind": "budget"}
    store.settings.home.mkdir(parents=True, exist_ok=True)
    with store.explaining_faults(), FileLock(store.settings.home / ".budget-run.lock"):
        if found := client.search_runs([experiment], f"tags.`{TAG}kind` = 'budget'"):
            return found[-1]
        run = client.create_run(experiment, run_name="budget", tags=tags | provenance())
        Write(run.info.run_id, tags={DESCRIPTION: _about(run, ())}, status="FINISHED").make(client)
        return run


def _about(holder: Run, versions: Sequence[ModelVersion]) -> str:
    """MLflow shows the page in a frame, where no link works. So they are here."""
    pages = [("Open the page", links.run(holder.info.experiment_id, holder.info.run_id, _PAGE))]
    in_use = [version for version in versions if version.aliases][:_MOST_LINKED]
    pages += [(f"{v.name}, version {v.version}", links.model(v.name, v.version)) for v in in_use]
    return f"{markdown.description((), pages)}\n\n{_ABOUT}"
