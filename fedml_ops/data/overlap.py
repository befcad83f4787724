"""Checks that no record is where the guarantee does not expect it."""

import filecmp
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fedml_ops.data.formats.source import Source
from fedml_ops.data.identity import text_identity
from fedml_ops.data.reader import Rows
from fedml_ops.data.records import Records, Text
from fedml_ops.errors import InputError

_FIX = (
    "What is computed from a public file is released without noise. "
    "Use a file of public records, or set data.public to true if all the data is public."
)


def refuse_repeated_files(paths: Sequence[Path]) -> None:
    """A file that is read twice would put each of its records in two units."""
    for path, count in Counter(path.resolve() for path in paths).items():
        if count > 1:
            raise InputError(f"{path}: the file is listed {count} times. List it once.")


def refuse_private_file(public: Source, private: Iterable[Path]) -> None:
    """Refuse a public file that is a private one, or a copy of it."""
    for path in private:
        if public.path.is_file() and filecmp.cmp(public.path, path, shallow=False):
            raise public.error(f"this is named as public, but is the private file {path}. {_FIX}")


def refuse_private_texts(public: Source, texts: list[Text], private: Mapping[Path, Rows]) -> None:
    """Refuse a public file that is mostly private texts, or holds most of a private file's.

    A smaller overlap, which common short texts cause by chance, draws a note.
    """
    identities = Counter(map(text_identity, texts))
    shared: set[str] = set()
    for path, rows in private.items():
        own = set(map(text_identity, rows.texts))
        common = own & identities.keys()
        if 2 * len(common) > len(own):
            raise public.error(f"this holds most of the texts of the private file {path}. {_FIX}")
        shared |= common
    count = sum(identities[identity] for identity in shared)
    finding = f"{count:,} of its {len(texts):,} texts are also in the private files"
    if 2 * count > len(texts):
        raise public.error(f"{finding}. {_FIX}")
    if count:
        public.note(f"{finding}, and are not protected here")


def groups_at_several_sites(sites: Iterable[Records]) -> int:
    """How many group values appear at more than one site."""
    counts = Counter(group for records in sites for group in records.identities)
    return sum(count > 1 for count in counts.values())
