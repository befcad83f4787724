"""The Optuna study that workers share, and the one lock under which they start trials."""

import hashlib
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import optuna
import sqlalchemy as sa
from filelock import FileLock
from optuna.trial import FrozenTrial, TrialState

from fedml_ops.common.databases import database_url, shown
from fedml_ops.common.errors import FedmlOpsError, InputError, cause_of
from fedml_ops.common.process import Lease
from fedml_ops.config.settings import Settings
from fedml_ops.runs.results import RunResult
from fedml_ops.search import front
from fedml_ops.search.centres import StoredCentre
from fedml_ops.search.config import Params, from_stored
from fedml_ops.search.definition import Definition
from fedml_ops.search.results import StudyManifest, TrialRecord
from fedml_ops.tracking.store import tracking_uri

HEARTBEAT_SECONDS, SILENT_SECONDS = 15, 120
"""A trial on another host is taken for lost after this long without a heartbeat."""

_RECORD, _MANIFEST, _FINAL, _CENTRE = (
    f"fedml_ops.{name}" for name in ("trial", "manifest", "final", "centre.")
)
_FINAL_RUN_ID = "fedml_ops.final_run_id"
_STATES = {
    "finished": TrialState.COMPLETE,
    "stopped": TrialState.PRUNED,
    "rejected": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "lost": TrialState.FAIL,
}


