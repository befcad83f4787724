"""The privacy boundary. A site owns its records, its noise and its ledger."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from fedml_ops.errors import START_ANEW, RefusedError
from fedml_ops.model.engines import Engine
from fedml_ops.privacy.limits import out_of_range
from fedml_ops.privacy.releases import plan_releases
from fedml_ops.privacy.totals import overall
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Message
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import SitePlan, Spending
from fedml_ops.protocol.reports import SignedReport, SiteReport
from fedml_ops.site.journal import RunJournal
from fedml_ops.site.ledger import Booking, Ledger, Reservation
from fedml_ops.site.run import SiteRun
from fedml_ops.site.signing import SigningKey
from fedml_ops.site.site_data import SiteData

_MOST_OPEN_RUNS = 8


class Site:
    """Answers a coordinator's messages.

    It works out σ itself, and every number in a reply that depends on its records comes from a
    release that its ledger charged first. `engine_for` may refuse a recipe. With a folder for
    `journals`, a run outlives this object and its process.
    """

    def __init__(
        self,
        data: SiteData,
        ledger: Ledger,
        key: SigningKey,
        engine_for: Callable[[Recipe], Engine],
        allow_non_private: bool,
        journals: Path | None,
    ) -> None:
        self._data, self._ledger, self._key = data, ledger, key
        self._engine_for, self._journals = engine_for, journals
        self._allow_non_private = allow_non_private
        self._runs: dict[str, SiteRun] = {}
        self._used_at: dict[str, float] = {}

    def handle(self, request: bytes) -> bytes:
        """The reply to a request. A repeated request for a release gets the same reply, free.

        Raises:
            RefusedError: The ledger or the plan does not pay for it.
        """
        message = Message.decode(request)
        match header := message.header:
            case messages.Open():
                return Message(self._open(header)).encode()
            case messages.Reschedule():
                return Message(self._reschedule(self._run(header.run_id), header.rounds)).encode()
            case messages.Close():
                return Message(messages.Closed(signed=self._close(header.run_id))).encode()
            case messages.Histogram() | messages.Centre() | messages.Train() | messages.Evaluate():
                run = self._run(header.run_id)
                reply = _release(run, message).encode()
                run.journal.traffic += len(request) + len(reply)
                run.journal.save()
                return reply
        raise RefusedError(f"A site does not answer {header.type!r} messages.")

    def set_aside(self, idle_seconds: float = 0) -> None:
        """Frees the budget and memory of runs that have gone quiet. Their journals remain."""
        for run_id, used_at in list(self._used_at.items()):
            if time.monotonic() - used_at >= idle_seconds:
                self._unload(run_id)

    def _open(self, request: messages.Open) -> messages.Opened:
        self._ledger.confirm(request.receipts)
        booking = self._booking(request)
        if request.dry_run:
            self._engine(request, booking)
            return self._quote(booking)
        if not (request.resume or self._journal(request.run_id)):
            engine = self._engine(request, booking)
            journal = RunJournal(path=self._path(request.run_id), request=request)
            self._load(journal, engine, self._ledger.reserve(booking))
            journal.save()
        run = self._run(request.run_id)
        if run.journal.request.recipe != request.recipe:
            raise RefusedError(
                f"Site {self._data.name!r} knows this run with other settings. {START_ANEW}"
            )
        return messages.Opened(plan=run.reservation.plan, cost=None, booked=self._booked())

    def _quote(self, booking: Booking) -> messages.Opened:
        if self._data.config.public:
            free = Spending(epsilon=0, delta=booking.plan.delta)
            return messages.Opened(plan=booking.plan, cost=(free, free))
        preview = self._ledger.preview(booking)
        cost, booked = (preview.before, preview.after), self._booked()
        return messages.Opened(
            plan=booking.plan, cost=cost, booked=booked, warnings=preview.warnings
        )

    def _booked(self) -> messages.Booked | None:
        data = self._data
        if data.identity.is_cohort:
            return None
        accounts = tuple(self._ledger.account_names(data.identity))
        return messages.Booked(ledger=self._ledger.id, accounts=accounts, part=data.part)

    def _run(self, run_id: str) -> SiteRun:
        """An open run. One that is only in its journal reserves what it has left once more."""
        if run_id not in self._runs:
            if (journal := self._journal(run_id)) is None:
                raise RefusedError(
                    f"Site {self._data.name!r} has no such run open, and no journal of it. A "
                    "run goes on only with the FEDML_OPS_SITE_HOME that it began with."
                )
            booking = self._booking(journal.request)
            engine = self._engine(journal.request, booking)
            self._load(journal, engine, self._reserve_again(journal, booking))
        self._used_at[run_id] = time.monotonic()
        return self._runs[run_id]

    def _reserve_again(self, journal: RunJournal, booking: Booking) -> Reservation:
        if not self._data.config.public or self._ledger.reservation(booking):
            return self._ledger.reopen(booking, list(journal.answered))
        # Public data's ledger lives in memory, so its journal is all that is left of the charges.
        reservation = self._ledger.reserve(booking)
        for position in journal.answered:
            reservation.charge(position)
        return reservation

    def _load(self, journal: RunJournal, engine: Engine, reservation: Reservation) -> None:
        if len(self._runs) >= _MOST_OPEN_RUNS:
            self._unload(min(self._used_at, key=self._used_at.__getitem__))
        run_id = journal.request.run_id
        self._runs[run_id] = SiteRun(journal, self._data.split, engine, reservation)
        self._used_at[run_id] = time.monotonic()

    def _unload(self, run_id: str) -> None:
        del self._used_at[run_id]
        self._runs.pop(run_id).reservation.close()

    def _path(self, run_id: str) -> Path | None:
        return self._journals and RunJournal.locate(self._journals, run_id, self._data.name)

    def _journal(self, run_id: str) -> RunJournal | None:
        if run_id in self._runs:
            return self._runs[run_id].journal
        path = self._path(run_id)
        return RunJournal.read(path) if path and path.exists() else None

    def _engine(self, request: messages.Open, booking: Booking) -> Engine:
        if request.recipe.guarantee.epsilon is None and not self._allow_non_private:
            self._ledger.preview(booking)  # A budget's refusal comes first: no flag lifts it.
            raise RefusedError(
                "privacy is off, so this run would charge the data ε = ∞ for good. Pass "
                "--allow-non-private to accept that, or set data.public: true for stand-in data."
            )
        return self._engine_for(request.recipe)

    def _reschedule(self, run: SiteRun, rounds: tuple[int, ...]) -> messages.Opened:
        moved = run.journal.request.model_copy(update={"rounds": rounds})
        run.reservation.reschedule(self._plan(moved))
        run.journal.request = moved
        run.journal.save()
        return messages.Opened(plan=run.reservation.plan, cost=None)

    def _booking(self, request: messages.Open) -> Booking:
        data, plan = self._data, self._plan(request)
        return Booking(
            data.identity,
            plan,
            request.run_id,
            request.run_name,
            data.part,
            request.scope,
            data.units,
            data.sites_in_part,
        )

    def _plan(self, request: messages.Open) -> SitePlan:
        data = self._data
        recipe = request.recipe.for_site(data.name)
        guarantee = recipe.guarantee
        if number := out_of_range(recipe, request.reused):
            raise RefusedError(f"Site {data.name!r} refuses {number}.")
        if data.config.round_sizes_to > 1 and any(p.sampler != "poisson" for p in recipe.phases):
            raise RefusedError(
                f"Site {data.name!r} declares a rounded size, so it draws Poisson batches only."
            )
        adjacency = {"adjacency": guarantee.adjacency}
        reused = tuple(release.model_copy(update=adjacency) for release in request.reused)
        releases = plan_releases(
            recipe,
            data.size,
            set(request.rounds),
            exact_metrics=data.config.public,
            reused=reused,
        )
        breaches = data.breaches
        if guarantee.repeatable_seed is not None:
            breaches += ("repeatable_noise",)
        return SitePlan(
            site=data.name,
            size=data.size,
            unit=data.config.unit,
            validation_share=data.config.validation_share,
            delta=guarantee.delta,
            accountant=guarantee.accountant,
            releases=releases,
            public=data.config.public,
            reused=reused,
            breaches=breaches,
        )

    def _close(self, run_id: str) -> SignedReport | None:
        if (journal := self._journal(run_id)) is None:
            return None
        if run_id in self._runs:
            reservation: Reservation | None = self._runs[run_id].reservation
            self._unload(run_id)
        else:
            reservation = self._ledger.reservation(self._booking(journal.request))
        if reservation is None:
            return None
        is_public = self._data.config.public
        paying = () if is_public else self._ledger.paying(run_id, self._data.name)
        costs = {history.account: history.spent for history in paying}
        free = Spending(epsilon=0, delta=reservation.plan.delta)
        report = SiteReport(
            run_id=run_id,
            plan=reservation.plan,
            charged=reservation.charged,
            counts=journal.counts,
            histogram=journal.histogram,
            adapters=journal.adapters,
            public_data=is_public,
            repeatable_noise=journal.request.recipe.guarantee.repeatable_seed is not None,
            accounts=tuple(costs),
            spent=overall(costs, "account") if costs else free,
            room=min((h.room for h in paying if h.room is not None), default=None),
            roster=journal.request.roster,
            traffic=journal.traffic,
            logits=journal.logits,
            synthetic=self._data.config.synthetic is not None,
            ledger=None if is_public else self._ledger.id,
            part=self._data.part,
            scope=journal.request.scope,
        )
        document = json.loads(report.model_dump_json())
        signature = self._key.sign(document)
        return SignedReport(report=document, public_key=self._key.public_key, signature=signature)


def _release(run: SiteRun, message: Message) -> Message:
    match message.header:
        case messages.Histogram():
            arrays = run.count_labels()
        case _ if not run.receive(message.arrays):
            return Message(messages.SendAll())
        case messages.Centre(step=step):
            arrays = run.centre(step)
        case messages.Train(round=round):
            arrays = run.train(round)
        case messages.Evaluate(round=round):
            arrays = run.evaluate(round)
    return Message(messages.Released(), arrays)
