"""What the coordinator records: each site's price, each finished round, and how far it has got."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from fedml_ops.common import durable
from fedml_ops.common.schema import Schema
from fedml_ops.protocol.charges import Guarantee, Spending
from fedml_ops.protocol.messages import Expected, Weights
from fedml_ops.protocol.release import Release, SitePlan
from fedml_ops.protocol.reports import SignedReport
from fedml_ops.protocol.scores import Scores
from fedml_ops.tasks import all_metrics
from fedml_ops.tasks.scores import best_position


class SiteRound(Guarantee):
    """One site in one round, with the ε of the run so far.

    For private records, time and memory follow from public facts.
    """

    releases: tuple[Release, ...]
    scores: Scores | None
    bytes_up: int
    bytes_down: int
    train_seconds: float | None
    """None if the site did not train in this round."""
    latency_ms: float | None
    peak_memory_mb: float | None
    gpu_memory_mb: float | None = None

    @property
    def sigma(self) -> float | None:
        return next((r.sigma for r in self.releases if r.kind == "gradient"), None)


class RoundRecord(Schema):
    """One finished round. The first also carries the bytes and time of what came before it."""

    format_version: Literal[1, 2, 3] = 3
    round: int
    trained_lora: bool
    scores: Scores | None
    sites: dict[str, SiteRound]
    seconds: float
    peak_memory_mb: float
    adapter_sha256: str
    absent: tuple[str, ...] = ()
    """The sites whose update or answer was asked for and did not come. They may have paid."""
    lost_scores: tuple[str, ...] = ()
    """The sites that paid for their validation counts and lost them in a crash, for good."""

    @property
    def epsilon_alone(self) -> float | None:
        return max(site.epsilon_alone or 0 for site in self.sites.values()) or None

    @property
    def epsilon(self) -> float:
        return max(site.epsilon for site in self.sites.values())

    @property
    def bytes_up(self) -> int:
        return sum(site.bytes_up for site in self.sites.values())

    @property
    def bytes_down(self) -> int:
        return sum(site.bytes_down for site in self.sites.values())


def round_figures(record: RoundRecord) -> dict[str, Any]:
    """By their names in MLflow and in a DataFrame. What was not measured is None."""
    return _accuracy(record.scores) | {
        "epsilon": record.epsilon,
        "epsilon_alone": record.epsilon_alone,
        "bytes_up": record.bytes_up,
        "bytes_down": record.bytes_down,
        "round_seconds": record.seconds,
        "peak_memory_mb": record.peak_memory_mb,
        "gpu_memory_mb": max(site.gpu_memory_mb or 0 for site in record.sites.values()) or None,
        "sites_absent": len(record.absent) or None,
    }


def site_figures(site: SiteRound) -> dict[str, Any]:
    """As `round_figures`."""
    costs = site.model_dump(exclude={"delta", "honest_sites", "releases", "scores"})
    return _accuracy(site.scores) | costs | {"sigma": site.sigma}


def _accuracy(scores: Scores | None) -> dict[str, Any]:
    """With the loss, for a task that has one."""
    figures: dict[str, Any] = dict.fromkeys(("accuracy", "accuracy_low", "accuracy_high"))
    for name in ("accuracy", "loss"):
        if estimate := scores and scores.get(name):
            figures |= estimate.columns(name)
    return figures | {"accuracy_noise": scores and scores["accuracy"].noise}


class SiteQuote(Guarantee):
    """One site's part in a run that has not started."""

    plan: SitePlan
    before: Spending
    after: Spending
    expected: Expected | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, stored: Any) -> Any:
        """A checkpoint of format 3 or earlier has δ and the honest sites in the plan alone."""
        if isinstance(stored, dict) and "delta" not in stored:
            plan = SitePlan.model_validate(stored["plan"])
            return stored | {"delta": plan.model_delta, "honest_sites": plan.honest_sites}
        return stored

    @property
    def steps(self) -> int:
        return sum(release.steps for release in self.plan.of_kind("gradient"))


def chosen_round(rounds: Sequence[RoundRecord], metric: str = "accuracy") -> RoundRecord:
    """The last round, unless another beats it on the same sites by more than the noise.

    Those are the sites that are there at the end, so losing one does not undo the training since.
    A round that lacks the score of one of them is chosen only if all do.
    """

    def scored_by(record: RoundRecord) -> set[str]:
        return {name for name, site in record.sites.items() if site.scores}

    last = rounds[-1]
    evaluators = {
        n for n, site in last.sites.items() if any(r.kind == "metrics" for r in site.releases)
    } - {*last.absent}
    is_summed = any(r.kind == "metrics_sum" for site in last.sites.values() for r in site.releases)
    alike = [
        (r, r.scores)
        for r in rounds
        if r.scores and (is_summed or scored_by(r) == evaluators | scored_by(last))
    ]
    by_round = [scores for _, scores in alike]
    return alike[best_position(by_round, all_metrics()[metric])][0] if alike else last


class Progress(durable.State):
    """Saved whenever the weights change, so that a request that is sent again is the same one."""

    format_version: Literal[1, 2, 3] = 3
    schedule: dict[str, tuple[int, ...]]
    plans: dict[str, SitePlan] = {}
    pledges: dict[str, SignedReport] = {}
    has_counted: bool = False
    log_prior: tuple[float, ...] = ()
    """From the released label counts, if the recipe has a `prior`."""
    centre_steps: int = 0
    trained: int = 0
    """The last round whose updates are in `weights`."""
    aggregations_done: int = 0
    """Of the round after that. They are in `weights` too."""
    steps_done: int = 0
    """With shared noise: of the next aggregation. `stepping` has its weights and optimiser."""
    train_seconds: dict[str, float] = {}
    """Of the sites that sent an update in that round."""
    silent: tuple[str, ...] = ()
    """The sites that did not answer when last asked for one."""
    missed: tuple[str, ...] = ()
    """Those that sent no update for one of the round's earlier aggregations."""
    record: RoundRecord | None = None
    """Of that round, once it has been scored."""
    ended_at: float = 0
    bytes_up: Counter[str] = Counter()
    bytes_down: Counter[str] = Counter()
    weights: Weights = Field(default={}, exclude=True)
    velocity: NDArray[np.float32] = Field(default=np.zeros(0, np.float32), exclude=True)
    stepping: durable.Arrays = Field(default={}, exclude=True)

    def participants(self, round: int) -> list[str]:
        return [name for name, rounds in self.schedule.items() if round in rounds]

    @classmethod
    def read(cls, path: Path) -> "Progress":
        state, arrays = durable.load(path, cls)
        state.weights = {
            k: w.astype(np.float32) for k, w in durable.under("weights", arrays).items()
        }
        state.velocity = arrays["velocity"].astype(np.float32)
        state.stepping = durable.under("stepping", arrays)
        return state

    def save(self, path: Path) -> None:
        arrays = durable.prefixed("weights", dict(self.weights)) | {"velocity": self.velocity}
        durable.save(path, self, arrays | durable.prefixed("stepping", self.stepping))
