"""A pipeline whose sites are other machines. Their files are never opened here."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from fedml_ops.data.dataset import load_public
from fedml_ops.federation import flower, replies
from fedml_ops.federation.accounts import RemoteLedger
from fedml_ops.federation.channel import Channel
from fedml_ops.privacy.ledger import Claim, open_ledger
from fedml_ops.privacy.ledger.recognition import PrivateRecords
from fedml_ops.schema import messages
from fedml_ops.schema.deployment import FederationConfig
from fedml_ops.schema.messages import Message
from fedml_ops.schema.pipeline import Pipeline
from fedml_ops.schema.release import SiteSize
from fedml_ops.schema.settings import Settings
from fedml_ops.workflows.workspace import Workspace


@dataclass(frozen=True)
class RemoteHolding:
    """What is public of a `Holding`."""

    size: SiteSize
    claim: Claim
    part: str


class RemoteWorkspace:
    """In place of a `Workspace`. The sites are asked for their sizes, unless `sizes` has them."""

    cohort_account = ""

    def __init__(
        self,
        pipeline: Pipeline,
        config: FederationConfig,
        settings: Settings,
        sizes: Mapping[str, SiteSize] | None = None,
    ) -> None:
        flower.require()
        from fedml_ops.federation.flower.transport import FlowerTransport

        self.settings = settings
        self.dataset = load_public(pipeline.data, PrivateRecords(open_ledger(settings)))
        self.notes, self.transport = list(self.dataset.notes), FlowerTransport(config)
        self._data, self._min_sites = pipeline.data, config.min_sites
        sizes = sizes or {name: site.size for name, site in self._described.items()}
        self.holdings = {name: RemoteHolding(sizes[name], Claim(name), name) for name in sizes}
        self.claims = [holding.claim for holding in self.holdings.values()]

    @cached_property
    def ledger(self) -> RemoteLedger:
        keys = {name: site.public_key for name, site in self._described.items()}
        channel = Channel(self.transport)
        return RemoteLedger(channel, keys, self._min_sites, lambda: self.transport.exchanges)

    def public_key(self, site: str) -> str:
        return self._described[site].public_key

    @cached_property
    def _described(self) -> dict[str, messages.Described]:
        data = self._data
        requests = {
            name: Message(
                messages.Describe(
                    site=name,
                    file=path.name,
                    labels=self.dataset.labels,
                    pairs=len(data.text) == 2,
                    grouped=data.group is not None,
                    validation_share=data.validation_share,
                    exact_metrics=data.public,
                )
            )
            for name, path in data.sites.items()
        }
        return replies.headers(Channel(self.transport).ask(requests), messages.Described)


AnyWorkspace = Workspace | RemoteWorkspace


def open_workspace(
    pipeline: Pipeline,
    settings: Settings,
    *,
    cohort_account: str | None = None,
    sizes: Mapping[str, SiteSize] | None = None,
) -> AnyWorkspace:
    if pipeline.federation:
        return RemoteWorkspace(pipeline, pipeline.federation, settings, sizes)
    return Workspace(pipeline, settings, cohort_account=cohort_account)
