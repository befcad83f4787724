"""`search --policy`: refuses a search of which `register` would accept no model."""

import math

from fedml_ops.config.policy import Policy
from fedml_ops.errors import InputError, RefusedError
from fedml_ops.privacy.gaussian import gaussian_mu_squared
from fedml_ops.protocol.release import Release
from fedml_ops.registry.rules import Violation
from fedml_ops.runs import preflight
from fedml_ops.runs.preparation import PreparedRun, prepare
from fedml_ops.search.sampler import propose
from fedml_ops.search.session import Session

_SETTINGS_TRIED = 8


def require_policy(session: Session) -> None:
    """Some setting must be able to meet the policy, with all that the search may spend."""
    records = session.records()
    policy, pace, accounts = session.definition.policy, session.pace(records), session.accounts
    if policy is None or session.has_unfinished_final:
        return
    session.require_a_trial()
    reasons: list[Violation] = []
    for attempt in range(_SETTINGS_TRIED if pace.fits else 0):
        params = propose(session.definition, [], pace, attempt) or {}
        try:
            pipeline = session.pipeline(params, final=True)
            prepared = prepare(pipeline, session.sites, scope=accounts.scope)
        except (InputError, RefusedError):
            continue
        whole = _most_spent(session, pace.trials)
        reasons = preflight.plan_violations(
            policy, prepared, instead=whole, scope=accounts.scope, budget=accounts.budget
        ) or preflight.package_violations(policy, prepared)
        if not reasons:
            return
    if any(violation.key == "total_epsilon" for violation in reasons):
        hint = "the total counts all that the search may spend, which budget.epsilon sets"
        reasons.append(Violation(hint))
    preflight.refuse(reasons)


def objections(policy: Policy, prepared: PreparedRun) -> list[Violation]:
    """To one run of a search. Its total was judged with the whole search."""
    own = policy.model_copy(update={"total_epsilon": None, "require_budget": False})
    reasons = preflight.plan_violations(own, prepared)
    has_cost_limit = policy.max_size_mb or policy.max_latency_ms
    return reasons or (preflight.package_violations(policy, prepared) if has_cost_limit else [])


def _most_spent(session: Session, trials: int) -> Release:
    """One release that costs as much as all the runs that are still to come can."""
    config, most = session.config, session.most_epsilon
    highest = gaussian_mu_squared(session.definition.epsilons.up_to(most).high, session.delta)
    runs = highest * (1 if config.stand_in else max(0, trials))
    final = gaussian_mu_squared(most, session.delta) if config.budget.final_share else 0
    mu_squared = max(1e-12, 0.9999 * min(session.accounts.left(), runs + final))
    sigma = 1 / math.sqrt(mu_squared * (honest := session.definition.pipeline.honest_sites))
    return Release(kind="gradient", round=1, sigma=sigma, clip=1, honest_sites=honest)
