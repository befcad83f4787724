"""What the page says of one account, and how that follows from the sites' signed reports."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from mlflow.entities import Run

from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.protocol.charges import Spending
from fedml_ops.protocol.signatures import is_signed
from fedml_ops.schema import Epsilon, Schema
from fedml_ops.tracking.store import Store
from fedml_ops.tracking.stored_run import StoredRun


@dataclass(frozen=True)
class Use:
    run_id: str
    name: str
    when: datetime
    epsilon: float
    total: float
    """Of the account, with this run."""


@dataclass(frozen=True)
class Sheet:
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


def signed_sheets(signed: Iterable[Attestation]) -> list[Sheet]:
    # A private run's end is stored by its logged times, so its total tells its turn better.
    signed = sorted(signed, key=lambda one: (one.spent.epsilon, one.ended))
    ledgers = {one.public_key: one.ledger for one in signed}  # Format 1 names none.
    accounts = defaultdict(list)
    for one in signed:
        accounts[one.ledger or ledgers[one.public_key], one.accounts].append(one)
    return list(map(_sheet, accounts.values()))


def _sheet(signed: list[Attestation]) -> Sheet:
    runs = defaultdict(list)
    for one in signed:
        runs[one.run_id].append(one)
    uses = (
        Use(id, of[0].run_name, of[0].ended, max(x.epsilon for x in of), of[-1].spent.epsilon)
        for id, of in runs.items()
    )
    last = signed[-1]
    return Sheet(
        hospitals=tuple(dict.fromkeys(one.site for one in signed)),
        account=", ".join(last.accounts),
        spent=last.spent,
        room=last.room,
        uses=tuple(uses),
        source=f"the reports that {last.site} signed, with the key {last.public_key[:16]}…",
        as_of=last.ended,
        is_cohort=last.is_cohort,
    )
