import pytest

from fedml_ops.common.errors import InputError


def table(numbers):
    """A file of one record a number, with five records a patient."""
    rows = (f"{n // 5},note {n},{'critical' if n % 2 else 'normal'}\n" for n in numbers)
    return "patient,text,label\n" + "".join(rows)


def held_out(dataset):
    return {unit for site in dataset.sites.values() for unit in site.validation.identities}


def sizes(dataset):
    return {name: site.train.units + site.validation.units for name, site in dataset.sites.items()}


@pytest.fixture
def notes(write):
    return write(table(range(300)))


def test_pooled_files_are_sampled_by_unit_and_then_partitioned(load, write):
    files = [write(table(range(start, 300, 2)), f"{start}.csv") for start in (0, 1)]
    dataset = load(files=files, group="patient", sample=30, partition={"kind": "linear"})
    assert sizes(dataset) == {"site-1": 5, "site-2": 10, "site-3": 15}
    assert all(len(site.train) == 5 * site.train.units for site in dataset.sites.values())


@pytest.mark.parametrize("group", [None, "patient"])
def test_a_side_depends_on_no_site_file_order_or_seed(load, write, notes, group):
    sites = {"b": write(table(range(299, 99, -1)), "b.csv"), "a": write(table(range(100)), "a.csv")}
    expected = held_out(load(files=notes, group=group))
    assert held_out(load(sites=sites, group=group)) == expected
    assert held_out(load(files=notes, group=group, seed=7, partition={"sites": 2})) == expected
    assert held_out(load(files=notes, group=group, key=b"other")) != expected


def test_public_data_splits_the_same_under_any_key(load, notes):
    first, second = (load(files=notes, public=True, key=key) for key in (b"one", b"two"))
    assert held_out(first) == held_out(second) != set()


def test_duplicates_are_units_of_their_own(load, write):
    path = write("text,label\n" + "same,normal\n" * 4)
    assert sizes(load(sites={"ward": path}, validation=0)) == {"ward": 4}


def test_cut_rows_are_noted(load, write):
    sites = {"a": write(table(range(12)), "a.csv"), "b": write(table(range(12, 15)), "b.csv")}
    dataset = load(
        sites=sites, group="patient", max_records_per_unit=3, validation=0, local_ids=True
    )
    assert dataset.sites["a"].train.offsets.tolist() == [0, 3, 6, 8]
    (cut,) = dataset.notes
    assert "a.csv: 4 of 12 rows left out" in cut


def test_public_files(load, write, notes):
    dataset = load(
        files=notes,
        group="patient",
        public_validation=write("text,label\nfine,normal\nfine,normal\n", "dev.csv"),
        public_test=write(table([1, 1000, 1001]), "test.csv"),
        public_text=write('text\n\n"Calm", she said\n', "text.txt"),
    )
    assert not held_out(dataset)
    assert dataset.public_validation.units == 2
    assert dataset.public_test.labels.tolist() == [1, 0, 1]
    assert dataset.public_text == [("text",), ('"Calm", she said',)]
    assert "1 of its 3 texts are also in private files, where they add nothing" in dataset.notes[0]


def test_public_text_as_a_table_without_labels(load, write, notes):
    path = write('text\nCalm, slept\n"Fever, rash"\nWell; ate\n', "text.csv")
    texts = load(files=notes, public_text=path).public_text
    assert texts == [("Calm, slept",), ("Fever, rash",), ("Well; ate",)]


@pytest.mark.parametrize("key", ["public_test", "public_validation", "public_text"])
@pytest.mark.parametrize("numbers", [range(300), [1, 2, 1000], range(2000)])
def test_private_records_cannot_pass_as_public(load, write, notes, key, numbers):
    section = {"files": notes, key: write(table(numbers), "public.csv")}
    with pytest.raises(InputError, match=r"public\.csv.*private file"):
        load(**section)
    assert getattr(load(**section, public=True), key)


def test_missing_labels_are_listed_ready_to_paste(load, write):
    path = write("text,label\na,normal\nb,Critical \nc,critical\nd,no\n")
    with pytest.raises(InputError, match=r'labels: \["Critical", "no", "normal"\]'):
        load(files=path, labels=[])


def test_texts_are_not_listed_as_labels(load, write):
    with pytest.raises(InputError, match="too many or too long"):
        load(files=write("label,text\nAda Byron has a rare disease,normal\n"), labels=[])


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"labels": ["normal"]}, "must list 2 to 1,000 labels"),
        ({"labels": list(range(1001))}, "must list 2 to 1,000 labels"),
        ({"labels": ["normal", "Normal "]}, "are the same label"),
        ({"labels": ["normal", " "]}, "label 2 is blank"),
        ({"sample": 301}, "the files hold 300 units"),
        ({"validation": 0.999999}, "'site-1' has nothing to train on"),
        ({"records_per_site": 9}, "no meaning with data.files"),
        ({"max_records_per_unit": 3}, "no meaning without data.group"),
        ({"public_test": "/absent/test.csv"}, "no such file"),
    ],
)
def test_sections_that_cannot_be_loaded(load, notes, section, message):
    with pytest.raises(InputError, match=message):
        load(files=notes, **section)


def test_sites_that_cannot_be_loaded(load, write, notes):
    with pytest.raises(InputError, match="listed 2 times"):
        load(sites={"a": notes, "b": notes})
    with pytest.raises(InputError, match=r"empty\.csv: the file holds no records"):
        load(sites={"a": notes, "b": write("text,label\n", "empty.csv")})
    with pytest.raises(InputError, match=r"data\.partition has no meaning"):
        load(sites={"a": notes}, partition={"sites": 2})
