"""The coordinator's side of one run, whether it trains or evaluates."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from fedml_ops.coordinator import replies
from fedml_ops.coordinator.channel import Channel, ReceiptKeeper
from fedml_ops.coordinator.events import SiteQuote
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Header, Message, Transport, Weights
from fedml_ops.protocol.receipts import Receipts
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.reports import SignedReport

_MOST_RESTARTS = 10
"""Of sites, while the coordinator waits for one masked sum."""
_MOST_LOSSES = 2
"""Each time that a site is lost, so is a step. After this many, it is not asked back."""


class FederatedSession:
    """`open`, then `ask` for as long as wanted, then always `close`.

    `requests` open the run at each site. To resume it, open it again under the same id: a site
    repeats what it has already paid for.
    """

    def __init__(
        self,
        transport: Transport,
        requests: Mapping[str, Message],
        receipts: Receipts | None = None,
        scope: str = "",
        min_sites: int | None = None,
    ) -> None:
        self.receipts = ReceiptKeeper(receipts, scope)
        self.channel, self.min_sites = Channel(transport, self.receipts), min_sites
        self.run_id, self._requests = "", requests
        self._terms: dict[str, object] = {"scope": scope, "roster": tuple(requests)}
        self.plans: dict[str, SitePlan] = {}
        """What each site has reserved."""
        self.pledges: dict[str, SignedReport] = {}
        """They stand for the reports of sites that are lost."""
        self.members: list[str] = []
        """With shared noise: the sites that have agreed masks."""
        self._losses = Counter[str]()

    def quote(self) -> dict[str, SiteQuote]:
        """Has every site price its plan. Nothing is reserved."""
        quotes = replies.quotes(self._open(run_id="quote", dry_run=True))
        shares = {n: [r for r in q.plan.releases if r.honest_sites > 1] for n, q in quotes.items()}
        for name, own in shares.items():
            if own != next(iter(shares.values())):
                raise replies.malformed(name, "a plan with other noise than the first site's")
        return quotes

    def open(self, run_id: str, name: str, on_reserved: Callable[[], None]) -> None:
        """Has every site reserve its plan."""
        self.run_id, self._on_reserved = run_id, on_reserved
        self._terms |= {"run_id": run_id, "run_name": name[:200]}
        self.receipts.save()
        self._meet()

    def ask(
        self,
        header: Header,
        sites: Iterable[str] | None = None,
        weights: Weights | None = None,
        *,
        all_needed: bool = False,
    ) -> dict[str, Message]:
        """Asks `sites`, or else all, for a release. With shared noise it asks all `members`."""
        usual, lost = list(self._requests if sites is None else sites), set[str]()
        needed = None if all_needed else self.min_sites
        for _ in range(_MOST_RESTARTS + len(self.members)):
            answers = self.channel.ask_about(weights or {}, header, self.members or usual, needed)
            silent = {*self.members} - answers.keys()
            has_restarted = any(isinstance(a.header, messages.NeedsKeys) for a in answers.values())
            if not (silent or has_restarted):
                break
            self._losses.update(silent)
            self._meet(lost := lost | silent)
        replies.headers_of(answers, messages.Released)
        return answers

    def ask_back(self) -> None:
        """Between two sums, where that costs nothing, lets the sites that have come back join."""
        away = self._requests.keys() - {*self.members} if self.members else ()
        if any(self._losses[site] < _MOST_LOSSES for site in away):
            self._meet()

    def close(self) -> dict[str, SignedReport]:
        """Frees what the sites did not spend, and returns their reports, or else their pledges."""
        requests = dict.fromkeys(self._requests, Message(messages.Close(run_id=self.run_id)))
        closed = replies.headers_of(self.channel.ask(requests, needed=0), messages.Closed)
        self.receipts.save()
        return self.pledges | {name: r.signed for name, r in closed.items() if r.signed}

    def _meet(self, lost: Collection[str] = ()) -> None:
        """Opens the run at the sites. With shared noise, they agree new masks each time."""
        given_up = {s for s, count in self._losses.items() if count >= _MOST_LOSSES} | {*lost}
        opened = self._open(given_up, resume=bool(self.plans))
        self.plans.update({name: reply.plan for name, reply in opened.items()})
        self.pledges.update({name: one.pledge for name, one in opened.items() if one.pledge})
        self._on_reserved()
        if offers := {name: reply.offer for name, reply in opened.items() if reply.offer}:
            self.members, peers = [*offers], messages.Peers(run_id=self.run_id, offers=offers)
            self.channel.ask(dict.fromkeys(offers, Message(peers)), self.min_sites)

    def _open(self, without: Collection[str] = (), **terms: object) -> dict[str, messages.Opened]:
        requests = {
            name: Message(request.header.model_copy(update=self._terms | terms), request.arrays)
            for name, request in self._requests.items()
            if name not in without
        }
        answers = self.channel.ask(requests, self.min_sites if terms.get("resume") else None)
        return replies.headers_of(answers, messages.Opened)
