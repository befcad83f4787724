"""From guesses about fair coins to a lower bound on ε (Steinke, Nasr and Jagielski 2023)."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

CONFIDENCE = 0.95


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
