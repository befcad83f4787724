"""What passes between the coordinator and a site: a typed JSON header and named arrays.

On the wire a message is one safetensors blob, never a pickle. Numbers that come from records
travel in the arrays, whose sizes are fixed by the recipe.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, Protocol

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter

from fedml_ops.common.durable import Arrays, under
from fedml_ops.common.errors import FedmlOpsError
from fedml_ops.common.schema import Count, Positive, Probability, Schema
from fedml_ops.protocol.charges import LedgerEntry, Spending
from fedml_ops.protocol.masking import KeyOffer
from fedml_ops.protocol.recipe import (
    DEFAULT_TASK,
    Compute,
    Precision,
    PrivacyTarget,
    Recipe,
    Sharing,
)
from fedml_ops.protocol.release import Filter, Release, SitePlan, SiteSize
from fedml_ops.protocol.reports import PackedModel, SignedReport
from fedml_ops.reporting import figures

Weights = dict[str, NDArray[np.float32]]
MOST_RECEIPTS, MOST_MODELS = 100, 8

Limit = tuple[Positive, Probability, Annotated[float, Field(ge=0)], Count]
"""The fields of a `Budget`."""

MOST_BYTES = 256 * 2**20
_MOST_HEADER_BYTES = 64 * 2**20
_HEADER = "__header__"


class Receipt(Schema):
    """The last release that a coordinator got from a site. A ledger that lacks it has lost it."""

    run_id: Annotated[str, Field(max_length=200)]
    ledger: Annotated[str, Field(max_length=100)]
    site: str
    position: Annotated[int, Field(ge=0, lt=2**31)]


class Request(Schema):
    """A site answers none until its ledger holds the charge of each of the `receipts`."""

    receipts: Annotated[tuple[Receipt, ...], Field(max_length=MOST_RECEIPTS)] = ()


class AboutARun(Request):
    run_id: Annotated[str, Field(max_length=200)]


class Describe(Request):
    """Asks a site on another machine for its size, and says what the pipeline takes it to hold."""

    type: Literal["describe"] = "describe"
    site: str
    file: str
    labels: tuple[str, ...]
    pairs: bool
    grouped: bool
    validation_share: float
    exact_metrics: bool
    task: str = DEFAULT_TASK


class Described(Schema):
    type: Literal["described"] = "described"
    size: SiteSize
    public_key: str


class Inquire(Request):
    """Asks what a site has spent, in all and within a scope. It may first limit that scope."""

    type: Literal["inquire"] = "inquire"
    scope: Annotated[str, Field(max_length=300)]
    limit: tuple[Positive, Probability] | None = None
    """ε and δ."""
    filter: Filter = "renyi"
    honest_sites: Count = 1
    """That the limit accepts. The site's own budget prices each run as the site's file says."""


class AccountHistory(Schema):
    name: str
    entries: tuple[LedgerEntry, ...]
    budget: Limit | None
    set_beforehand: bool
    sole_run_id: str | None
    searches: dict[str, Limit] = Field(default_factory=dict)


class Accounts(Schema):
    """The answer to `Inquire`: the accounts that the site has declared."""

    type: Literal["accounts"] = "accounts"
    scopes: dict[str, tuple[AccountHistory, ...]]


class Opening(AboutARun):
    """Asks a site to plan a run and reserve its cost, or with `dry_run` only to price it."""

    run_id: Annotated[str, Field(max_length=200)] = ""
    run_name: Annotated[str, Field(max_length=200)] = ""
    roster: tuple[str, ...] = ()
    """Every site of the run."""
    scope: str = ""
    dry_run: bool = False
    resume: bool = False
    """The site has opened this run before, and must go on from its journal."""


class Open(Opening):
    """For a run that trains."""

    type: Literal["open"] = "open"
    recipe: Recipe
    rounds: tuple[Count, ...]
    """The rounds in which this site trains."""
    reused: tuple[Release, ...] = ()
    lineage: tuple[PackedModel, ...] = ()
    """Of the model that the run starts from, whose adapter is in the arrays."""

    @property
    def guarantee(self) -> PrivacyTarget:
        return self.recipe.guarantee

    @property
    def sharing(self) -> Sharing | None:
        return self.recipe.sharing

    @property
    def terms(self) -> str:
        """What must be the same at every site that masks, and each time that the run is opened."""
        return self.model_dump_json(include={"run_id", "recipe"})


class OpenEvaluation(Opening):
    """For a run that scores models. The arrays are their adapters."""

    type: Literal["open_evaluation"] = "open_evaluation"
    models: Annotated[
        tuple[tuple[PackedModel, ...], ...], Field(min_length=1, max_length=MOST_MODELS)
    ]
    """A base model has no lineage, and an adapter of zeros."""
    labels: tuple[str, ...]
    metric: str
    guarantee: PrivacyTarget
    compute: Compute
    sharing: Sharing | None = None

    @property
    def terms(self) -> str:
        """As for `Open`."""
        return self.model_dump_json(exclude={"receipts", "resume", "run_name"})


class Predict(AboutARun):
    """Has a site do all the slow work of an evaluation, before any site pays. Nothing leaves."""

    type: Literal["predict"] = "predict"


class Score(AboutARun):
    """Asks for an evaluation's one release. It comes signed in the site's report, on `Close`."""

    type: Literal["score"] = "score"


class Booked(Schema):
    """Where a site charges a run."""

    ledger: Annotated[str, Field(max_length=100)]
    """Tells its ledger from others."""
    accounts: tuple[str, ...]
    part: str


class Expected(Schema):
    """What a run will take at a site. It follows from public facts and invented records."""

    device: Annotated[str, Field(max_length=200)]
    engine: Annotated[str, Field(max_length=20)]
    one_at_a_time: bool
    precision: Precision
    seconds: float
    """Of its training, if every unit is one record of `tokens` tokens."""
    tokens: int
    memory_mb: float
    gpu_memory_mb: float | None

    def __str__(self) -> str:
        gpu = (
            f" and at least {self.gpu_memory_mb:,.0f} MB of the GPU's" if self.gpu_memory_mb else ""
        )
        how = ", one record at a time" if self.one_at_a_time else ""
        return (
            f"{self.device}, with the {self.engine} engine in {self.precision}{how}. It needs "
            f"about {self.memory_mb:,.0f} MB of memory{gpu}, and {figures.duration(self.seconds)} "
            f"for all rounds if a unit has {self.tokens} tokens"
        )


class Opened(Schema):
    type: Literal["opened"] = "opened"
    plan: SitePlan
    cost: tuple[Spending, Spending] | None
    """For a dry run: what the site's data has cost, and will have cost after the run."""
    booked: Booked | None = None
    """None for public and synthetic data, which has no lasting account."""
    offer: KeyOffer | None = None
    """With shared noise. Each `Open` gets a new one."""
    expected: Expected | None = None
    """For a dry run of training."""
    pledge: SignedReport | None = None
    """At the start of a run that may go on without it."""


