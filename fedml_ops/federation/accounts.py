"""The sites' accounts as a coordinator sees them, so that a search can pace its spending.

They are for planning only: each site checks every run against its own ledger.
"""

import hashlib
import time
from collections.abc import Callable, Mapping

from fedml_ops.federation import replies
from fedml_ops.federation.channel import Channel
from fedml_ops.privacy.accounting import counted_together
from fedml_ops.privacy.budget import Budget
from fedml_ops.privacy.ledger import Claim
from fedml_ops.privacy.ledger.history import History, Line
from fedml_ops.privacy.ledger.store import LIFETIME
from fedml_ops.schema import messages
from fedml_ops.schema.messages import Message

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
    lines = []
    for line in history.lines:
        rest = (r for i, r in enumerate(line.plan.releases) if i not in line.positions)
        charged = counted_together(line.charged.releases)
        releases = charged + (counted_together(rest) if line.is_open else ())
        plan = line.plan.model_copy(update={"releases": releases})
        lines.append(
            messages.Posting(run_id=line.run_id, part=line.part, plan=plan, charged=len(charged))
        )
    budget = history.budget
    return messages.Account(
        name=history.account,
        postings=tuple(lines),
        budget=budget and (budget.epsilon, budget.delta, budget.order),
        set_beforehand=history.set_beforehand,
        sole_run_id=history.sole_run_id,
    )


def _heard(account: messages.Account) -> History:
    lines = [
        Line(
            p.run_id,
            "",
            p.part,
            "",
            p.plan,
            tuple(range(len(p.plan.releases)))[: p.charged],
            True,
            0,
        )
        for p in account.postings
    ]
    budget = Budget(*account.budget) if account.budget else None
    return History(account.name, lines, budget, account.set_beforehand, account.sole_run_id)
