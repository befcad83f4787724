"""All that a run's data has released: taken from the ledger, and recomputed without it."""

from collections import defaultdict
from collections.abc import Sequence

from fedml_ops.errors import RefusedError
from fedml_ops.privacy.accounting import counted_together
from fedml_ops.privacy.budget import Entry
from fedml_ops.privacy.ledger import Claim, Ledger
from fedml_ops.privacy.ledger.history import History, Line
from fedml_ops.privacy.ledger.store import LIFETIME
from fedml_ops.registry.evidence import Evidence
from fedml_ops.schema.certificate import Account, Charge
from fedml_ops.schema.release import Spending


class Books:
    """The ledger as it stands now."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._histories = ledger, ledger.histories()
        self._accounts: dict[str, Account] = {}
        self._lines: dict[str, dict[int, list[Line]]] = defaultdict(lambda: defaultdict(list))
        """By run, and then by position in `_histories`."""
        for position, history in enumerate(self._histories):
            for line in history.lines:
                self._lines[line.run_id][position].append(line)

    def accounts_of(self, evidence: Evidence) -> tuple[Account, ...]:
        """Those that paid for a run. None did if its sites keep ledgers of their own.

        Raises:
            RefusedError: They were charged for other releases than the sites' reports show.
        """
        accounts = []
        for position, lines in self._lines[evidence.run_id].items():
            for line in lines:
                report = evidence.reports.get(line.plan.site)
                if report is None or report.charged_plan.releases != line.charged.releases:
                    raise RefusedError(
                        f"the ledger charged site {line.plan.site!r} for other releases than "
                        "the run's records show"
                    )
            sites = {"sites": tuple(line.plan.site for line in lines)}
            accounts.append(self._account(self._histories[position]).model_copy(update=sites))
        return tuple(accounts)

    def _account(self, history: History) -> Account:
        if history.account not in self._accounts:
            lines = [line for line in history.lines if line.positions]
            binding = self._binding(history, {line.scope for line in lines})
            self._accounts[history.account] = Account(
                name=history.account,
                sites=(),
                spent=binding.spending(history.charged),
                order=binding.budget.order if binding.budget else None,
                charges=tuple(map(_charge, lines)),
            )
        return self._accounts[history.account]

    def _binding(self, lifetime: History, scopes: set[str]) -> History:
        """A search's budget guarantees the total only if nothing was released outside it."""
        histories = [lifetime]
        if len(scopes) == 1 and LIFETIME not in scopes:
            histories += self._ledger.histories(Claim(lifetime.account), *scopes)
        limited = [(h.budget.epsilon, h) for h in histories if h.budget and h.set_beforehand]
        return min(limited, key=lambda pair: pair[0])[1] if limited else lifetime


def entries(account: Account) -> list[Entry]:
    return [Entry(c.run_id, c.part, c.split, c.releases) for c in account.charges]


def unaccounted(evidence: Evidence, accounts: Sequence[Account]) -> list[str]:
    """The sites with private data whose account is not among `accounts`."""
    known = {site for account in accounts for site in account.sites}
    return [s for s, report in evidence.reports.items() if not (s in known or report.public_data)]


def total(evidence: Evidence, accounts: Sequence[Account]) -> Spending:
    """That of the costliest account. It is guaranteed only if every other is within its limit."""
    costs = [account.spent for account in accounts]
    costs += [evidence.reports[site].spent for site in unaccounted(evidence, accounts)]
    if not costs:
        return Spending(epsilon=0, delta=evidence.delta)
    costliest = max(costs, key=lambda cost: cost.epsilon)
    if all(cost.certified and cost.delta <= costliest.delta for cost in costs):
        return costliest.model_copy(update={"limit": max(cost.limit or 0 for cost in costs)})
    if costliest.certified:
        return Spending(epsilon=costliest.epsilon, delta=costliest.delta)
    return costliest


def _charge(line: Line) -> Charge:
    entry = line.charged
    return Charge(
        run_id=entry.run_id,
        part=entry.part,
        split=entry.split,
        unit=line.plan.unit,
        releases=counted_together(entry.releases),
    )