class Peers(AboutARun):
    """Gives a site the keys of all that take part from now on, from which it makes its masks."""

    type: Literal["peers"] = "peers"
    offers: dict[str, KeyOffer]


class Histogram(AboutARun):
    """Asks for noised counts of the training units' labels."""

    type: Literal["histogram"] = "histogram"


class Reschedule(AboutARun):
    """Moves a site's turns, before the first round. It answers with `Opened`."""

    type: Literal["reschedule"] = "reschedule"
    rounds: tuple[Count, ...]


class Centre(AboutARun):
    """Asks for one noised step from the centre in the arrays towards the features' mean."""

    type: Literal["centre"] = "centre"
    step: Annotated[int, Field(ge=0)]


class Train(AboutARun):
    """Asks for an update. The arrays are the weights that changed since the last request."""

    type: Literal["train"] = "train"
    round: Count
    step: Annotated[int, Field(ge=0)] = 0
    """With shared noise, each of a round's steps is a sum of its own."""


class Evaluate(AboutARun):
    """Asks for noised validation counts. The arrays are the weights that changed."""

    type: Literal["evaluate"] = "evaluate"
    round: Count


class Released(Schema):
    """The answer to `Histogram`, `Centre`, `Train` and `Evaluate`, which is all in the arrays.

    They lack the release if it was charged and then lost in a crash: it is not made again.
    """

    type: Literal["released"] = "released"
    charged: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    """The last position of the plan that the site has charged."""


