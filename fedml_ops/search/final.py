"""The one run that follows a search's trials, on the user's own data."""

import math

from fedml_ops.errors import RefusedError
from fedml_ops.privacy.accounting import gaussian_epsilon
from fedml_ops.runs.execution import execute
from fedml_ops.runs.naming import describing
from fedml_ops.runs.preflight import refuse
from fedml_ops.runs.preparation import PreparedRun, prepare
from fedml_ops.runs.results import RunListener, RunResult
from fedml_ops.search.results import Trial
from fedml_ops.search.session import Session
from fedml_ops.search.space import EPSILON
from fedml_ops.search.vetting import objections

_ATTEMPTS = 30


def is_wanted(session: Session) -> bool:
    config = session.config
    return bool(config.stand_in or (config.budget.final_share and session.scope == "total"))


def run_final(session: Session, winner: Trial) -> RunResult:
    """After stand-in trials, the winner as it is; after private ones, with all the ε that is left.

    Raises:
        RefusedError: A budget cannot pay for it.
    """
    if session.config.stand_in:
        pipeline = session.pipeline(winner.params, final=True)
        prepared = prepare(pipeline, session.sites, scope=session.accounts.scope)
    else:
        prepared = _with_what_is_left(session, winner)
    if policy := session.definition.policy:
        refuse(objections(policy, prepared))
    name = f"final: {describing(prepared.plan.recipe, winner.params)}"
    with session.tracked_run(name, {"final_of_trial": winner.number}) as run:
        result = execute(prepared, run, RunListener(), metric=session.definition.metric)
        run.log_metrics({"search_epsilon": session.accounts.spending().epsilon})
    return result


def _with_what_is_left(session: Session, winner: Trial) -> PreparedRun:
    """Sampled batches may cost the filter more than full ones, so ε comes down until they fit."""
    left = session.accounts.left()
    epsilon = min(gaussian_epsilon(left, session.delta), session.most_epsilon)
    for _ in range(_ATTEMPTS):
        if (epsilon := math.floor(epsilon * 1000) / 1000) == 0:
            break
        pipeline = session.pipeline(winner.params | {EPSILON: epsilon}, final=True)
        try:
            prepared = prepare(pipeline, session.sites, scope=session.accounts.scope)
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
