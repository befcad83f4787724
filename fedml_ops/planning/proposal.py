"""The planner's answer. It holds public facts only."""

import textwrap
from collections.abc import Iterator
from typing import Any, Literal

from fedml_ops.common.schema import Schema
from fedml_ops.config.requirements import RequirementCheck
from fedml_ops.planning.widths import Widths
from fedml_ops.protocol.charges import Guarantee
from fedml_ops.protocol.release import Accountant, Adjacency, Filter, Sampler
from fedml_ops.reporting import figures
from fedml_ops.reporting.report import Grid, Paragraph, Report, Result, as_warnings, heading


class SiteProposal(Schema):
    """One site's part. The sampler, batch size and σ are those of its last rounds."""

    records: int
    epsilon: float
    delta: float
    sampler: Sampler
    accountant: Accountant
    batch_size: int
    max_batch_size: int | None
    """None where a Poisson batch has no limit but the site's size."""
    steps: int
    sigma: float
    sigma_is_estimate: bool
    """Many sites draw batches, so the accountant was spared. A run always calibrates its own."""
    noise: float
    """In the mean of its units' gradients over the whole run, relative to the clipping norm."""
    bytes_up: int
    bytes_down: int
    memory_mb: float
    """The peak of a process that runs this site alone."""
    seconds: float
    """Of its training, at an assumed speed: see `Proposal.device`."""


class SamplerOption(Schema):
    """What the noisiest site would get with one sampler."""

    sampler: Sampler
    sigma: float
    batch_size: int
    max_batch_size: int
    step_memory_mb: float
    """Of the largest batch, if it were computed at once and not in micro-batches."""
    accuracy: float
    """The forecast, if all sites used it."""


class SharedNoise(Schema):
    """What it buys to trust that `honest_sites` sites add their share of the noise."""

    honest_sites: int
    is_planned: bool
    """If not, the proposal assumes nothing, and this is what three sites in four would give."""
    noise_ratio: float
    """The noise in the sum, relative to that of sites that each add their own."""
    epsilon_alone: float
    """If all other sites collude after all."""
    own_accuracy_range: tuple[float, float] | None
    accuracy_range: tuple[float, float] | None

    def __str__(self) -> str:
        own, shared = (
            r and "{:.2f} to {:.2f}".format(*r)
            for r in (self.own_accuracy_range, self.accuracy_range)
        )
        offer = "" if self.is_planned else f" --honest-sites {self.honest_sites} plans that."
        gain = "" if shared == own else f", and an accuracy of {shared} in place of {own}"
        return (
            f"If {self.honest_sites} sites are honest, shared noise leaves {self.noise_ratio:.0%} "
            f"of the noise{gain}. If all others collude, "
            f"ε is then {figures.epsilon(self.epsilon_alone)}.{offer}"
        )


class BudgetAdvice(Schema):
    """The lifetime budget that pays for so many such runs."""

    runs: int
    epsilon: float
    filter: Filter


class AttackBounds(Schema):
    """What no attack can beat, at the most exposed site."""

    advantage: float
    curve: tuple[tuple[float, float], ...]
    """False-positive rates, each with the largest true-positive rate."""


