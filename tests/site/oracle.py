"""What each patient has really paid, counted where the noise is drawn and priced by dp-accounting.

It shares nothing with the ledger or the accountants. A note's last word says whose it is.
"""

from collections import Counter, defaultdict
from functools import cache

from dp_accounting.pld import privacy_loss_distribution as pld

from fedml_ops.privacy.noise import Mechanism
from fedml_ops.site.run import SiteRun

GRID = 1e-3
"""Of the privacy loss, and so about how far the oracle's own ε may lie above the true one."""


class Oracle:
    def __init__(self, patch):
        self.steps = []
        """Of each noised sum: its run, its sampling rate and σ, and the patients that it covers."""
        once, step = SiteRun._once, Mechanism.step

        def noting_the_side(run, kind, *arguments):
            side = run._split.validation if kind == "metrics" else run._split.train
            self._now = run.journal.request.run_id, {patient_of(text) for (text,) in side.texts}
            return once(run, kind, *arguments)

        def counting(mechanism, *arguments):
            run_id, patients = self._now
            release = mechanism.release
            self.steps.append((run_id, (release.sampling_rate, release.sigma), patients))
            return step(mechanism, *arguments)

        patch.setattr(SiteRun, "_once", noting_the_side)
        patch.setattr(Mechanism, "step", counting)

    def epsilon(self, patients, delta, run_id=None):
        """The most that any of `patients` has paid, in one run or in all."""
        paid = defaultdict(Counter)
        for run, step, covered in self.steps:
            for patient in covered & patients if run_id in (None, run) else ():
                paid[patient][step] += 1
        return max((price(frozenset(steps.items()), delta) for steps in paid.values()), default=0)


def patient_of(text):
    return int(text.rpartition(" ")[2])


@cache
def price(steps, delta):
    precision = sum(count / sigma**2 for (rate, sigma), count in steps if rate == 1)
    loss = gaussian(1, precision**-0.5, 1) if precision else pld.identity(GRID)
    for (rate, sigma), count in steps:
        if rate < 1:
            loss = loss.compose(gaussian(rate, sigma, count))
    return loss.get_epsilon_for_delta(delta)


@cache
def gaussian(rate, sigma, count):
    step = pld.from_gaussian_mechanism(
        sigma, sampling_prob=rate, value_discretization_interval=GRID
    )
    return step.self_compose(count)
