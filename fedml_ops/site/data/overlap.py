"""Checks that no record is where the guarantee does not expect it."""

import filecmp
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import quoted
from fedml_ops.config.data import DataConfig, Frames
from fedml_ops.site.data import patient_ids
from fedml_ops.site.data.identity import record_identity
from fedml_ops.tables.source import Source
from fedml_ops.tasks.examples import Examples

Recogniser = Callable[[Examples], tuple[str | None, int]]
"""Whose private data some rows are, if they are any as a whole, and how many are private."""

_FIX = (
    "What is computed from a public file is released without noise. "
    "Use a file of public records, or set data.public to true if all the data is public."
)


def identities(rows: Examples) -> list[str]:
    return [record_identity(text, label) for text, label in zip_longest(rows.texts, rows.labels)]


def require_choice_of_unit(config: DataConfig, source: Source) -> None:
    """Protecting each row of a person who has many protects that person hardly at all."""
    if config.group or config.public:
        return
    if source.splits_notes:
        raise source.error(
            "it does not say where a note ends, so each sentence would be a unit. Put a line "
            "-DOCSTART- before each note, or add `group: none` to protect each sentence by itself."
        )
    if column := next(filter(patient_ids.names_a_person, source.names), None):
        raise source.error(
            f"the column {quoted(column)} seems to say whose each row is, and `data` has no "
            f"`group`. Add `group: {column.strip()}` to protect each person, or `group: none` to "
            "protect each row by itself."
        )


def refuse_repeated_files(paths: Sequence[Path], frames: Frames) -> None:
    """A file that is read twice would put each of its records in two units."""
    keys = [id(frames[path].table) if path in frames else path.resolve() for path in paths]
    counts = Counter(keys)
    for path, key in zip(paths, keys, strict=True):
        if counts[key] > 1:
            raise InputError(f"{path}: the file is listed {counts[key]} times. List it once.")


def refuse_private_file(public: Source, private: Iterable[Path]) -> None:
    """Refuse a public file that is a private one, or a copy of it."""
    for path in private:
        if (
            public.path.is_file()
            and path.is_file()
            and filecmp.cmp(public.path, path, shallow=False)
        ):
            raise public.error(f"this is named as public, but is the private file {path}. {_FIX}")


def refuse_private_texts(
    public: Source, rows: Examples, private: Mapping[Path, Examples], recognise: Recogniser | None
) -> None:
    """A public file may share a few texts with private ones. It is never changed for that.

    Raises:
        InputError: It is private data itself, or holds most of a private file.
    """
    listed = identities(rows)
    shared: set[str] = set()
    for path, own_rows in private.items():
        own = set(identities(own_rows))
        common = own.intersection(listed)
        if 2 * len(common) > len(own):
            raise public.error(f"this holds most of the texts of the private file {path}. {_FIX}")
        shared |= common
    count = sum(identity in shared for identity in listed)
    finding = f"of its {len(listed):,} texts are also in private files"
    if 2 * count > len(listed):
        raise public.error(f"{count:,} {finding}. {_FIX}")
    owner, known = recognise(rows) if recognise else (None, 0)
    if owner:
        ids = " If only their ids coincide, set data.local_ids." if rows.groups else ""
        raise public.error(
            f"this is named as public, but holds private records of {owner}. What is computed "
            f"from public records is released without a charge, so give other ones.{ids}"
        )
    if count or known:
        effect = ", where they add nothing to a run that names this file" if count else ""
        public.note(f"{max(count, known):,} {finding}{effect}")


def refuse_split_patients(
    config: DataConfig, files: Mapping[Path, Examples], sites_per_person: int
) -> None:
    """Refuses ids that would make two units of one patient at one site, or too many in all."""
    holders = config.site_files.values() or [tuple(files)]
    by_site = [
        [(site, path, id) for path in own for id in dict.fromkeys(files[path].groups)]
        for site, own in enumerate(holders)
    ]
    column = config.group_column
    for own in by_site if config.local_ids else [list(chain(*by_site))]:
        people = defaultdict[int, dict[int, tuple[Path, str]]](dict)
        for first, second in patient_ids.matching_pairs(id for _, _, id in own):
            for site, path, id in (own[first], own[second]):
                other_path, other = people[first].setdefault(site, (path, id))
                if other != id:
                    where = path if path == other_path else f"{other_path} and {path}"
                    raise InputError(
                        f"{where}: {column} has {quoted(other)} and {quoted(id)}. If they are one "
                        "person, spell them alike; if two, let them differ in more than "
                        "punctuation and leading zeros."
                    )
        most = max(people.values(), key=len, default={})
        if len(most) > sites_per_person:
            paths = " and ".join(str(path) for path, _ in most.values())
            raise InputError(
                f"{paths} hold the same {column}, {quoted(next(iter(most.values()))[1])}, who "
                f"would pay at each. Set privacy.sites_per_person: {len(most)}, which adds noise "
                "for that; or keep each person's rows at one site; or, if each site has ids of its "
                "own, set data.local_ids: true."
            )
