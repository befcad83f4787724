"""All that a run's data has released: taken from the ledger, and recomputed without it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple

from fedml_ops.common.errors import RefusedError
from fedml_ops.privacy.totals import History, overall, sole_scope
from fedml_ops.protocol.charges import LedgerEntry, Spending
from fedml_ops.protocol.release import counted_together
from fedml_ops.registry.certificate import Account
from fedml_ops.registry.evidence import Evidence
from fedml_ops.site.ledger import Ledger


class LedgerSnapshot:
    """The ledger as it stands now."""

    def __init__(self, ledger: Ledger) -> None:
        self._id, self._histories = ledger.id, ledger.histories()
        self._accounts: dict[int, Account] = {}
        self._entries: dict[str, dict[int, list[LedgerEntry]]] = defaultdict(
            lambda: defaultdict(list)
        )
        """By run, and then by position in `_histories`."""
        for position, history in enumerate(self._histories):
            for entry in history.entries:
                if entry.positions:
                    self._entries[entry.run_id][position].append(entry)

    def accounts_of(self, evidence: Evidence) -> tuple[Account, ...]:
        """Those that paid for a run. None did if its sites keep ledgers of their own.

        Raises:
            RefusedError: They were charged for other releases than the sites' reports show.
        """
        accounts = []
        pledged = {site for site, report in evidence.reports.items() if report.is_pledge}
        for position, charged in self._entries[evidence.run_id].items():
            if not (entries := [entry for entry in charged if entry.plan.site not in pledged]):
                continue
            for entry in entries:
                report = evidence.reports.get(entry.plan.site)
                signed = report and counted_together(report.charged_plan.releases)
                if signed != entry.charged.releases:
                    raise RefusedError(
                        f"the ledger charged site {entry.plan.site!r} for other releases than "
                        "the run's records show"
                    )
            if len({entry.part for entry in entries}) < len(entries):
                raise RefusedError("its sites hold the same units, whose costs add beyond its ε")
            if position not in self._accounts:
                self._accounts[position] = account_of(self._histories[position])
            sites = {"sites": tuple(entry.plan.site for entry in entries)}
            accounts.append(self._accounts[position].model_copy(update=sites))
        for site in (s for s in unaccounted(evidence, accounts) if s not in pledged):
            if evidence.reports[site].ledger == self._id and evidence.reports[site].charged:
                raise RefusedError(
                    f"the ledger lacks the charges of site {site!r}: run `fedml-ops ledger repair`"
                )
        return tuple(accounts)


def account_of(history: History, sites: Sequence[str] = ()) -> Account:
    spent, search = history.spent, history.searches.get(str(sole_scope(history.charged)))
    budget = search if spent.search else history.budget
    return Account(
        name=history.account,
        sites=tuple(sites),
        spent=spent,
        order=budget and budget.order,
        charges=tuple(entry.charged for entry in history.entries if entry.positions),
        search_budget=search and astuple(search),
    )


def unaccounted(evidence: Evidence, accounts: Sequence[Account]) -> list[str]:
    """The sites with private data whose account is not among `accounts`."""
    known = {site for account in accounts for site in account.sites}
    return [s for s, report in evidence.reports.items() if not (s in known or report.public_data)]


def total(evidence: Evidence, accounts: Sequence[Account]) -> Spending:
    """A site whose account is not among `accounts` counts with the total that it signed."""

    def of_site(site: str) -> Spending:
        costs = {account.name: account.spent for account in accounts if site in account.sites}
        return overall(costs, "account") if costs else evidence.reports[site].spent

    own = {site: of_site(site) for site in evidence.reports}
    return overall(own | of_ancestors(evidence, accounts))


def of_ancestors(evidence: Evidence, accounts: Sequence[Account]) -> dict[str, Spending]:
    """As last signed for data that only its ancestors used, such as that of a site that left."""
    charged = {(charge.run_id, charge.part) for account in accounts for charge in account.charges}
    current = {(report.ledger, report.accounts) for report in evidence.reports.values()}
    last = {
        (report.ledger, report.accounts): (f"{site} in run {ancestor.run_id[:8]}", report.spent)
        for ancestor in evidence.counted_ancestors
        for site, report in ancestor.reports.items()
        if (ancestor.run_id, report.part or site) not in charged and not report.public_data
    }
    return dict(named for data, named in last.items() if data not in current)
