"""Checks that no record is where the guarantee does not expect it."""

import filecmp
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedml_ops.config.data import DataConfig
from fedml_ops.config.frames import Frames
from fedml_ops.errors import InputError
from fedml_ops.site.data import patient_ids
from fedml_ops.site.data.identity import text_identity
from fedml_ops.spelling import quoted
from fedml_ops.tables.source import Source
from fedml_ops.tasks.examples import Examples

Recogniser = Callable[[Sequence[str], Sequence[str]], tuple[str | None, NDArray[np.bool_]]]
"""From rows' text identities and groups: whose private data they are, if they are any as a whole,
and which of the texts are private."""

_FIX = (
    "What is computed from a public file is released without noise. "
    "Use a file of public records, or set data.public to true if all the data is public."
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


def without_private_texts(
    public: Source, rows: Examples, private: Mapping[Path, Examples], recognise: Recogniser | None
) -> Examples:
    """The rows of a public file, less any whose text is private, as common short ones may be.

    Raises:
        InputError: It is private data itself, or holds most of a private file.
    """
    identities = list(map(text_identity, rows.texts))
    shared: set[str] = set()
    for path, own_rows in private.items():
        own = set(map(text_identity, own_rows.texts))
        common = own.intersection(identities)
        if 2 * len(common) > len(own):
            raise public.error(f"this holds most of the texts of the private file {path}. {_FIX}")
        shared |= common
    is_private = np.array([identity in shared for identity in identities])
    finding = f"of its {len(identities):,} texts are also in private files"
    if 2 * is_private.sum() > len(identities):
        raise public.error(f"{is_private.sum():,} {finding}. {_FIX}")
    if recognise:
        owner, is_known = recognise(identities, rows.groups)
        if owner:
            ids = " If only their ids coincide, set data.local_ids." if rows.groups else ""
            raise public.error(
                f"this is named as public, but holds private records of {owner}. What is computed "
                f"from public records is released without a charge, so give other ones.{ids}"
            )
        is_private |= is_known
    if is_private.all():
        raise public.error(f"all {finding}. {_FIX}")
    if is_private.any():
        public.note(f"{is_private.sum():,} {finding}, and are left out here")
    return rows.where((~is_private).tolist())


def refuse_split_patients(config: DataConfig, files: Mapping[Path, Examples]) -> None:
    """Refuses ids that would make two units of one patient: at two sites, or in two spellings.

    Within one file, ids that differ by leading zeros are taken to be different people.
    """
    holders = config.site_files.values() or [(path,) for path in files]
    by_site = [[(p, id) for p in own for id in dict.fromkeys(files[p].groups)] for own in holders]
    site_of = {path: paths for paths in holders for path in paths}
    for own in by_site if config.local_ids else [list(chain(*by_site))]:
        for first, second in patient_ids.matching_pairs(id for _, id in own):
            (path, id), (other_path, other) = own[first], own[second]
            if config.sites and site_of[path] != site_of[other_path]:
                raise InputError(
                    f"{path} and {other_path} both hold {config.group} {quoted(id)}. Someone at "
                    "two sites pays both sites' ε. Keep each person's rows at one site; or, if "
                    "each site has ids of its own, set data.local_ids: true."
                )
            if id != other and (
                path != other_path or patient_ids.bare(id) == patient_ids.bare(other)
            ):
                where = path if path == other_path else f"{path} and {other_path}"
                raise InputError(
                    f"{where}: {config.group} has {quoted(id)} and {quoted(other)}. If they are "
                    "one person, spell them alike; if two, let them differ in a letter or a digit."
                )
