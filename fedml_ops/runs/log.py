"""What a federated run logs, and when."""

import hashlib
import json
import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from mlflow.entities import Dataset, DatasetInput, InputTag

from fedml_ops.config.data import DataConfig, is_file_location
from fedml_ops.config.loading import flatten
from fedml_ops.config.pipeline import Pipeline
from fedml_ops.config.requirements import RequirementCheck
from fedml_ops.coordinator.events import RoundRecord
from fedml_ops.model.adapter import trained_parts
from fedml_ops.protocol.release import SitePlan
from fedml_ops.protocol.reports import Lineage, SignedReport, SiteReport
from fedml_ops.registry.files import sha256
from fedml_ops.reporting import html, markdown
from fedml_ops.reporting.charts import HeatMap, Plot
from fedml_ops.reporting.png import png
from fedml_ops.reporting.spreadsheet import csv_bytes
from fedml_ops.runs import plots
from fedml_ops.runs.results import BeforeAndAfter, RunPlan, RunResult
from fedml_ops.tasks import task_named, task_of
from fedml_ops.tasks.base import PublicResult
from fedml_ops.tracking import budget_page, names, privacy_record
from fedml_ops.tracking.links import run as run_page
from fedml_ops.tracking.names import round_folder
from fedml_ops.tracking.privacy_record import PrivacyRecord
from fedml_ops.tracking.tracked_run import TrackedRun

_MOST_NAMED_SITES = 6
_SAMPLES, _SAMPLES_PAGE = "samples.json", "samples.html"
_LIBRARIES = ("fedml-ops", "torch", "transformers", "peft", "opacus", "dp-accounting", "mlflow")


