"""The coordinator's receipts for one run, by which a site finds that its ledger is an old copy."""

from collections.abc import Iterable

from fedml_ops.protocol.messages import MOST_RECEIPTS, Booked, Opened, Receipt
from fedml_ops.protocol.receipts import KeptReceipt, Receipts
from fedml_ops.protocol.release import SitePlan, counted_together


class ReceiptKeeper:
    """Without `receipts` it keeps nothing."""

    def __init__(self, receipts: Receipts | None, scope: str) -> None:
        self._receipts, self._scope = receipts, scope
        self.booked: dict[str, Booked] = {}
        self._last: dict[str, KeptReceipt] = {}

    def to_show(self, sites: Iterable[str]) -> dict[str, tuple[Receipt, ...]]:
        """Simulated sites need none: opening their ledger has checked them."""
        kept = self._receipts.read() if self._receipts and self._receipts.real else ()
        return {s: tuple(r.brief for r in kept if r.site == s)[-MOST_RECEIPTS:] for s in sites}

    def opened(self, site: str, reply: Opened) -> None:
        if reply.booked:
            self.booked[site] = reply.booked

    def released(self, run_id: str, plan: SitePlan, position: int) -> None:
        if last := self._last.get(plan.site):
            self._last[plan.site] = last.model_copy(update={"position": position})
        elif booked := self.booked.get(plan.site):
            self._last[plan.site] = KeptReceipt(
                **dict(booked),
                run_id=run_id,
                site=plan.site,
                position=position,
                plan=plan.model_copy(update={"releases": counted_together(plan.releases)}),
                scope=self._scope,
            )

    def reported(self, sites: Iterable[str]) -> None:
        for site in self._last.keys() & set(sites):
            self._last[site] = self._last[site].model_copy(update={"is_reported": True})
        self.save()

    def save(self) -> None:
        if self._receipts and self._last:
            self._receipts.keep(self._last.values())
