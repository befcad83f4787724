"""One evaluation at one site: models are scored on validation units that none was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from fedml_ops.common import process
from fedml_ops.common.durable import Arrays
from fedml_ops.common.errors import PrivateRefusalError, RefusedError
from fedml_ops.model.continuation import label_positions
from fedml_ops.privacy.noise import Mechanism
from fedml_ops.privacy.releases import evaluation_releases, out_of_range
from fedml_ops.privacy.totals import unit_of
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Message
from fedml_ops.protocol.recipe import Compression, Recipe
from fedml_ops.protocol.release import Side
from fedml_ops.protocol.reports import Ancestor
from fedml_ops.site import bookkeeper, keys
from fedml_ops.site.bookkeeper import Bookkeeper, EngineFactory, GivenModel
from fedml_ops.site.data.identity import Mask
from fedml_ops.site.declaring import SiteData
from fedml_ops.site.journal import Journal
from fedml_ops.site.ledger import Ledger
from fedml_ops.site.session import SiteSession, require_shapes
from fedml_ops.tables.records import Records
from fedml_ops.tasks import task_named
from fedml_ops.tasks.base import Floats, Labels
from fedml_ops.tasks.learner import Learner
from fedml_ops.tasks.paired import PairedLayout


class EvaluationSession(SiteSession):
    def __init__(self, journal: Journal, books: Bookkeeper, engine_for: EngineFactory) -> None:
        request, data = cast(messages.OpenEvaluation, journal.request), books.data
        self._request, self._books, adapters = request, books, journal.get("models")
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
            keys.require_roster(data.name, request.roster, request.sharing)
        sharing = request.sharing if request.guarantee.epsilon else None
        planned = evaluation_releases(request.guarantee, sharing, exact=data.config.public)
        has_units = self._records.units if data.config.public else data.size.validation
        releases = tuple(r for r in planned if has_units or r.honest_sites > 1)
        booking = books.booking(request, request.guarantee, releases)
        books.require_privacy(request.guarantee, booking)
        self._engines = list(map(engine_for, recipes))
        for engine, model in zip(self._engines, self._models, strict=True):
            require_shapes(engine, model.weights, whole=True)
        self._unseen, unsure = untrained_units(
            data, books.ledger, self._records.units, self._lineage, request.roster
        )
        plan = booking.plan.model_copy(update={"unsure_of": unsure})
        units: dict[Side, slice] = {"validation": data.units["validation"]} if data.units else {}
        booking = replace(booking, plan=plan, units=units, skipped=~self._unseen)
        super().__init__(journal, data, booking)

    @staticmethod
    def new_journal(request: messages.OpenEvaluation, arrays: Arrays) -> Journal:
        journal = Journal(request=request)
        journal.put("models", arrays)
        return journal

    def answer(self, message: Message) -> Arrays:
        """All that takes time is done on `Predict`, before any site pays."""
        if not isinstance(message.header, messages.Predict | messages.Score):
            raise RefusedError(f"An evaluation has no {message.header.type!r} messages.")
        _ = self._answers
        if isinstance(message.header, messages.Score):
            with process.uninterrupted():  # A score that is charged and lost cannot be made again.
                self._score()
                self.journal.save()
        return {}

    def notes(self) -> list[str]:
        site, seen = self._books.data.name, int((~self._unseen).sum())
        if seen and not self._unseen.any():
            raise PrivateRefusalError(
                f"Site {site!r} has nothing to score: a model was trained on all of its "
                f"{seen:,} validation units. Raise data.validation, or give it new records."
            )
        share = f"{seen:,} of {len(self._unseen):,} validation units"
        return [f"Site {site!r} leaves out {share}, which a model was trained on."] if seen else []

    def _units(self, side: Side) -> int:
        return self._records.units

    def _score(self) -> None:
        request, records, journal = self._request, self._records, self.journal
        task, classes = task_named(self._models[0].spec.task), len(request.labels)
        layout = PairedLayout.for_task(task, len(self._models), request.metric, classes)
        truth = task.comparable(records.labels, range(classes), classes)
        hashes = [model.digest for model in self._models]
        lost = RefusedError(
            f"Site {self._plan.site!r} paid for its scores and lost them.", resumable=False
        )

        def counts(mechanism: Mechanism) -> Floats:
            count = partial(
                layout.count, truth, self._answers, bounded=mechanism.release.deviation > 0
            )
            return mechanism.step(records.units, lambda units, _: count(records.shares_of(units)))

        for release in self._plan.of_kind("metrics"):
            if not (
                own := self._once("metrics", 1, lambda mechanism: {"counts": counts(mechanism)})
            ):
                raise lost
            journal.evaluation = layout.counts(
                hashes, own["counts"].astype(float), release.deviation
            )
        if self.is_masked:
            if "lost" in (share := self._share("metrics_sum", 1, 0, counts)):
                raise lost
            noise, masked = self._signed_share(share, 1)
            empty = layout.counts(hashes, np.empty(0), noise)
            journal.summed_evaluation = empty.model_copy(update={"masked": masked})

    @cached_property
    def _answers(self) -> list[Labels]:
        """Each model's, in the order of the request's labels."""
        if not self._records.units:
            return [np.zeros((0, len(self._request.labels)), bool)] * len(self._models)
        return [
            Learner(engine, self._records).answers(model.weights, self._request.labels)
            for engine, model in zip(self._engines, self._models, strict=True)
        ]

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


def untrained_units(
    data: SiteData, ledger: Ledger, units: int, lineage: Sequence[Ancestor], roster: Sequence[str]
) -> tuple[Mask, tuple[str, ...]]:
    """The validation units that no model was trained on, and the runs of which that is not sure."""
    unseen, unsure, config = np.ones(units, bool), [], data.config
    histories = ledger.histories(data.identity)
    unit = unit_of(histories, config.unit, new_ids=config.new_ids)
    entries = [entry for history in histories for entry in history.entries]
    renamed_at = max((entry.created_at for entry in entries if entry.plan.new_ids), default=0)
    for entry, is_here in bookkeeper.overlaps(ledger, data.identity, data.name, lineage, roster):
        if config.new_ids or entry.created_at < renamed_at:
            unsure.append(entry.run_id)
        elif data.units and entry.unit_set and entry.planned.ledger_unit in (unit, "record"):
            unseen &= ~ledger.register.trained_on(entry.unit_set, data.fingerprints("validation"))
        elif not (
            (is_here or data.identity.is_cohort)  # So the same key split the units.
            and entry.planned.ledger_unit == unit
            and entry.plan.validation_share >= config.validation_share
        ):
            unsure.append(entry.run_id)
    return unseen, tuple(dict.fromkeys(unsure))
