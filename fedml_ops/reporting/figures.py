"""How a figure is written, alike at the terminal, in MLflow and in a notebook."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import groupby


def epsilon(value: float) -> str:
    """Three decimals, rounded up."""
    return "∞" if math.isinf(value) else f"{math.ceil(round(value * 1000, 6)) / 1000:.3f}"


def score(value: float | None) -> str:
    """Without an interval. `Estimate` writes one with it."""
    return "–" if value is None else f"{value:.3f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rounds(number: int, aggregations: int) -> str:
    return count(number, "round") + (
        f" with {aggregations:,} aggregations" * (aggregations > number)
    )


def absences(by_site: Mapping[str, Sequence[int]]) -> str:
    """Such as `icu in rounds 2–4, 7`. Each site's rounds are in order."""

    def spans(rounds: Sequence[int]) -> str:
        runs = [[n for _, n in run] for _, run in groupby(enumerate(rounds), lambda x: x[1] - x[0])]
        return ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else f"{run[0]}" for run in runs)

    each = (f"{s} in round{'s' * (len(own) > 1)} {spans(own)}" for s, own in by_site.items() if own)
    return "; ".join(each)


def size(count: float) -> str:
    return f"{count / 1e6:,.2f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def duration(seconds: float) -> str:
    unit, length = ("h", 3600) if seconds >= 5400 else ("min", 60) if seconds >= 90 else ("s", 1)
    return f"{max(1, float(f'{seconds / length:.2g}')):,g} {unit}"


def moment(when: datetime | None = None) -> str:
    """By default, now."""
    return f"{(when or datetime.now(UTC)).astimezone(UTC):%Y-%m-%d %H:%M} UTC"
