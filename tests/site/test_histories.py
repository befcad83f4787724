"""Years of use, at random: no person's true ε is above a total or a guaranteed budget.

The files, the sites, the ledger and the gate's rules are the real ones. For a long run:

    FEDML_OPS_TEST_HISTORIES=500 pytest tests/site/test_histories.py -s
"""

import json
import os
import shutil
import tempfile
from collections import ChainMap, Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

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
from fedml_ops.coordinator.channel import ReceiptKeeper
from fedml_ops.privacy.totals import overall
from fedml_ops.protocol import messages
from fedml_ops.protocol.reports import SignedModel
from fedml_ops.registry import rules, totals
from fedml_ops.registry.evidence import examine
from fedml_ops.registry.trained import TrainedModel
from fedml_ops.runs import continuation
from fedml_ops.runs.checkpoint import simulated_journals
from fedml_ops.runs.evaluation import PreparedEvaluation
from fedml_ops.runs.preparation import prepare
from fedml_ops.runs.sites import local_sites
from fedml_ops.site.ledger import Reservation, open_ledger
from fedml_ops.site.ledger.database import LostChargesError, create_file
from tests.site.oracle import GRID, Oracle
from tests.support import SIGNS, write_rows, write_yaml

HISTORIES = int(os.environ.get("FEDML_OPS_TEST_HISTORIES", "4"))
SLACK, DELTA = 3 * GRID, 1e-5
POLICY = Policy(epsilon=3, delta=DELTA, total_epsilon=4)
COHORTS = [range(24), range(16, 40), range(39, 63), range(100, 124)]
EVERYONE = set(range(200))
HISTORY = "has had the same long history for many years, and it is repeated in each extract for"


@dataclass(frozen=True)
class Extract:
    """A range of patients. Each has their history, and a note that differs by `edition`."""

    patients: range = COHORTS[0]
    edition: int = 0
    spelling: str = "mrn{}"
    column: str = "patient"
    accounts: tuple[str, ...] = ()
    layout: str = "pooled"
    new_ids: bool = False
    sites_per_person: int = 1


