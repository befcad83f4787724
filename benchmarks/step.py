"""A private training step: ours beside Opacus + PEFT, and beside the matrix-product floor.

    python benchmarks/step.py --data FOLDER --json
    python benchmarks/step.py --data FOLDER --task generate

FOLDER holds sst2/ and nicta_piboso/, or is one data set's folder. Each has a train.csv with the
columns `sentence` and `label`. To generate, it holds e2e/. All contenders take turns in one
process, on the same model, trained weights, records and threads, and each ratio is the median over
the turns.
"""

import argparse
import json
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from opacus_step import MODES, opacus_step
from own_step import CLIP, DISTILBERT, LANGUAGE_MODELS, learner_for, own_step, sample

from fedml_ops.model.corpus import MicroBatchSize
from fedml_ops.model.engines.products import FrozenProduct
from fedml_ops.protocol.recipe import Compute, Precision
from fedml_ops.site.cache import ActivationCache
from fedml_ops.tables.records import Records
from fedml_ops.tasks.learner import Learner

Step = Callable[[], object]

PHYSICAL_BATCHES = (4, 8, 16, 32, 64)
PRECISIONS = {name: Compute(precision=name) for name in get_args(Precision) if name != "auto"}
"""Measured beside the default, which is `ours`."""
_CAPS = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
INSTRUCTION_SETS = {
    "avx2": dict(zip(_CAPS, ("avx2", "AVX2", "AVX2"), strict=True)),
    "avx512": dict(zip(_CAPS, ("avx512", "AVX512_CORE", "AVX512"), strict=True)),
}
RECORDS = {"sst2": 256, "nicta_piboso": 128}
E2E_RECORDS = 32


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def padded_step(learner: Learner, mode: str, size: int, records: int) -> Step:
    batches = np.split(np.arange(records), range(size, records, size))
    return opacus_step(learner.engine, learner.corpus, mode, batches, CLIP)


def fastest_opacus(learner: Learner) -> tuple[str, int]:
    """The mode and physical batch size, the size first, on half of the records."""
    records = len(learner.corpus) // 2
    padded_step(learner, "hooks", 4, 4)()
    times = {
        ("hooks", size): seconds(padded_step(learner, "hooks", size, records))
        for size in PHYSICAL_BATCHES
        if size <= records
    }
    size = min(times, key=times.__getitem__)[1]
    times |= {
        (mode, size): seconds(padded_step(learner, mode, size, records)) for mode in MODES[1:]
    }
    return min(times, key=times.__getitem__)


def floor_operations(learner: Learner) -> float:
    """Those of the frozen products of one step on real tokens.

    Each weight takes part once forwards and once backwards, the vocabulary's at the target tokens
    alone. Nothing goes back through the lowest layer's query, key and value.
    """
    backbone, corpus = learner.engine.backbone, learner.corpus
    modules = backbone.linear_modules
    sizes = {
        p: m.get_parameter("weight").numel() for p, m in modules.items() if re.search(r"\.\d+\.", p)
    }
    unused = r"\.0\..*(query|key|value|c_attn|\b[qkv]_(lin|proj))$"
    by_token = sum(size * (1 if re.search(unused, path) else 2) for path, size in sizes.items())
    is_causal = learner.engine.spec.head == "causal"
    by_target = 2 * backbone.model.get_output_embeddings().weight.numel() if is_causal else 0
    return 2.0 * (
        by_token * int(corpus.lengths.sum()) + by_target * int(corpus.target_lengths.sum())
    )


def floor_seconds(learner: Learner, precision: str) -> float:
    """At the best rate that torch reaches."""
    left, right, product = torch.randn(2048, 768), torch.randn(768, 3072), torch.empty(2048, 3072)
    frozen = FrozenProduct(right.T, None, precision)
    rounded = left.to(frozen.dtype)
    kernels: list[Step] = [
        lambda: torch.mm(left, right, out=product),
        lambda: frozen.forwards(rounded),
    ]
    quickest = min(seconds(kernel) for kernel in kernels for _ in range(8))
    return floor_operations(learner) * quickest / (2 * left.numel() * right.shape[1])


