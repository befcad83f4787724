"""Finds private records among those that are called public."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedml_ops.site.data.identity import (
    Fingerprints,
    contained,
    distinct,
    overlap_largely,
    patient_hashes,
    stored_forms,
)
from fedml_ops.site.data.units import record_units
from fedml_ops.site.ledger.accounts import DataIdentity
from fedml_ops.site.ledger.ledger import Ledger
from fedml_ops.tasks.examples import Examples


@dataclass(frozen=True)
class PrivateRecords:
    """An `overlap.Recogniser` of the ledger's records, and of those that are about to join it."""

    ledger: Ledger
    joining: Sequence[DataIdentity] = ()
    local_ids: bool = False
    """The public records have ids of their own."""

    def __call__(self, rows: Examples) -> tuple[str | None, int]:
        key, labels = (
            self.ledger.key,
            rows.label_array if rows.labels else np.zeros(len(rows.texts)),
        )
        records = Fingerprints.of(record_units(rows.texts, labels), key, grouped=False)
        if rows.groups and not self.local_ids:
            records = replace(records, patients=patient_hashes(rows.groups, key))
        account, is_known = self.ledger.register.recognise(records)
        owner, texts = account and f"account {account!r}", records.texts[:, 0]
        for private in (identity.records for identity in self.joining):
            own = distinct(private.texts[:, 0])
            if records.among(stored_forms(private.patients)).any() or overlap_largely(
                distinct(texts), own
            ):
                owner = owner or "the pipeline"
            is_known |= contained(texts, own)
        return owner, int(is_known.sum())
