"""Finished runs, as MLflow reports them. Anyone can edit these figures; the gate reads none."""

import math
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from mlflow.entities import Run

from fedml_ops.errors import InputError
from fedml_ops.tracking.keys import TAG
from fedml_ops.tracking.store import Store

_SHORTEST_PREFIX = 6
_SITE_ACCURACY = re.compile(r"site/([^/]+)/accuracy")
_BY_ROUND = ("accuracy", "macro_f1", "accuracy_noise")


@dataclass(frozen=True)
class Summary:
    """A run, with the scores of the round whose adapter it chose."""

    id: str
    name: str
    params: dict[str, str]
    tags: dict[str, str]
    """Ours, without their prefix."""
    metrics: dict[str, float]
    sites: dict[str, float]
    """Accuracy by site."""
    site_count: int
    curve: dict[int, float]
    """Accuracy by round."""


class RunReader:
    def __init__(self, store: Store) -> None:
        self._store, self._client = store, store.client

    def named(self, reference: str) -> Run:
        """The run with this id, start of an id, or name.

        Raises:
            InputError: There is none, or more than one.
        """
        is_prefix = len(reference) >= _SHORTEST_PREFIX
        found = [
            run
            for run in self._every_run
            if run.info.run_name == reference
            or (is_prefix and run.info.run_id.startswith(reference))
        ]
        if len(found) != 1:
            problem = f"{len(found)} runs match" if found else "No run matches"
            raise InputError(
                f"{problem} {reference!r}. Give a run's id, or its first {_SHORTEST_PREFIX} "
                "characters or more; `fedml-ops ui` lists them."
            )
        return found[0]

    def of_experiment(self, name: str) -> list[Run]:
        with self._store.explaining_faults():
            known = {e.name: e.experiment_id for e in self._client.search_experiments()}
            if name not in known:
                raise InputError(f"There is no experiment {name!r}. {_known(known)}")
            return list(self._search([known[name]]))

    def of_study(self, name: str) -> list[Run]:
        studies = [run.data.tags.get(f"{TAG}study") for run in self._every_run]
        if name not in studies:
            raise InputError(f"There is no study {name!r}. {_known(filter(None, studies))}")
        return [run for run, study in zip(self._every_run, studies, strict=True) if study == name]

    def summary(self, run: Run) -> Summary:
        """Of a run against which `objection` has none."""
        id, tags = run.info.run_id, run.data.tags
        # SQL stores hand infinity back as the largest float.
        metrics = {
            k: v if v < sys.float_info.max else math.inf for k, v in run.data.metrics.items()
        }
        curve = self._history(id, "accuracy")
        sites = {found[1]: key for key in metrics if (found := _SITE_ACCURACY.fullmatch(key))}
        if (chosen := int(metrics["chosen_round"])) != max(curve, default=chosen):
            for key in metrics.keys() & {*_BY_ROUND, *sites.values()}:
                metrics[key] = self._history(id, key).get(chosen, math.nan)
        metrics = {key: value for key, value in metrics.items() if not math.isnan(value)}
        return Summary(
            id=id,
            name=run.info.run_name or id[:8],
            params=run.data.params,
            tags={key.removeprefix(TAG): tags[key] for key in tags if key.startswith(TAG)},
            metrics=metrics,
            sites={site: metrics[key] for site, key in sorted(sites.items()) if key in metrics},
            site_count=sum(key.startswith("site/") and key.endswith("/epsilon") for key in metrics),
            curve=curve,
        )

    @cached_property
    def _every_run(self) -> list[Run]:
        with self._store.explaining_faults():
            experiments = [e.experiment_id for e in self._client.search_experiments()]
            return list(self._search(experiments))

    def _search(self, experiments: list[str]) -> Iterator[Run]:
        token = None
        while True:
            page = self._client.search_runs(
                experiments, order_by=["attributes.start_time ASC"], page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def _history(self, run_id: str, key: str) -> dict[int, float]:
        with self._store.explaining_faults():
            return {m.step: m.value for m in self._client.get_metric_history(run_id, key)}


def objection(run: Run) -> str | None:
    """Why a run cannot be compared."""
    if f"{TAG}search" in run.data.tags:
        return "it is a search; --study compares its trials"
    if run.info.status != "FINISHED":
        return f"its status is {run.info.status}"
    if not run.data.metrics.keys() >= {"chosen_round", "epsilon", "parameters_total"}:
        return "it is not a training run of fedml-ops"
    return None


def _known(names: Iterable[str]) -> str:
    listed = ", ".join(sorted(set(names) - {"Default"})[:20])
    return f"The store has: {listed}." if listed else "Check FEDML_OPS_HOME or MLFLOW_TRACKING_URI."
