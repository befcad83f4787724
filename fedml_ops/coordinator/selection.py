"""Which sites train in which round.

How many turns a site takes in each phase follows from public facts, so its noise is set before any
release and it pays for just those turns. Only their timing may depend on a released histogram.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedml_ops.protocol.recipe import Recipe

Schedule = dict[str, tuple[int, ...]]
"""The rounds of each site."""

_TRIES_A_TURN, _MOST_TRIES = 40, 20_000


def schedule(recipe: Recipe, units: Mapping[str, int]) -> Schedule:
    """The schedule for sites of these sizes. For `labels`, `by_labels` then moves its turns."""
    sites, selection = sorted(units), recipe.selection
    random = np.random.default_rng([selection.seed, len(sites)])
    count = max(1, math.ceil(selection.fraction * len(sites) - 1e-9))
    if selection.kind in ("all", "random"):
        teams = [random.choice(len(sites), count, replace=False) for _ in range(recipe.rounds)]
        return _schedule(np.array(teams), sites, order=list(units))
    turns = np.resize(random.permutation(len(sites)), (recipe.rounds, count))
    if selection.kind == "size":
        sizes = np.array([units[name] for name in sites])
        _balance(turns, recipe, lambda team: (sizes[team].mean() - sizes.mean()) ** 2)
    return _schedule(turns, sites, order=list(units))


def by_labels(
    recipe: Recipe, planned: Mapping[str, Sequence[int]], histograms: Mapping[str, Sequence[float]]
) -> Schedule:
    """`planned`, with turns traded so that each round's mix of labels is near the overall mix."""
    sites = sorted(planned)
    rounds = range(1, recipe.rounds + 1)
    turns = np.array([[i for i, name in enumerate(sites) if r in planned[name]] for r in rounds])
    counts = np.array([histograms[name] for name in sites]).clip(min=1e-9)
    overall = counts.sum(0) / counts.sum()

    def imbalance(team: NDArray[np.int64]) -> float:
        pooled = counts[team].sum(0)
        return float(np.square(pooled / pooled.sum() - overall).sum())

    _balance(turns, recipe, imbalance)
    return _schedule(turns, sites, order=list(planned))


def _balance(
    turns: NDArray[np.int64], recipe: Recipe, imbalance: Callable[[NDArray[np.int64]], float]
) -> None:
    """Swaps sites between nearby rounds of one phase wherever that lowers the imbalance."""
    random = np.random.default_rng(recipe.selection.seed)
    cycle = math.ceil((turns.max() + 1) / turns.shape[1])
    if cycle == 1:
        return
    for index in range(len(recipe.phases)):
        rounds = recipe.rounds_of(index)
        teams = turns[rounds.start - 1 : rounds.stop - 1]
        limits = len(teams), cycle, teams.shape[1], teams.shape[1]
        tries = random.integers(limits, size=(min(_TRIES_A_TURN * teams.size, _MOST_TRIES), 4))
        for early, gap, i, j in tries:
            first, second = teams[early], teams[min(early + gap + 1, len(teams) - 1)]
            if first[i] in second or second[j] in first:
                continue
            before = imbalance(first) + imbalance(second)
            first[i], second[j] = second[j], first[i]
            if imbalance(first) + imbalance(second) > before:
                first[i], second[j] = second[j], first[i]


def _schedule(turns: NDArray[np.int64], sites: Sequence[str], order: Sequence[str]) -> Schedule:
    """Row r of `turns` holds the positions in `sites` of those that train in round r + 1."""
    joined: dict[str, list[int]] = {name: [] for name in order}
    for round, team in enumerate(turns.tolist(), 1):
        for position in team:
            joined[sites[position]].append(round)
    return {name: tuple(rounds) for name, rounds in joined.items()}