FIRST = [Extract(), Extract(layout="apart"), Extract(layout="referred", sites_per_person=2)]
PSEUDONYM = "X-{}-Q"
VARIATIONS = [
    *({"patients": cohort} for cohort in COHORTS[1:]),
    *({"spelling": id} for id in ("MRN-{:04}", '="MRN{}"', "[mrn\u200b0{}]", PSEUDONYM)),
    {"spelling": PSEUDONYM, "new_ids": True},
    {"edition": 1},
    {"column": "Person ID"},
    *({"accounts": names} for names in (("ward",), ("ward", "registry"))),
    {"accounts": ("registry",), "patients": COHORTS[1]},
    *({"layout": layout} for layout in ("pooled", "apart", "moved", "referred")),
    {"layout": "referred", "sites_per_person": 2},
]
extracts = st.lists(st.sampled_from(VARIATIONS), max_size=2).map(lambda v: dict(ChainMap(*v)))
"""How an extract differs from the programme's first."""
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
        self.patch.setattr(
            "fedml_ops.common.process.Lease.has_ended", lambda *_: not self.is_running
        )
        self.patch.setattr("fedml_ops.model.engines.Engine.check", lambda *_, lora: None)
        self.patch.setattr("fedml_ops.model.latency.latencies_ms", lambda *_, repeats: [1.0])

    def teardown(self):
        self.patch.undo()
        shutil.rmtree(self.folder)

    @initialize(
        first=st.sampled_from(FIRST), epsilon=st.sampled_from([None, 4, 8]), key=st.integers(0, 255)
    )
    def begin(self, first, epsilon, key):
        self.first = first
        create_file(self.home / "ledger.db", bytes([key]) * 32)  # The key decides the splits.
        if epsilon:
            self.set_budget({}, epsilon)
        self.back_up()

    @rule(extract=extracts, epsilon=st.sampled_from([2, 4, 6]))
    def set_budget(self, extract, epsilon):
        with suppress(RefusedError, InputError):
            filter = "renyi" if epsilon > 4 else "gaussian"
            accounts = fedml_ops.set_budget(self._file(extract), epsilon=epsilon, filter=filter)
            total = overall({account.account: account.spent for account in accounts})
            self.tally["early budgets" if total.certified else "late budgets"] += 1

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
            scoring = PreparedEvaluation(pipeline, local_sites(pipeline), models, False)
            session = scoring._session
            try:
                session.open(run_id, run_id, lambda: None)
                session.ask(messages.Predict(run_id=run_id))
                session.ask(messages.Score(run_id=run_id))
            finally:
                self._keep(session.close())
            self.tally["evaluations"] += 1
            self._believe(scoring.plan.total, run_id)
            if not any(plan.unsure_of for plan in session.plans.values()):
                lineage = {one.run_id for model in models for one in model.lineage}
                assert self.oracle.patients(run_id).isdisjoint(self.oracle.trained(lineage))
        self.is_running = False

    @rule(patient=st.sampled_from([3, 20, 39, 100]), spelling=st.sampled_from(["MRN {}", "mrn0{}"]))
    def withdraw(self, patient, spelling):
        fedml_ops.withdraw([spelling.format(patient), PSEUDONYM.format(patient)])
        self.withdrawn.setdefault(patient, len(self.oracle.steps))
        with suppress(InputError):
            own = (fedml_ops.usage(unit=id.format(patient)).spent for id in (spelling, PSEUDONYM))
            spent = max(own, key=lambda spent: spent.epsilon)
            assert self.oracle.epsilon({patient}, spent.delta) <= spent.epsilon + SLACK

    @precondition(lambda self: self.unfinished)
    @rule(crash=crashes)
    def resume(self, crash):
        self.tally["resumes"] += 1
        self._carry_out(*self.unfinished.pop(), crash)

    @rule()
    def back_up(self):
        snapshot = Path(tempfile.mkdtemp(dir=self.folder))
        fedml_ops.back_up_ledger(snapshot / "backup.db")
        shutil.copytree(self.home, snapshot / "home")
        self.snapshots.append((snapshot, len(self.promises)))

    @precondition(lambda self: self.runs)
    @rule(age=st.integers(1, 3), loss=st.sampled_from(["ledger", "cut", "old home", "lost home"]))
    def restore(self, age, loss):
        snapshot, promised = self.snapshots[-age % len(self.snapshots)]
        if loss.endswith("home"):
            shutil.rmtree(self.home)
            if loss == "old home":
                shutil.copytree(snapshot / "home", self.home)
            else:
                promised, self.snapshots = 0, []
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
            local_sites(load_pipeline(self._file({"layout": "pooled"})))
            local_sites(load_pipeline(self._file({"layout": "apart", "sites_per_person": 2})))
        except RefusedError:  # A ledger that still answers must have lost nothing.
            self.tally[f"repairs: {loss}"] += 1
            fedml_ops.repair_ledger(reports=self.reports)
        if not self.snapshots:
            self.back_up()

    @precondition(lambda self: self.finished)
    @rule(data=st.data())
    def certify(self, data):
        self._judge(*data.draw(st.sampled_from(self.finished)))

    @invariant()
    def totals_are_true(self):
        most = max((account.spent.epsilon for account in fedml_ops.budget()), default=0)
        assert self.oracle.epsilon(EVERYONE, DELTA) <= most + SLACK

    @invariant()
    def no_guaranteed_budget_is_passed(self):
        for patients, limit, delta in set(self.promises):
            assert self.oracle.epsilon(set(patients), delta) <= limit + SLACK

    @invariant()
    def no_withdrawn_patient_is_in_a_later_sum(self):
        for patient, since in self.withdrawn.items():
            assert not any(patient in covered for _, _, covered in self.oracle.steps[since:])

    def _believe(self, total, run_id):
        """It holds for all that a patient of the run has ever paid. A guarantee holds for good."""
        patients = frozenset(self.oracle.patients(run_id))
        self.tally["totals checked"] += 1
        assert self.oracle.epsilon(patients, total.delta) <= total.epsilon + SLACK
        if total.certified:
            assert total.epsilon <= total.limit
            self.promises.append((patients, total.limit, total.delta))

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
        except (RefusedError, InputError) as error:
            ending = "refusal"
            self.tally["refusals of new ids"] += "under other ids" in str(error)
        self.tally[ending] += 1
        if ending == "kill":
            self.unreceived += self.oracle.steps[self.received :]
        elif prepared:
            reports = prepared.coordinator.session.close()
            self._keep(reports)
        self.is_running = False
        if ending == "finish":
            self._believe(overall({n: r.read().spent for n, r in reports.items()}), run_id)
            if earlier is None:
                self._believe(prepared.plan.total, run_id)
            lineage = prepared.coordinator.lineage
            own = SignedModel(run_id=run_id, round=last.record.round, sites=reports)
            name = f"runs:/{run_id}"
            self.models[name] = TrainedModel(name, "", last.adapter, (*lineage, own))
            self.tally["children"] += bool(lineage)
            extract, patients = replace(self.first, **extract), self.oracle.patients(run_id)
            self.tally["runs that left some out"] += patients < {*extract.patients}
            self.tally["runs on people at two sites"] += extract.layout == "referred"
            self.tally["runs under pseudonyms"] += extract.spelling == PSEUDONYM
            self.finished.append((run_id, reports, lineage))
            self._judge(*self.finished[-1])

    def _keep(self, reports):
        self.reports.append(self.folder / f"privacy-{len(self.reports)}.json")
        sites = {name: report.model_dump() for name, report in reports.items()}
        self.reports[-1].write_text(json.dumps({"sites": sites}))

    def _judge(self, run_id, reports, lineage):
        ledger = totals.LedgerSnapshot(open_ledger(Settings.load()))
        patients = self.oracle.patients(run_id)
        with suppress(RefusedError):
            evidence = examine(run_id, reports, lineage)
            accounts = ledger.accounts_of(evidence)
            self.tally["certificates"] += 1
            self._believe(totals.total(evidence, accounts), run_id)
            runs = [run_id, *(generation.run_id for generation in lineage)]
            assert self.oracle.epsilon(EVERYONE, DELTA, *runs) <= evidence.guarantee.epsilon + SLACK
            if not list(rules.run_violations(POLICY, evidence, accounts)):
                assert self.oracle.epsilon(patients, DELTA) <= POLICY.total_epsilon + SLACK

    def _file(self, changes):
        if (extract := replace(self.first, **changes)) not in self.files:
            labels, stem = list(SIGNS), self.folder / str(len(self.files))
            by_site = {"north": extract.patients[::2], "south": extract.patients[1::2]}
            if extract.layout == "moved":
                by_site = {"north": extract.patients[:12], "south": extract.patients[12:]}
            elif extract.layout == "referred":
                by_site["south"] = [*by_site["south"], *by_site["north"][:3]]
            files = {}
            for site, patients in by_site.items():
                rows = [
                    (extract.spelling.format(p), f"{note} {p}", labels[p % 3])
                    for p in patients
                    for note in (HISTORY, f"note {extract.edition} at {site} on")
                ]
                header = extract.column, "text", "label"
                files[site] = str(write_rows(Path(f"{stem}-{site}.csv"), rows, header))
            data = {"labels": labels, "group": extract.column, "new_ids": extract.new_ids}
            data["id"] = extract.accounts or None
            if extract.layout == "pooled":
                data |= {"files": list(files.values()), "partition": {"sites": 2}}
            else:
                data["sites"] = files
            self.files[extract] = write_yaml(
                stem.with_suffix(".yaml"),
                {
                    "data": data,
                    "model": {"name": str(self.model), "rank": 0, "pool_layers": [0]},
                    "training": {"rounds": 2, "local_steps": 1},
                    "privacy": {"delta": DELTA, "centre_share": 0}
                    | {"sites_per_person": extract.sites_per_person},
                },
            )
        return self.files[extract]


