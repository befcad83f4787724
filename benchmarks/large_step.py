"""A private step of a large model on a GPU, beside PEFT without privacy and beside Opacus.

    python benchmarks/large_step.py
    python benchmarks/large_step.py --shape tiny --records 8 --tokens 128   # tries it on a CPU

The others compute in bf16, on length-sorted batches of the quickest size that fits. All take turns
in one process, with the default adapter. For 8 billion weights it needs a card of 80 GB.
"""

import argparse
import dataclasses
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from opacus_step import MODES, PLAIN, opacus_step
from own_step import CLIP, causal_spec, own_step
from random_model import REAL_SHAPES, SHAPES, random_model
from step import Step, floor_operations, seconds, take_turns

from fedml_ops.model import devices
from fedml_ops.model.backbone import Backbone, load_backbone
from fedml_ops.model.corpus import MicroBatchSize, unlabelled
from fedml_ops.model.engines import checked_engine
from fedml_ops.privacy.noise import Mechanism, Randomness
from fedml_ops.protocol.recipe import Compute
from fedml_ops.protocol.release import Release
from fedml_ops.tasks.learner import Learner

SMALL_CARD_BYTES = 24e9
BATCH_TOKENS = (2048, 4096, 8192, 16_384)


def learner_of(backbone: Backbone, lengths: list[int], longest: int) -> Learner:
    """Records of about these lengths in tokens, of which half are the target."""
    tokenizer, random = backbone.tokenizer, np.random.default_rng(0)
    words = [w for w in map(tokenizer.decode, range(len(tokenizer))) if w[:1] == " "]
    words = [word for word in words if word[1:].isalpha() and len(tokenizer.encode(word)) == 1]
    prompts, targets = (["".join(random.choice(words, n // 2)) for n in lengths] for _ in range(2))
    records = unlabelled([(prompt,) for prompt in prompts])
    compute = Compute(precision="auto" if backbone.device.type == "cuda" else "bf16")
    engine = checked_engine(
        backbone, causal_spec(backbone, longest), compute, None, None, lora=True
    )
    return Learner(engine, dataclasses.replace(records, labels=np.array(targets, object)))


def on_a_small_card(backbone: Backbone, longest: int) -> dict[str, Any]:
    """The engine sizes itself to 24 GB, and takes a step on records of the longest length."""
    share = SMALL_CARD_BYTES / torch.cuda.get_device_properties(backbone.device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, share))
    learner = learner_of(backbone, [longest] * 16, longest)
    step = own_step(learner)
    taken = min(seconds(step) for _ in range(2))
    torch.cuda.set_per_process_memory_fraction(1.0)
    return {
        "peak_mb": devices.peak_gpu_memory_mb(backbone.device),
        "tokens_per_second": round(learner.corpus.lengths.sum() / taken),
        **settings_of(learner),
    }


def settings_of(learner: Learner) -> dict[str, Any]:
    names = "name", "precision", "tokens", "checkpoints", "one_at_a_time"
    return {name: getattr(learner.engine, name) for name in names}


def quickest(learner: Learner, plain: Backbone, modes: tuple[str, ...]) -> Step:
    """The step in the mode and with the batches that are quickest on the longest records."""
    corpus, rates = learner.corpus, {}
    make = partial(opacus_step, learner.engine, corpus, clip=CLIP, plain=plain)
    for mode, tokens in product(modes, BATCH_TOKENS):
        batches = list(corpus.micro_batches(np.arange(len(corpus)), MicroBatchSize(tokens, tokens)))
        gc.collect()
        with suppress(torch.OutOfMemoryError):
            taken = min(map(seconds, [make(mode, batches[-2:])] * 2))
            rate = corpus.lengths[np.concatenate(batches[-2:])].sum() / taken
            rates[rate] = mode, batches
    return make(*rates[max(rates)])


def product_rate(backbone: Backbone) -> float:
    """Operations a second, of the model's widest layer in bf16."""
    like = {"dtype": torch.bfloat16, "device": backbone.device}
    x = torch.randn(8192, backbone.width, **like)  # type: ignore[call-overload]
    weight = x.new_empty(backbone.config.intermediate_size, backbone.width).normal_()
    products = partial(seconds, lambda: [(x @ weight.T).shape for _ in range(20)])
    return float(20 * 2 * len(x) * weight.numel() / min(products() for _ in range(3)))


def largest_influence(learner: Learner) -> float:
    """How far taking one record out moves the clipped sum, over the clip. It must be 1."""
    engine, clip = learner.engine, 1e-3
    weights = engine.tensors(engine.starting_weights(0))  # type: ignore[attr-defined]
    trained, units = (
        engine.network.trained_names(lora=True),
        np.arange(min(24, len(learner.corpus))),
    )
    total: Callable[[Any], torch.Tensor] = partial(
        learner.gradient_sum, weights=weights, trained=trained, clip=clip
    )
    whole = total(units)
    return max(float((whole - total(np.delete(units, at))).norm()) / clip for at in (0, 3, -1))


def noise_seconds(size: int, busy: float) -> float:
    """What noise adds to a step whose gradients keep the GPU `busy` for so many seconds."""
    release = Release(kind="gradient", round=1, sigma=1, clip=CLIP)

    def gradients(*_: object) -> Any:
        time.sleep(busy)
        return np.zeros(size, np.float32)

    return seconds(lambda: Mechanism(release, Randomness()).step(1, gradients, size)) - busy


def measure(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    backbone = load_backbone(str(folder), head="causal", placement=devices.for_training("auto"))
    device, longest = backbone.device, options.tokens
    small = on_a_small_card(backbone, longest) if device.type == "cuda" else None
    gc.collect()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    plain = dataclasses.replace(backbone, model=model.requires_grad_(False).to(device))
    lengths = np.random.default_rng(0).integers(longest // 8, longest // 2, options.records)
    learner = learner_of(backbone, lengths.tolist(), longest)
    network = learner.engine.network
    size = sum(network.weights[name].numel() for name in network.trained_names(lora=True))
    steps = {
        "ours": own_step(learner),
        "peft": quickest(learner, plain, (PLAIN,)),
        "opacus": quickest(learner, plain, MODES),
    }
    steps["ours"]()
    timers = {name: partial(seconds, step) for name, step in steps.items()}
    timers["floor"] = partial(lambda: floor_operations(learner) / product_rate(backbone))
    timers["noise"] = partial(noise_seconds, size, seconds(steps["ours"]))
    times, tokens = take_turns(timers, options.turns), learner.corpus.lengths.sum()
    ratios = {k: round(statistics.median(np.divide(v, times["ours"])), 3) for k, v in times.items()}
    return {
        "device": devices.device_name(device),
        "tokens_per_second": {k: round(tokens / statistics.median(times[k])) for k in steps},
        "speedup_over_peft_without_privacy": ratios["peft"],
        "speedup_over_opacus": ratios["opacus"],
        "share_of_floor": ratios["floor"],
        "trained_weights": size,
        "noise_as_share_of_step": ratios["noise"],
        "influence_of_a_record_over_clip": round(largest_influence(learner), 5),
        "engine": settings_of(learner),
        "within_24_gb": small,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=REAL_SHAPES[-1])
    parser.add_argument("--models", type=Path, help="keeps the checkpoints for the next time")
    parser.add_argument("--records", type=int, default=64, help="in a step")
    parser.add_argument("--tokens", type=int, default=2048, help="records have an eighth to half")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_model(options.shape, options.models or Path(scratch))
        print(json.dumps({options.shape: measure(folder, options)}, indent=2))


if __name__ == "__main__":
    main()
