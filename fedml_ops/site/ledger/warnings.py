"""What the owner of a ledger should know before data is charged to an account."""

from collections.abc import Sequence

import sqlalchemy as sa

from fedml_ops.privacy.history import LIFETIME, History
from fedml_ops.site.ledger.matching import DataIdentity
from fedml_ops.site.ledger.tables import accounts, budgets, members, postings, reservations


def account_warnings(
    db: sa.Connection, identity: DataIdentity, paying: Sequence[History]
) -> tuple[str, ...]:
    """They name other accounts, and nothing of any record."""
    if identity.is_cohort:
        return ()
    own, warnings = [history.account for history in paying], []
    whose = f"The data of site {identity.site!r}" if identity.site else "The data"
    others = sa.select(accounts.c.name).where(~accounts.c.is_cohort, accounts.c.name.not_in(own))
    budgeted = accounts.c.id.in_(sa.select(budgets.c.account_id).filter_by(scope=LIFETIME))
    seen_here = sa.select(members.c.account_id).filter_by(kind="patients", site=identity.site)
    paid_here = sa.select(postings.c.account_id).join(reservations).filter_by(site=identity.site)
    is_here = accounts.c.id.in_(sa.union(seen_here, paid_here))

    def advice(name: str) -> str:
        value = f"{{{identity.site}: {name}}}" if identity.site else name
        return f"If they are about the same people, set data.id: {value}."

    if not any(history.budget for history in paying) and (
        name := db.scalar(others.where(budgeted).order_by(is_here.desc(), accounts.c.id))
    ):
        account = f"is in account {own[0]!r}, which has" if own else "gets a new account with"
        warnings.append(
            f"{whose} {account} no budget, though account {name!r} has one. {advice(name)} If "
            "not, run `fedml-ops budget set` first: a budget that is set after a run guarantees "
            "nothing."
        )
    elif identity.site and identity.name in own:
        is_own_here = db.scalar(sa.select(accounts.c.id).where(is_here, accounts.c.name.in_(own)))
        if not is_own_here and (name := db.scalar(others.where(is_here))):
            warnings.append(
                f"{whose} goes to account {identity.name!r}, though that site has used account "
                f"{name!r}. {advice(name)}"
            )
    named = sa.select(accounts.c.name).where(accounts.c.named_by_user, accounts.c.name.in_(own))
    if identity.name and (more := sorted({*db.scalars(named)} - {identity.name})):
        warnings.append(
            f"{whose} is also charged to {', '.join(map(repr, more))}, since the ledger cannot "
            "rule out that they are about the same people. Shared ids cause that, and so do "
            "shared texts, such as notes from one template."
        )
    if len(identity.records.patients) and not any(history.lines for history in paying):
        old = (
            sa.select(postings.c.account_id).join(reservations).where(reservations.c.unit.is_(None))
        )
        taught = sa.select(members.c.account_id).filter_by(kind="patients")
        if name := db.scalar(others.where(accounts.c.id.in_(old), accounts.c.id.not_in(taught))):
            warnings.append(
                f"Account {name!r} knows its texts but not its patients, so it cannot tell whether "
                "these are the same. Teach it first, with `fedml-ops budget show` on a pipeline "
                "that reads its files with data.group."
            )
    return tuple(warnings)
