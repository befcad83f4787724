"""What the audit finds on the real training path, and on paths that are broken on purpose.

python benchmarks/audit_power.py
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

import fedml_ops
from fedml_ops.model.engines import base
from fedml_ops.privacy.noise import Mechanism
from fedml_ops.protocol.release import Release

PIPELINE = Path(__file__).parent.parent / "pipelines/audit.yaml"


def no_noise(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(Release, "deviation", property(lambda release: 0.0))


def no_clipping(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(base, "clip_factors", lambda norms, clip: torch.ones_like(norms))


def noise_divided_twice(patch: pytest.MonkeyPatch) -> None:
    """The noise is scaled for a mean and added to the sum, which is then divided again."""
    step = Mechanism.step

    def faulty(mechanism: Mechanism, units: int, clipped_sum: Callable[..., Any], *_: int) -> Any:
        sums = []

        def remembered(*draw: Any) -> Any:
            sums.append(clipped_sum(*draw))
            return sums[0]

        noised = step(mechanism, units, remembered)
        return sums[0] + (noised - sums[0]) / (mechanism.release.sampling_rate * units)

    patch.setattr(Mechanism, "step", faulty)


FAULTS = (no_noise, no_clipping, noise_divided_twice)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    cases = [*((None, epsilon) for epsilon in (1, 3, 8)), *((fault, 1) for fault in FAULTS)]
    rows = []
    for fault, epsilon in cases:
        with pytest.MonkeyPatch.context() as patch:
            if fault:
                fault(patch)
            result = fedml_ops.audit(PIPELINE, overrides={"privacy.epsilon": epsilon}, guesses=100)
        name = fault.__name__ if fault else "real"
        rows.append({"engine": name, **result.model_dump()})
        if not options.json:
            print(
                f"{name:20} claimed {result.epsilon_claimed:.2f}  lower {result.epsilon_lower:.2f}"
                f"  right {result.correct}/{result.guesses}  AUC {result.auc:.3f}"
            )
    if options.json:
        print(json.dumps({"rows": rows}))


if __name__ == "__main__":
    main()
