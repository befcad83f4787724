"""What one site holds."""

from dataclasses import dataclass, field

from fedml_ops.data.identity import Fingerprints
from fedml_ops.data.records import SiteData
from fedml_ops.privacy.ledger import Claim, UnitSet
from fedml_ops.schema.data import DataConfig
from fedml_ops.schema.release import Breach, SiteSize


@dataclass(frozen=True)
class Holding:
    """A site's records, and where their cost is booked. See `privacy.budget.Entry` for `part`."""

    name: str
    data: SiteData
    config: DataConfig
    claim: Claim
    part: str
    units: UnitSet = field(default_factory=UnitSet)
    sites_in_part: int = 1
    breaches: tuple[Breach, ...] = ()

    @classmethod
    def of(cls, name: str, data: SiteData, config: DataConfig, key: bytes) -> "Holding":
        """Of private records that are this site's alone. `key` is the ledger's."""
        sides = (data.train, data.validation)
        train, validation = (Fingerprints.of(s, key, grouped=bool(config.group)) for s in sides)
        records = Fingerprints.together([train, validation])
        claim = Claim(config.account_of(name), records, name, local_ids=config.local_ids)
        return cls(name, data, config, claim, name, UnitSet(train.units, validation.units))

    @property
    def size(self) -> SiteSize:
        """The numbers of units, as the site declares them."""
        step = self.config.round_sizes_to

        def declared(units: int) -> int:
            return max(1, round(units / step)) * step if units else 0

        return SiteSize(
            train=declared(self.data.train.units), validation=declared(self.data.validation.units)
        )
