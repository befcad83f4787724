"""Which sites train in which round. It is settled before the run, so each pays for just those."""

import math
from collections.abc import Sequence

import numpy as np


def schedule(
    sites: Sequence[str], *, rounds: int, fraction: float, seed: int
) -> dict[str, tuple[int, ...]]:
    """The rounds of each site, drawn at random from the public `seed`."""
    random = np.random.default_rng([seed, len(sites)])
    count = max(1, math.ceil(fraction * len(sites) - 1e-9))
    joined: dict[str, list[int]] = {name: [] for name in sites}
    for round in range(1, rounds + 1):
        for name in random.choice(sorted(sites), count, replace=False):
            joined[name].append(round)
    return {name: tuple(rounds) for name, rounds in joined.items()}
