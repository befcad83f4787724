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
    """One evaluation: `score`, and then always `close`. `requests` has each site's terms."""

    def __init__(
        self,
        transport: Transport,
        requests: Mapping[str, OpenEvaluation],
        adapters: Sequence[Mapping[str, bytes]],
        receipts: Receipts,
    ) -> None:
        self._channel, self._requests = Channel(transport), requests
        self._adapters = messages.adapters_as_arrays(adapters)
        self._receipts, self._run_id = ReceiptKeeper(receipts, ""), ""
        self._reports: dict[str, SignedReport] = {}
        self.plans: dict[str, SitePlan] = {}

    def quote(self) -> dict[str, SiteQuote]:
        return replies.quotes(self._open("quote", dry_run=True))

    def score(self, run_id: str) -> None:
        self._run_id = run_id
        opened = self._open(run_id, dry_run=False)
        self.plans = {name: reply.plan for name, reply in opened.items()}
        introduce(self._channel, run_id, opened)
        self._ask(messages.Predict(run_id=run_id))
        self._keep(self._ask(messages.Score(run_id=run_id)))

    def close(self) -> dict[str, SignedReport]:
        """Frees what was not spent, and returns the reports of the sites that answer."""
        if len(self._reports) < len(self._requests):
            self._keep(self._ask(messages.Close(run_id=self._run_id), needed=0))
        return self._reports

    def _open(self, run_id: str, *, dry_run: bool) -> dict[str, messages.Opened]:
        receipts, terms = self._receipts.to_show(self._requests), {"run_id": run_id}
        requests = {
            name: Message(
                request.model_copy(update=terms | {"dry_run": dry_run, "receipts": receipts[name]}),
                self._adapters,
            )
            for name, request in self._requests.items()
        }
        opened = replies.headers(self._channel.ask(requests), messages.Opened)
        for name, reply in opened.items():
            self._receipts.opened(name, reply)
        return opened

    def _ask(self, header: Header, needed: int | None = None) -> dict[str, Message]:
        return self._channel.ask(dict.fromkeys(self._requests, Message(header)), needed)

    def _keep(self, answers: Mapping[str, Message]) -> None:
        for name, reply in replies.headers(answers, messages.Closed).items():
            if reply.signed:
                self._reports[name], report = reply.signed, reply.signed.read()
                for position in report.charged:
                    self._receipts.released(self._run_id, report.plan, position)
        self._receipts.reported(self._reports)
