"""MLflow's logged models, which fill its Models tab and have folders apart from their runs'."""

import json
import re

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric, Run

from fedml_ops.tasks import all_metrics
from fedml_ops.tracking.names import DESCRIPTION, TAG

_PARAMS = {"privacy.epsilon", "privacy.delta", "model.name", "model.rank"}
_PARAMS |= {"training.rounds", "training.batch_size", "training.sampler"}
_PROVENANCE = ("mlflow.user", "mlflow.source.name", "mlflow.source.type")
_UNCERTIFIED = "A run's adapter, uncertified. `fedml-ops register` judges it and packages it."
_OF_THE_RUN = ("epsilon", "latency_p50_ms", "bytes_total")


def begin_adapter(client: MlflowClient, run_id: str) -> LoggedModel:
    """The run's logged model. MLflow stamps it with the time, so it is made before the training."""
    run = client.get_run(run_id)
    for model in _adapters(client, run):
        return model
    model = create(client, run, run.info.run_name or run_id, "unregistered", _UNCERTIFIED)
    return client.finalize_logged_model(model.model_id, "READY")


def log_adapter(client: MlflowClient, run_id: str, folder: str, round: int) -> None:
    """Gives the run's logged model its result, however often it is called."""
    model = begin_adapter(client, run_id)
    client.log_model_artifacts(model.model_id, folder)
    link(client, client.get_run(run_id), model, round)


def drop_unfinished(client: MlflowClient, run_id: str) -> None:
    run = client.get_run(run_id)
    for model in () if run.outputs and run.outputs.model_outputs else _adapters(client, run):
        client.delete_logged_model(model.model_id)


def _adapters(client: MlflowClient, run: Run) -> list[LoggedModel]:
    condition = f"source_run_id = '{run.info.run_id}'"
    own = client.search_logged_models([run.info.experiment_id], condition)
    return [model for model in own if model.tags.get(f"{TAG}form") == "unregistered"]


def create(client: MlflowClient, run: Run, name: str, form: str, about: str) -> LoggedModel:
    name = re.sub(r"[/:%\"']", "", name.replace(".", "·")) or "model"  # MLflow refuses those.
    params = {k: v for k, v in run.data.params.items() if k in _PARAMS}
    tags = {key: run.data.tags[key] for key in _PROVENANCE if key in run.data.tags}
    tags[DESCRIPTION] = about
    return client.create_logged_model(
        run.info.experiment_id, name, run.info.run_id, tags | {f"{TAG}form": form}, params
    )


def link(client: MlflowClient, run: Run, model: LoggedModel, round: int) -> None:
    """Gives the model the run's own points, which the run therefore does not get twice."""
    id, metrics = run.info.run_id, []
    scores = [name for name, metric in all_metrics().items() if metric.is_headline]
    by_round = {*scores, "accuracy_low", "accuracy_high"}
    for key in run.data.metrics.keys() & {*by_round, *_OF_THE_RUN, *(f"test_{s}" for s in scores)}:
        points = sorted(client.get_metric_history(id, key), key=lambda point: point.step)
        for point in [p for p in points if key not in by_round or p.step == round][-1:]:
            metrics.append(Metric(key, point.value, point.timestamp, point.step, model.model_id))
    client.log_batch(id, metrics)
    outputs = run.outputs.model_outputs if run.outputs else []
    if model.model_id not in {output.model_id for output in outputs}:
        client.log_outputs(id, [LoggedModelOutput(model.model_id, round)])


def note_version(client: MlflowClient, model: LoggedModel, name: str, version: int) -> None:
    """The tag from which the Models tab links to the registry. Only a server sets it by itself."""
    listed = json.dumps([{"name": name, "version": version}])
    client.set_logged_model_tags(model.model_id, {"mlflow.modelVersions": listed})
