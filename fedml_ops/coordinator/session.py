"""The coordinator's side of one run, whether it trains or evaluates."""

from collections.abc import Callable, Iterable, Mapping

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
        """Asks `sites`, or else all, for a release."""
        asked = list(self._requests if sites is None else sites)
        needed = None if all_needed else self.min_sites
        answers = self.channel.ask_about(weights or {}, header, asked, needed)
        for _ in range(_MOST_RESTARTS):
            if not any(isinstance(a.header, messages.NeedsKeys) for a in answers.values()):
                break
            self._meet()
            answers = self.channel.ask_about(weights or {}, header, asked, needed)
        replies.headers_of(answers, messages.Released)
        return answers

    def close(self) -> dict[str, SignedReport]:
        """Frees what the sites did not spend, and returns the reports of those that answer."""
        requests = dict.fromkeys(self._requests, Message(messages.Close(run_id=self.run_id)))
        closed = replies.headers_of(self.channel.ask(requests, needed=0), messages.Closed)
        self.receipts.save()
        return {name: reply.signed for name, reply in closed.items() if reply.signed}

    def _meet(self) -> None:
        """Opens the run at every site. With shared noise, they agree new masks each time."""
        opened = self._open(resume=bool(self.plans))
        self.plans.update({name: reply.plan for name, reply in opened.items()})
        self._on_reserved()
        if offers := {name: reply.offer for name, reply in opened.items() if reply.offer}:
            peers = Message(messages.Peers(run_id=self.run_id, offers=offers))
            self.channel.ask(dict.fromkeys(opened, peers))

    def _open(self, **terms: object) -> dict[str, messages.Opened]:
        requests = {
            name: Message(request.header.model_copy(update=self._terms | terms), request.arrays)
            for name, request in self._requests.items()
        }
        answers = self.channel.ask(requests, self.min_sites if terms.get("resume") else None)
        return replies.headers_of(answers, messages.Opened)