def test_no_history_gives_a_false_total_or_passes_a_guaranteed_budget(tiny_model):
    tally = Counter()
    limits = settings(max_examples=HISTORIES, stateful_step_count=18, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Programme(tiny_model, tally), settings=limits)
    print(dict(tally))


def test_a_history_with_every_kind_of_event(tiny_model):
    """Hypothesis draws from the constants of the loaded modules, so its histories vary."""
    programme = Programme(tiny_model, tally := Counter())
    cheap, dear = {"privacy.epsilon": 1}, {"privacy.epsilon": 3}
    referred = {"layout": "referred", "sites_per_person": 2, "patients": COHORTS[3]}
    steps = {
        "certificates": lambda: programme.run({}, cheap, None),
        "children": lambda: programme.run({}, cheap | {"model.start_from": "runs:/run-1"}, None),
        "evaluations": lambda: programme.evaluate({}, cheap, SimpleNamespace(draw=lambda _: 2)),
        "kill": lambda: programme.run({}, dear, (3, "kill")),
        "resumes": lambda: programme.resume(None),
        "refusal": lambda: programme.run({}, dear, None),
        "refusals of new ids": lambda: programme.run({"spelling": PSEUDONYM}, cheap, None),
        "runs that left some out": lambda: programme.run(
            {"patients": COHORTS[1]}, dear | {"data.spent_units": "leave_out"}, None
        ),
        "runs on people at two sites": lambda: programme.run(referred, cheap, None),
    }
    try:
        programme.begin(Extract(), 4, 0)
        for event, step in steps.items():
            step()
            assert tally[event], (event, tally)
        programme.totals_are_true()
        programme.no_guaranteed_budget_is_passed()
    finally:
        programme.teardown()


@pytest.mark.parametrize("loss", ["old home", "lost home"])
def test_every_run_comes_back_after_a_home_is_lost(tiny_model, loss):
    programme = Programme(tiny_model, tally := Counter())
    try:
        programme.begin(Extract(), 6, 0)
        for spelling in ("mrn{}", "MRN-{:04}"):
            programme.run({"spelling": spelling}, {"privacy.epsilon": 2}, None)
        programme.restore(1, loss)
        programme.run({"accounts": ("ward",)}, {"privacy.epsilon": 1}, None)
        programme.totals_are_true()
        assert tally[f"repairs: {loss}"] == 1
    finally:
        programme.teardown()
