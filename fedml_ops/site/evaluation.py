"""One evaluation at one site: models are scored on validation units that none was trained on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedml_ops.durable import Arrays
from fedml_ops.errors import RefusedError
from fedml_ops.model.continuation import label_positions
from fedml_ops.model.engines import Engine
from fedml_ops.privacy.limits import out_of_range
from fedml_ops.privacy.noise import Mechanism, Randomness, grid
from fedml_ops.privacy.releases import evaluation_releases
from fedml_ops.protocol import messages
from fedml_ops.protocol.masking import KeyOffer, MaskedShare
from fedml_ops.protocol.recipe import Compression, Recipe
from fedml_ops.protocol.reports import SignedReport
from fedml_ops.protocol.scores import PairedCounts
from fedml_ops.site import ancestry, masks
from fedml_ops.site.ancestry import GivenModel
from fedml_ops.site.bookkeeper import Bookkeeper
from fedml_ops.site.ledger import Reservation
from fedml_ops.site.masks import Masks
from fedml_ops.site.run import require_shapes
from fedml_ops.tables.records import Records
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.base import Labels
from fedml_ops.tasks.learner import Learner
from fedml_ops.tasks.paired import PairedLayout


class SiteEvaluation:
    """It lasts as long as the process. After a crash, it is asked for and paid for anew."""

    _reservation: Reservation | None = None
    _report: SignedReport | None = None
    _masks: Masks | None = None

    def __init__(
        self,
        request: messages.OpenEvaluation,
        adapters: Arrays,
        books: Bookkeeper,
        engine_for: Callable[[Recipe], Engine],
    ) -> None:
        self._request, self._books, data = request, books, books.data
        self._models = [
            GivenModel.checked(data.name, lineage, messages.adapter_in(adapters, position))
            for position, lineage in enumerate(request.models)
        ]
        recipes = [self._recipe(model) for model in self._models]
        for recipe in recipes:
            if number := out_of_range(recipe, (), trains=False):
                raise RefusedError(f"Site {data.name!r} refuses {number}.")
        self._lineage = list({a.run_id: a for m in self._models for a in m.lineage}.values())
        self._records = self._held_out()
        if request.sharing:
            masks.require_roster(data.name, request.roster, request.sharing)
        sharing = request.sharing if request.guarantee.epsilon else None
        planned = evaluation_releases(request.guarantee, sharing, exact=data.config.public)
        releases = tuple(r for r in planned if self._records.units or r.honest_sites > 1)
        self._secret = masks.new_secret()
        booking = books.booking(request.run_id, request.run_name, request.guarantee, releases)
        books.require_privacy(request.guarantee, booking)
        self._engines = list(map(engine_for, recipes))
        for engine, model in zip(self._engines, self._models, strict=True):
            require_shapes(engine, model.weights, whole=True)
        self._booking = booking
        self._unseen, self._warnings = self._untrained()
        if data.units:
            units = data.units["validation"].select(self._unseen)
            self._booking = replace(booking, units={"validation": units})

    def quote(self) -> messages.Opened:
        if seen := int((~self._unseen).sum()):
            self._books.tell(
                f"Site {self._books.data.name!r} leaves out {seen:,} of {len(self._unseen):,} "
                "validation units, which a model was trained on."
            )
        return self._books.quote(self._booking, self._warnings)

    def reserve(self) -> messages.Opened:
        self._reservation = self._reservation or self._books.ledger.reserve(self._booking)
        plan, books = self._booking.plan, self._books
        offer = masks.offer(self._secret, self._request.run_id, plan.site, books.key)
        offered = offer if plan.honest_sites > 1 else None
        return messages.Opened(plan=plan, cost=None, booked=books.booked(), offer=offered)

    def meet(self, offers: Mapping[str, KeyOffer]) -> None:
        request, plan = self._request, self._booking.plan
        peers = masks.peer_keys(
            plan.site, request.run_id, request.roster, offers, self._books.pinned
        )
        terms = request.model_dump_json(exclude={"receipts"})
        if request.sharing:
            self._masks = Masks(self._secret, peers, plan, request.sharing, terms)

    @cached_property
    def answers(self) -> list[Labels]:
        """Each model's, in the order of the request's labels."""
        if not self._records.units:
            return [np.zeros((0, len(self._request.labels)), bool)] * len(self._models)
        return [
            Learner(engine, self._records).answers(model.weights, self._request.labels)
            for engine, model in zip(self._engines, self._models, strict=True)
        ]

    def predict(self) -> None:
        _ = self.answers

    def score(self) -> SignedReport | None:
        """Charges the release and makes it. Asked again, it gives the same report."""
        if self._report or not (reservation := self._reservation):
            return self._report
        if reservation.plan.honest_sites > 1 and self._masks is None:
            raise RefusedError(
                f"Site {reservation.plan.site!r} has not been given its peers' keys."
            )
        fields = {"metrics": "evaluation", "metrics_sum": "summed_evaluation"}
        released = {
            fields[release.kind]: self._release(reservation, position)
            for position, release in enumerate(reservation.plan.releases)
        }
        return self.close(**released)

    def _release(self, reservation: Reservation, position: int) -> PairedCounts:
        request, records, answers = self._request, self._records, self.answers
        task, classes = TASKS[self._models[0].spec.task], len(request.labels)
        layout = PairedLayout(len(answers), request.metric, classes, task.most_flags(classes))
        present = self._unseen.copy()
        present[present] = reservation.present.get("validation", True)
        seed, site = request.guarantee.repeatable_seed, reservation.plan.site
        randomness = (
            Randomness() if seed is None else Randomness.repeatable(seed, site, "paired", position)
        )
        mechanism = Mechanism(release := reservation.charge(position), randomness, present)
        noise, truth = release.deviation, task.flags(records.labels, classes)
        values = mechanism.step(
            records.units,
            lambda units, clip: layout.count(
                truth, answers, records.shares_of(units), bounded=noise > 0
            ),
        )
        hashes = [model.lineage[-1].adapter_sha256 for model in self._models]
        if release.honest_sites == 1 or self._masks is None:
            return layout.counts(hashes, values, noise)
        masked = MaskedShare.of(self._masks.hide(values, release, "evaluation"), grid(noise))
        return layout.counts(hashes, np.empty(0), noise).model_copy(update={"masked": masked})

    def close(self, **released: object) -> SignedReport | None:
        if self._reservation and not self._report:
            self._reservation.close()
            self._report = self._books.sign(
                self._request.run_id,
                self._reservation,
                counts={},
                adapters={},
                repeatable_noise=self._request.guarantee.repeatable_seed is not None,
                roster=self._request.roster,
                **released,
            )
            self._engines = []
        return self._report

    def _recipe(self, model: GivenModel) -> Recipe:
        """One that trains nothing."""
        first, labels = self._models[0].spec, self._request.labels
        label_positions(model.spec, labels, first.task, pairs=first.pairs, who="A model")
        return Recipe(
            model=model.spec,
            compute=self._request.compute,
            guarantee=self._request.guarantee,
            centre_radii=(),
            centre_share=0,
            phases=(),
            compression=Compression(),
        )

    def _held_out(self) -> Records:
        """Public records cost nothing, so all of them count, unless a model may have met them."""
        split = self._books.data.split
        is_new = not any(r.public_data for a in self._lineage for r in a.reports.values())
        if self._books.data.config.public and is_new:
            return Records.together([split.train, split.validation])
        return split.validation

    def _untrained(self) -> tuple[NDArray[np.bool_], tuple[str, ...]]:
        """The units that no model was trained on, and the runs of which that is not sure."""
        books, plan, unsure = self._books, self._booking.plan, []
        ledger, unseen = books.ledger, np.ones(self._records.units, bool)
        unit = ledger.unit_of(books.data.identity, plan.unit)
        parts = ancestry.overlaps(ledger, self._booking, self._lineage, self._request.roster)
        for line, is_here in parts:
            if line.unit_set and line.planned.unit in (unit, "record"):
                unseen &= ~ledger.register.trained_on(line.unit_set, books.data.units["validation"])
            elif not (
                (is_here or books.data.identity.is_cohort)  # So the same key split the units.
                and line.planned.unit == unit
                and line.plan.validation_share >= plan.validation_share
            ):
                unsure.append(line.run_id)
        warnings = (
            f"Site {plan.site!r} cannot tell which of its units run {run_id} was trained on, so "
            "that model's score may be too high."
            for run_id in dict.fromkeys(unsure)
        )
        return unseen, tuple(warnings)
