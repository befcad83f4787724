"""Takes the units on the exclusion list out of a data set, as if its files lacked them."""

from dataclasses import replace

import numpy as np

from fedml_ops.config.data import DataConfig
from fedml_ops.site.data.dataset import require_training_units
from fedml_ops.site.data.identity import Fingerprints, Hashes, UnitIds
from fedml_ops.site.ledger import DataIdentity, Ledger
from fedml_ops.tables.records import Dataset, Records, Split


def without_withdrawn(dataset: Dataset, config: DataConfig, ledger: Ledger) -> Dataset:
    def kept(records: Records, withdrawn: Hashes) -> Records:
        hashes = Fingerprints.of(records, ledger.key, grouped=bool(config.group))
        is_withdrawn = UnitIds.of(hashes, records.offsets).touching(withdrawn)
        return records.select(np.flatnonzero(~is_withdrawn))

    sites, notes = dict(dataset.sites), list(dataset.notes)
    for name, old in dataset.sites.items():
        withdrawn = ledger.register.withdrawn(DataIdentity(site=name, local_ids=config.local_ids))
        if len(withdrawn):
            sites[name] = new = Split(kept(old.train, withdrawn), kept(old.validation, withdrawn))
            if count := old.units - new.units:
                notes.append(f"Site {name!r}: {count:,} unit(s) on the exclusion list left out.")
    require_training_units(dataset := replace(dataset, sites=sites, notes=tuple(notes)))
    return dataset
