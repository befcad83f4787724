"""The privacy boundary. A site owns its records, its noise and its ledger."""

import time
from collections.abc import Callable
from pathlib import Path

from fedml_ops import process
from fedml_ops.durable import Arrays
from fedml_ops.errors import PrivateRefusalError, RefusedError
from fedml_ops.model.continuation import require_continuation
from fedml_ops.model.engines import Engine
from fedml_ops.privacy.limits import out_of_range
from fedml_ops.privacy.releases import plan_releases
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Message
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Inheritance, SitePlan
from fedml_ops.protocol.reports import SignedReport
from fedml_ops.site import masks
from fedml_ops.site.ancestry import GivenModel, inheritance
from fedml_ops.site.bookkeeper import Bookkeeper
from fedml_ops.site.evaluation import SiteEvaluation
from fedml_ops.site.journal import RunJournal
from fedml_ops.site.ledger import Booking, Ledger, Reservation
from fedml_ops.site.masked_run import MaskedRun
from fedml_ops.site.masks import Masks, PinnedKeys
from fedml_ops.site.run import SiteRun
from fedml_ops.site.signing import SigningKey
from fedml_ops.site.site_data import SiteData
from fedml_ops.tasks import task_named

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
        tell: Callable[[str], None],
        pinned: PinnedKeys,
    ) -> None:
        self._data, self._ledger = data, ledger
        self._books = Bookkeeper(data, ledger, key, allow_non_private, tell, pinned)
        self._engine_for, self._journals = engine_for, journals
        self._runs: dict[str, SiteRun] = {}
        self._evaluations: dict[str, SiteEvaluation] = {}
        self._used_at: dict[str, float] = {}

    def handle(self, request: bytes) -> bytes:
        """The reply to a request. A repeated request for a release gets the same reply, free.

        Raises:
            RefusedError: The ledger or the plan does not pay for it.
        """
        message = Message.decode(request)
        self.confirm(message.header)
        match header := message.header:
            case messages.Open():
                return Message(self._open(header, message.arrays)).encode()
            case messages.OpenEvaluation():
                return Message(self._open_evaluation(header, message.arrays)).encode()
            case messages.Peers():
                self._meet(header)
                return Message(messages.Released()).encode()
            case messages.Predict():
                self._evaluation(header.run_id).predict()
                return Message(messages.Released()).encode()
            case messages.Score():
                signed = self._evaluation(header.run_id).score()
                return Message(messages.Closed(signed=signed)).encode()
            case messages.Reschedule():
                return Message(self._reschedule(self._run(header.run_id), header.rounds)).encode()
            case messages.Close():
                return Message(messages.Closed(signed=self._close(header.run_id))).encode()
            case messages.Histogram() | messages.Centre() | messages.Train() | messages.Evaluate():
                if (run := self._run(header.run_id)).needs_keys:
                    return Message(messages.NeedsKeys()).encode()
                reply = _release(run, message).encode()
                run.journal.traffic += len(request) + len(reply)
                run.journal.save()
                return reply
        raise RefusedError(f"A site does not answer {header.type!r} messages.")

    def confirm(self, header: messages.Header) -> None:
        """Raises `RefusedError` if a request's receipts show that the ledger has lost charges."""
        if isinstance(header, messages.Request) and not self._data.config.is_stand_in:
            self._ledger.confirm([r for r in header.receipts if r.site == self._data.name])

    def set_aside(self, idle_seconds: float = 0) -> None:
        """Frees the budget and memory of runs that have gone quiet. Their journals remain."""
        for run_id, used_at in list(self._used_at.items()):
            if time.monotonic() - used_at >= idle_seconds:
                self._unload(run_id)

    def _open(self, request: messages.Open, arrays: Arrays) -> messages.Opened:
        if request.dry_run or not (request.resume or self._journal(request.run_id)):
            booking, parent = self._booking(request), self._parent(request, arrays)
            if parent:
                inherited = inheritance(self._ledger, booking, parent.lineage, request.roster)
                booking = self._booking(request, inherited)
            engine = self._engine(request, booking)
            if request.dry_run:
                return self._books.quote(booking)
            journal = RunJournal(
                path=self._path(request.run_id),
                request=request.model_copy(update={"lineage": (), "receipts": ()}),
                size=self._data.size,
                inheritance=booking.plan.inheritance,
                parent=parent and parent.spec,
            )
            journal.put("parent", dict(parent.weights) if parent else {})
            with process.uninterrupted():  # Or nothing would free the reservation.
                self._load(journal, engine, self._ledger.reserve(booking))
                journal.save()
        run = self._run(request.run_id)
        if run.journal.request.recipe != request.recipe:
            raise RefusedError(
                f"Site {self._data.name!r} knows this run with other settings.", resumable=False
            )
        plan, offer = run.reservation.plan, None
        if isinstance(run, MaskedRun) and (sharing := request.recipe.sharing):
            run.masks = Masks(request.run_id, plan, sharing, self._books.key)
            offer = run.masks.offer
        return messages.Opened(plan=plan, cost=None, booked=self._books.booked(), offer=offer)

    def _meet(self, peers: messages.Peers) -> None:
        if peers.run_id in self._evaluations:
            self._evaluation(peers.run_id).meet(peers.offers)
        elif not isinstance(run := self._run(peers.run_id), MaskedRun):
            raise RefusedError(f"Site {self._data.name!r} masks nothing in this run.")
        elif run.masks:
            request = run.journal.request
            terms = request.model_dump_json(include={"run_id", "recipe"})
            run.masks.meet(peers.offers, request.roster, self._books.pinned, terms)

    def _parent(self, request: messages.Open, arrays: Arrays) -> GivenModel | None:
        if not request.lineage:
            return None
        adapter = messages.adapter_in(arrays, 0)
        parent = GivenModel.checked(self._data.name, request.lineage, adapter)
        require_continuation(request.recipe.model, parent.spec)
        return parent

    def _open_evaluation(self, request: messages.OpenEvaluation, arrays: Arrays) -> messages.Opened:
        path = self._path(request.run_id)
        path = path and path.with_suffix(".evaluation")
        evaluation = SiteEvaluation(request, arrays, self._books, self._engine_for, path)
        if request.dry_run:
            return evaluation.quote()
        if request.run_id in self._used_at:
            self._unload(request.run_id)
        self._make_room()
        self._evaluations[request.run_id] = evaluation
        self._used_at[request.run_id] = time.monotonic()
        with process.uninterrupted():
            return evaluation.reserve()

    def _evaluation(self, run_id: str) -> SiteEvaluation:
        if run_id not in self._evaluations:
            raise RefusedError(f"Site {self._data.name!r} has restarted. Resume the evaluation.")
        self._used_at[run_id] = time.monotonic()
        return self._evaluations[run_id]

    def _run(self, run_id: str) -> SiteRun:
        """An open run. One that is only in its journal reserves what it has left once more."""
        if run_id not in self._runs:
            if (journal := self._journal(run_id)) is None:
                raise RefusedError(
                    f"Site {self._data.name!r} has no such run open, and no journal of it. A "
                    "run goes on only with the FEDML_OPS_SITE_HOME that it began with."
                )
            booking = self._booking(journal.request, journal.inheritance)
            engine = self._engine(journal.request, booking)
            self._load(journal, engine, self._books.reserve_again(journal, booking))
        self._used_at[run_id] = time.monotonic()
        return self._runs[run_id]

    def _load(self, journal: RunJournal, engine: Engine, reservation: Reservation) -> None:
        self._require_drawable(reservation.plan)
        self._make_room()
        run_id = journal.request.run_id
        kind = MaskedRun if journal.request.recipe.sharing else SiteRun
        self._runs[run_id] = kind(journal, self._data, engine, reservation)
        self._used_at[run_id] = time.monotonic()

    def _make_room(self) -> None:
        if len(self._used_at) >= _MOST_OPEN_RUNS:
            self._unload(min(self._used_at, key=self._used_at.__getitem__))

    def _unload(self, run_id: str) -> None:
        del self._used_at[run_id]
        if run_id in self._runs:
            self._runs.pop(run_id).reservation.close()
        if run_id in self._evaluations:
            self._evaluations.pop(run_id).close()

    def _path(self, run_id: str) -> Path | None:
        return self._journals and RunJournal.locate(self._journals, run_id, self._data.name)

    def _journal(self, run_id: str) -> RunJournal | None:
        if run_id in self._runs:
            return self._runs[run_id].journal
        path = self._path(run_id)
        return RunJournal.read(path) if path and path.exists() else None

    def _engine(self, request: messages.Open, booking: Booking) -> Engine:
        self._books.require_privacy(request.recipe.guarantee, booking)
        self._require_drawable(booking.plan)
        return self._engine_for(request.recipe)

    def _require_drawable(self, plan: SitePlan) -> None:
        units = self._data.split.train.units
        if any(r.sampler == "truncated" and (r.units or 0) < units for r in plan.releases):
            raise PrivateRefusalError(
                f"Site {plan.site!r} has {units:,} training units, more than a truncated batch is "
                "priced for, since many rows have one text. Use the poisson or fixed sampler."
            )

    def _reschedule(self, run: SiteRun, rounds: tuple[int, ...]) -> messages.Opened:
        moved = run.journal.request.model_copy(update={"rounds": rounds})
        run.reservation.reschedule(self._booking(moved).plan)
        run.journal.request = moved
        run.journal.save()
        return messages.Opened(plan=run.reservation.plan, cost=None)

    def _booking(self, request: messages.Open, inherited: Inheritance | None = None) -> Booking:
        data = self._data
        recipe = request.recipe.for_site(data.name)
        guarantee = recipe.guarantee
        task_named(recipe.model.task).check_recipe(recipe)
        if number := out_of_range(recipe, request.reused):
            raise RefusedError(f"Site {data.name!r} refuses {number}.")
        if data.config.round_sizes_to > 1 and any(p.sampler != "poisson" for p in recipe.phases):
            raise RefusedError(
                f"Site {data.name!r} declares a rounded size, so it draws Poisson batches only."
            )
        if recipe.sharing:
            masks.require_roster(data.name, request.roster, recipe.sharing)
            if guarantee.epsilon is None or any(p.sampler != "poisson" for p in recipe.phases):
                raise RefusedError(f"Site {data.name!r} shares noise on Poisson batches only.")
        reused = tuple(r.model_copy(update=guarantee.neighbours) for r in request.reused)
        releases = plan_releases(
            recipe,
            data.size,
            set(request.rounds),
            exact_metrics=data.config.public,
            reused=reused,
        )
        return self._books.booking(
            request.run_id,
            request.run_name,
            guarantee,
            releases,
            scope=request.scope,
            reused=reused,
            inheritance=inherited,
        )

    def _close(self, run_id: str) -> SignedReport | None:
        if run_id in self._evaluations:
            return self._evaluations[run_id].close()
        if (journal := self._journal(run_id)) is None:
            return None
        journal.save()  # The report has shares, which must never be made again.
        if run_id in self._runs:
            reservation: Reservation | None = self._runs[run_id].reservation
            self._unload(run_id)
        else:
            reservation = self._ledger.reservation(run_id, self._data.name)
        if reservation is None:
            return None
        recipe = journal.request.recipe
        return self._books.sign(
            run_id,
            reservation,
            counts=journal.counts,
            summed_counts=journal.summed_counts,
            histogram=journal.histogram,
            adapters=journal.adapters,
            repeatable_noise=recipe.guarantee.repeatable_seed is not None,
            roster=journal.request.roster,
            traffic=journal.traffic,
            logits=journal.logits,
            scope=journal.request.scope,
            threshold_shift=recipe.prior.at_end if recipe.prior else 0,
        )


def _release(run: SiteRun, message: Message) -> Message:
    if not run.receive(message.arrays):
        return Message(messages.SendAll())
    match message.header:
        case messages.Histogram():
            arrays = run.count_labels()
        case messages.Centre(step=step):
            arrays = run.centre(step)
        case messages.Train(round=round, step=step):
            arrays = run.train(round, step)
        case messages.Evaluate(round=round):
            arrays = run.evaluate(round)
    return Message(messages.Released(charged=run.last_charged), arrays)
