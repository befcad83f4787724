"""The sites' accounts as a coordinator sees them, so that a search can pace its spending.

They are for planning only: each site checks every run against its own ledger.
"""

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import astuple

from fedml_ops.federation import replies
from fedml_ops.federation.channel import Channel
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.ledger import LIFETIME, Claim
from fedml_ops.privacy.ledger.history import History, Line
from fedml_ops.schema import messages
from fedml_ops.schema.messages import Message
from fedml_ops.schema.release import counted_together

_FRESH_SECONDS = 2


class RemoteLedger:
    """Stands in for a `Ledger`. A claim's name is that of a site.

    `traffic` changes whenever anything was sent to a site, and so may have been charged.
    """

    def __init__(
        self,
        channel: Channel,
        public_keys: Mapping[str, str],
        min_sites: int | None,
        traffic: Callable[[], int],
    ) -> None:
        self._channel, self._min_sites, self._traffic = channel, min_sites, traffic
        self.key = hashlib.sha256(repr(sorted(public_keys.items())).encode()).digest()
        """Tells these sites' ledgers from others. It is no secret."""
        self._sites = list(public_keys)
        self._known: dict[str, dict[str, list[History]]] = {}
        self._asked: dict[str, tuple[int, float]] = {}

    def histories(self, claim: Claim, scope: str = LIFETIME) -> list[History]:
        """For a site that is away, the last that it told."""
        traffic, at = self._asked.get(scope, (-1, 0))
        if traffic != self._traffic() or time.monotonic() - at > _FRESH_SECONDS:
            needed = self._min_sites if scope in self._known else None
            self._inquire(self._sites, messages.Inquire(scope=scope), needed)
            self._asked = dict.fromkeys((scope, LIFETIME), (self._traffic(), time.monotonic()))
        return self._known[scope][str(claim.name)]

    def unit_of(self, claim: Claim, unit: str) -> str:
        """A site's file fixes its unit, so it is that of its last run, by whatever name."""
        lines = [line for history in self.histories(claim) for line in history.lines]
        return next((x.planned.unit for x in reversed(lines) if x.plan.unit == unit), unit)

    def set_budget(self, claim: Claim, budget: Budget, *, scope: str) -> None:
        inquiry = messages.Inquire(scope=scope, limit=(budget.epsilon, budget.delta))
        self._inquire([str(claim.name)], inquiry, None)

    def _inquire(self, sites: list[str], inquiry: messages.Inquire, needed: int | None) -> None:
        answers = self._channel.ask(dict.fromkeys(sites, Message(inquiry)), needed)
        for site, accounts in replies.headers(answers, messages.Accounts).items():
            for scope in (inquiry.scope, LIFETIME):
                histories = list(map(_heard, accounts.scopes.get(scope, ())))
                self._known.setdefault(scope, {})[site] = histories


def told(history: History) -> messages.Account:
    """The same costs in fewer words, and without the runs' names."""
    return messages.Account(
        name=history.account,
        postings=tuple(map(_posting, history.lines)),
        budget=history.budget and astuple(history.budget),
        set_beforehand=history.set_beforehand,
        sole_run_id=history.sole_run_id,
        searches={scope: astuple(budget) for scope, budget in history.searches.items()},
    )


def _posting(line: Line) -> messages.Posting:
    rest = (r for i, r in enumerate(line.plan.releases) if i not in line.positions)
    releases = line.charged.releases + (counted_together(rest) if line.is_open else ())
    return messages.Posting(
        run_id=line.run_id,
        part=line.part,
        plan=line.plan.model_copy(update={"releases": releases}),
        charged=len(line.charged.releases),
        scope=line.scope,
        unit=line.unit,
        is_restored=line.is_restored,
    )


def _heard(account: messages.Account) -> History:
    def line(p: messages.Posting) -> Line:
        positions = tuple(range(len(p.plan.releases)))[: p.charged]
        return Line(p.run_id, p.part, p.plan, p.unit, p.scope, positions, is_restored=p.is_restored)

    return History(
        account.name,
        list(map(line, account.postings)),
        Budget(*account.budget) if account.budget else None,
        account.set_beforehand,
        account.sole_run_id,
        {scope: Budget(*budget) for scope, budget in account.searches.items()},
    )
