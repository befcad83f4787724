"""One site's records, and where their cost is booked."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedml_ops.config.data import DataConfig
from fedml_ops.protocol.release import Breach, Side, SiteSize
from fedml_ops.site.data.identity import Fingerprints
from fedml_ops.site.ledger import DataIdentity
from fedml_ops.tables.records import Split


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
