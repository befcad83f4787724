"""The accounts of sites on other machines, so that a search can pace its spending.

They are for planning only, since each site checks every run against its own ledger.
"""

import time
from collections.abc import Callable, Iterable, Mapping

from fedml_ops.coordinator import replies
from fedml_ops.coordinator.channel import Channel
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.history import History, unit_of
from fedml_ops.protocol import messages
from fedml_ops.protocol.charges import LIFETIME, LedgerEntry
from fedml_ops.protocol.messages import Message
from fedml_ops.protocol.release import SitePlan

_FRESH_SECONDS = 2


class RemoteAccounts:
    """`traffic` changes whenever anything was sent to a site, and so may have been charged."""

    def __init__(
        self,
        channel: Channel,
        sites: Iterable[str],
        min_sites: int | None,
        traffic: Callable[[], int],
    ) -> None:
        self._channel, self._min_sites, self._traffic = channel, min_sites, traffic
        self._sites = list(sites)
        self._known: dict[str, dict[str, list[History]]] = {}
        self._asked: dict[str, tuple[int, float]] = {}

    def histories(self, site: str, scope: str = LIFETIME) -> list[History]:
        """For a site that is away, the last that it told."""
        traffic, at = self._asked.get(scope, (-1, 0))
        if traffic != self._traffic() or time.monotonic() - at > _FRESH_SECONDS:
            needed = self._min_sites if scope in self._known else None
            self._inquire(self._sites, messages.Inquire(scope=scope), needed)
            self._asked = dict.fromkeys((scope, LIFETIME), (self._traffic(), time.monotonic()))
        return self._known[scope][site]

    def planned_lines(
        self, site: str, plans: Mapping[str, SitePlan], run_id: str
    ) -> list[LedgerEntry]:
        plan = plans[site]
        unit = unit_of(self.histories(site), plan.unit, new_ids=plan.new_ids)
        return [LedgerEntry(run_id, site, plan, unit)]

    def set_budget(self, site: str, budget: Budget, scope: str) -> None:
        inquiry = messages.Inquire(
            scope=scope, limit=(budget.epsilon, budget.delta), honest_sites=budget.honest_sites
        )
        self._inquire([site], inquiry, None)

    def _inquire(self, sites: list[str], inquiry: messages.Inquire, needed: int | None) -> None:
        answers = self._channel.ask(dict.fromkeys(sites, Message(inquiry)), needed)
        for site, accounts in replies.headers(answers, messages.Accounts).items():
            for scope in (inquiry.scope, LIFETIME):
                histories = list(map(_history, accounts.scopes.get(scope, ())))
                self._known.setdefault(scope, {})[site] = histories


def _history(account: messages.AccountHistory) -> History:
    return History(
        account.name,
        account.entries,
        Budget(*account.budget) if account.budget else None,
        account.set_beforehand,
        account.sole_run_id,
        {scope: Budget(*budget) for scope, budget in account.searches.items()},
    )
