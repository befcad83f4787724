"""A pipeline's data, loaded once and divided among sites, with the ledger that it is charged to."""

import secrets
from functools import cached_property
from itertools import combinations

import numpy as np

from fedml_ops.data.dataset import load_dataset
from fedml_ops.data.identity import fingerprints
from fedml_ops.data.records import Dataset
from fedml_ops.errors import InputError
from fedml_ops.federation.holding import Holding
from fedml_ops.privacy.ledger import Claim, Ledger
from fedml_ops.privacy.ledger.accounts import overlap_largely
from fedml_ops.privacy.signing import SigningKey, site_key
from fedml_ops.schema.pipeline import Pipeline
from fedml_ops.schema.settings import Settings

_SHARED_PART = "sites that share records"


class Workspace:
    """Serves any number of runs with this pipeline's `data` and `seed`. It imports no torch.

    Data marked `public` is booked in a ledger that lives in memory. A synthetic cohort gets a
    fresh account, or the one named `cohort_account`.
    """

    def __init__(
        self, pipeline: Pipeline, settings: Settings, *, cohort_account: str | None = None
    ) -> None:
        if pipeline.federation:
            raise InputError(
                "This needs the sites' files, which a real federation keeps at the sites. To use "
                "files on this machine, add --set federation=null."
            )
        self.settings, self._config, self._seed = settings, pipeline.data, pipeline.seed
        self.cohort_account = cohort_account or f"synthetic-{secrets.token_hex(4)}"
        self.ledger = Ledger(None if pipeline.data.public else settings.ledger_location)
        self.dataset = load_dataset(pipeline.data, seed=pipeline.seed, key=self.ledger.key)

    @cached_property
    def holdings(self) -> dict[str, Holding]:
        claims = self._claims()
        pairs = combinations(claims, 2) if self._config.sites else ()
        shared = {
            name
            for pair in pairs
            if overlap_largely(*(claims[site].fingerprints for site in pair))
            for name in pair
        }
        return {
            name: Holding(
                name, data, self._config, claims[name], _SHARED_PART if name in shared else name
            )
            for name, data in self.dataset.sites.items()
        }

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
                f"The sites {', '.join(shared)} hold many of the same records. The run's ε assumes "
                "one site a person; the ledger adds these sites' costs."
            )
        return notes

    def signing_key(self, site: str) -> SigningKey:
        return site_key(self.settings, site)

    def _claims(self) -> dict[str, Claim]:
        config, sites, key = self._config, self.dataset.sites, self.ledger.key
        if config.synthetic or config.public:
            return dict.fromkeys(sites, Claim(self.cohort_account))
        if config.sites:
            return {name: Claim(config.id, fingerprints(data, key)) for name, data in sites.items()}
        parts = [fingerprints(data, key) for data in self._whole_dataset().sites.values()]
        return dict.fromkeys(sites, Claim(config.id, np.unique(np.concatenate(parts))))

    def _whole_dataset(self) -> Dataset:
        """Every sample of pooled files is charged to the account of all of them."""
        if self._config.sample is None:
            return self.dataset
        whole = self._config.model_copy(update={"sample": None})
        return load_dataset(whole, seed=self._seed, key=self.ledger.key)
