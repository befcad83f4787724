"""What each site declares of its records: their number, and the accounts that pay for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np

from fedml_ops.common.errors import InputError
from fedml_ops.config.data import DataConfig
from fedml_ops.protocol.release import SIDES, Breach, Side, SiteSize
from fedml_ops.site.data.dataset import public_identities
from fedml_ops.site.data.identity import (
    Fingerprints,
    Hashes,
    Mask,
    contained,
    distinct,
    keyed_hashes,
    numbered,
    overlap_largely,
    patient_hashes,
    stored_forms,
)
from fedml_ops.site.data.units import record_units
from fedml_ops.site.ledger import DataIdentity, Ledger
from fedml_ops.tables.records import Dataset, Records, Split
from fedml_ops.tasks.examples import Examples


@dataclass(frozen=True)
class SiteData:
    name: str
    split: Split
    config: DataConfig
    identity: DataIdentity
    units: Mapping[Side, slice] = field(default_factory=dict)
    """Where its units are among those of `identity`. Empty for stand-in data."""
    breaches: tuple[Breach, ...] = ()

    def fingerprints(self, side: Side) -> Fingerprints:
        return self.identity.records.select(self.units[side])

    @property
    def size(self) -> SiteSize:
        """The numbers of units, as the site declares them."""
        split, step = self.split, self.config.round_sizes_to
        size = SiteSize.of(split.units, self.config.validation_share)
        if self.config.is_stand_in:
            size = SiteSize(train=split.train.units, validation=split.validation.units)

        def rounded(units: int) -> int:
            return max(1, round(units / step)) * step if units else 0

        return SiteSize(train=rounded(size.train), validation=rounded(size.validation))


def private_sites(
    dataset: Dataset, config: DataConfig, ledger: Ledger, sites_per_person: int
) -> dict[str, SiteData]:
    """Each site is an extract of its own, but the sites of pooled files are one.

    Raises:
        InputError: A site's records are mostly those of other sites.
    """
    holders = {name: [name] for name in dataset.sites} if config.sites else {"": [*dataset.sites]}
    named = {site: config.accounts_of(site) for site in holders}
    accounts = {site: own or (ledger.default_account(site),) for site, own in named.items()}
    records, places = {}, dict[tuple[str, Side], slice]()
    for holder, names in holders.items():
        sides = [(name, side) for name in names for side in SIDES]
        parts = [getattr(dataset.sites[name], side) for name, side in sides]
        grouped = config.group_column is not None
        records[holder] = Fingerprints.of(Records.together(parts), ledger.key, grouped=grouped)
        ends = pairwise(accumulate((part.units for part in parts), initial=0))
        places |= {key: slice(*span) for key, span in zip(sides, ends, strict=True)}

    public = keyed_hashes(public_identities(dataset), key=ledger.key, purpose="fingerprint")
    repeated, sites = _at_earlier_sites(records, sites_per_person), {}
    breaches: tuple[Breach, ...] = (
        ("sizes_depend_on_labels",) if config.sizes_depend_on_labels else ()
    )
    for holder, names in holders.items():
        identity = DataIdentity(
            accounts[holder],
            records[holder],
            holder,
            local_ids=config.local_ids,
            new_ids=config.new_ids,
            sites_per_person=sites_per_person,
            siblings=frozenset(name for own in accounts.values() for name in own),
            left_out=repeated[holder] | _in_public_files(records[holder], public),
            is_default=not named[holder],
        )
        identity = replace(identity, notes=_repeats(identity, repeated[holder]))
        for name in names:
            units: dict[Side, slice] = {side: places[name, side] for side in SIDES}
            sites[name] = SiteData(name, dataset.sites[name], config, identity, units, breaches)
    return sites


def _in_public_files(records: Fingerprints, public: Hashes) -> Mask:
    """A public row stands for one private record. A patient needs all their notes to be public."""
    public, texts = np.sort(public), records.texts[:, 0]
    if records.is_grouped:
        return ~records.marking(records.owners[~contained(texts, public)])
    copies = np.searchsorted(public, texts, side="right") - np.searchsorted(public, texts)
    return records.copies[:, 0] < copies.astype(np.uint64)


def _at_earlier_sites(sites: Mapping[str, Fingerprints], most: int) -> dict[str, Mask]:
    """The records that `most` sites have already, in the order of the sites' names.

    Further copies of a text at one site are a stock phrase, and are taken to be other people's.
    """
    names = sorted(name for name, records in sites.items() if not records.is_grouped)
    found = {name: np.zeros(records.units, bool) for name, records in sites.items()}
    if len(names) > most:
        firsts = [np.flatnonzero(sites[name].copies[:, 0] == 0) for name in names]
        texts = [sites[name].texts[rows, 0] for name, rows in zip(names, firsts, strict=True)]
        together = np.concatenate(texts)
        earlier = numbered(together, np.arange(len(together)))[0]
        by_site: Sequence[Hashes] = np.split(earlier, np.cumsum([*map(len, firsts)])[:-1])
        for name, rows, counts in zip(names, firsts, by_site, strict=True):
            found[name][rows] = counts >= most
    return found


def _repeats(identity: DataIdentity, repeated: Mask) -> tuple[str, ...]:
    if not (count := int(repeated.sum())):
        return ()
    finding = f"{identity.owner} has {count:,} of {len(repeated):,} records that other sites have"
    if 2 * count >= (identity.records.copies[:, 0] == 0).sum():
        raise InputError(
            f"{finding}, which would pay at each. Keep each record at one site, or raise "
            "privacy.sites_per_person. If different people have the same texts, set data.group."
        )
    return (f"{finding} too. They add zero there, so that they do not pay twice.",)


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