class Proposal(Guarantee, Result):
    """A plan. `epsilon` and `delta` are the largest of any site."""

    format_version: Literal[1] = 1
    sampler: Sampler
    accountant: Accountant
    adjacency: Adjacency
    model: str
    rounds: int
    aggregations: int
    sites: dict[str, SiteProposal]
    bytes: int
    memory_mb: float
    """The peak of `run`, which holds all sites in one process."""
    device: Literal["cpu", "cuda"]
    """Times assume 0.2 TFLOP/s of a CPU, and 100 of a GPU."""
    tokens: int
    """Of a unit, as the estimates assume."""
    gpu_memory_mb: float | None
    """The least that a site's GPU needs. Training takes more if there is more."""
    accuracy: float
    """A forecast. Without `comparable_runs` it is that of an easy task."""
    accuracy_range: tuple[float, float] | None
    """Where accuracy should land. None without `comparable_runs`."""
    widths: Widths | None
    """Of the scores' intervals."""
    comparable_runs: int
    attacks: AttackBounds
    samplers: tuple[SamplerOption, ...]
    requirements: tuple[RequirementCheck, ...]
    meaning: tuple[str, ...]
    """The guarantee in plain words."""
    warnings: tuple[str, ...]
    pipeline: dict[str, Any]
    """The keys of a pipeline that `run` accepts."""
    shared_noise: SharedNoise | None = None
    """None for a single site."""
    budget: BudgetAdvice | None = None

    def report(self) -> Report:
        adjacency = {"add_remove": "add/remove", "replace_one": "replace-one"}[self.adjacency]
        basis = f"{self.accountant.upper()}, {adjacency}"
        if (shared := self.shared_noise) and shared.is_planned:
            alone = figures.epsilon(shared.epsilon_alone)
            basis += f"; if {shared.honest_sites} sites are honest, and {alone} alone"
        yield heading(f"ε = {self.epsilon:g} at δ = {self.delta:g} ({basis})")
        yield Paragraph(f"{self.model}, {figures.rounds(self.rounds, self.aggregations)}")
        headers = (
            "site",
            "records",
            "ε",
            "δ",
            "sampler",
            "batch",
            "steps",
            "σ",
            "traffic",
            "memory",
        )
        rows = [
            (
                name,
                f"{site.records:,}",
                f"{site.epsilon:g}",
                f"{site.delta:.3g}",
                site.sampler,
                f"{site.batch_size:,}",
                site.steps,
                f"≈{site.sigma:.2f}" if site.sigma_is_estimate else f"{site.sigma:.3f}",
                figures.size(site.bytes_up + site.bytes_down),
                f"{site.memory_mb:,.0f} MB",
            )
            for name, site in self.sites.items()
        ]
        yield Grid(headers, rows)
        runs = self.comparable_runs
        yield "Memory", f"{self.memory_mb:,.0f} MB of main memory, for all sites in one process"
        longest = figures.duration(max(site.seconds for site in self.sites.values()))
        if self.gpu_memory_mb:
            yield "Device", f"a GPU with at least {self.gpu_memory_mb:,.0f} MB"
        else:
            yield "Device", "a CPU; --device cuda plans for a GPU"
        assumed = "a GPU of 100 TFLOP/s" if self.gpu_memory_mb else "two cores"
        length = f"if a unit has {self.tokens:,} tokens (--set tokens=N)"
        yield "Time", f"about {longest} at the largest site, on {assumed}, {length}"
        yield "Budget", self._budget_in_words()
        if span := self.accuracy_range:
            basis = figures.count(runs, "comparable run")
            yield "Accuracy", f"{span[0]:.2f} to {span[1]:.2f}, from {basis}"
        yield from self.widths.report() if self.widths else ()
        if self.samplers:
            options = [
                (
                    option.sampler,
                    f"{option.batch_size:,}",
                    f"{option.max_batch_size:,}",
                    f"{option.step_memory_mb:,.0f} MB",
                    f"{option.sigma:.3f}",
                    f"{option.accuracy:.2f}" if runs else None,
                )
                for option in self.samplers
            ]
            columns = ("noisiest site", "batch", "largest", "if held at once", "σ", "accuracy")
            yield Grid(columns, options)
        for paragraph in filter(None, (*self.meaning, str(self.shared_noise or ""))):
            yield Paragraph("\n" + textwrap.fill(paragraph, 96))
        for verdict in self.requirements:
            yield Paragraph(f"Expected: {verdict}")
        yield from as_warnings(self.warnings)

    def _budget_in_words(self) -> str | None:
        if not (budget := self.budget):
            return None
        if budget.runs == 1:
            return f"for runs like this, set one with --filter {budget.filter}"
        honest = f" --honest-sites {self.honest_sites}" * (self.honest_sites > 1)
        return (
            f"{budget.runs} such runs fit `fedml-ops budget set PIPELINE --epsilon "
            f"{budget.epsilon:g} --delta {self.delta:g}{honest} --filter {budget.filter}`"
        )

    def _rows(self) -> Iterator[dict[str, Any]]:
        return ({"site": name} | site.model_dump() for name, site in self.sites.items())
