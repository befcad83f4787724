"""Years of use, at random: no total is below the oracle's, and no guaranteed budget is passed.

The files, the sites, the ledger and the gate's rules are the real ones. For a long run:

    FEDML_OPS_TEST_HISTORIES=500 pytest tests/site/test_histories.py -s
"""

import json
import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import fedml_ops
from fedml_ops import InputError, RefusedError
from fedml_ops.config.pipeline import load_pipeline
from fedml_ops.config.policy import Policy
from fedml_ops.config.settings import Settings
from fedml_ops.coordinator.receipts import ReceiptKeeper
from fedml_ops.evaluation.session import EvaluationSession
from fedml_ops.privacy.totals import overall
from fedml_ops.protocol.lineage import Generation
from fedml_ops.registry import rules, totals
from fedml_ops.registry.evidence import examine
from fedml_ops.registry.trained import TrainedModel
from fedml_ops.runs import continuation
from fedml_ops.runs.checkpoint import simulated_journals
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import local_sites
from fedml_ops.site.ledger import Reservation, open_ledger
from fedml_ops.site.ledger.database import LostChargesError, create_file
from tests.site.oracle import GRID, Oracle
from tests.support import SIGNS, write_rows, write_yaml

HISTORIES = int(os.environ.get("FEDML_OPS_TEST_HISTORIES", "9"))
SLACK, DELTA = 3 * GRID, 1e-5
POLICY = Policy(epsilon=3, delta=DELTA, total_epsilon=4)
COHORTS = [range(24), range(16, 40), range(39, 63), range(100, 124)]


@dataclass(frozen=True)
class Extract:
    """Notes on a range of patients. Another `edition` has other notes on them."""

    patients: range
    edition: int
    spelling: str
    column: str
    name: str | None
    is_pooled: bool


extracts = st.builds(
    Extract,
    st.sampled_from(COHORTS),
    st.integers(0, 1),
    st.sampled_from(["MRN-{:04}", "mrn{}"]),
    st.sampled_from(["patient", "Person ID"]),
    st.sampled_from([None, None, "ward", "registry"]),
    st.booleans(),
)
run_settings = st.fixed_dictionaries(
    {
        "privacy.epsilon": st.sampled_from([1, 2, 3]),
        "data.validation": st.sampled_from([0.2, 0.4]),
        "training.batch_size": st.sampled_from(["full", "full", 2]),
        "data.spent_units": st.sampled_from(["refuse", "leave_out"]),
    }
)
crashes = st.none() | st.tuples(st.integers(1, 10), st.sampled_from(["interrupt", "kill"]))


class Crash(BaseException):
    pass


