"""A run with shared noise at one site: it adds its share to each sum, and masks it."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from fedml_ops.durable import Arrays
from fedml_ops.errors import START_ANEW, RefusedError
from fedml_ops.privacy.noise import Mechanism, Randomness, grid
from fedml_ops.protocol.masking import KeyOffer, MaskedShare, Words
from fedml_ops.site import masks
from fedml_ops.site.masks import Masks, PinnedKeys
from fedml_ops.site.run import KEPT_DIGITS, SiteRun
from fedml_ops.tasks.base import Floats, Labels
from fedml_ops.tasks.layout import CountLayout


class MaskedRun(SiteRun):
    """A sum needs every site's masks, and the others' ε needs its noise.

    So for a release that was charged and then lost in a crash, it sends those with no data.
    """

    def meet(self, offers: Mapping[str, KeyOffer], pinned: PinnedKeys) -> None:
        request, site = self.journal.request, self._plan.site
        peers = masks.peer_keys(site, request.run_id, request.roster, offers, pinned)
        if self.journal.peers not in (None, peers):
            raise RefusedError(f"Site {site!r} has other keys of its peers. {START_ANEW}")
        self.journal.peers = peers

    def count_labels(self) -> Arrays:
        return self._share("histogram", 0, 0, self._label_sum)

    def centre(self, step: int) -> Arrays:
        return self._share("centre", 0, step, self._centre_sum)

    def train(self, round: int, step: int) -> Arrays:
        """One gradient. The coordinator takes the step, since only the sum is protected."""

        def gradient(mechanism: Mechanism) -> Floats:
            self.journal.drop("gradient")  # Only the last is ever asked for again.
            weights, lora = self._engine.tensors(self._weights), self._recipe.phase(round).lora
            trained, learner = self._engine.network.trained_names(lora=lora), self._training
            return mechanism.step(
                self._split.train.units,
                lambda at, clip: learner.gradient_sum(at, weights, trained, clip).cpu().numpy(),
            )

        if (round, step) == (1, 0):
            self._require_parent()
        start, share = time.perf_counter(), self._share("gradient", round, step, gradient)
        self._seconds[round] += time.perf_counter() - start
        is_last = step + 1 == len(self._plan.find("gradient", round))
        return share | ({"seconds": np.ceil([10 * self._seconds[round]]) / 10} if is_last else {})

    def _scores(self, round: int, predicted: Labels) -> Arrays:
        if not self._recipe.sums_scores:
            return super()._scores(round, predicted)
        layout = CountLayout.of(self._recipe, round)

        def sign(mechanism: Mechanism, words: Words) -> None:
            masked = MaskedShare.of(words, grid(mechanism.release.deviation))
            counts = self._counts(mechanism, layout, np.empty(0))
            self.journal.summed_counts[round] = counts.model_copy(update={"masked": masked})

        share = self._share(
            "metrics_sum", round, 0, lambda m: self._count_sum(m, layout, predicted), sign
        )
        return share | super()._scores(round, predicted)

    def _is_due(self, position: int) -> bool:
        return position not in self.journal.answered

    @cached_property
    def _seconds(self) -> dict[int, float]:
        return defaultdict(float)

    @cached_property
    def _masks(self) -> Masks:
        journal, sharing = self.journal, self._recipe.sharing
        if not (journal.secret and journal.peers and sharing):
            raise RefusedError(f"Site {self._plan.site!r} has not been given its peers' keys.")
        terms = journal.request.model_dump_json(include={"run_id", "recipe"})
        return Masks(journal.secret, journal.peers, self._plan, sharing, terms)

    def _share(
        self,
        kind: str,
        round: int,
        step: int,
        noised: Callable[[Mechanism], Floats],
        keep: Callable[[Mechanism, Words], None] = lambda mechanism, words: None,
    ) -> Arrays:
        position, journal, hiding = self._position(kind, round, step), self.journal, self._masks
        label = f"{kind} {round} {step} {self._source(kind)}"

        def release(mechanism: Mechanism) -> Arrays:
            keep(mechanism, words := hiding.hide(noised(mechanism), mechanism.release, label))
            return {"masked": words}

        lost = {
            p
            for p in self._charged - journal.answered.keys()
            if self._plan.releases[p].honest_sites > 1
        }
        if lost - {position}:
            # A crash loses one release, which never left. With an older journal, others have left,
            # and a second message under the same masks would uncover the first.
            raise RefusedError(
                f"Site {self._plan.site!r} paid for sums that its journal lacks. {START_ANEW}"
            )
        if lost:
            planned = self._plan.releases[position]
            nobody = np.zeros(getattr(self._split, planned.side).units, bool)
            words = hiding.hide(noised(Mechanism(planned, Randomness(), nobody)), planned, label)
            journal.put(f"{kind}/{position}", {"masked": words, "lost": np.ones(1)})
            journal.answered[position] = self._source(kind)[:KEPT_DIGITS]
        return self._once(kind, round, release, step)
