"""Gathers rows into the units that privacy protects."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedml_ops.data.identity import text_identity
from fedml_ops.data.reader import Rows
from fedml_ops.data.records import Records, Text


def record_units(texts: Sequence[Text], labels: ArrayLike) -> Records:
    """One unit a record, duplicates too."""
    return Records(
        texts=list(texts),
        labels=np.asarray(labels, dtype=np.int64),
        offsets=np.arange(len(texts) + 1, dtype=np.int64),
        identities=[text_identity(text) for text in texts],
    )


def group_units(rows: Rows, *, cap: int) -> Records:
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
        labels=np.asarray(rows.labels, dtype=np.int64)[kept],
        offsets=np.cumsum([0, *map(len, units)], dtype=np.int64),
        identities=list(members),
    )


def _capped(rows: Rows, unit: list[int], cap: int) -> list[int]:
    def rank(row: int) -> tuple[bytes, int, Text]:
        text = rows.texts[row]
        identity = text_identity(text).encode(errors="surrogatepass")
        return hashlib.sha256(identity).digest(), rows.labels[row], text

    return unit if len(unit) <= cap else sorted(sorted(unit, key=rank)[:cap])
