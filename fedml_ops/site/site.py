"""The privacy boundary. A site owns its records, its noise and its ledger."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedml_ops.common import process
from fedml_ops.common.durable import Arrays
from fedml_ops.common.errors import RefusedError
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Message
from fedml_ops.protocol.reports import SignedReport
from fedml_ops.site.bookkeeper import Bookkeeper, EngineFactory
from fedml_ops.site.declaring import SiteData
from fedml_ops.site.evaluation import EvaluationSession
from fedml_ops.site.journal import Journal
from fedml_ops.site.keys import Masks, PinnedKeys, SigningKey
from fedml_ops.site.ledger import Ledger, Reservation
from fedml_ops.site.session import SiteSession
from fedml_ops.site.training import TrainingSession

_MOST_OPEN_RUNS = 8


class Site:
    """Answers a coordinator's messages.

    It works out σ itself, and every number in a reply that depends on its records comes from a
    release that its ledger charged first. With a folder for `journals`, a run outlives this object
    and its process.
    """

    def __init__(
        self,
        data: SiteData,
        ledger: Ledger,
        key: SigningKey,
        engine_for: EngineFactory,
        allow_non_private: bool,
        journals: Path | None,
        tell: Callable[[str], None],
        pinned: PinnedKeys,
    ) -> None:
        self._data, self._ledger = data, ledger
        self._books = Bookkeeper(data, ledger, key, allow_non_private, tell, pinned)
        self._engine_for, self._journals = engine_for, journals
        self._sessions: dict[str, SiteSession] = {}
        self._used_at: dict[str, float] = {}

    def handle(self, request: bytes) -> bytes:
        """The reply to a request. A repeated request for a release gets the same reply, free.

        Raises:
            RefusedError: The ledger or the plan does not pay for it.
        """
        message = Message.decode(request)
        self.confirm(header := message.header)
        if not isinstance(header, messages.AboutARun):
            raise RefusedError(f"A site does not answer {header.type!r} messages.")
        if isinstance(header, messages.Open | messages.OpenEvaluation):
            return Message(self._open(header, message.arrays)).encode()
        if isinstance(header, messages.Close):
            return Message(messages.Closed(signed=self._close(header.run_id))).encode()
        session = self._session(header.run_id)
        if isinstance(header, messages.Peers):
            self._meet(session, header)
            return Message(messages.Released()).encode()
        if isinstance(header, messages.Reschedule) and isinstance(session, TrainingSession):
            session.reschedule(header.rounds)
            session.journal.save()
            return Message(messages.Opened(plan=session.reservation.plan, cost=None)).encode()
        if session.needs_keys:
            return Message(messages.NeedsKeys()).encode()
        if (arrays := session.answer(message)) is None:
            reply = Message(messages.SendAll()).encode()
        else:
            reply = Message(messages.Released(charged=session.last_charged), arrays).encode()
        session.journal.traffic += len(request) + len(reply)
        session.journal.save()
        return reply

    def confirm(self, header: messages.Header) -> None:
        """Raises `RefusedError` if a request's receipts show that the ledger has lost charges."""
        if isinstance(header, messages.Request) and not self._data.config.is_stand_in:
            self._ledger.confirm([r for r in header.receipts if r.site == self._data.name])

    def take(self, data: SiteData) -> None:
        """For the runs that open from now on."""
        self._data, self._books = data, replace(self._books, data=data)

    def set_aside(self, idle_seconds: float = 0) -> None:
        """Frees the budget and memory of runs that have gone quiet. Their journals remain."""
        for run_id, used_at in list(self._used_at.items()):
            if time.monotonic() - used_at >= idle_seconds:
                self._unload(run_id)

    def _open(
        self, request: messages.Open | messages.OpenEvaluation, arrays: Arrays
    ) -> messages.Opened:
        request = request.model_copy(update={"receipts": ()})
        if request.dry_run or not (request.resume or self._journal(request.run_id)):
            if isinstance(request, messages.Open):
                journal = TrainingSession.new_journal(request, arrays, self._books)
            else:
                journal = EvaluationSession.new_journal(request, arrays)
            journal.path, journal.size = self._path(request.run_id), self._data.size
            session = self._planned(journal)
            if request.dry_run:
                quote = self._books.quote(session.booking, session.notes())
                return quote.model_copy(update={"expected": session.expected()})
            with process.uninterrupted():  # Or nothing would free the reservation.
                self._load(session, self._ledger.reserve(session.booking))
                journal.save()
        session = self._session(request.run_id)
        if session.journal.request.terms != request.terms:
            raise RefusedError(
                f"Site {self._data.name!r} knows this run with other settings.", resumable=False
            )
        plan, offer = session.reservation.plan, None
        if session.is_masked and request.sharing:
            session.masks = Masks(request.run_id, plan, request.sharing, self._books.key)
            offer = session.masks.offer
        opened = messages.Opened(plan=plan, cost=None, booked=self._books.booked(), offer=offer)
        if plan.may_lose and not request.resume:
            pledge = self._books.sign(session.journal, session.reservation, pledge=True)
            return opened.model_copy(update={"pledge": pledge})
        return opened

    def _meet(self, session: SiteSession, peers: messages.Peers) -> None:
        if not session.is_masked:
            raise RefusedError(f"Site {self._data.name!r} masks nothing in this run.")
        if session.masks:
            request = session.journal.request
            session.masks.meet(peers.offers, request.roster, self._books.pinned, request.terms)

    def _planned(self, journal: Journal) -> SiteSession:
        kind = TrainingSession if isinstance(journal.request, messages.Open) else EvaluationSession
        return kind(journal, self._books, self._engine_for)

    def _session(self, run_id: str) -> SiteSession:
        """An open run. One that is only in its journal reserves what it has left once more."""
        if run_id not in self._sessions:
            if (journal := self._journal(run_id)) is None:
                raise RefusedError(
                    f"Site {self._data.name!r} has no such run open, and no journal of it. A "
                    "run goes on only with the FEDML_OPS_SITE_HOME that it began with."
                )
            session = self._planned(journal)
            self._load(session, self._books.reserve_again(journal, session.booking))
        self._used_at[run_id] = time.monotonic()
        return self._sessions[run_id]

    def _load(self, session: SiteSession, reservation: Reservation) -> None:
        if len(self._used_at) >= _MOST_OPEN_RUNS:
            self._unload(min(self._used_at, key=self._used_at.__getitem__))
        session.begin(reservation)
        self._sessions[session.booking.run_id] = session
        self._used_at[session.booking.run_id] = time.monotonic()

    def _unload(self, run_id: str) -> None:
        del self._used_at[run_id]
        self._sessions.pop(run_id).reservation.close()

    def _path(self, run_id: str) -> Path | None:
        return self._journals and Journal.locate(self._journals, run_id, self._data.name)

    def _journal(self, run_id: str) -> Journal | None:
        if run_id in self._sessions:
            return self._sessions[run_id].journal
        path = self._path(run_id)
        return Journal.read(path) if path and path.exists() else None

    def _close(self, run_id: str) -> SignedReport | None:
        if (journal := self._journal(run_id)) is None:
            return None
        journal.save()  # The report has shares, which must never be made again.
        if run_id in self._sessions:
            self._unload(run_id)
        reservation = self._ledger.reservation(run_id, self._data.name)
        return self._books.sign(journal, reservation) if reservation else None
