"""What each patient has really paid, counted where the noise is drawn and priced by dp-accounting.

It shares nothing with the ledger or the accountants. A note's last word says whose it is.
"""

import copy
from collections import Counter, defaultdict
from functools import cache

import numpy as np
from dp_accounting.pld import privacy_loss_distribution as pld

from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.site.evaluation import EvaluationSession
from fedml_ops.site.training import TrainingSession

GRID = 1e-3
"""Of the privacy loss, and so about how far the oracle's own ε may lie above the true one."""


class Oracle:
    def __init__(self, patch):
        self._trained = defaultdict(set)
        self.steps = []
        """Of each noised sum: its run, its sampling rate and σ, and the patients that it covers."""
        once, score, step = TrainingSession._once, EvaluationSession._score, Mechanism.step

        def noting_the_side(run, kind, *arguments):
            side = run._split.validation if kind == "metrics" else run._split.train
            self._now = run.journal.request.run_id, side
            return once(run, kind, *arguments)

        def noting_the_evaluation(evaluation):
            self._now = evaluation._request.run_id, evaluation._records
            return score(evaluation)

        def counting(mechanism, units, clipped_sum, size=0):
            """Those are covered whom the sum would get, were all of them drawn."""
            (run_id, records), release, batches = self._now, mechanism.release, []
            everyone = copy.copy(mechanism)
            everyone._draw, everyone._randomness = np.arange, Randomness()
            step(everyone, units, lambda batch, clip: batches.append(batch) or np.zeros(1))
            patients = {patient_of(records.texts[row][0]) for row in records.rows_of(batches[0])}
            if release.kind != "metrics":
                self._trained[run_id] |= patients
            self.steps.append((run_id, (release.sampling_rate, release.sigma), patients))
            return step(mechanism, units, clipped_sum, size)

        patch.setattr(TrainingSession, "_once", noting_the_side)
        patch.setattr(EvaluationSession, "_score", noting_the_evaluation)
        patch.setattr(Mechanism, "step", counting)

    def patients(self, run_id):
        return set().union(*(covered for run, _, covered in self.steps if run == run_id))

    def trained(self, run_ids):
        return set().union(*(self._trained[run_id] for run_id in run_ids))

    def epsilon(self, patients, delta, *run_ids):
        """The most that any of `patients` has paid, in these runs or in all."""
        paid = defaultdict(Counter)
        for run, step, covered in self.steps:
            for patient in covered & patients if run in run_ids or not run_ids else ():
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
