"""The one run that follows a search's trials, on the user's own data."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from fedml_ops.common.errors import FedmlOpsError, InputError, RefusedError
from fedml_ops.privacy.losses import gaussian_epsilon
from fedml_ops.runs import driver
from fedml_ops.runs.checkpoint import Checkpoint, Setup, simulated_journals, unfinished
from fedml_ops.runs.execution import execute
from fedml_ops.runs.naming import describing
from fedml_ops.runs.preflight import refuse
from fedml_ops.runs.preparation import PreparedRun, prepare
from fedml_ops.runs.results import RunPlan, RunResult, WarningLogger
from fedml_ops.search.config import EPSILON, Params
from fedml_ops.search.feasibility import objections
from fedml_ops.search.results import Trial
from fedml_ops.search.session import Session
from fedml_ops.tracking.names import FINAL_OF_TRIAL, TAG
from fedml_ops.tracking.tracked_run import TrackedRun

_ATTEMPTS, _AGAIN = 30, "repeat the search"


def is_wanted(session: Session) -> bool:
    config = session.config
    return bool(config.stand_in or (config.budget.final_share and session.scope == "total"))


def complete(session: Session, winner: Trial) -> None:
    """Begins or resumes the final run, and gives the study its result. Call it under the lock.

    Raises:
        RefusedError: A budget cannot pay for it.
        InputError: It was interrupted, and its checkpoint is on another machine.
    """
    study, settings = session.study, session.sites.settings
    if run_id := study.unfinished_final():
        if _can_resume(session, run_id):
            _resume(session, winner, Checkpoint(settings, run_id))
            return
        Checkpoint(settings, run_id).remove()
        study.set_final_run_id(None)
    if (result := study.final()) is None:
        _begin(session, winner)
    else:  # A kill just after the result was stored leaves the checkpoint behind.
        Checkpoint(settings, result.run_id).remove()


def _can_resume(session: Session, run_id: str) -> bool:
    """False if the user has given the run up by deleting it, or if it left nothing to resume."""
    run = session.store.find_run(run_id)
    if run is None or run.info.lifecycle_stage == "deleted":
        return False
    sites, scope = session.sites, session.accounts.scope
    if run_id in unfinished(sites.settings):
        return True
    histories = (history for payer in sites.payers for history in sites.histories(payer, scope))
    if any(entry.run_id == run_id and entry.positions for h in histories for entry in h.entries):
        raise InputError(
            f"The final run {run_id} was interrupted, and {sites.settings.home} lacks its "
            "checkpoint. Repeat the search with the FEDML_OPS_HOME in which that run began. To "
            "give up what it has paid for, delete the run in MLflow."
        )
    return False


def _begin(session: Session, winner: Trial) -> None:
    """After stand-in trials, the winner as it is; after private ones, with all the ε left."""
    if session.config.stand_in:
        prepared = _prepare(session, winner.params)
    else:
        prepared = _with_what_is_left(session, winner)
    if policy := session.definition.policy:
        refuse(objections(policy, prepared))
    name = f"final: {describing(prepared.plan.recipe, winner.params)}"
    tracked = session.tracked_run(name, {FINAL_OF_TRIAL.removeprefix(TAG): winner.number})
    with _explaining_loss(tracked):
        work, pipeline = partial(_work, session, prepared), prepared.pipeline
        driver.begin(
            tracked,
            pipeline,
            session.sites,
            prepared.plan,
            work,
            WarningLogger(),
            command=_AGAIN,
            keep=session.study.keep_final,
        )


def _resume(session: Session, winner: Trial, checkpoint: Checkpoint) -> None:
    """With the ε and the parent that it began with, whatever is left or champion by now."""
    with checkpoint.held():
        plan = checkpoint.setup(Setup[RunPlan]).plan
        fixed = {EPSILON: plan.recipe.guarantee.epsilon, "model.start_from": plan.parent}
        prepared = _prepare(session, winner.params | fixed, plan)
        if (tracked := TrackedRun.resume(session.store, checkpoint.run_id)) is None:
            raise InputError(f"Run {checkpoint.run_id} was just deleted. Repeat the search.")
        with _explaining_loss(tracked):
            work = partial(_work, session, prepared)
            driver.carry_out(
                tracked,
                prepared.pipeline,
                checkpoint,
                work,
                WarningLogger(),
                _AGAIN,
                session.study.keep_final,
            )


def _prepare(session: Session, params: Params, earlier: RunPlan | None = None) -> PreparedRun:
    return prepare(
        session.pipeline(params, final=True),
        session.sites,
        scope=session.accounts.scope,
        journals=simulated_journals(session.sites.settings),
        earlier=earlier,
    )


def _work(
    session: Session, prepared: PreparedRun, tracked: TrackedRun, checkpoint: Checkpoint
) -> RunResult:
    session.study.set_final_run_id(tracked.id)
    return execute(prepared, WarningLogger(), tracked, checkpoint, metric=session.definition.metric)


@contextmanager
def _explaining_loss(tracked: TrackedRun) -> Iterator[None]:
    try:
        yield
    except FedmlOpsError as error:
        if error.resumable:
            raise
        fix = f"Delete run {tracked.id} in MLflow, and repeat the search for a new final run."
        raise type(error)(f"{error.reason} {fix}") from None


def _with_what_is_left(session: Session, winner: Trial) -> PreparedRun:
    """Sampled batches may cost the filter more than full ones, so ε comes down until they fit."""
    left = session.accounts.left()
    epsilon = min(gaussian_epsilon(left, session.delta), session.most_epsilon)
    for _ in range(_ATTEMPTS):
        if (epsilon := math.floor(epsilon * 1000) / 1000) == 0:
            break
        try:
            prepared = _prepare(session, winner.params | {EPSILON: epsilon})
        except RefusedError:
            pass
        else:
            if session.accounts.price(prepared) <= left:
                return prepared
        epsilon *= 0.95
    raise RefusedError(
        f"The budget has nothing left for the final run. Trial {winner.number} is the model to "
        "use; `fedml-ops budget` shows where the rest went."
    )
