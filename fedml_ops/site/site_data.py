"""One site's records, and where their cost is booked."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedml_ops.config.data import DataConfig
from fedml_ops.protocol.release import SIDES, Breach, Side, SiteSize
from fedml_ops.site.data.identity import Fingerprints, UnitIds
from fedml_ops.site.ledger import DataIdentity
from fedml_ops.tables.records import Split


@dataclass(frozen=True)
class SiteData:
    """A site's records, and where their cost is booked. See `privacy.budget.Entry` for `part`."""

    name: str
    split: Split
    config: DataConfig
    identity: DataIdentity
    part: str
    units: Mapping[Side, UnitIds] = field(default_factory=dict)
    """Empty for public and synthetic data, whose units no ledger follows."""
    sites_in_part: int = 1
    breaches: tuple[Breach, ...] = ()

    @classmethod
    def of(cls, name: str, split: Split, config: DataConfig, key: bytes) -> "SiteData":
        """Of private records that are this site's alone. `key` is the ledger's."""
        sides, grouped = {side: getattr(split, side) for side in SIDES}, bool(config.group)
        hashes = {side: Fingerprints.of(sides[side], key, grouped=grouped) for side in SIDES}
        units = {side: UnitIds.of(hashes[side], sides[side].offsets) for side in SIDES}
        records = Fingerprints.together(hashes.values())
        identity = DataIdentity(config.account_of(name), records, name, local_ids=config.local_ids)
        return cls(name, split, config, identity, name, units)

    @property
    def size(self) -> SiteSize:
        """The numbers of units, as the site declares them."""
        step = self.config.round_sizes_to

        def declared(units: int) -> int:
            return max(1, round(units / step)) * step if units else 0

        return SiteSize(
            train=declared(self.split.train.units), validation=declared(self.split.validation.units)
        )
