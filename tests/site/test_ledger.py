import multiprocessing
import os
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedml_ops.common.errors import FedmlOpsError, InputError, RefusedError
from fedml_ops.privacy.budget import Budget
from fedml_ops.site.data.identity import Fingerprints
from fedml_ops.site.data.units import record_units
from fedml_ops.site.ledger import Booking, DataIdentity, Ledger
from tests.privacy.releases import costing, plan, steps

NOTES = DataIdentity(("notes",))


def records(start, stop, *accounts):
    rows = record_units([(str(n),) for n in range(start, stop)], np.zeros(stop - start))
    return DataIdentity(accounts, Fingerprints.of(rows, b"key", grouped=False))


def booking(run, releases, identity=NOTES, site="ward", scope=""):
    units = {"train": slice(None)} if identity.records.units else {}
    return Booking(identity, plan(releases, site), str(run), "test", scope, units)


def spend(ledger, *arguments, **options):
    reservation = ledger.reserve(booking(*arguments, **options))
    for position in range(len(reservation.plan.releases)):
        reservation.charge(position)
    reservation.close()
    return reservation


def spent(ledger, identity=NOTES):
    return max(history.spent.epsilon for history in ledger.histories(identity))


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    is_file = request.param == "sqlite"
    return tmp_path / "ledger.db" if is_file else request.getfixturevalue("postgres_url")


@pytest.fixture
def ledger():
    return Ledger(None)


def test_runs_compose_and_outlast_the_process(location):
    first = Ledger(location)
    spend(first, 1, costing(2))
    second = Ledger(location)
    spend(second, 2, costing(2))
    assert second.key == first.key
    assert spent(Ledger(location)) == pytest.approx(2.953, abs=0.01)


def test_only_one_of_many_racing_runs_gets_the_last_of_a_budget(location):
    Ledger(location).set_budget(NOTES, Budget.of(3, 1e-5))

    def attempt(run):
        try:
            return Ledger(location).reserve(booking(run, costing(2.5)))
        except RefusedError:
            return None

    with ThreadPoolExecutor(6) as pool:
        assert sum(granted is not None for granted in pool.map(attempt, range(6))) == 1


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_one_racing_run_wins_whatever_the_servers_isolation_level(postgres_url, level):
    option = f"-c default_transaction_isolation={level.replace(' ', chr(92) + ' ')}"
    url = f"{postgres_url}?options={quote(option)}"
    Ledger(url).set_budget(NOTES, Budget.of(3, 1e-5))
    ledgers, together = [Ledger(url) for _ in range(4)], threading.Barrier(4)

    def attempt(run):
        together.wait()
        with suppress(RefusedError):
            return ledgers[run].reserve(booking(run, costing(2.5)))

    with ThreadPoolExecutor(4) as pool:
        assert sum(granted is not None for granted in pool.map(attempt, range(4))) == 1


def test_a_reservation_holds_the_whole_plan_and_frees_what_was_not_charged(ledger):
    ledger.set_budget(NOTES, Budget.of(3, 1e-5))
    reservation = ledger.reserve(booking(1, costing(2.5, parts=10)))
    reservation.charge(0)
    with pytest.raises(RefusedError, match="lifetime budget of ε = 3"):
        ledger.reserve(booking(2, costing(2)))
    reservation.close()
    assert 0.6 < spent(ledger) < 0.8
    spend(ledger, 2, costing(2))


def test_a_release_is_charged_once_and_only_while_reserved(ledger):
    reservation = ledger.reserve(booking(1, costing(1, parts=2)))
    reservation.charge(0)
    with pytest.raises(RefusedError, match="twice"):
        reservation.charge(0)
    reservation.close()
    with pytest.raises(RefusedError, match="no budget reserved"):
        reservation.charge(1)


