"""One evaluation at one site: models are scored on validation units that none was trained on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fedml_ops import process
from fedml_ops.durable import Arrays
from fedml_ops.errors import PrivateRefusalError, RefusedError
from fedml_ops.model.continuation import label_positions
from fedml_ops.model.engines import Engine
from fedml_ops.privacy.history import unit_of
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
from fedml_ops.site.data.identity import Mask
from fedml_ops.site.journal import EvaluationJournal
from fedml_ops.site.ledger import Booking, Reservation
from fedml_ops.site.masks import Masks
from fedml_ops.site.run import require_shapes
from fedml_ops.tables.records import Records
from fedml_ops.tasks import task_named
from fedml_ops.tasks.base import Floats, Labels
from fedml_ops.tasks.learner import Learner
from fedml_ops.tasks.paired import PairedLayout


class SiteEvaluation:
    """With a `path` for its journal, one that is opened again repeats what it has released."""

    _reservation: Reservation | None = None
    _report: SignedReport | None = None
    _masks: Masks | None = None

    def __init__(
        self,
        request: messages.OpenEvaluation,
        adapters: Arrays,
        books: Bookkeeper,
        engine_for: Callable[[Recipe], Engine],
        path: Path | None = None,
    ) -> None:
        terms = request.model_copy(update={"receipts": ()})
        self._journal = EvaluationJournal(path=path, request=terms, size=books.data.size)
        self._request, self._books, data = request, books, books.data
        self._models = [
            GivenModel.checked(data.name, lineage, messages.adapter_in(adapters, position))
            for position, lineage in enumerate(request.models)
        ]
        recipes = [self._recipe(model) for model in self._models]
        for recipe in recipes:
            task_named(recipe.model.task).check_recipe(recipe)
            if number := out_of_range(recipe, (), trains=False):
                raise RefusedError(f"Site {data.name!r} refuses {number}.")
        self._lineage = list({a.run_id: a for m in self._models for a in m.lineage}.values())
        self._records = self._held_out()
        if request.sharing:
            masks.require_roster(data.name, request.roster, request.sharing)
        sharing = request.sharing if request.guarantee.epsilon else None
        planned = evaluation_releases(request.guarantee, sharing, exact=data.config.public)
        has_units = self._records.units if data.config.public else data.size.validation
        releases = tuple(r for r in planned if has_units or r.honest_sites > 1)
        booking = books.booking(request.run_id, request.run_name, request.guarantee, releases)
        books.require_privacy(request.guarantee, booking)
        self._engines = list(map(engine_for, recipes))
        for engine, model in zip(self._engines, self._models, strict=True):
            require_shapes(engine, model.weights, whole=True)
        self._unseen, unsure = self._untrained(booking)
        plan = booking.plan.model_copy(update={"unsure_of": unsure})
        self._booking = replace(booking, plan=plan, units={}, skipped=~self._unseen)
        if data.units:
            self._booking = replace(self._booking, units={"validation": data.units["validation"]})

    def quote(self) -> messages.Opened:
        site, seen = self._books.data.name, int((~self._unseen).sum())
        if seen and not self._unseen.any():
            raise PrivateRefusalError(
                f"Site {site!r} has nothing to score: a model was trained on all of its "
                f"{seen:,} validation units. Raise data.validation, or give it new records."
            )
        if seen:
            self._books.tell(
                f"Site {site!r} leaves out {seen:,} of {len(self._unseen):,} validation units, "
                "which a model was trained on."
            )
        return self._books.quote(self._booking)

    def reserve(self) -> messages.Opened:
        request, books, path = self._request, self._books, self._journal.path
        if path and path.exists():
            if (earlier := EvaluationJournal.read(path)).request != self._journal.request:
                raise RefusedError(
                    f"Site {books.data.name!r} knows this run with other settings.", resumable=False
                )
            self._journal, self._reservation = earlier, books.reserve_again(earlier, self._booking)
        else:
            self._reservation = books.ledger.reserve(self._booking)
            self._journal.save()
        plan = self._reservation.plan
        if request.sharing and plan.honest_sites > 1:
            self._masks = Masks(request.run_id, plan, request.sharing, books.key)
        offer = self._masks and self._masks.offer
        return messages.Opened(plan=plan, cost=None, booked=books.booked(), offer=offer)

    def meet(self, offers: Mapping[str, KeyOffer]) -> None:
        if self._masks:
            terms = self._journal.request.model_dump_json()
            self._masks.meet(offers, self._request.roster, self._books.pinned, terms)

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
        if reservation.plan.honest_sites > 1 and not (self._masks and self._masks.has_met):
            raise RefusedError(
                f"Site {reservation.plan.site!r} has not been given its peers' keys."
            )
        fields = {"metrics": "evaluation", "metrics_sum": "summed_evaluation"}
        with process.uninterrupted():  # A score that is charged and then lost cannot be made again.
            released = {
                fields[release.kind]: self._counts(reservation, position)
                for position, release in enumerate(reservation.plan.releases)
            }
        return self.close(**released)

    def _counts(self, reservation: Reservation, position: int) -> PairedCounts:
        request, release, journal = (
            self._request,
            reservation.plan.releases[position],
            self._journal,
        )
        task, classes = task_named(self._models[0].spec.task), len(request.labels)
        layout = PairedLayout(len(self._models), request.metric, classes, task.most_flags(classes))
        if position not in journal.answered:
            journal.put(str(position), {"counts": self._release(reservation, position, layout)})
            journal.answered[position] = ""
            journal.save()
        values, noise = journal.get(str(position))["counts"].astype(np.float64), release.deviation
        hashes = [model.lineage[-1].adapter_sha256 for model in self._models]
        if release.honest_sites == 1 or self._masks is None:
            return layout.counts(hashes, values, noise)
        masked = MaskedShare.of(self._masks.hide(values, release, "evaluation"), grid(noise))
        return layout.counts(hashes, np.empty(0), noise).model_copy(update={"masked": masked})

    def _release(self, reservation: Reservation, position: int, layout: PairedLayout) -> Floats:
        records, answers, site = self._records, self.answers, reservation.plan.site
        if position in reservation.charged:
            raise RefusedError(f"Site {site!r} paid for its scores and lost them.", resumable=False)
        truth = task_named(self._models[0].spec.task).comparable(
            records.labels, range(layout.classes), layout.classes
        )
        seed = self._request.guarantee.repeatable_seed
        randomness = (
            Randomness() if seed is None else Randomness.repeatable(seed, site, "paired", position)
        )
        present = reservation.present.get("validation")
        mechanism = Mechanism(release := reservation.charge(position), randomness, present)
        return mechanism.step(
            records.units,
            lambda units, clip: layout.count(
                truth, answers, records.shares_of(units), bounded=release.deviation > 0
            ),
        )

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

    def _untrained(self, booking: Booking) -> tuple[Mask, tuple[str, ...]]:
        """The units that no model was trained on, and the runs of which that is not sure."""
        data, ledger, plan = self._books.data, self._books.ledger, booking.plan
        unseen, unsure = np.ones(self._records.units, bool), []
        lines = [line for history in ledger.histories(data.identity) for line in history.lines]
        unit = unit_of(ledger.histories(data.identity), plan.unit, new_ids=plan.new_ids)
        renamed_at = max((line.created_at for line in lines if line.plan.new_ids), default=0)
        for line, is_here in ancestry.overlaps(
            ledger, booking, self._lineage, self._request.roster
        ):
            if plan.new_ids or line.created_at < renamed_at:
                unsure.append(line.run_id)
            elif data.units and line.unit_set and line.planned.ledger_unit in (unit, "record"):
                unseen &= ~ledger.register.trained_on(
                    line.unit_set, data.fingerprints("validation")
                )
            elif not (
                (is_here or data.identity.is_cohort)  # So the same key split the units.
                and line.planned.ledger_unit == unit
                and line.plan.validation_share >= plan.validation_share
            ):
                unsure.append(line.run_id)
        return unseen, tuple(dict.fromkeys(unsure))
