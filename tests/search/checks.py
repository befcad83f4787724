"""A second opinion on a ledger, from its tables and Opacus alone; and workers for tests to kill."""

import json
import math
import os
from collections import defaultdict

import optuna
import sqlalchemy as sa
from dp_accounting import get_epsilon_gaussian


def ledger_url():
    default = f"sqlite:///{os.environ['FEDML_OPS_SITE_HOME']}/ledger.db"
    return os.environ.get("FEDML_OPS_LEDGER_URL", default)


def query(sql):
    with sa.create_engine(ledger_url(), poolclass=sa.NullPool).connect() as db:
        return db.execute(sa.text(sql)).all()


def charges():
    """The run, site and release of every charge, oldest first."""
    rows = query(
        "SELECT run_id, part, plan, position FROM ledger_charges JOIN ledger_reservations "
        "ON id = reservation_id ORDER BY charged_at"
    )
    return [(run, site, json.loads(plan)["releases"][at]) for run, site, plan, at in rows]


def epsilons_after_each_charge():
    """At the budget's order, for a unit of pooled data that meets each run's costliest site."""
    from opacus.accountants.analysis.rdp import compute_rdp

    (order, delta), *_ = query("SELECT renyi_order, delta FROM ledger_budgets")
    spent = defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    epsilons = []
    for run, site, release in charges():
        q, sigma, steps = (release[key] for key in ("sampling_rate", "sigma", "steps"))
        assert order or q == 1
        rho = compute_rdp(q=q, noise_multiplier=sigma, steps=steps, orders=[order or 2])[0]
        spent[release["kind"] == "metrics"][run][site] += rho
        total = max(sum(max(sites.values()) for sites in side.values()) for side in spent.values())
        if order:
            epsilons.append(total + math.log(1 - 1 / order) - math.log(order * delta) / (order - 1))
        else:  # A Gaussian filter. At order 2, a full batch's divergence is its μ².
            epsilons.append(math.ceil(1e4 * get_epsilon_gaussian(total**-0.5, delta)) / 1e4)
    return epsilons


def plain_study(name="notes"):
    default = f"sqlite:///{os.environ['FEDML_OPS_HOME']}/studies.db"
    return optuna.load_study(
        study_name=name, storage=os.environ.get("FEDML_OPS_STUDY_URL", default)
    )


def work(search, environment, start):
    """One machine's `fedml-ops search`, which waits for the others before its first trial."""
    import fedml_ops

    class Together(fedml_ops.SearchListener):
        def on_plan(self, plan):
            if start:
                start.wait(120)

    os.environ.clear()
    os.environ.update(environment)
    fedml_ops.run_search(search, listener=Together())
