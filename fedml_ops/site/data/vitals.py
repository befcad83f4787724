"""A synthetic cohort of vital signs. It is a demonstration, not clinical data."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from fedml_ops.common.errors import InputError
from fedml_ops.config.data import VITALS_LABELS
from fedml_ops.site.data.units import record_units
from fedml_ops.tables.records import Dataset, Records, Split
from fedml_ops.tables.source import MAX_ROWS
from fedml_ops.tasks.base import Patients, Task

SENTENCE = (
    "Heart rate {:.0f} bpm, blood pressure {:.0f}/{:.0f} mmHg, temperature {:.1f} °C, "
    "oxygen saturation {:.0f}%."
)

# One row a label, one column a reading of the sentence.
MEANS = np.array([[74, 118, 76, 36.7, 98], [101, 142, 89, 37.9, 94], [129, 163, 101, 39.1, 88]])
DEVIATIONS = np.array([[7, 8, 5, 0.25, 1], [9, 10, 6, 0.35, 1.5], [12, 13, 8, 0.5, 2.5]])
SATURATION_RANGE = (70, 100)

USUAL_RANGES = {
    "fast pulse": (0, 0, 99.5),
    "high blood pressure": (1, 0, 139.5),
    "fever": (3, 0, 37.95),
    "low oxygen": (4, 91.5, 100),
}
"""By the finding outside it: the reading's column, and its range before it is rounded."""
PLANS = ("Routine checks.", "Recheck in one hour.", "Call the doctor now.")

CLASS_SHARES = {
    "ward": (0.60, 0.30, 0.10),
    "step-down": (0.34, 0.33, 0.33),
    "icu": (0.15, 0.30, 0.55),
}


def cohort(
    *,
    sites: int,
    records_per_site: int | Mapping[str, int],
    validation_share: float,
    seed: int,
    task: Task,
    labels: tuple[str, ...],
) -> Dataset:
    """The sites, and a separately drawn public test set in their overall class mix.

    A site's records do not depend on how many sites there are. Each cohort has a fresh ledger
    account, so no unit has a side to keep, and the validation share is met exactly. Sizes by
    name take the place of `sites`.
    """
    if isinstance(records_per_site, int):
        records_per_site = dict.fromkeys(_site_shares(sites), records_per_site)
    sites = len(records_per_site)
    if sum(records_per_site.values()) > MAX_ROWS:
        raise InputError(
            f"The cohort is limited to {MAX_ROWS:,} records. "
            "Lower data.records_per_site or data.partition.sites."
        )
    shares = dict(zip(records_per_site, _site_shares(sites).values(), strict=True))
    test_rng, *site_rngs = np.random.default_rng(seed).spawn(1 + sites)
    drawn = partial(draw, task=task)
    return Dataset(
        labels=labels,
        sites={
            name: _split_exactly(drawn(records_per_site[name], shares[name], rng), validation_share)
            for name, rng in zip(shares, site_rngs, strict=True)
        },
        validation_share=validation_share,
        public_test=drawn(
            task.cohort_test_records,
            np.mean(list(shares.values()), axis=0).tolist(),
            test_rng,
        ),
    )


def draw(records: int, shares: Sequence[float], rng: np.random.Generator, task: Task) -> Records:
    """Records in random order, with each class as near to its share as whole numbers allow."""
    labels = rng.permutation(np.repeat(np.arange(len(VITALS_LABELS)), _apportion(records, shares)))
    readings = rng.normal(MEANS[labels], DEVIATIONS[labels])
    readings[:, -1] = readings[:, -1].clip(*SATURATION_RANGE)
    vitals = [SENTENCE.format(*row) for row in readings.tolist()]
    texts, learned = task.cohort(Patients(vitals, labels, map(_note, labels, readings), rng))
    return record_units([(text,) for text in texts], learned)


def _note(label: int, readings: NDArray[np.float64]) -> str:
    ranges = USUAL_RANGES.items()
    found = ", ".join(name for name, (at, low, high) in ranges if not low <= readings[at] <= high)
    return f"{VITALS_LABELS[label].capitalize()}: {found or 'no findings'}. {PLANS[label]}"


def _site_shares(sites: int) -> dict[str, tuple[float, ...]]:
    """Class shares by site name: ward, step-down, icu, ward-2 and so on."""
    kinds = list(CLASS_SHARES)
    shares: dict[str, tuple[float, ...]] = {}
    for site in range(sites):
        turn, kind = divmod(site, len(kinds))
        shares[f"{kinds[kind]}-{turn + 1}" if turn else kinds[kind]] = CLASS_SHARES[kinds[kind]]
    return shares


def _apportion(records: int, shares: Sequence[float]) -> list[int]:
    bounds = [round(records * share) for share in accumulate(shares, initial=0.0)]
    return [end - start for start, end in pairwise(bounds)]


def _split_exactly(records: Records, share: float) -> Split:
    validation, train = np.split(np.arange(records.units), [round(records.units * share)])
    return Split(train=records.select(train), validation=records.select(validation))