class Study:
    """A plain Optuna study, whose `best_trials` is the front. `create` or `load` comes first."""

    def __init__(self, definition: Definition, settings: Settings) -> None:
        optuna.logging.set_verbosity(logging.ERROR)
        self._definition, self._name = definition, definition.config.name
        self._url = _url(settings)
        self._ended: dict[int, TrialRecord] = {}
        is_file = self._url.get_backend_name() == "sqlite"
        with self.explaining_faults():
            self._locks = None if is_file else sa.create_engine(self._url, poolclass=sa.NullPool)
            with self._lock("tables"), warnings.catch_warnings(action="ignore"):
                self._storage = optuna.storages.RDBStorage(
                    self._url.render_as_string(hide_password=False),
                    {"connect_args": {"timeout": 120}} if is_file else {"pool_pre_ping": True},
                    heartbeat_interval=HEARTBEAT_SECONDS,
                    grace_period=SILENT_SECONDS,
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Excludes the study's other workers, on any machine. A killed worker lets go."""
        with self._lock(f"study {self._name}"):
            yield

    @contextmanager
    def explaining_faults(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
            raise FedmlOpsError(
                f"The study's database {shown(self._url)} cannot be used: {cause_of(error)}. Check "
                "FEDML_OPS_HOME or FEDML_OPS_STUDY_URL, and run the search again to resume."
            ) from error

    def load(self) -> StudyManifest | None:
        """The study's manifest, or None if there is no such study yet."""
        if self._name not in optuna.get_all_study_names(self._storage):
            return None
        self._attach()
        stored = self._study.user_attrs.get(_MANIFEST)
        if stored is None and self._study.trials:
            raise InputError(f"The Optuna study {self._name!r} is not ours. Choose another `name`.")
        if stored and stored["format_version"] > 1:
            raise InputError(f"A newer release made the study {self._name!r}. Upgrade fedml-ops.")
        return StudyManifest.model_validate(stored) if stored else None

    def create(self, manifest: StudyManifest) -> None:
        objectives = self._definition.config.objectives
        with suppress(KeyError):  # What a worker that died right here may have left.
            optuna.delete_study(study_name=self._name, storage=self._storage)
        directions = front.directions(objectives)
        optuna.create_study(storage=self._storage, study_name=self._name, directions=directions)
        self._attach()
        with warnings.catch_warnings(action="ignore"):
            self._study.set_metric_names(list(objectives))
        self._study.set_user_attr("mlflow_run_id", manifest.run_id)
        self._study.set_user_attr(_MANIFEST, manifest.model_dump(mode="json"))

    def records(self) -> list[TrialRecord]:
        """Every trial that a worker has taken up, in order."""
        records = []
        for trial in self._study.get_trials(deepcopy=False):
            if trial.number not in self._ended and _RECORD in trial.user_attrs:
                record = self._read(trial)
                if not trial.state.is_finished():
                    records.append(record)
                    continue
                self._ended[trial.number] = record
            if trial.number in self._ended:
                records.append(self._ended[trial.number])
        return records

    def queued(self) -> Params | None:
        """The settings of the next trial that was queued with Optuna's `enqueue_trial`.

        Raises:
            InputError: They lie outside the space. The trial is dropped.
        """
        space = self._definition.space
        for trial in self._study.get_trials(deepcopy=False, states=[TrialState.WAITING])[:1]:
            params = from_stored(space, trial.system_attrs.get("fixed_params", {}))
            if outside := [key for key, value in params.items() if value not in space[key]]:
                self._storage.set_trial_state_values(self._id(trial.number), TrialState.FAIL)
                raise InputError(
                    f"The queued trial {trial.number} has a {outside[0]} outside the space, and "
                    "is dropped. Run the search again to go on."
                )
            return params
        return None

    def end_dead_trials(self) -> None:
        """Fails the trials of dead workers. Call it under the lock."""
        with warnings.catch_warnings(action="ignore"):
            optuna.storages.fail_stale_trials(self._study)
        for trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            owner = self._read(trial) if _RECORD in trial.user_attrs else None
            if owner is None or Lease(owner.host, owner.pid, owner.started_at).has_ended():
                with suppress(optuna.exceptions.UpdateFinishedTrialError):
                    self._storage.set_trial_state_values(self._id(trial.number), TrialState.FAIL)

    def begin(self, params: Params, price: float | None) -> TrialRecord:
        """Adds a running trial, or takes up the queued one. Call it under the lock."""
        space = self._definition.space
        stored = {key: space[key].store(value) for key, value in params.items()}
        # Optuna warns that only `optimize` sends heartbeats; here `heartbeat` does.
        with warnings.catch_warnings(action="ignore"):
            base = optuna.samplers.RandomSampler()
            self._study.sampler = optuna.samplers.PartialFixedSampler(stored, base)
            trial = self._study.ask({key: d.distribution for key, d in space.items()})
        self._storage.record_heartbeat(self._id(trial.number))
        lease = Lease.mine()
        record = TrialRecord(
            number=trial.number,
            state="running",
            params=params,
            price=price,
            host=lease.host,
            pid=lease.pid,
            started_at=lease.since,
        )
        self.save(record)
        return record

    def save(self, record: TrialRecord) -> None:
        """Stores a trial, and ends it unless it is running. One taken for lost stays lost."""
        id, config = self._id(record.number), self._definition.config
        attributes: Mapping[str, Any] = {
            "mlflow_run_id": record.run_id,
            _RECORD: record.model_dump(mode="json"),
        }
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            for key, value in attributes.items():
                self._storage.set_trial_user_attr(id, key, value)
            values = None
            if record.state == "finished":
                trial = optuna.Trial(self._study, id)
                for name, excess in front.violations(config.bounds, record.ranked_measures).items():
                    trial.set_constraint(name, excess)
                values = [record.ranked_measures[name] for name in config.objectives]
            if record.state != "running":
                self._storage.set_trial_state_values(id, _STATES[record.state], values)

    @contextmanager
    def heartbeat(self, record: TrialRecord) -> Iterator[None]:
        id, is_over = self._id(record.number), threading.Event()

        def beat() -> None:
            while not is_over.wait(HEARTBEAT_SECONDS):
                with suppress(sa.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError):
                    self._storage.record_heartbeat(id)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def centres(self) -> list[StoredCentre]:
        attributes = self._study.user_attrs.items()
        return [StoredCentre.model_validate(v) for key, v in attributes if key.startswith(_CENTRE)]

    def keep_centre(self, number: int, centre: StoredCentre) -> None:
        self._study.set_user_attr(f"{_CENTRE}{number}", centre.model_dump(mode="json"))

    def final(self) -> RunResult | None:
        stored = self._study.user_attrs.get(_FINAL)
        return RunResult.model_validate(stored) if stored else None

    def unfinished_final(self) -> str | None:
        """The id of a final run that has begun, and lacks its result or a site's signature."""
        run_id, result = self._study.user_attrs.get(_FINAL_RUN_ID), self.final()
        return None if result and not result.unsigned else run_id

    def set_final_run_id(self, run_id: str | None) -> None:
        self._study.set_user_attr(_FINAL_RUN_ID, run_id)

    def keep_final(self, result: RunResult) -> None:
        rounds = [record.model_dump(mode="json") for record in result.rounds]
        self._study.set_user_attr(_FINAL, result.model_dump(mode="json") | {"rounds": rounds})

    def _attach(self) -> None:
        self._study = optuna.load_study(study_name=self._name, storage=self._storage)
        self._study_id = self._storage.get_study_id_from_name(self._name)

    def _id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._study_id, number)

    def _read(self, trial: FrozenTrial) -> TrialRecord:
        """Optuna's state is written last, so it decides whether the trial has ended."""
        record = TrialRecord.model_validate(trial.user_attrs[_RECORD])
        if trial.state == _STATES.get(record.state, TrialState.RUNNING):
            return record
        kept = record.model_dump(exclude={"state", "values", "measures", "feasible", "reason"})
        if trial.state == TrialState.RUNNING:
            return TrialRecord(state="running", **kept)
        return TrialRecord(state="lost", reason="its worker died", **kept)

    @contextmanager
    def _lock(self, name: str) -> Iterator[None]:
        digest = hashlib.sha256(name.encode()).digest()[:7]
        if self._locks is None:
            with FileLock(f"{self._url.database}.{digest.hex()}.lock"):
                yield
        else:
            with self._locks.begin() as db:
                key = sa.literal(int.from_bytes(digest), sa.BigInteger)
                db.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))
                yield


def _url(settings: Settings) -> sa.URL:
    if settings.study_url is None:
        settings.home.mkdir(parents=True, exist_ok=True)
    url = database_url(settings.study_location, "FEDML_OPS_STUDY_URL")
    with suppress(sa.exc.ArgumentError, ValueError):
        other = sa.make_url(tracking_uri(settings))
        if (other.host, other.port, other.database) == (url.host, url.port, url.database):
            raise InputError(
                "FEDML_OPS_STUDY_URL names MLflow's database, and their tables collide. "
                "Give the studies a database of their own."
            )
    return url
