"""Finds private records among those that are called public."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedml_ops.site.data.identity import Fingerprints, contained, distinct, overlap_largely
from fedml_ops.site.ledger.ledger import Ledger
from fedml_ops.site.ledger.matching import DataIdentity


@dataclass(frozen=True)
class PrivateRecords:
    """An `overlap.Recogniser` of the ledger's records, and of those that are about to join it."""

    ledger: Ledger
    joining: Sequence[DataIdentity] = ()
    local_ids: bool = False
    """The public records have ids of their own."""

    def __call__(
        self, identities: Sequence[str], groups: Sequence[str]
    ) -> tuple[str | None, NDArray[np.bool_]]:
        records = Fingerprints.of_rows(
            identities, () if self.local_ids else groups, self.ledger.key
        )
        account, is_known = self.ledger.recognise(records)
        owner = account and f"account {account!r}"
        for private in (identity.records for identity in self.joining):
            shares_patient = contained(records.patients, distinct(private.patients)).any()
            if shares_patient or overlap_largely(records.distinct_texts, private.distinct_texts):
                owner = owner or "the pipeline"
            is_known |= contained(records.texts, private.distinct_texts)
        return owner, is_known