class RunLog:
    def __init__(self, run: TrackedRun, plan: RunPlan, lineage: Lineage) -> None:
        self._run, self._plan, self._lineage = run, plan, lineage
        self._labels, self._task = plan.recipe.model.labels, task_named(plan.recipe.model.task)
        self._pages = {"Plots": "plots/time.png", "Releases": privacy_record.FILE}
        self._budget_page = budget_page.page_path(run.store)  # Now, since the store may go down.
        parent = run.store.find_run(lineage[-1].run_id) if lineage else None
        self._parent_page = parent and run_page(parent.info.experiment_id, parent.info.run_id)

    @property
    def _training(self) -> tuple[str, str]:
        model, sites = self._plan.recipe.model, list(self._plan.sites)
        trained = trained_parts(model)
        where = ", ".join(sites) if len(sites) <= _MOST_NAMED_SITES else f"{len(sites)} sites"
        unit = self._plan.sites[sites[0]].plan.unit.removeprefix("group:")
        return "Trains", f"{trained} on {model.name} at {where}; the unit is each {unit}"

    def started(self, pipeline: Pipeline, facts: Mapping[str, str]) -> None:
        """Comes before any budget is spent, and so also proves that artifacts can be stored."""
        recipe = self._plan.recipe
        budget_page.require_access(self._run.store)
        config = yaml.safe_dump(pipeline.to_log(), sort_keys=False, allow_unicode=True)
        self._run.log_files({"pipeline.yaml": config.encode()})
        self._run.log_params(_params(pipeline, self._plan))
        plans = (site.plan for site in self._plan.sites.values())
        self._run.log_inputs(dataset_inputs(pipeline.data, plans, self._labels))
        self._run.describe(
            markdown.description([self._training, ("Planned", self._plan.in_words())])
        )
        self._run.log_tags(
            {
                "private": str(recipe.guarantee.epsilon is not None).lower(),
                "public_data": str(self._plan.public_data).lower(),
                "repeatable_noise": str(recipe.guarantee.repeatable_seed is not None).lower(),
                "unit": pipeline.data.unit,
                "model_revision": recipe.model.revision or "local folder",
                "model_sha256": recipe.model.fingerprint,
                "version.python": platform.python_version(),
                **{f"version.{name}": version(name) for name in _LIBRARIES},
                **facts,
                **({"lineage": " ".join(g.run_id for g in self._lineage)} if self._lineage else {}),
            }
        )
        self._run.log_metrics(
            {
                "parameters_trained": self._plan.trained_parameters,
                "parameters_total": self._plan.total_parameters,
                "baseline_random": self._task.chance(len(self._labels)),
            }
        )

    def round(self, record: RoundRecord, adapter: Mapping[str, bytes], ended_at: float) -> None:
        self._run.log_metrics(names.round_metrics(record, self._labels), record.round, ended_at)
        files = {f"adapter/{name}": content for name, content in adapter.items()}
        files["round.json"] = record.model_dump_json(indent=1).encode()
        self._run.log_files(files, round_folder(record.round))

    def spending(
        self,
        reports: Mapping[str, SignedReport],
        reserved: Mapping[str, SitePlan],
        rounds_done: int,
    ) -> PrivacyRecord:
        recipe = self._plan.recipe
        record = PrivacyRecord.of(recipe.guarantee, reports, reserved, recipe, self._lineage)
        self._run.log_spending(record)
        released = {name: signed.read().histogram for name, signed in reports.items()}
        if histograms := {name: counts for name, counts in released.items() if counts}:
            sites = {name: counts.model_dump() for name, counts in histograms.items()}
            document = {"format_version": 1, "labels": self._labels, "sites": sites}
            self._run.log_files({"label_histogram.json": json.dumps(document, indent=1).encode()})
            self._draw(plots.label_charts(histograms, self._labels))
        last = max((row.round for row in record.rounds), default=0)
        if last > rounds_done or not rounds_done:
            self._run.log_metrics({"epsilon": record.epsilon}, step=last)
        return record

    def requirements(self, checks: Sequence[RequirementCheck], warnings: Sequence[str]) -> None:
        if not checks:
            return
        words = {True: "met", False: "not met", None: "not known"}
        tags = {f"requirement.{check.requirement}": words[check.met] for check in checks}
        self._run.log_tags(tags | {"requirements_met": str(all(v.met for v in checks)).lower()})
        listed = [json.loads(check.model_dump_json()) for check in checks]
        document = {"format_version": 1, "requirements": listed, "warnings": warnings}
        self._run.log_files({"requirements.json": json.dumps(document, indent=1).encode()})

    def finished(
        self,
        result: RunResult,
        rounds: Sequence[RoundRecord],
        adapter: Mapping[str, bytes],
        speed: Mapping[str, float],
    ) -> None:
        metrics = {"chosen_round": result.round, "bytes_total": result.bytes, **speed}
        metrics["train_seconds"] = result.train_seconds
        if result.parent:
            metrics["run_epsilon"] = result.run_epsilon
        if result.accuracy is not None:
            metrics["chosen_accuracy"] = result.accuracy
        if test := result.test_scores:
            metrics |= names.score_metrics(test, self._labels, "test_")
        if (scores := test or rounds[-1].scores) and (
            share := self._task.majority_accuracy(scores)
        ):
            metrics["baseline_majority"] = share
        self._run.log_files(adapter, "adapter")
        self._run.log_metrics(metrics)
        self._run.log_adapter(adapter, result.round)
        facts = [*result.report(), ("Total as of", f"when this run ended at {self._run.moment}")]
        pages = self._pages | ({"Plots": "plots/accuracy.png"} if result.scores else {})
        links = [(title, self._run.path(artifact)) for title, artifact in pages.items()]
        links += [("Parent", self._parent_page)] if self._parent_page else []
        links += [("Privacy budget today", self._budget_page)] if self._budget_page else []
        self._run.describe(markdown.description([*facts, self._training], links, result.in_brief()))

    def plots(self, rounds: Sequence[RoundRecord], result: RunResult) -> None:
        charts = plots.round_charts(rounds, self._task)
        if (scores := result.test_scores or result.scores) and scores.by_class:
            source = "the public test set" if result.test_scores else "validation"
            charts["classes.png"] = plots.class_chart(scores, self._labels, source)
        self._draw(charts)

    def _draw(self, charts: Mapping[str, Plot | HeatMap]) -> None:
        self._run.log_files({name: png(chart) for name, chart in charts.items()}, "plots")

    def public_result(
        self, result: PublicResult, base: PublicResult | None, *, is_test: bool
    ) -> None:
        source = f"the public {'test' if is_test else 'validation'} set"
        if table := result.confusion:
            counts = zip(self._labels, table[1].tolist(), strict=True)
            cells = [
                {"label": name} | dict(zip(table[0], row, strict=True)) for name, row in counts
            ]
            self._run.log_files({"confusion.csv": csv_bytes(cells)})
            self._draw({"confusion.png": plots.confusion_chart(table, self._labels, source)})
        if result.highlights:
            page = html.template("highlights.html").render(
                title=f"{self._run.name}, on {source}", labels=self._labels, texts=result.highlights
            )
            self._run.log_files({_SAMPLES_PAGE: page.encode(errors="replace")})
            self._pages["Samples"] = _SAMPLES_PAGE
        if base:
            self._side_by_side(result, base, source)
        if not is_test:
            exact = (metric.name for metric in self._task.metrics if metric.public_only)
            self._run.log_metrics({name: result.scores[name].value for name in exact})

    def _side_by_side(self, result: PublicResult, base: PublicResult, source: str) -> None:
        pairs = zip(result.samples, base.samples, strict=True)
        rows = [{**own, "base_output": before["output"]} for own, before in pairs]
        self._run.log_table(_SAMPLES, rows)
        self._run.log_metrics({f"base_{k}": one.value for k, one in base.scores.metrics.items()})
        keys = ("prompt", "base_output", "output", "target")
        page = html.template("samples.html").render(
            title=f"{self._run.name}, on {source}",
            blocks=[BeforeAndAfter(base=base.scores, trained=result.scores).table(self._task)],
            most_rows=None,
            rows=[[row[key] for key in keys] for row in rows],
        )
        self._run.log_files({_SAMPLES_PAGE: page.encode()})
        self._pages["Before and after"] = _SAMPLES_PAGE

    def scored_on(self, pipeline: Pipeline, reports: Mapping[str, SiteReport]) -> None:
        """Tags that are equal for runs that were scored on the same records, by public facts."""
        data, units = pipeline.data, sum(r.plan.size.validation for r in reports.values())
        drawn = (data.synthetic or data.sample) and (pipeline.seed, data.sample, len(reports))
        owners: object = sorted({(r.ledger, r.accounts) for r in reports.values()}, key=repr)
        if data.synthetic or data.public:
            owners = [path.name for path in data.private_files]
        own = (owners, units, data.unit, self._plan.validation_share, drawn)
        facts = {
            "scored_on": _public_file(data.public_validation) or own,
            "tested_on": _public_file(data.public_test) or (data.synthetic and drawn),
        }
        digests = {
            k: hashlib.sha256(repr(v).encode()).hexdigest()[:12] for k, v in facts.items() if v
        }
        self._run.log_tags(digests)