class Programme(RuleBasedStateMachine):
    def __init__(self, model, tally):
        super().__init__()
        self.model, self.tally, self.patch = model, tally, pytest.MonkeyPatch()
        self.folder = Path(tempfile.mkdtemp())
        self.home = self.folder / "site"
        self.patch.setenv("FEDML_OPS_HOME", str(self.folder / "mlruns"))
        self.patch.setenv("FEDML_OPS_SITE_HOME", str(self.home))
        self.oracle, self.files, self.promises, self.snapshots = Oracle(self.patch), {}, [], []
        self.unfinished, self.finished, self.reports, self.runs = [], [], [], 0
        self.is_running, self.charges_left, self.received, self.unreceived = False, None, 0, []
        self.models, self.withdrawn = {}, {}
        self._watch()
        fedml_ops.site_keys("site-1", "site-2", "north", "south")
        tally["histories"] += 1

    def _watch(self):
        charge, save = Reservation.charge, ReceiptKeeper.save

        def crashing(*arguments):
            release = charge(*arguments)
            self.charges_left = self.charges_left and self.charges_left - 1
            if self.charges_left == 0:
                raise Crash
            return release

        def saving(receipts):
            save(receipts)
            self.received = len(self.oracle.steps)

        self.patch.setattr(Reservation, "charge", crashing)
        self.patch.setattr(ReceiptKeeper, "save", saving)
        self.patch.setattr(continuation, "open_parent", lambda p: self.models[p.model.start_from])
        self.patch.setattr("fedml_ops.process.has_run_since", lambda *_: self.is_running)
        self.patch.setattr("fedml_ops.model.engines.Engine.check", lambda *_, lora: None)
        self.patch.setattr("fedml_ops.model.latency.latencies_ms", lambda *_, repeats: [1])

    def teardown(self):
        self.patch.undo()
        shutil.rmtree(self.folder)

    @initialize(extract=extracts, epsilon=st.sampled_from([None, 2, 4]), key=st.integers(0, 255))
    def begin(self, extract, epsilon, key):
        create_file(self.home / "ledger.db", bytes([key]) * 32)  # The key decides the splits.
        if epsilon:
            self.set_budget(extract, epsilon)
        self.back_up()

    @rule(extract=extracts, epsilon=st.sampled_from([2, 4, 6]))
    def set_budget(self, extract, epsilon):
        with suppress(RefusedError):
            accounts = fedml_ops.set_budget(self._file(extract), epsilon=epsilon)
            total = overall({account.account: account.spent for account in accounts})
            self.tally["early budgets" if total.certified else "late budgets"] += 1
            # A limit may be raised until something is released under it.
            for at, (patients, limit, delta) in enumerate(self.promises):
                if not self.oracle.epsilon(set(patients), delta):
                    self.promises[at] = patients, max(limit, epsilon), delta
            self._believe(total, extract)

    @rule(extract=extracts, overrides=run_settings, crash=crashes)
    def run(self, extract, overrides, crash):
        self.runs += 1
        self._carry_out(f"run-{self.runs}", extract, overrides, None, crash)

    @rule(extract=extracts, overrides=run_settings)
    def run_to_its_end(self, extract, overrides):
        self.run(extract, overrides, None)

    @precondition(lambda self: self.models)
    @rule(extract=extracts, overrides=run_settings, crash=crashes, data=st.data())
    def continue_a_model(self, extract, overrides, crash, data):
        parent = data.draw(st.sampled_from(list(self.models)))
        self.run(extract, overrides | {"model.start_from": parent}, crash)

    @precondition(lambda self: self.models)
    @rule(extract=extracts, overrides=run_settings, data=st.data())
    def evaluate(self, extract, overrides, data):
        models = list(self.models.values())[-data.draw(st.integers(1, 2)) :]
        pipeline, self.runs = load_pipeline(self._file(extract), overrides), self.runs + 1
        self.is_running, self.charges_left, run_id = True, None, f"run-{self.runs}"
        with suppress(RefusedError, InputError):
            session = EvaluationSession(pipeline, local_sites(pipeline), models, False)
            try:
                session._coordinator.score(run_id)
            finally:
                self._keep(session._coordinator.close())
            self.tally["evaluations"] += 1
            self._believe(session.plan.total, extract)
            if not any("cannot tell" in warning for warning in session.plan.warnings):
                lineage = {one.run_id for model in models for one in model.lineage}
                assert self.oracle.patients(run_id).isdisjoint(self.oracle.trained(lineage))
        self.is_running = False

    @rule(patient=st.sampled_from([3, 20, 39, 100]), spelling=st.sampled_from(["MRN {}", "mrn0{}"]))
    def withdraw(self, patient, spelling):
        fedml_ops.withdraw(spelling.format(patient))
        self.withdrawn.setdefault(patient, len(self.oracle.steps))
        with suppress(InputError):
            spent = fedml_ops.usage(unit=spelling.format(patient)).spent
            assert self.oracle.epsilon({patient}, spent.delta) <= spent.epsilon + SLACK

    @precondition(lambda self: self.unfinished)
    @rule(crash=crashes)
    def resume(self, crash):
        self.tally["resumes"] += 1
        self._carry_out(*self.unfinished.pop(), crash)

    @rule()
    def back_up(self):
        snapshot = self.folder / f"snapshot-{len(self.snapshots)}"
        fedml_ops.back_up_ledger(snapshot / "backup.db")
        shutil.copytree(self.home, snapshot / "home")
        self.snapshots.append((snapshot, len(self.promises)))

    @precondition(lambda self: self.runs)
    @rule(age=st.integers(1, 3), loss=st.sampled_from(["ledger", "cut", "home"]))
    def restore(self, age, loss):
        snapshot, promised = self.snapshots[-age % len(self.snapshots)]
        if loss == "home":
            shutil.rmtree(self.home)
            shutil.copytree(snapshot / "home", self.home)
            # Nothing is left of a later budget, nor of a reply that died with its coordinator.
            del self.promises[promised:]
            self.withdrawn.clear()
            self.snapshots = [(s, min(count, promised)) for s, count in self.snapshots]
            for _, _, patients in self.unreceived:
                patients.clear()
        elif loss == "cut":
            os.truncate(self.home / "ledger.db", (self.home / "ledger.db").stat().st_size - 700)
        else:
            shutil.copy(snapshot / "backup.db", self.home / "ledger.db")
        try:
            self.totals_are_true()  # A ledger that still answers must have lost nothing.
        except LostChargesError:
            self.tally[f"repairs of a {loss}"] += 1
            fedml_ops.repair_ledger(reports=self.reports)

    @precondition(lambda self: self.finished)
    @rule(data=st.data())
    def certify(self, data):
        self._judge(*data.draw(st.sampled_from(self.finished)))

    @invariant()
    def totals_are_true(self):
        for extract, file in self.files.items():
            if accounts := fedml_ops.budget(file):
                total = overall({account.account: account.spent for account in accounts})
                self._believe(total, extract, binds=False)
            else:
                assert self.oracle.epsilon(set(extract.patients), DELTA) == 0

    @invariant()
    def no_guaranteed_budget_is_passed(self):
        for patients, limit, delta in set(self.promises):
            assert self.oracle.epsilon(set(patients), delta) <= limit + SLACK

    @invariant()
    def no_withdrawn_patient_is_in_a_later_sum(self):
        for patient, since in self.withdrawn.items():
            assert not any(patient in covered for _, _, covered in self.oracle.steps[since:])

    def _believe(self, total, extract, binds=True):
        """A guarantee `binds` later runs once the ledger has been given the patients."""
        self.tally["totals checked"] += 1
        assert self.oracle.epsilon(set(extract.patients), total.delta) <= total.epsilon + SLACK
        if total.certified:
            assert total.epsilon <= total.limit
            self.promises += [(extract.patients, total.limit, total.delta)] * binds

    def _carry_out(self, run_id, extract, overrides, earlier, crash):
        pipeline, home = load_pipeline(self._file(extract), overrides), Settings.load()
        self.is_running, self.charges_left = True, crash and crash[0]
        self.received, ending, reports, prepared = len(self.oracle.steps), "finish", {}, None
        try:
            sites, journals = local_sites(pipeline), simulated_journals(home)
            prepared = prepare(pipeline, sites, journals=journals, earlier=earlier)
            prepared.coordinator.open(run_id, self.folder / f"{run_id}.progress")
            *_, last = prepared.coordinator.rounds(prepared.weights, prepared.engine.network)
        except Crash:
            ending = crash[1]
            self.unfinished.append((run_id, extract, overrides, prepared.plan))
        except LostChargesError:
            raise
        except RefusedError:
            ending = "refusal"
        self.tally[ending] += 1
        if ending == "kill":
            self.unreceived += self.oracle.steps[self.received :]
        elif prepared:
            reports = prepared.coordinator.close()
            self._keep(reports)
        self.is_running = False
        if ending == "finish":
            self._believe(overall({n: r.read().spent for n, r in reports.items()}), extract)
            if earlier is None:
                self._believe(prepared.plan.total, extract)
            lineage = prepared.coordinator.lineage
            own = Generation(run_id=run_id, round=last.record.round, sites=reports)
            name = f"runs:/{run_id}"
            self.models[name] = TrainedModel(name, "", last.adapter, (*lineage, own))
            self.tally["children"] += bool(lineage)
            self.tally["runs that left some out"] += self.oracle.patients(run_id) < {
                *extract.patients
            }
            self.finished.append((run_id, extract, reports, lineage))
            self._judge(*self.finished[-1])

    def _keep(self, reports):
        self.reports.append(self.folder / f"privacy-{len(self.reports)}.json")
        sites = {name: report.model_dump() for name, report in reports.items()}
        self.reports[-1].write_text(json.dumps({"sites": sites}))

    def _judge(self, run_id, extract, reports, lineage):
        ledger, patients = (
            totals.LedgerSnapshot(open_ledger(Settings.load())),
            set(extract.patients),
        )
        with suppress(RefusedError):
            evidence = examine(run_id, reports, lineage)
            accounts = ledger.accounts_of(evidence)
            self.tally["certificates"] += 1
            self._believe(totals.total(evidence, accounts), extract)
            runs = [run_id, *(generation.run_id for generation in lineage)]
            assert self.oracle.epsilon(set(range(200)), DELTA, *runs) <= evidence.epsilon + SLACK
            if not list(rules.run_violations(POLICY, evidence, accounts)):
                assert self.oracle.epsilon(patients, DELTA) <= POLICY.total_epsilon + SLACK

    def _file(self, extract):
        if extract not in self.files:
            labels, stem = list(SIGNS), self.folder / str(len(self.files))
            rows = [
                (extract.spelling.format(p), f"note {extract.edition} on {p}", labels[p % 3])
                for p in extract.patients
            ]
            halves = {
                name: str(
                    write_rows(Path(f"{stem}-{name}.csv"), half, (extract.column, "text", "label"))
                )
                for name, half in (("north", rows[::2]), ("south", rows[1::2]))
            }
            data = {"labels": labels, "group": extract.column, "id": extract.name}
            pooled = {"files": list(halves.values()), "partition": {"sites": 2}}
            self.files[extract] = write_yaml(
                stem.with_suffix(".yaml"),
                {
                    "data": data | (pooled if extract.is_pooled else {"sites": halves}),
                    "model": {"name": str(self.model), "rank": 0, "pool_layers": [0]},
                    "training": {"rounds": 2, "local_steps": 1},
                    "privacy": {"delta": DELTA, "centre_share": 0},
                },
            )
        return self.files[extract]


def test_no_history_gives_a_false_total_or_passes_a_guaranteed_budget(tiny_model):
    tally = Counter()
    limits = settings(max_examples=HISTORIES, stateful_step_count=18, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Programme(tiny_model, tally), settings=limits)
    print(dict(tally))
    events = ("finish", "refusal", "resumes", "certificates", "children", "evaluations")
    assert all(tally[event] for event in events)


def test_an_account_that_was_named_after_a_snapshot_keeps_all_its_runs(tiny_model):
    """Reports call it by its made-up name at first, and by the user's name later."""
    unnamed, named = (Extract(range(24), 0, "mrn{}", "patient", n, True) for n in (None, "ward"))
    programme = Programme(tiny_model, Counter())
    try:
        programme.begin(unnamed, None, 0)
        for extract in (unnamed, named, named):
            programme.run(extract, {"privacy.epsilon": 2}, None)
        programme.restore(1, "home")
        programme.totals_are_true()
    finally:
        programme.teardown()
