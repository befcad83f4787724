"""Gathers rows into the units that privacy protects, and splits them for validation."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedml_ops.site.data.identity import keyed_hashes, record_identity
from fedml_ops.tables.records import Records, Split, Text
from fedml_ops.tasks.base import Label
from fedml_ops.tasks.examples import Examples

PUBLIC_KEY = b"fedml-ops public data"
"""The key for data marked `public`, which thus splits the same on every machine."""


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