class NeedsKeys(Schema):
    """The site has restarted and lost its masks. All sites must open the run and meet again."""

    type: Literal["needs_keys"] = "needs_keys"


class SendAll(Schema):
    """The site has restarted, and needs the request again with every weight."""

    type: Literal["send_all"] = "send_all"


class Failed(Schema):
    """A refusal or a fault. The reason never concerns a record."""

    type: Literal["failed"] = "failed"
    reason: Annotated[str, Field(max_length=2000)]
    exit_status: Literal[1, 2, 3] = 1
    resumable: bool = True


class Close(AboutARun):
    """Ends the run, finished or not, and frees what was not spent."""

    type: Literal["close"] = "close"


class Closed(Schema):
    type: Literal["closed"] = "closed"
    signed: SignedReport | None
    """None if the site does not know the run."""


Header = (
    Describe
    | Described
    | Inquire
    | Accounts
    | Open
    | OpenEvaluation
    | Predict
    | Score
    | Opened
    | Peers
    | Histogram
    | Reschedule
    | Centre
    | Train
    | Evaluate
    | Released
    | NeedsKeys
    | SendAll
    | Failed
    | Close
    | Closed
)
_headers: TypeAdapter[Header] = TypeAdapter(Annotated[Header, Field(discriminator="type")])


@dataclass(frozen=True)
class Message:
    header: Header
    arrays: Arrays = field(default_factory=dict)

    def encode(self) -> bytes:
        header = np.frombuffer(self.header.model_dump_json().encode(), np.uint8)
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        return safetensors.numpy.save({_HEADER: header, **arrays})

    @classmethod
    def decode(cls, data: bytes) -> "Message":
        """Raises `FedmlOpsError` for a message that is malformed, too large or not finite."""
        too_large = FedmlOpsError("A message is too large. Train fewer weights, or fewer rounds.")
        if len(data) > MOST_BYTES:
            raise too_large
        try:
            arrays = safetensors.numpy.load(data)
            if arrays[_HEADER].nbytes > _MOST_HEADER_BYTES:
                raise too_large
            header = _headers.validate_json(arrays.pop(_HEADER).tobytes())
            if any(array.dtype.kind not in "fu" for array in arrays.values()):
                raise ValueError("an array holds neither real numbers nor bits")
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise FedmlOpsError(
                "A message is malformed. Run the same release of fedml-ops everywhere."
            ) from error
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise FedmlOpsError(
                    f"The {name} of a message is not finite. Lower training.learning_rate."
                )
        return cls(header, arrays)


def adapters_as_arrays(adapters: Sequence[Mapping[str, bytes]]) -> Arrays:
    files = (
        (f"{at}/{name}", data) for at, own in enumerate(adapters) for name, data in own.items()
    )
    return {name: np.frombuffer(data, np.uint8) for name, data in files}


def adapter_in(arrays: Arrays, position: int) -> dict[str, bytes]:
    return {name: array.tobytes() for name, array in under(str(position), arrays).items()}


class Transport(Protocol):
    def exchange(
        self, requests: Mapping[str, bytes], needed: int | None = None
    ) -> dict[str, bytes]:
        """Delivers each request to the site of that name, and returns their replies.

        A site that does not answer in time is left out. Once `needed` have answered, those that
        are known to be away are not waited for.
        """
