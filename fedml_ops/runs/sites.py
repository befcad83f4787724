"""A pipeline's sites: simulated here, or on other machines whose files are never opened here."""

import hashlib
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

from fedml_ops.config.data import DataConfig, file_names
from fedml_ops.config.federation import FederationConfig
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.config.settings import Settings
from fedml_ops.coordinator import replies
from fedml_ops.coordinator.accounts import RemoteAccounts
from fedml_ops.coordinator.channel import Channel
from fedml_ops.coordinator.receipts import ReceiptKeeper
from fedml_ops.errors import InputError
from fedml_ops.protocol import messages
from fedml_ops.protocol.messages import Message, Transport
from fedml_ops.protocol.receipts import Receipts, ledger_id
from fedml_ops.protocol.release import SiteSize
from fedml_ops.site.cache import ActivationCache, site_cache
from fedml_ops.site.data.dataset import load_public
from fedml_ops.site.ledger import open_ledger
from fedml_ops.site.ledger.recognition import PrivateRecords
from fedml_ops.site.local import LocalSites
from fedml_ops.site.site_data import SiteData
from fedml_ops.tasks import task_of
from fedml_ops.tasks.base import Task
from fedml_ops.transport import flower
from fedml_ops.transport.local import LocalTransport

if TYPE_CHECKING:
    from fedml_ops.site.bookkeeper import EngineFactory


class RemoteSites(RemoteAccounts):
    """In place of `LocalSites`. The sites are asked for their sizes, unless `sizes` has them."""

    cohort_account = ""

    def __init__(
        self,
        data: DataConfig,
        task: Task,
        config: FederationConfig,
        settings: Settings,
        sizes: Mapping[str, SiteSize] | None = None,
    ) -> None:
        flower.require()
        from fedml_ops.transport.flower.transport import FlowerTransport

        self.settings, self._data, self._task = settings, data, task
        self.dataset = load_public(data, task, PrivateRecords(open_ledger(settings)))
        self.notes, self.transport = list(self.dataset.notes), FlowerTransport(config)
        self._channel = Channel(self.transport, ReceiptKeeper(Receipts(settings.home, real=True)))
        self.sizes = sizes or {name: site.size for name, site in self._described.items()}
        self.payers = list(self.sizes)
        super().__init__(
            self._channel, self.payers, config.min_sites, lambda: self.transport.exchanges
        )

    @property
    def ledger_id(self) -> str:
        """Tells these sites' ledgers from others, by the sites' keys."""
        keys = sorted((name, site.public_key) for name, site in self._described.items())
        return ledger_id(hashlib.sha256(repr(keys).encode()).digest())

    @property
    def cache(self) -> ActivationCache:
        return site_cache(self.settings, on_disk=not self._data.frames)

    def public_key(self, site: str) -> str:
        return self._described[site].public_key

    @cached_property
    def _described(self) -> dict[str, messages.Described]:
        data = self._data
        requests = {
            name: Message(
                messages.Describe(
                    site=name,
                    file=file_names(files),
                    labels=self.dataset.labels,
                    pairs=len(data.text) == 2,
                    grouped=data.group_column is not None,
                    validation_share=data.validation_share,
                    exact_metrics=data.public,
                    task=self._task.name,
                )
            )
            for name, files in data.site_files.items()
        }
        return replies.headers(self._channel.ask(requests), messages.Described)


Sites = LocalSites | RemoteSites


def open_sites(
    pipeline: Pipeline,
    settings: Settings,
    *,
    cohort_account: str | None = None,
    sizes: Mapping[str, SiteSize] | None = None,
    stands_in_for: Sites | None = None,
) -> Sites:
    if pipeline.federation:
        return RemoteSites(pipeline.data, task_of(pipeline), pipeline.federation, settings, sizes)
    return LocalSites(
        pipeline.data,
        settings,
        task=task_of(pipeline),
        seed=pipeline.seed,
        sites_per_person=pipeline.sites_per_person,
        cohort_account=cohort_account,
        stands_in_for=stands_in_for if isinstance(stands_in_for, LocalSites) else None,
    )


def local_sites(pipeline: Pipeline) -> LocalSites:
    """Raises `InputError` for a real federation."""
    if pipeline.federation:
        raise InputError(
            "This needs the sites' files, which a real federation keeps at the sites. To use "
            "files on this machine, add --set federation=null."
        )
    return cast(LocalSites, open_sites(pipeline, Settings.load()))


def receipts_of(sites: Sites) -> Receipts:
    return Receipts(sites.settings.home, real=isinstance(sites, RemoteSites))


def transport_to(
    sites: Sites,
    engine_for: "EngineFactory",
    allow_non_private: bool,
    journals: Path | None = None,
    tell: Callable[[str], None] = lambda note: None,
    planted: Mapping[str, SiteData] | None = None,
) -> Transport:
    """The link to real sites, or a simulation of local ones, which share their engines.

    An audit gives the simulated sites `planted` records in place of their own.
    """
    if isinstance(sites, RemoteSites):
        return sites.transport
    opened = {
        name: sites.open(
            data,
            engine_for,
            allow_non_private=allow_non_private or data.config.is_stand_in,
            journals=journals,
            tell=tell,
        )
        for name, data in (planted or sites.data).items()
    }
    return LocalTransport({name: site.handle for name, site in opened.items()})