def charge_one_and_die(path):
    Ledger(path).reserve(booking(1, costing(2.5, parts=10))).charge(0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_keeps_its_charges_and_loses_its_reservation(tmp_path):
    path = tmp_path / "ledger.db"
    Ledger(path).set_budget(NOTES, Budget.of(3, 1e-5))
    child = multiprocessing.get_context("fork").Process(target=charge_one_and_die, args=(path,))
    child.start()
    child.join()
    ledger = Ledger(path)
    assert 0.6 < spent(ledger) < 0.8
    assert not ledger.statements()[0].runs[0].running
    spend(ledger, 2, costing(2))


def test_a_preview_or_a_refusal_changes_nothing(ledger):
    preview = ledger.preview(booking(1, costing(2)))
    before, after = preview.before, preview.after
    assert (before.epsilon, after.epsilon, ledger.statements()) == (0, pytest.approx(2, 1e-3), [])
    ledger.set_budget(NOTES, Budget.of(1, 1e-5))
    with pytest.raises(RefusedError):
        ledger.reserve(booking(1, costing(2)))
    assert ledger.histories()[0].entries == []


def test_a_plan_admitted_whole_closes_the_budget_even_if_it_stops_early(ledger):
    ledger.set_budget(NOTES, Budget.of(8, 1e-5))
    sites = [ledger.reserve(booking(1, costing(8, parts=10), site=name)) for name in "ab"]
    sites[0].charge(0)
    for reservation in sites:
        reservation.close()
    for run in (1, 2):
        with pytest.raises(RefusedError):
            ledger.reserve(booking(run, costing(0.1)))
    assert ledger.statements()[0].room == 0


def test_a_plan_admitted_whole_that_released_nothing_leaves_the_budget_open(ledger):
    ledger.set_budget(NOTES, Budget.of(8, 1e-5))
    ledger.reserve(booking(1, costing(8))).close()
    spend(ledger, 2, costing(8))
    assert ledger.histories(NOTES)[0].spent.certified


def test_a_run_without_privacy_costs_infinity_and_is_refused_under_a_budget(ledger):
    spend(ledger, 1, (steps(1, 0, 1),))
    assert spent(ledger) == float("inf")
    ledger.set_budget(DataIdentity(("other",)), Budget.of(100, 1e-5))
    with pytest.raises(RefusedError, match="ε = ∞"):
        ledger.reserve(booking(2, (steps(1, 0, 1),), DataIdentity(("other",))))


@pytest.mark.parametrize("later", [(0, 1000), (0, 5000), (400, 500), (2000, 3000)])
def test_the_declared_account_pays_whatever_the_records_are(ledger, later):
    spend(ledger, 1, costing(2), records(0, 1000, "ward"))
    assert spend(ledger, 2, costing(2), records(*later, "ward")).present["train"].all()
    (statement,) = ledger.statements()
    assert statement.spent.epsilon > 2.9


@pytest.mark.parametrize("shared", [1, 240, 499])
def test_units_of_another_account_add_zero_unless_it_pays_too(ledger, shared):
    spend(ledger, 1, costing(2), records(0, 1000, "first"))
    second = spend(ledger, 2, costing(2), records(1000 - shared, 2000 - shared, "second"))
    assert second.present["train"].tolist() == [False] * shared + [True] * (1000 - shared)
    assert [s.spent.epsilon < 2.01 for s in ledger.statements()] == [True, True]
    assert spend(ledger, 3, costing(2), records(0, 2000, "first", "second")).present["train"].all()
    assert [s.spent.epsilon > 2.9 for s in ledger.statements()] == [True, True]


def test_a_second_name_does_not_escape_a_budget(ledger):
    ledger.set_budget(records(0, 1000, "first"), Budget.of(1, 1e-5))
    with pytest.raises(RefusedError, match=r"set `data\.id: first`"):
        ledger.reserve(booking(1, costing(2), records(0, 1000, "second")))
    with pytest.raises(RefusedError, match="lifetime budget"):
        ledger.reserve(booking(1, costing(2), records(0, 1000, "second", "first")))


def test_a_release_that_was_skipped_is_charged_with_the_next(ledger):
    reservation = ledger.reserve(booking(1, costing(2, parts=10)))
    reservation.charge(9)
    assert reservation.charged == tuple(range(10))


def test_a_total_is_certified_only_by_a_budget_set_beforehand(ledger):
    spend(ledger, 1, costing(1))
    assert not ledger.histories(NOTES)[0].spent.certified
    (statement,) = ledger.set_budget(NOTES, Budget.of(4, 1e-5))
    assert (statement.spent.limit, statement.spent.certified) == (4, False)
    with pytest.raises(RefusedError, match="--replace"):
        ledger.set_budget(NOTES, Budget.of(8, 1e-5))


def test_a_scope_counts_only_its_own_runs(ledger):
    spend(ledger, 1, costing(5))
    ledger.set_budget(NOTES, Budget.of(3, 1e-5), scope="study")
    spend(ledger, 2, costing(2), scope="study")
    with pytest.raises(RefusedError, match="budget for study"):
        spend(ledger, 3, costing(2), scope="study")


@given(st.lists(st.tuples(st.sampled_from([0.5, 1, 2, 3, 4]), st.integers(0, 3)), max_size=8))
def test_no_sequence_of_runs_passes_a_budget(runs):
    ledger, totals = Ledger(None), [0]
    ledger.set_budget(NOTES, Budget.of(4, 1e-5))
    for run, (epsilon, charges) in enumerate(runs):
        try:
            reservation = ledger.reserve(booking(run, costing(epsilon, parts=3)))
        except RefusedError:
            continue
        for position in range(charges):
            reservation.charge(position)
        reservation.close()
        totals.append(spent(ledger))
    assert totals == sorted(totals)
    assert totals[-1] <= 4


def test_a_damaged_or_newer_ledger_is_not_used(tmp_path):
    (tmp_path / "damaged.db").write_text("not a database, but long enough to be read as one")
    with pytest.raises(FedmlOpsError, match="Nothing is released"):
        Ledger(tmp_path / "damaged.db")
    Ledger(tmp_path / "newer.db")
    with sqlite3.connect(tmp_path / "newer.db") as db:
        db.execute("UPDATE ledger_meta SET format_version = 99")
    with pytest.raises(InputError, match="Upgrade"):
        Ledger(tmp_path / "newer.db")