def take_turns(timers: Mapping[str, Callable[[], float]], turns: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(turns):
        for name in list(timers)[:: -1 if turn % 2 else 1]:
            times[name].append(timers[name]())
    return times


def measure(
    records: Records, model: str, layers: int | str, turns: int, precisions: Mapping[str, Compute]
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        cache = ActivationCache(Path(folder, "activations.db"), 10**9)
        learner = learner_for(records, model, layers, cache=cache)
        steps: dict[str, Step] = {
            "not_private": own_step(learner, private=False),
            "ours": own_step(learner),
        }
        for name, compute in precisions.items():
            steps[name] = own_step(learner_for(records, model, layers, compute, cache))
        for step in steps.values():
            step()  # Fills the cache.
        mode, size = fastest_opacus(learner)
        rows = np.arange(len(records))
        by_length = list(learner.corpus.micro_batches(rows, MicroBatchSize(512, 512)))
        steps["opacus"] = padded_step(learner, mode, size, len(records))
        steps["opacus_sorted"] = opacus_step(learner.engine, learner.corpus, mode, by_length, CLIP)
        timers = {name: partial(seconds, step) for name, step in steps.items()}
        timers["floor"] = partial(floor_seconds, learner, "fp32")
        timers["own_floor"] = partial(floor_seconds, learner, learner.engine.precision)
        times = take_turns(timers, turns)

    def ratio(top: str, bottom: str) -> float:
        return round(statistics.median(np.divide(times[top], times[bottom])), 3)

    result = {
        "model": model,
        "speedup": ratio("opacus", "ours"),
        **{f"speedup_{name}": ratio("opacus", name) for name in precisions},
        "speedup_over_sorted_opacus": ratio("opacus_sorted", "ours"),
        "cost_of_privacy": round(ratio("ours", "not_private") - 1, 3),
        "precision": learner.engine.precision,
        "opacus": {"mode": mode, "physical_batch": size},
        "tokens_per_record": round(learner.corpus.lengths.mean(), 1),
        "records_per_second": {
            name: round(len(records) / statistics.median(times[name]), 1) for name in steps
        },
    }
    if layers == "all":
        result["share_of_floor"] = ratio("floor", "ours")
        result["share_of_floor_at_its_precision"] = ratio("own_floor", "ours")
    return result


def cases_of(
    data: Path, task: str, model: str | None
) -> Iterator[tuple[str, Path, int, str, int | str]]:
    folders = [
        *(data / name for name in (RECORDS if task == "classify" else ["e2e"])),
        data.resolve(),
    ]
    files = [folder / "train.csv" for folder in folders if (folder / "train.csv").is_file()]
    for file in files:
        name = file.parent.name
        if task == "generate":
            for each in [model] if model else LANGUAGE_MODELS:
                yield f"{name}, {each}", file, E2E_RECORDS, each, "all"
            continue
        yield f"{name}, all layers", file, RECORDS.get(name, 128), model or DISTILBERT, "all"
        if file == files[0]:
            yield f"{name}, top 2 layers", file, RECORDS.get(name, 128), model or DISTILBERT, 2


def processor() -> dict[str, str]:
    """A virtual machine may hide the name. The family and model still give the generation."""
    file = Path("/proc/cpuinfo")
    first = file.read_text().partition("\n\n")[0] if file.exists() else ""
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", first, re.MULTILINE))
    instructions = torch.backends.cpu.get_cpu_capability()
    return {"model name": platform.processor(), **facts, "instruction set in use": instructions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--task", choices=("classify", "generate"), default="classify")
    parser.add_argument("--model", help="DistilBERT; to generate, distilgpt2 and the default")
    parser.add_argument("--records", type=int, help="in a batch; 256, 128 of NICTA or 32 of E2E")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--isa", choices=INSTRUCTION_SETS, help="use no later instructions")
    parser.add_argument("--precisions", action="store_true", help="time each precision too")
    parser.add_argument("--json", action="store_true", help="print one line")
    options = parser.parse_args()
    if options.isa and not os.environ.items() >= (cap := INSTRUCTION_SETS[options.isa]).items():
        os.execve(sys.executable, sys.orig_argv, os.environ | cap)  # Libraries read them at import.
    precisions = PRECISIONS if options.precisions else {}
    cases = {
        name: measure(
            sample(file, options.records or records), model, layers, options.turns, precisions
        )
        for name, file, records, model, layers in cases_of(
            options.data, options.task, options.model
        )
    }
    if not cases:
        parser.error(f"{options.data} holds no train.csv, nor sst2/ or e2e/ with one")
    first = next(iter(cases.values()))
    report = {key: first[key] for key in ("speedup", "share_of_floor")}
    report |= {"model": first["model"], "threads": torch.get_num_threads(), "cases": cases}
    report |= {"processor": processor(), "torch": torch.__version__}
    print(json.dumps(report, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
