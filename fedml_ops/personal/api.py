"""From a federated model and one site's records to a personal model in a folder."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedml_ops.common.errors import InputError, writing
from fedml_ops.config.federation import SiteFile
from fedml_ops.config.pipeline import Pipeline, PipelineSource
from fedml_ops.config.settings import Settings
from fedml_ops.model.adapter import NO_GUARANTEE, adapter_weights
from fedml_ops.model.backbone import backbone_of
from fedml_ops.model.continuation import carried_over, label_positions
from fedml_ops.model.devices import for_training
from fedml_ops.model.engines import Engine, checked_engine
from fedml_ops.personal.records import OwnRecords, chosen_site, pipeline_of
from fedml_ops.personal.results import MODELS, Personalization
from fedml_ops.personal.tuning import tuner_for
from fedml_ops.planning import recipes
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.scores import Estimate, Scores
from fedml_ops.registry import files, forms, public
from fedml_ops.registry.locations import withdrawal_note
from fedml_ops.registry.trained import TrainedModel, open_model
from fedml_ops.reporting import markdown
from fedml_ops.runs.results import ScoredAndTested
from fedml_ops.site.local import LocalSites
from fedml_ops.site.server import backbone_for
from fedml_ops.tables.records import Records
from fedml_ops.tasks import task_of
from fedml_ops.tasks.learner import Learner
from fedml_ops.tasks.paired import exact_pair


def personalize(
    model: Any,
    pipeline: PipelineSource,
    *,
    output: Path | str,
    site: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_folder: Path | str | None = None,
    on_records: Callable[[int], None] = lambda count: None,
) -> Personalization:
    """Tunes a trained model on one site's records, without noise, and compares it with two others.

    Nothing leaves the site, so it costs no ε and logs nothing. The model that it writes has no
    privacy guarantee, and is as private as the records.

    Args:
        model: A registered model, an export or a run.
        pipeline: As for `run`, or a real site's own file. No other site's file is opened.
        output: A new folder, which `predict` and `serve` then take.
        site: Its name in the pipeline. It may be left out if there is only one.
        overrides: Values by dotted key, such as `{"data.public_test": "test.csv"}`.
        data_folder: Where the pipeline's data paths start, if not beside its file.
        on_records: Called with the number of records that the model has just read.

    Raises:
        InputError: A key, a file, the site or the model is wrong, or `output` is taken.
        RefusedError: The model does not verify, was revoked, or is a personal one.
    """
    settings, target = Settings.load(), Path(output).expanduser().absolute()
    if target.resolve().is_relative_to(settings.home.resolve()):
        raise InputError(
            f"--output {output} is in {settings.home}, which is shared. Choose another."
        )
    loaded, site_file = pipeline_of(pipeline, site, overrides, data_folder)
    with files.staging(target) as scratch:
        parent = open_model(model)
        sites = _sites(loaded, parent, settings)
        site = chosen_site(site, sites.data)
        spec = _spec(loaded, parent, sites.dataset.labels)
        own, test = OwnRecords.of(sites, site, parent), sites.dataset.public_test
        engine = _engine(loaded, site_file, spec, sites)
        engine.on_progress = on_records
        long_texts = engine.long_text_notes(Records.together([own.train, own.held_out]))
        signed = adapter_weights(parent.adapter)
        federated = carried_over(signed, spec, signed, parent.spec)

        tuner = tuner_for(loaded, engine, own.train)
        personal = tuner.personal(federated)
        weights = tuner.alone.weights, federated, personal.weights
        held_out, gain = _compared(loaded, engine, weights, own.held_out, is_public=False)
        tested, test_gain = _compared(loaded, engine, weights, test, is_public=True)
        withdrawals = withdrawal_note(parent.run_id, parent.lineage)
        result = Personalization(
            site=site,
            folder=target,
            model=f"{parent.title}, of run {parent.run_id}, on {spec.name}",
            task=spec.task,
            metric=recipes.metric_of(loaded),
            method=personal.method,
            training_units=own.train.units,
            held_out_units=own.held_out.units,
            **{
                name: ScoredAndTested(scores=scores, test_scores=test_scores)
                for name, scores, test_scores in zip(MODELS, held_out, tested, strict=True)
            },
            gain=gain,
            test_gain=test_gain,
            notes=(*own.notes, *long_texts, *filter(None, [withdrawals])),
        )
        with writing(target):
            _write(Path(scratch, "model"), result, loaded, engine, personal.weights)
            Path(scratch, "model").replace(target)
    return result


def _sites(pipeline: Pipeline, parent: TrainedModel, settings: Settings) -> LocalSites:
    """By default, the units are split as they were for the federated model."""
    data, report = pipeline.data, next(iter(parent.ancestors[-1].reports.values()))
    if data.validation is None:
        data = data.model_copy(update={"validation": report.plan.validation_share})
    task, most = task_of(pipeline), pipeline.sites_per_person
    return LocalSites(data, settings, task=task, seed=pipeline.seed, sites_per_person=most)


def _spec(pipeline: Pipeline, parent: TrainedModel, labels: tuple[str, ...]) -> ModelSpec:
    """The parent's, with the labels in the pipeline's order."""
    pairs = task_of(pipeline).reads_pairs(pipeline.data.text)
    known = label_positions(parent.spec, labels, pipeline.task, pairs=pairs, who=parent.title)
    if new := [label for at, label in enumerate(labels) if at not in known]:
        raise InputError(
            f"{parent.title} does not know the label {new[0]!r}. Continue it on that label first, "
            "with model.start_from."
        )
    return parent.spec.model_copy(update={"labels": labels})


def _engine(
    pipeline: Pipeline, file: SiteFile | None, spec: ModelSpec, sites: LocalSites
) -> Engine:
    """A real site uses its own copy of the base model."""
    compute = recipes.compute_of(pipeline)
    if file:
        backbone = backbone_for(file, spec)
        spec = spec.model_copy(update={"name": backbone.name})
    else:
        backbone = backbone_of(spec, for_training(compute.device))
    lora = spec.rank > 0 and spec.head != "centred"
    return checked_engine(backbone, spec, compute, task_of(pipeline).loss, sites.cache, lora=lora)


def _compared(
    pipeline: Pipeline,
    engine: Engine,
    models: Sequence[Weights],
    records: Records | None,
    *,
    is_public: bool,
) -> tuple[list[Scores | None], Estimate | None]:
    """Each model's scores, and the last one's less the first one's."""
    if not records:
        return [None] * len(models), None
    task, classes = task_of(pipeline), len(engine.spec.labels)
    learner = Learner(engine, task.scored(records) if is_public else records)
    tensors = list(map(engine.tensors, models))
    predicted = list(map(learner.predict, tensors))
    given = [task.comparable(each, range(classes), classes) for each in predicted]
    paired = exact_pair(task, learner.records, given, task.finest_metric, classes)
    scores: list[Scores | None] = list(map(paired.scores, range(len(models))))
    if is_public:
        each, beams = zip(tensors, predicted, strict=True), pipeline.model.beams
        scores = [task.public_result(engine, w, records, p, beams).scores for w, p in each]
    return scores, paired.difference(len(models) - 1, recipes.metric_of(pipeline))


def _write(
    folder: Path, result: Personalization, pipeline: Pipeline, engine: Engine, weights: Weights
) -> None:
    """Only its owner may read it. The probe lets `predict` check that it answers as it did here."""
    folder.mkdir(mode=0o700)
    adapter = engine.network.adapter(weights) | {"README.md": f"{NO_GUARANTEE}\n".encode()}
    logits = engine.signed_logits(weights)
    columns = public.columns_of(pipeline, engine.spec)
    forms.write_adapter_form(adapter, [logits], folder / files.PAYLOAD, columns)
    card = markdown.document("Personal model: no privacy guarantee", result.report())
    (folder / files.CARD).write_text(card, encoding="utf-8")
    files.seal_personal(folder, result.model_dump(mode="json", exclude={"folder"}))
