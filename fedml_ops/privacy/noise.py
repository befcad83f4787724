"""The randomness behind noise and sampling.

It comes from the operating system. torch's CPU generator keeps only 32 bits of its seed, and a
run's `seed` is logged, so either would let a reader subtract the noise.
"""

import hashlib
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from fedml_ops.protocol.release import Release

_GRID_BITS, _TAIL = 8, 2.0**-26
_PART = 1 << 16
"""Numbers that are worked on at once, which fit in a processor's cache."""


def grid(deviation: float) -> float:
    """The spacing of released numbers: a power of two, 256 to 512 times below the deviation.

    A sampler reaches only some floats, so the low bits of a noised value would tell which exact
    value it came from (Mironov 2012). Rounding is post-processing, and leaves ε as it is.

    It also is for a sum of shares that are each rounded. On a grid this fine, such a sum is
    distributed as the exact sum plus independent uniform errors, rounded (Widrow's theorem). The
    two differ by terms of order exp(−π²·256²/2).
    """
    return 2.0 ** (math.floor(math.log2(deviation)) - _GRID_BITS)


class Randomness:
    """Uniform and normal draws from a source of random bytes."""

    def __init__(self, read: Callable[[int], bytes] = os.urandom) -> None:
        self._read = read

    @classmethod
    def repeatable(cls, *seed: object) -> "Randomness":
        """Draws that anyone who knows `seed` can repeat, and that therefore protect nothing."""
        digest = hashlib.sha256(repr(seed).encode()).digest()
        return cls(np.random.default_rng(int.from_bytes(digest)).bytes)

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Draws from the open interval (0, 1)."""
        bits = np.frombuffer(self._read(8 * count), dtype="<u8") >> np.uint64(12)
        return (bits + 0.5) * 2.0**-52

    def normal(self, count: int) -> NDArray[np.float64]:
        draws = np.empty(count)
        parts = _parts(draws)
        if self._read is os.urandom and len(parts) > 1:  # Any other source must be read in order.
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                list(threads.map(self._fill, parts))
        else:
            list(map(self._fill, parts))
        return draws

    def _fill(self, draws: NDArray[np.float64]) -> None:
        """52 random bits reach only 8.2 deviations, so a draw far out in a tail gets more bits."""
        uniform = self.uniform(len(draws))
        ndtri(uniform, out=draws)
        for at in np.flatnonzero(np.minimum(uniform, 1 - uniform) < _TAIL):
            mass = _TAIL
            while (finer := self.uniform(1)[0]) < _TAIL:
                mass *= _TAIL
            draws[at] = math.copysign(ndtri(mass * finer), draws[at])


def _parts(numbers: NDArray[np.floating]) -> list[NDArray[Any]]:
    return np.split(numbers, range(_PART, len(numbers), _PART))


class Mechanism:
    """Runs the steps of a release, with exactly the sampling and noise that it is priced for."""

    def __init__(
        self, release: Release, randomness: Randomness, present: NDArray[np.bool_] | None = None
    ) -> None:
        """A unit that is not `present` is drawn like any other, and adds zero."""
        self.release, self._present = release, present
        self._randomness = randomness
        self._steps_left = release.steps

    def step(
        self,
        units: int,
        clipped_sum: Callable[[NDArray[np.int64], float | None], NDArray[np.floating]],
        size: int = 0,
    ) -> NDArray[np.float64]:
        """Draws a batch from `units` units and returns its noised sum, on the `grid`.

        `clipped_sum(batch, clip)` must add up one vector a unit, each of norm at most `clip`.
        It is called for an empty batch too. If the vectors' `size` is given and large, the noise is
        drawn meanwhile.
        """
        if self._steps_left == 0:
            raise RuntimeError("more steps were asked for than the ledger has charged")
        self._steps_left -= 1
        batch = self._draw(units)
        if self._present is not None:
            batch = batch[self._present[batch]]
        if not (deviation := self.release.deviation):
            return clipped_sum(batch, self.release.clip).astype(np.float64)
        with ThreadPoolExecutor(1) as thread:
            early = thread.submit(self._randomness.normal, size) if size > _PART else None
            total = clipped_sum(batch, self.release.clip)
            noised = early.result() if early else self._randomness.normal(total.size)
        spacing = grid(deviation)
        for part, exact in zip(_parts(noised), _parts(total.ravel()), strict=True):
            part[:] = np.rint((exact + deviation * part) / spacing) * spacing
        return noised.reshape(total.shape)

    def _draw(self, units: int) -> NDArray[np.int64]:
        release = self.release
        if release.sampler == "full":
            return np.arange(units)
        # More units make a fixed batch cheaper for each, but a truncated one dearer.
        if release.sampler == "truncated" and units > (release.units or 0):
            raise RuntimeError("the batch would be drawn from more units than were priced")
        lots = self._randomness.uniform(max(units, release.units or 0))
        batch = np.flatnonzero(lots < (1 if release.sampler == "fixed" else release.sampling_rate))
        if release.max_batch is not None and len(batch) > release.max_batch:
            # Whoever is in the batch, their lots are in a uniformly random order.
            kept = np.argpartition(lots[batch], release.max_batch)[: release.max_batch]
            batch = np.sort(batch[kept])
        return batch[batch < units]
