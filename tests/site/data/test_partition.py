from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedml_ops.common.errors import InputError
from fedml_ops.config.data import Partition
from fedml_ops.site.data.units import group_units, partition, partition_sizes
from fedml_ops.tasks import TASKS
from fedml_ops.tasks.examples import Examples
from tests.support import reference

RULES = ["iid", "linear", "square", "exponential"]


def pooled(units):
    """Records from each unit's list of labels. A text names its unit."""
    rows = [(str(unit), label) for unit, labels in enumerate(units) for label in labels]
    groups, labels = map(list, zip(*rows, strict=True))
    return group_units(
        Examples([(group,) for group in groups], labels, groups, task=TASKS["classify"]), cap=64
    )


def divide(records, seed=0, **config):
    return partition(records, Partition(**config), np.random.default_rng(seed), TASKS["classify"])


def test_sizes_are_those_of_flip():
    published = defaultdict(list)
    for row in reference("flip_partitions.csv"):
        published[row["dataset"], row["policy"]].append(int(row["n"]))
    published["QQP", "iid"] = [90_962, 90_962, 90_961, 90_961]  # The paper rounds all four up.
    totals = {"SST2": 67_349, "QNLI": 104_743, "QQP": 363_846}
    assert len(published) == 12
    for (name, kind), sizes in published.items():
        assert partition_sizes(kind, totals[name], 4) == sizes


@given(st.sampled_from(RULES), st.integers(0, 10**7), st.integers(1, 1000))
def test_sizes_add_up_and_are_ordered(kind, units, sites):
    sizes = partition_sizes(kind, units, sites)
    assert (len(sizes), sum(sizes)) == (sites, units)
    assert min(sizes) >= 0
    assert sizes == sorted(sizes, reverse=kind == "iid")


@given(st.sampled_from([*RULES, "dirichlet"]), st.integers(1, 4), st.integers(0, 2**32))
def test_every_unit_goes_whole_to_one_site(kind, sites, seed):
    records = pooled([[unit % 2] * (1 + unit % 3) for unit in range(120)])
    parts = divide(records, seed, kind=kind, sites=sites)
    assert len(parts) == sites
    assert sorted(unit for part in parts for unit in part.identities) == sorted(records.identities)
    assert sum(map(len, parts)) == len(records)
    for part in parts:
        assert part.texts == [(u,) for u in part.identities for _ in range(1 + int(u) % 3)]
        assert part.labels.tolist() == [int(text) % 2 for (text,) in part.texts]
    if kind == "dirichlet":
        assert min(part.units for part in parts) >= 10
    else:
        assert [part.units for part in parts] == partition_sizes(kind, 120, sites)


@pytest.mark.parametrize("kind", ["iid", "dirichlet"])
def test_the_seed_decides(kind):
    records = pooled([[unit % 2] for unit in range(100)])
    first, again, other = (divide(records, seed, kind=kind)[0].identities for seed in (1, 1, 2))
    assert first == again != other


def test_alpha_sets_the_skew_and_a_group_goes_by_its_commonest_label():
    records = pooled([[0, 1, 1], [0, 0, 1]] * 500)

    def shares(alpha):
        return sorted(
            p.labels.mean() for p in divide(records, kind="dirichlet", sites=2, alpha=alpha)
        )

    assert shares(0.001) == pytest.approx([1 / 3, 2 / 3], abs=0.01)
    assert shares(1000) == pytest.approx([1 / 2, 1 / 2], abs=0.03)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kind": "exponential", "sites": 10}, "sites empty"),
        ({"kind": "dirichlet", "sites": 101}, "sites empty"),
        ({"kind": "dirichlet", "sites": 20, "alpha": 0.001}, "Raise data.partition.alpha"),
    ],
)
def test_empty_and_tiny_sites_are_refused(config, message):
    with pytest.raises(InputError, match=message):
        divide(pooled([[unit % 2] for unit in range(100)]), **config)
