"""Clipping: the step that bounds what one unit can change."""

from collections.abc import Sequence

import torch
from torch import Tensor

_UNDERFLOW = 1e-15
"""The most that a float32 norm can lack because the squares of its entries underflow."""


def clip_factors(norms: Tensor, clip: float | None) -> Tensor:
    """What scales each norm to at most `clip`; 0 for a norm that is not finite."""
    factors = torch.ones_like(norms) if clip is None else (clip / (norms + _UNDERFLOW)).clamp(max=1)
    return factors.masked_fill(~norms.isfinite(), 0)


def clipped_sum(parts: Sequence[Tensor], clip: float | None) -> Tensor:
    """Clips each unit's vector, which is row `u` of all `parts` together, and sums the units."""
    rows = [part.flatten(1) for part in parts]
    norms = torch.stack([row.norm(dim=1) for row in rows]).norm(dim=0)
    if not norms.isfinite().all():
        rows = [row.nan_to_num(0, 0, 0) for row in rows]
    factors = clip_factors(norms, clip)
    return torch.cat([factors @ row for row in rows])
