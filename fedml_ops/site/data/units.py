"""Gathers rows into the units that privacy protects, and divides them among sites and sides."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedml_ops.common.errors import InputError
from fedml_ops.config.data import Partition
from fedml_ops.site.data.identity import keyed_hashes, record_identity
from fedml_ops.tables.records import Records, Split, Text
from fedml_ops.tasks import Task, label_task
from fedml_ops.tasks.base import Label
from fedml_ops.tasks.examples import Examples

PUBLIC_KEY = b"fedml-ops public data"
"""The key for data marked `public`, which thus splits the same on every machine."""
SizeRule = Literal["iid", "linear", "square", "exponential"]

DIRICHLET_DRAWS = 200
SMALLEST_SKEWED_SITE = 10


def record_units(texts: Sequence[Text], labels: ArrayLike) -> Records:
    """One unit a record, duplicates too."""
    labels = np.asarray(labels)
    return Records(
        texts=list(texts),
        labels=labels,
        offsets=np.arange(len(texts) + 1, dtype=np.int64),
        identities=list(map(record_identity, texts, labels.tolist())),
    )


def group_units(rows: Examples, *, cap: int) -> Records:
    """One unit a group value, of at most `cap` records.

    Which records a larger unit keeps depends on its own rows alone, and not on their order.
    """
    members: defaultdict[str, list[int]] = defaultdict(list)
    for row, group in enumerate(rows.groups):
        members[group].append(row)
    units = [_capped(rows, unit, cap) for unit in members.values()]
    kept = [row for unit in units for row in unit]
    return Records(
        texts=[rows.texts[row] for row in kept],
        labels=rows.label_array[kept],
        offsets=np.cumsum([0, *map(len, units)], dtype=np.int64),
        identities=list(members),
    )


def _capped(rows: Examples, unit: list[int], cap: int) -> list[int]:
    def rank(row: int) -> tuple[bytes, Label, Text]:
        text = rows.texts[row]
        identity = record_identity(text).encode(errors="surrogatepass")
        return hashlib.sha256(identity).digest(), rows.labels[row], text

    return unit if len(unit) <= cap else sorted(sorted(unit, key=rank)[:cap])


def split(records: Records, *, share: float, key: bytes) -> Split:
    """Hold out the units whose keyed hash, mapped to [0, 1), is below `share`.

    A unit's side depends on its identity, the key and the share, and on nothing else. The share
    is therefore met only on average, and either side may be empty.
    """
    hashes = keyed_hashes(records.identities, key=key, purpose="validation")
    held_out = (hashes >> 11) / 2**53 < share
    return Split(
        train=records.select(np.flatnonzero(~held_out)),
        validation=records.select(np.flatnonzero(held_out)),
    )


def partition_sizes(kind: SizeRule, units: int, sites: int) -> list[int]:
    """The size of each site, in proportion to 1, i, i² or eⁱ, as in FLIP. They sum to `units`.

    With `iid` the first sites take one spare unit each. Otherwise shares are rounded down and the
    last site takes the rest. A size may be 0.
    """
    if kind == "iid":
        size, spare = divmod(units, sites)
        return [size + (site < spare) for site in range(sites)]
    ranks = range(1, sites + 1)
    weights: list[float] = {
        "linear": [float(rank) for rank in ranks],
        "square": [float(rank**2) for rank in ranks],
        "exponential": [math.exp(rank - sites) for rank in ranks],
    }[kind]
    total = sum(weights)
    sizes = [int(units * weight // total) for weight in weights[:-1]]
    return [*sizes, units - sum(sizes)]


def partition(
    records: Records, config: Partition, rng: np.random.Generator, task: Task
) -> list[Records]:
    """Each site's records. Every unit goes whole to one site, and keeps its place in the order.

    Raises:
        InputError: if a site would be empty or, with `dirichlet`, tiny.
    """
    if config.kind == "dirichlet" and records.units >= config.sites:
        site_of = _skewed_sites(_commonest_labels(records, task), config, rng)
    else:
        rule = "iid" if config.kind == "dirichlet" else config.kind
        sizes = partition_sizes(rule, records.units, config.sites)
        if 0 in sizes:
            raise InputError(
                f"Partitioning {records.units:,} units as {config.kind} leaves {sizes.count(0)} of "
                f"{config.sites} sites empty. Lower data.partition.sites, or use more data."
            )
        site_of = _deal(sizes, rng)
    return [records.select(units) for units in _members(site_of)]


def sample(records: Records, units: int, rng: np.random.Generator) -> Records:
    """`units` whole units, drawn without replacement."""
    if units > records.units:
        raise InputError(
            f"data.sample is {units:,}, but the files hold {records.units:,} units. "
            "Lower it or remove it."
        )
    return records.select(np.sort(rng.choice(records.units, units, replace=False)))


def _deal(sizes: list[int], rng: np.random.Generator) -> NDArray[np.int64]:
    """A site for each unit, at random, so that the sites have these sizes."""
    return rng.permutation(np.repeat(np.arange(len(sizes)), sizes))


def _members(values: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The positions of each distinct value, by increasing value."""
    _, counts = np.unique(values, return_counts=True)
    return np.split(np.argsort(values, kind="stable"), np.cumsum(counts)[:-1])


def _commonest_labels(records: Records, task: Task) -> NDArray[np.int64]:
    """Each unit's commonest label; of equally common ones, the first declared."""
    if records.units == len(records):
        return label_task(task.name).strata(records.labels)
    labels = label_task(task.name).strata(records.labels).tolist()
    units = (sorted(labels[start:end]) for start, end in pairwise(records.offsets.tolist()))
    return np.array([Counter(unit).most_common(1)[0][0] for unit in units], dtype=np.int64)


def _skewed_sites(
    labels: NDArray[np.int64], config: Partition, rng: np.random.Generator
) -> NDArray[np.int64]:
    """A site for each unit, with every class divided by its own Dirichlet draw."""
    classes = _members(labels)
    counts = _skewed_counts([len(units) for units in classes], config, rng)
    site_of = np.empty_like(labels)
    for units, sizes in zip(classes, counts, strict=True):
        site_of[units] = _deal(sizes.tolist(), rng)
    return site_of


def _skewed_counts(
    class_sizes: list[int], config: Partition, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Units by class and site, redrawn until no site is tiny."""
    least = max(1, min(SMALLEST_SKEWED_SITE, sum(class_sizes) // (2 * config.sites)))
    for _ in range(DIRICHLET_DRAWS):
        shares = rng.dirichlet(np.full(config.sites, config.alpha), size=len(class_sizes))
        counts = rng.multinomial(class_sizes, shares)
        if counts.sum(axis=0).min() >= least:
            return counts
    raise InputError(
        f"In {DIRICHLET_DRAWS} Dirichlet draws, some site always had fewer than {least} units. "
        "Raise data.partition.alpha, lower data.partition.sites, or use more data."
    )
