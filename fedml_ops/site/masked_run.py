"""A run with shared noise at one site: it adds its share to each sum, and masks it."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import cast

import numpy as np

from fedml_ops.durable import Arrays
from fedml_ops.errors import RefusedError
from fedml_ops.privacy.noise import Mechanism, Randomness, grid
from fedml_ops.protocol.masking import MaskedShare, Words
from fedml_ops.site.masks import Masks
from fedml_ops.site.run import KEPT_DIGITS, SiteRun
from fedml_ops.tasks import count_layout
from fedml_ops.tasks.base import Floats, Labels


class MaskedRun(SiteRun):
    """A sum needs every site's masks, and the others' ε needs its noise.

    So for a release that was charged and then lost in a crash, it sends those with no data.
    """

    masks: Masks | None = None
    """The site replaces them each time that the run is opened."""

    @property
    def needs_keys(self) -> bool:
        return not (self.masks and self.masks.has_met)

    def count_labels(self) -> Arrays:
        return self._share("histogram", 0, 0, self._label_sum)

    def centre(self, step: int) -> Arrays:
        return self._share("centre", 0, step, self._centre_sum)

    def train(self, round: int, step: int) -> Arrays:
        """One gradient. The coordinator takes the step, since only the sum is protected."""
        positions = self._plan.find("gradient", round)

        def gradient(mechanism: Mechanism) -> Floats:
            self.journal.drop("gradient")  # Only the last is ever asked for again.
            weights, lora = self._engine.tensors(self._weights), self._recipe.phase(round).lora
            trained, learner = self._engine.network.trained_names(lora=lora), self._training
            turn = round * len(positions) + step
            return mechanism.step(
                self._split.train.units,
                lambda at, clip: (
                    learner.gradient_sum(at, weights, trained, clip, turn).cpu().numpy()
                ),
            )

        if (round, step) == (1, 0):
            self._require_parent()
        start, share = time.perf_counter(), self._share("gradient", round, step, gradient)
        self._elapsed[round] += time.perf_counter() - start
        is_last = step + 1 == len(positions)
        return share | (self._seconds(round, self._elapsed[round]) if is_last else {})

    def _scores(self, round: int, predicted: Labels) -> Arrays:
        own = super()._scores(round, predicted)
        if not self._recipe.sums_scores:
            return own
        layout = count_layout(self._recipe, round)
        share = self._share(
            "metrics_sum", round, 0, lambda m: self._count_sum(m, layout, predicted)
        )
        self.journal.summed_counts.pop(round, None)
        if "lost" not in share:
            noise = self._plan.releases[self._position("metrics_sum", round, 0)].deviation
            masked = MaskedShare.of(cast(Words, share["masked"]), grid(noise))
            counts = layout.counts(self._plan.size.validation, (), noise)
            self.journal.summed_counts[round] = counts.model_copy(update={"masked": masked})
        return own | share

    def _is_due(self, position: int) -> bool:
        return position not in self.journal.answered or position == max(self._charged)

    @cached_property
    def _elapsed(self) -> dict[int, float]:
        return defaultdict(float)

    def _share(
        self, kind: str, round: int, step: int, noised: Callable[[Mechanism], Floats]
    ) -> Arrays:
        position, journal, source = (
            self._position(kind, round, step),
            self.journal,
            self._source(kind),
        )
        planned, topic = self._plan.releases[position], f"{kind}/{position}"
        unanswered = self._charged - journal.answered.keys()
        lost = {at for at in unanswered if self._plan.releases[at].honest_sites > 1}
        is_next = all(
            at in self._charged
            for at in range(position)
            if self._plan.releases[at].honest_sites > 1
        )
        if lost - {position} or not is_next:
            # A crash loses one release, which never left. With an older journal, others have left,
            # and a second answer would show the first one's data behind this site's noise alone.
            raise RefusedError(
                f"Site {self._plan.site!r} has no journal of the sums before this one.",
                resumable=False,
            )
        if lost:
            journal.put(topic, {"lost": np.ones(1)})
            journal.answered[position] = source[:KEPT_DIGITS]
        stored = self._once(kind, round, lambda mechanism: {"share": noised(mechanism)}, step)
        if not stored:
            raise RefusedError(f"Site {self._plan.site!r} does not go back to an earlier sum.")
        if "share" not in stored:
            nobody = np.zeros(getattr(self._split, planned.side).units, bool)
            stored |= {"share": noised(Mechanism(planned, Randomness(), nobody))}
            journal.put(topic, stored)
        share = stored.pop("share").astype(np.float64)
        label = f"{kind} {round} {step} {source}"
        return stored | {"masked": cast(Masks, self.masks).hide(share, planned, label)}
