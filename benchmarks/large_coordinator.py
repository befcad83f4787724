"""The time and peak memory of all that a real federation's coordinator does with a large model.

    python benchmarks/large_coordinator.py --shape llama-3.1-8b

It hashes and checks the model, makes the adapter's starting weights, and computes the logits that
`register` compares with the sites'.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from own_step import causal_spec
from random_model import REAL_SHAPES, SHAPES, random_model

from fedml_ops.common import process
from fedml_ops.model.backbone import load_backbone
from fedml_ops.model.engines import checked_engine
from fedml_ops.protocol.recipe import Compute
from fedml_ops.serving.placement import LIGHT
from fedml_ops.tasks.learner import starting_weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=REAL_SHAPES[-1])
    parser.add_argument("--models", type=Path, help="keeps the checkpoints for the next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_model(options.shape, options.models or Path(scratch))
        start = time.perf_counter()
        backbone = load_backbone(str(folder), head="causal", placement=LIGHT)
        parts = backbone, causal_spec(backbone), Compute(precision="fp32")
        engine = checked_engine(*parts, None, None, lora=False, longest=64)
        engine.probe_logits(engine.tensors(starting_weights(engine, 0, None)))
        seconds = round(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "peak_mb": process.peak_memory_mb()}))


if __name__ == "__main__":
    main()
