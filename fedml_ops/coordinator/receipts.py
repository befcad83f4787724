"""The coordinator's receipts, by which a site finds that its ledger is an old copy or another."""

from collections.abc import Mapping

from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import MOST_RECEIPTS, Booked, Header, Message
from fedml_ops.protocol.receipts import KeptReceipt, Receipts
from fedml_ops.protocol.release import SitePlan, counted_together


class ReceiptKeeper:
    """For one run. Without `receipts` it keeps and shows nothing."""

    def __init__(self, receipts: Receipts | None, scope: str = "") -> None:
        self._receipts, self._scope = receipts, scope
        self.booked: dict[str, Booked] = {}
        self._plans: dict[str, SitePlan] = {}
        self._last: dict[str, KeptReceipt] = {}

    def attach(self, requests: Mapping[str, Message]) -> dict[str, Message]:
        """The requests, each with its site's last receipt: of this run, or else of earlier ones."""
        earlier = self._receipts.read() if self._receipts and requests.keys() - self._last else ()

        def shown(site: str, request: Message) -> Message:
            kept = [self._last[site]] if site in self._last else earlier
            receipts = tuple(r.brief for r in kept if r.site == site)[-MOST_RECEIPTS:]
            return Message(request.header.model_copy(update={"receipts": receipts}), request.arrays)

        return {site: shown(site, request) for site, request in requests.items()}

    def note(self, site: str, request: Header, reply: Header) -> None:
        match request, reply:
            case _, messages.Opened(booked=booked, plan=plan) if booked:
                self.booked[site] = booked
                self._plans[site] = plan
            case messages.AboutARun(run_id=run_id), messages.Released(charged=int(position)):
                self._advance(site, run_id, position=position)
            case messages.AboutARun(run_id=run_id), messages.Closed(signed=signed) if signed:
                if charged := signed.read().charged:
                    self._advance(site, run_id, position=max(charged), is_reported=True)

    def save(self) -> None:
        """Call it before the first charge too, which shows that it can."""
        if self._receipts and self.booked:
            self._receipts.keep(self._last.values())

    def _advance(self, site: str, run_id: str, *, position: int, is_reported: bool = False) -> None:
        if last := self._last.get(site):
            news = {"position": max(position, last.position), "is_reported": is_reported}
            self._last[site] = last.model_copy(update=news)
        elif self._receipts and site in self.booked:
            plan = self._plans[site]
            self._last[site] = KeptReceipt(
                **dict(self.booked[site]),
                run_id=run_id,
                site=site,
                position=position,
                plan=plan.model_copy(update={"releases": counted_together(plan.releases)}),
                scope=self._scope,
                is_reported=is_reported,
            )
