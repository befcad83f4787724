import json
import math

import pytest

from fedml_ops.common.errors import InputError
from fedml_ops.privacy.budget import Budget, total_epsilon
from fedml_ops.privacy.totals import overall
from fedml_ops.protocol.charges import Spending
from fedml_ops.protocol.release import Charge
from tests.privacy.releases import costing
from tests.support import reference


def entry(run, releases, part="ward", split="record/0.2"):
    return Charge(str(run), part, split, releases)


def test_the_order_is_fixed_by_the_budget_alone():
    assert [Budget.of(epsilon, 1e-5).order for epsilon in (1, 2, 4, 8)] == [17.8, 10.2, 6.1, 3.9]
    assert Budget.of(8, 1e-5).capacity == pytest.approx(4.7956, abs=1e-4)


@pytest.mark.parametrize("epsilon", [0, -1, math.nan, math.inf])
def test_a_budget_must_be_positive_and_finite(epsilon):
    with pytest.raises(InputError):
        Budget.of(epsilon, 1e-5)


@pytest.mark.parametrize("row", reference("search_budget.csv"))
def test_the_filter_admits_as_many_runs_as_the_reference_table(row):
    epsilon, q, count = float(row["trial_epsilon"]), float(row["q"]), int(row["steps"])
    fitting = int(row["trials_renyi_filter"])
    runs = [entry(run, costing(epsilon, q, count)) for run in range(fitting + 1)]
    budget = Budget.of(8, 1e-5)
    assert budget.admission(runs[:-1]) == "filter"
    assert budget.admission(runs) == "refused"


def test_one_run_of_the_whole_budget_fits_only_whole():
    budget = Budget.of(8, 1e-5)
    assert budget.admission([entry(1, costing(8))]) == "whole"
    assert budget.admission([entry(1, costing(8.01))]) == "refused"


def test_the_room_left_is_what_the_filter_admits():
    budget, spent = Budget.of(8, 1e-5), [entry(1, costing(4))]
    room = budget.room(spent)
    assert budget.admission([*spent, entry(2, costing(room))]) == "filter"
    assert budget.admission([*spent, entry(2, costing(room * 1.01))]) == "refused"


def test_disjoint_sites_and_sides_cost_the_worst_not_the_sum():
    both_sides = costing(2) + costing(2, kind="metrics")
    entries = [entry(1, both_sides), entry(1, costing(1), part="icu")]
    assert total_epsilon(entries, 1e-5) == pytest.approx(2, abs=1e-3)


def test_a_record_may_meet_the_costliest_site_of_every_run():
    turns = [
        entry(1, costing(2), "a"),
        entry(1, costing(0.1), "b"),
        entry(2, costing(0.1), "a"),
        entry(2, costing(2), "b"),
    ]
    twice = [entry(1, costing(2)), entry(2, costing(2))]
    assert total_epsilon(turns, 1e-5) == total_epsilon(twice, 1e-5) > 2.9


@pytest.mark.parametrize(("other", "paid"), [("record/0.3", 2), ("group:patient/0.2", 4)])
def test_a_new_share_costs_each_runs_dearer_side_and_a_new_unit_both(other, paid):
    sides = costing(2) + costing(2, kind="metrics")
    changed = total_epsilon([entry(1, sides), entry(2, sides, split=other)], 1e-5)
    assert changed == total_epsilon([entry(run, costing(2)) for run in range(paid)], 1e-5)


def test_a_unit_that_may_change_side_meets_the_dearer_one_in_each_run():
    first = entry(1, costing(2) + costing(0.1, kind="metrics"))
    second = costing(0.1) + costing(2, kind="metrics")
    assert total_epsilon([first, entry(2, second)], 1e-5) < 2.1
    assert total_epsilon([first, entry(2, second, split="record/0.3")], 1e-5) > 2.9


def test_a_void_total_is_known_by_its_flag_or_by_the_words_of_an_old_report():
    old = "a run on the data has no guarantee, since its noise is repeatable from a logged seed"
    void = Spending.model_validate_json(json.dumps({"epsilon": 1, "delta": 1e-5, "reason": old}))
    late = Spending(epsilon=2, delta=1e-5, reason="no budget was set beforehand")
    assert (void.is_void, late.is_void) == (True, False)
    assert overall({"north": late, "south": void}).is_void