def _public_file(path: Path | None) -> str | None:
    """Its hash; or its name, if it is no local file."""
    if path is None:
        return None
    return sha256(path) if is_file_location(path) and path.is_file() else str(path)


def _params(pipeline: Pipeline, plan: RunPlan) -> dict[str, Any]:
    """Every key, with the value that was derived where the pipeline gave none."""
    recipe, last = plan.recipe, plan.recipe.phases[-1]
    derived = flatten(
        {
            "data": {"validation": plan.validation_share},
            "model": recipe.model.model_dump(mode="json"),
            "training": last.model_dump()
            | {
                "rounds": recipe.rounds,
                "head_rounds": sum(phase.rounds for phase in recipe.phases if not phase.lora),
                "batch_size": last.batch_size or "full",
                "metric": recipe.metric,
            },
            "privacy": {
                "delta": recipe.guarantee.delta,
                "clip": last.clip,
                "centre_share": recipe.centre_share,
                "histogram_share": recipe.histogram_share,
            },
        }
    )
    derived["data.labels"] = list(recipe.model.labels)
    stated = pipeline.requirements.model_dump(exclude_unset=True)
    given = flatten(pipeline.to_log(defaults=True) | {"requirements": stated})
    usual = (
        task_of(pipeline).model_config(pipeline).model_dump(mode="json", exclude={"name", "rank"})
    )
    given |= flatten({"model": usual | {"head": recipe.model.head}})
    filled = {k: derived.get(k, v) if v is None or v == [] else v for k, v in given.items()}
    return filled | {"all_aggregations": recipe.aggregations}


def dataset_inputs(
    config: DataConfig, plans: Iterable[SitePlan], labels: tuple[str, ...]
) -> list[DatasetInput]:
    inputs = [
        _input(
            plan.site,
            "training",
            {"unit": plan.unit, "labels": len(labels), "public": plan.public}
            | {"training_units": plan.size.train, "validation_units": plan.size.validation},
        )
        for plan in plans
    ]
    for context, path in (("validation", config.public_validation), ("test", config.public_test)):
        if path:
            facts = {"file": path.name, "labels": len(labels), "public": True}
            inputs.append(_input(f"public {context}", context, facts))
    return inputs


def _input(name: str, context: str, facts: dict[str, object]) -> DatasetInput:
    profile = json.dumps(facts, ensure_ascii=False)
    digest = hashlib.sha256(f"{name} {profile}".encode()).hexdigest()[:8]
    dataset = Dataset(name, digest, "code", json.dumps({"tags": {}}), profile=profile)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", context)])
