"""Has the sites score models. No site pays until every one of them is ready."""

from collections.abc import Mapping, Sequence

from fedml_ops.coordinator import replies
from fedml_ops.coordinator.channel import Channel, introduce
from fedml_ops.coordinator.events import SiteQuote
from fedml_ops.coordinator.receipts import ReceiptKeeper
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Header, Message, OpenEvaluation, Transport
from fedml_ops.protocol.receipts import Receipts
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.reports import SignedReport


class EvaluationCoordinator:
    """One evaluation: `open`, `score`, and then always `close`. `requests` has each site's terms.

    To resume one, do the same again with its run's id. A site that has paid repeats its scores.
    """

    def __init__(
        self,
        transport: Transport,
        requests: Mapping[str, OpenEvaluation],
        adapters: Sequence[Mapping[str, bytes]],
        receipts: Receipts,
    ) -> None:
        self._receipts, self._run_id = ReceiptKeeper(receipts), ""
        self._channel, self._requests = Channel(transport, self._receipts), requests
        self._adapters = messages.adapters_as_arrays(adapters)
        self._reports: dict[str, SignedReport] = {}
        self.plans: dict[str, SitePlan] = {}

    def quote(self) -> dict[str, SiteQuote]:
        return replies.quotes(self._open({"run_id": "quote", "dry_run": True}))

    def open(self, run_id: str, name: str) -> None:
        self._run_id = run_id
        self._receipts.save()
        opened = self._open({"run_id": run_id, "run_name": name[:200]})
        self.plans = {site: reply.plan for site, reply in opened.items()}
        introduce(self._channel, run_id, opened)

    def score(self) -> None:
        self._ask(messages.Predict(run_id=self._run_id))
        self._keep(self._ask(messages.Score(run_id=self._run_id)))

    def close(self) -> dict[str, SignedReport]:
        """Frees what was not spent, and returns the reports of the sites that answer."""
        if len(self._reports) < len(self._requests):
            self._keep(self._ask(messages.Close(run_id=self._run_id), needed=0))
        return self._reports

    def _open(self, terms: Mapping[str, object]) -> dict[str, messages.Opened]:
        requests = {
            name: Message(request.model_copy(update=terms), self._adapters)
            for name, request in self._requests.items()
        }
        return replies.headers(self._channel.ask(requests), messages.Opened)

    def _ask(self, header: Header, needed: int | None = None) -> dict[str, Message]:
        return self._channel.ask(dict.fromkeys(self._requests, Message(header)), needed)

    def _keep(self, answers: Mapping[str, Message]) -> None:
        closed = replies.headers(answers, messages.Closed)
        self._reports |= {name: reply.signed for name, reply in closed.items() if reply.signed}
        self._receipts.save()
