"""What one site holds."""

from dataclasses import dataclass

from fedml_ops.data.records import SiteData
from fedml_ops.privacy.ledger import Claim
from fedml_ops.schema.data import DataConfig
from fedml_ops.schema.release import SiteSize


@dataclass(frozen=True)
class Holding:
    """A site's records, and where their cost is booked. See `privacy.budget.Entry` for `part`."""

    name: str
    data: SiteData
    config: DataConfig
    claim: Claim
    part: str

    @property
    def size(self) -> SiteSize:
        """The numbers of units, as the site declares them."""
        step = self.config.round_sizes_to

        def declared(units: int) -> int:
            return max(1, round(units / step)) * step if units else 0

        return SiteSize(
            train=declared(self.data.train.units), validation=declared(self.data.validation.units)
        )
