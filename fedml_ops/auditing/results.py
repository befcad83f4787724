"""What an audit found, and the lower bound on ε that follows (Steinke, Nasr and Jagielski 2023)."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from fedml_ops.common.schema import Epsilon, Schema
from fedml_ops.protocol.release import Adjacency
from fedml_ops.reporting import figures
from fedml_ops.reporting.report import Paragraph, Report, Result, heading

CONFIDENCE = 0.95


class AuditResult(Schema, Result):
    """An audit can refute a claim. It can never confirm one."""

    format_version: Literal[1] = 1
    run_id: str
    epsilon_lower: float
    """With probability `confidence`, the true ε at `delta` is at least this."""
    epsilon_claimed: Epsilon
    """Of the audited runs' training releases, under `adjacency`."""
    delta: float
    adjacency: Adjacency
    confidence: float
    refuted: bool
    epsilon_detectable: float
    """The bound that a perfect attack would reach. A higher claim cannot be refuted."""
    canaries: int
    guesses: int
    correct: int
    runs: int
    auc: float
    """The area under the attack's ROC curve; 0.5 is guessing. For secrets, against decoys."""
    repeats: int | None = None
    """This and the rest are for a generative model: the records of each secret's unit."""
    extracted: int | None = None
    """The secrets that it wrote when prompted."""
    extracted_without_privacy: int | None = None
    """The same after training without privacy. If there are none, the audit shows little."""

    @property
    def extraction(self) -> str:
        return (
            f"{self.extracted} of {self.canaries} secrets extracted, each repeated {self.repeats} "
            f"times in one unit; {self.extracted_without_privacy} without privacy"
        )

    def report(self) -> Report:
        relation = ", for replacing one unit" if self.adjacency == "replace_one" else ""
        guessed = (
            f"{self.correct:,} of {self.guesses:,} guesses right, among {self.canaries:,} canaries"
        )
        yield heading(f"Audit {self.run_id}")
        yield (
            "Claimed",
            f"ε ≤ {figures.epsilon(self.epsilon_claimed)} at δ = {self.delta:g}{relation}",
        )
        yield "Measured", f"ε ≥ {self.epsilon_lower:.3f}, with {self.confidence:.0%} confidence"
        yield "Attack", f"{self.extraction if self.repeats else guessed}; AUC {self.auc:.3f}"
        yield "Claim", "refuted" if self.refuted else "not refuted. An audit can never confirm one."
        if self.extracted_without_privacy == 0:
            yield Paragraph(
                "no secret was extracted without privacy either, so this audit shows little. Raise "
                "--repeats.",
                "warning",
            )
        elif not self.refuted and self.epsilon_detectable <= self.epsilon_claimed:
            yield Paragraph(
                f"even a perfect attack would show only ε ≥ {self.epsilon_detectable:.2f}, so this "
                "audit could not have failed. Add canaries, or --set privacy.epsilon=1.",
                "warning",
            )

    def _rows(self) -> list[dict[str, Any]]:
        return [self.model_dump(exclude={"format_version"}, exclude_none=True)]


def epsilon_lower_bound(*, canaries: int, guesses: int, correct: int, delta: float) -> float:
    """The largest ε that this many correct guesses refute. `guesses` must be fixed beforehand."""

    def excess_chance(epsilon: float) -> float:
        """A bound on the chance of guessing so well under (ε, δ), less the chance allowed."""
        right = binom(guesses, expit(epsilon))
        just_short = np.cumsum(right.pmf(np.arange(correct)[::-1])) / np.arange(1, correct + 1)
        by_delta = 2 * canaries * delta * just_short.max(initial=0)
        return float(right.sf(correct - 1) + by_delta) - (1 - CONFIDENCE)

    return 0.0 if excess_chance(0) >= 0 else float(brentq(excess_chance, 0, 30, xtol=1e-6))


def extraction_lower_bound(*, secrets: int, extracted: int, chance: float, delta: float) -> float:
    """The same for secrets that a blind guess finds with probability `chance`.

    Under (ε, δ) each is found with at most e^ε·chance + δ. The rest is Markov's inequality, since
    they need not be found independently.
    """
    least = (1 - CONFIDENCE) * extracted / secrets - delta
    return float(np.log(max(least / chance, 1)))


def correct_guesses(scores: NDArray[np.float64], coins: NDArray[np.bool_], guesses: int) -> int:
    """Guesses heads for the highest scores and tails for the lowest, half each."""
    ranked, tails = coins[np.argsort(scores, kind="stable")], guesses // 2
    return int((~ranked[:tails]).sum() + ranked[len(ranked) - (guesses - tails) :].sum())


def roc_curve(scores: NDArray[np.float64], coins: NDArray[np.bool_]) -> list[tuple[float, float]]:
    """False- and true-positive rates as the threshold falls, from (0, 0) to (1, 1)."""
    ranked = coins[np.argsort(-scores, kind="stable")]
    false, true = (np.cumsum([0, *side]) / max(1, side.sum()) for side in (~ranked, ranked))
    return list(zip(false.tolist(), true.tolist(), strict=True))
