"""One run at one site: each release is charged, then computed, then noised, then journalled."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from fedml_ops.common.durable import Arrays
from fedml_ops.common.errors import RefusedError
from fedml_ops.model.engines.base import Engine
from fedml_ops.privacy.noise import Mechanism, Randomness, grid
from fedml_ops.protocol.masking import MaskedShare, Words
from fedml_ops.protocol.messages import Expected, Message, Weights
from fedml_ops.protocol.release import Release, Side, SitePlan
from fedml_ops.protocol.reports import missing_at
from fedml_ops.site.declaring import SiteData
from fedml_ops.site.journal import Journal
from fedml_ops.site.keys import Masks
from fedml_ops.site.ledger.reservation import Booking, Reservation
from fedml_ops.tasks.base import Floats

_KEPT_DIGITS = 16


class SiteSession(ABC):
    """What training and evaluation share. A release that is asked for again is repeated, free.

    One that was charged and then lost in a crash comes back empty. A masked sum needs every site's
    masks and noise, so for a lost share the site sends those with no data. Once the sum's sites
    have changed, it sends nothing, and the coordinator skips that step.
    """

    reservation: Reservation
    masks: Masks | None = None
    """The site replaces them each time that the run is opened."""

    def __init__(self, journal: Journal, data: SiteData, booking: Booking) -> None:
        """Checks the request and plans it. Nothing is reserved until `begin`."""
        self.journal, self.booking, self._data = journal, booking, data
        self._weights: Weights = {}

    def begin(self, reservation: Reservation) -> None:
        self.reservation, self._charged = reservation, set(reservation.charged)

    @abstractmethod
    def answer(self, message: Message) -> Arrays | None:
        """The released arrays; None if it needs the request again with every weight."""

    def notes(self) -> list[str]:
        """What the data's owner should know before paying. They never leave the site."""
        return []

    def expected(self) -> Expected | None:
        return None

    @property
    def is_masked(self) -> bool:
        return any(release.honest_sites > 1 for release in self._plan.releases)

    @property
    def needs_keys(self) -> bool:
        return self.is_masked and not (self.masks and self.masks.has_met)

    @property
    def last_charged(self) -> int | None:
        return max(self._charged, default=None)

    @property
    def _plan(self) -> SitePlan:
        return self.reservation.plan

    @abstractmethod
    def _units(self, side: Side) -> int: ...

    def _once(
        self, kind: str, round: int, release: Callable[[Mechanism], Arrays], step: int = 0
    ) -> Arrays:
        """Charges a release and makes it, or repeats what it gave when it was charged."""
        position, journal = self._position(kind, round, step), self.journal
        source = self._source(kind)[:_KEPT_DIGITS]
        if position not in self._charged or journal.answered.get(position, source) != source:
            self._note_missed(position)
            charged = self._as_made(self.reservation.charge(position))  # It refuses a second time.
            self._charged.update(range(position + 1))
            present = self.reservation.present.get(charged.side)
            arrays = release(Mechanism(charged, self._randomness(position), present))
            journal.put(f"{kind}/{position}", arrays)
            journal.answered[position] = source
        return journal.get(f"{kind}/{position}")

    def _position(self, kind: str, round: int, step: int) -> int:
        if not (positions := self._plan.find(kind, round)[step:]):
            raise RefusedError(
                f"Site {self._plan.site!r} has no budget for a {kind} release in round {round}: "
                "the plan that it reserved does not have one."
            )
        return positions[0]

    def _share(
        self, kind: str, round: int, step: int, noised: Callable[[Mechanism], Floats]
    ) -> Arrays:
        """This site's masked part of a sum over all sites."""
        position, journal = self._position(kind, round, step), self.journal
        source = self._source(kind)
        planned, topic = self._as_made(self._plan.releases[position]), f"{kind}/{position}"
        masks = cast(Masks, self.masks)
        self._note_missed(position)
        if position in journal.missed or (
            position in journal.answered and missing_at(journal.missing, position) != masks.missing
        ):
            # Two sums of the same shares, over different sites, would give the others' away.
            return {"lost": np.ones(1)}
        forgotten = self._unmade(len(self._plan.releases)) & self._charged
        if self._unmade(position) or forgotten - {position}:
            # A crash loses one release, which never left. With an older journal, others have left,
            # and a second answer would show the first one's data behind this site's noise alone.
            raise RefusedError(
                f"Site {self._plan.site!r} has no journal of the sums before this one.",
                resumable=False,
            )
        if missing_at(journal.missing, position) != masks.missing:
            journal.missing[position] = masks.missing
        if position in self._charged and position not in journal.answered:
            journal.put(topic, {"lost": np.ones(1)})
            journal.answered[position] = source[:_KEPT_DIGITS]
        stored = self._once(kind, round, lambda mechanism: {"share": noised(mechanism)}, step)
        if not stored:
            raise RefusedError(f"Site {self._plan.site!r} does not go back to an earlier sum.")
        if "share" not in stored:
            nobody = np.zeros(self._units(planned.side), bool)
            stored |= {"share": noised(Mechanism(planned, Randomness(), nobody))}
            journal.put(topic, stored)
        share = stored.pop("share").astype(np.float64)
        label = f"{kind} {round} {step} {source}"
        return stored | {"masked": masks.hide(share, planned, label)}

    def _as_made(self, release: Release) -> Release:
        return release.without(len(self.masks.missing) if self.masks else 0)

    def _unmade(self, end: int) -> set[int]:
        """The positions before `end` of the sums of which its journal says nothing."""
        shared = {at for at in range(end) if self._plan.releases[at].honest_sites > 1}
        return shared - self.journal.answered.keys() - self.journal.missed

    def _note_missed(self, position: int) -> None:
        """A site that comes back never makes the sums before `position`, but pays for them."""
        missed = self._unmade(position) if self._plan.may_lose else set()
        if missed and len(missed & self._charged) <= 1:
            self.journal.missed |= missed
            self.journal.save()

    def _signed_share(self, share: Arrays, round: int) -> tuple[float, MaskedShare]:
        """The noise and the masked words of a round's share of the scores, for the report."""
        planned = self._plan.releases[self._position("metrics_sum", round, 0)]
        noise = self._as_made(planned).deviation
        return noise, MaskedShare.of(cast(Words, share["masked"]), grid(noise))

    def _source(self, kind: str) -> str:
        """The hash of the weights that a release is made from."""
        if kind == "histogram":
            return ""
        digest = hashlib.sha256()
        for name in sorted(self._weights):
            digest.update(self._weights[name].tobytes())
        return digest.hexdigest()

    def _randomness(self, position: int) -> Randomness:
        seed = self.journal.request.guarantee.repeatable_seed
        if seed is None:
            return Randomness()
        return Randomness.repeatable(seed, self._plan.site, position)


def require_shapes(engine: Engine, arrays: Mapping[str, Any], *, whole: bool = False) -> None:
    expected = {name: tuple(w.shape) for name, w in engine.network.weights.items()}
    is_wrong = any(a.shape != expected.get(k) or a.dtype != np.float32 for k, a in arrays.items())
    if is_wrong or (whole and len(arrays) < len(expected)):
        raise RefusedError("The coordinator's weights do not have the model's shapes.")
