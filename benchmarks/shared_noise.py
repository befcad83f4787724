"""What shared noise gains, and what its masks cost.

    python benchmarks/shared_noise.py accuracy --plot docs/images/shared_noise.png
    python benchmarks/shared_noise.py cost
    python benchmarks/shared_noise.py losses --data FOLDER

`accuracy` trains on vitals sites of 50 records at ε = 1, with three in four taken to be honest.
`cost` times head rounds of 6,145 × 3 weights with and without masks, in turns, in one process.
`losses` trains NICTA with MiniLM at 20 sites, 15 of them honest, and loses none or three for good.
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

from matplotlib.figure import Figure
from scratch import scratch_homes

import fedml_ops
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.coordinator.coordinator import Round
from fedml_ops.planning import recipes
from fedml_ops.protocol.messages import Message, Train
from fedml_ops.runs.preparation import PreparedRun, prepare
from fedml_ops.runs.sites import local_sites
from fedml_ops.tasks.learner import Learner
from fedml_ops.transport import LocalTransport

_PIPELINE = Path(__file__).parent.parent / "pipelines/vitals_shared.yaml"


def started(
    sites: int, shared: bool, folder: Path, **more: Any
) -> tuple[PreparedRun, Iterator[Round]]:
    honest = math.ceil(0.75 * sites) if shared else 1
    keys = {"data.partition.sites": sites, "privacy.honest_sites": honest}
    pipeline = load_pipeline(_PIPELINE, keys | more)
    run = prepare(pipeline, local_sites(pipeline), journals=folder)
    run.coordinator.open(f"{time.time()}")
    return run, run.coordinator.rounds(run.weights, run.engine.network)


def accuracy(sites: int, shared: bool, seed: int) -> float:
    with scratch_homes() as folder:
        run, rounds = started(sites, shared, folder, seed=seed)
        *_, last = rounds
        test = run.sites.dataset.public_test
        assert test
        predicted = Learner(run.engine, test).predict(run.engine.tensors(last.weights))
        return float((predicted == test.labels).mean())


def plot_accuracy(sizes: list[int], repeats: int, file: Path | None) -> None:
    axes = Figure(figsize=(6.4, 3.6), layout="constrained").add_subplot()
    for label, shared in (("shared noise, 3 in 4 honest", True), ("each site's own noise", False)):
        found = [[accuracy(sites, shared, seed) for seed in range(repeats)] for sites in sizes]
        means = list(map(statistics.mean, found))
        print(
            label, *(f"{n}: {mean:.3f}" for n, mean in zip(sizes, means, strict=True)), flush=True
        )
        axes.plot(sizes, means, "o-", label=label)
        axes.fill_between(sizes, list(map(min, found)), list(map(max, found)), alpha=0.15)
    axes.set(xscale="log", xlabel="sites of 50 records", ylabel="test accuracy", ylim=(0.3, 1))
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_title(f"Vitals at ε = 1: mean and range of {repeats} runs")
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    if file:
        axes.figure.savefig(file, dpi=110)  # type: ignore[union-attr]


def cost(sites: int, turns: int) -> None:
    with scratch_homes() as folder:
        keys: dict[str, Any] = {
            "model": {"name": "intfloat/e5-base-v2"},
            "data.records_per_site": 10,
        }
        runs = [started(sites, shared, folder, **keys)[1] for shared in (False, True)]
        seconds: list[list[float]] = [[], []]
        sent = [0, 0]
        for _ in range(turns + 1):
            for which, rounds in enumerate(runs):
                start, record = time.perf_counter(), next(rounds).record
                seconds[which].append(time.perf_counter() - start)
                sent[which] = record.bytes_up + record.bytes_down
        ratios = [masked / plain for plain, masked in zip(*seconds, strict=True)][1:]
        print(
            f"{sites} sites: {statistics.median(ratios):.2f}× the time of an unmasked round "
            f"({statistics.median(seconds[0]):.2f} s), and {sent[1] / sent[0]:.2f}× its bytes"
        )


def with_losses(data: Path, lost: int) -> float:
    """The test accuracy. One site is lost after each quarter of the steps."""
    keys: dict[str, Any] = {
        "data.partition.sites": 20,
        "privacy.honest_sites": 15,
        "data.public": True,
    }
    keys["model.name"] = "sentence-transformers/all-MiniLM-L6-v2"
    pipeline = load_pipeline(_PIPELINE.with_name("nicta.yaml"), keys, data_folder=data)
    exchange, gone, steps = LocalTransport.exchange, set[str](), count(1)

    def partly(transport: LocalTransport, requests: Mapping[str, bytes], needed: Any = None) -> Any:
        is_step = isinstance(Message.decode(next(iter(requests.values()))).header, Train)
        if is_step and next(steps) % 10 == 0 and len(gone) < lost:
            gone.add(f"site-{len(gone) + 1}")
        return exchange(transport, {n: r for n, r in requests.items() if n not in gone})

    with (
        mock.patch.object(recipes, "may_lose", return_value=3),
        mock.patch.object(LocalTransport, "exchange", partly),
    ):
        accuracy = fedml_ops.run(pipeline).test_accuracy
    assert accuracy
    assert len(gone) == lost
    return accuracy


def losses(data: Path, repeats: int) -> None:
    with scratch_homes():
        for lost in (0, 3):
            found = [with_losses(data, lost) for _ in range(repeats)]
            print(f"{lost} lost: {statistics.mean(found):.3f}, from", *(f"{x:.3f}" for x in found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "cost", "losses"])
    parser.add_argument("--data", type=Path, default=Path(), metavar="FOLDER")
    parser.add_argument("--sites", type=int, nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if options.what == "accuracy":
        plot_accuracy(options.sites or [2, 5, 10, 20, 50, 100], options.repeats, options.plot)
    if options.what == "losses":
        losses(options.data, options.repeats)
    for sites in options.sites or [20, 100] if options.what == "cost" else ():
        cost(sites, turns=7)


if __name__ == "__main__":
    main()
