"""A pipeline's data, loaded once and divided among sites, with the ledger that it is charged to."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from fedml_ops.data.dataset import load_dataset
from fedml_ops.data.identity import Fingerprints, overlapping
from fedml_ops.data.records import Dataset
from fedml_ops.errors import InputError
from fedml_ops.federation.holding import Holding
from fedml_ops.privacy.ledger import Claim, Ledger, open_ledger
from fedml_ops.privacy.ledger.recognition import PrivateRecords
from fedml_ops.privacy.signing import SigningKey, site_key
from fedml_ops.schema.pipeline import Pipeline
from fedml_ops.schema.release import BREACHES, Breach, uncertified
from fedml_ops.schema.settings import Settings

_SHARED_PART = "sites that share records"


class Workspace:
    """Serves any number of runs with this pipeline's `data` and `seed`. It imports no torch.

    Data marked `public` is booked in a ledger that lives in memory, and must not hold records of
    the real ledger, or of the claims that it stands in for. A synthetic cohort gets a fresh
    account, or the one named `cohort_account`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        settings: Settings,
        *,
        cohort_account: str | None = None,
        stands_in_for: Sequence[Claim] = (),
    ) -> None:
        if pipeline.federation:
            raise InputError(
                "This needs the sites' files, which a real federation keeps at the sites. To use "
                "files on this machine, add --set federation=null."
            )
        self.settings, self._config, self._seed = settings, pipeline.data, pipeline.seed
        self.cohort_account = cohort_account or f"synthetic-{secrets.token_hex(4)}"
        lasting = open_ledger(settings)
        self.ledger = Ledger(None) if pipeline.data.public else lasting
        self.dataset = load_dataset(
            pipeline.data,
            seed=pipeline.seed,
            key=self.ledger.key,
            recognise=PrivateRecords(lasting, stands_in_for, pipeline.data.local_ids),
        )

    @cached_property
    def holdings(self) -> dict[str, Holding]:
        config, sites = self._config, self.dataset.sites
        if config.synthetic or config.public:
            claim = Claim(self.cohort_account, is_cohort=True)
            return {name: Holding(name, data, config, claim, name) for name, data in sites.items()}
        own = self._own_holdings(self.dataset)
        return {site.name: site for site in (_sharing(own) if config.sites else self._pooled(own))}

    @property
    def claims(self) -> list[Claim]:
        """The sites' claims; one in all for pooled data."""
        return list({id(site.claim): site.claim for site in self.holdings.values()}.values())

    @property
    def notes(self) -> list[str]:
        """For the data's owner only."""
        notes = list(self.dataset.notes)
        if shared := [name for name, site in self.holdings.items() if site.part != name]:
            notes.append(
                f"The sites {', '.join(shared)} hold many of the same records, so the ledger adds "
                "their costs. Keep each record at one site."
            )
        breaches = {breach for site in self.holdings.values() for breach in site.breaches}
        return [*notes, *(uncertified(BREACHES[breach]) for breach in sorted(breaches))]

    def signing_key(self, site: str) -> SigningKey:
        return site_key(self.settings, site)

    def public_key(self, site: str) -> str:
        return self.signing_key(site).public_key

    def _own_holdings(self, dataset: Dataset) -> list[Holding]:
        sites = dataset.sites.items()
        return [Holding.of(name, data, self._config, self.ledger.key) for name, data in sites]

    def _pooled(self, sites: list[Holding]) -> list[Holding]:
        """Every sample of pooled files is charged to the account of all of them."""
        config, whole = self._config, sites
        if config.sample is not None:
            unsampled = config.model_copy(update={"sample": None})
            whole = self._own_holdings(
                load_dataset(unsampled, seed=self._seed, key=self.ledger.key)
            )
        records = Fingerprints.together(site.claim.records for site in whole)
        claim = Claim(config.account_of(""), records)
        is_skewed = config.sizes_depend_on_labels
        breaches: tuple[Breach, ...] = ("sizes_depend_on_labels",) if is_skewed else ()
        return [replace(site, claim=claim, breaches=breaches) for site in sites]


def _sharing(sites: list[Holding]) -> list[Holding]:
    """Sites that hold many of the same records are one part, whose costs add."""
    shares = overlapping([site.claim.records.distinct_texts for site in sites])
    count = int(shares.sum())
    return [
        replace(
            site, part=_SHARED_PART, sites_in_part=count, breaches=("records_at_several_sites",)
        )
        if is_shared
        else site
        for site, is_shared in zip(sites, shares, strict=True)
    ]
