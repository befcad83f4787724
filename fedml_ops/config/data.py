"""The `data` section of a pipeline, in which a table in memory may stand for a file.

A config holds only a placeholder for a table, so that logging or saving it stores no record.
"""

import codecs
import os
import statistics
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, unquote

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PlainSerializer,
    PrivateAttr,
    Tag,
    model_validator,
)

from fedml_ops.common.errors import InputError
from fedml_ops.common.queries import Query
from fedml_ops.common.schema import Count, Name, OneOrMany, Positive, Schema, SiteName
from fedml_ops.common.text import canonical
from fedml_ops.config.loading import validate

_MARK = "<table in "
Column = Annotated[str, Field(min_length=1)]
"""A column's name, or its number from 1."""

MOST_SITES, MOST_LABELS = 1000, 1000
PUBLIC_FILES = ("public_validation", "public_test", "public_text")

NO_GROUP = "none"

_USUAL_SHARE = 0.2
_USABLE_AT_A_SITE, _AMPLE_AT_A_SITE, _AMPLE_A_CLASS = 20, 150, 125
"""Numbers of validation units."""

_KEPT, _SQL = "\0", ("sql:",)


VITALS_LABELS = ("normal", "warning", "critical")

Miscount = Literal["unicode", "crlf_as_one", "no_bom", "utf16", "no_accents"]

Accounts = Name | Annotated[tuple[Name, ...], Field(min_length=1)]


@dataclass(frozen=True, eq=False)
class Frame:
    """Keeps a table from being copied, compared or printed along with its config."""

    table: Any = field(repr=False)

    def __deepcopy__(self, memo: object) -> "Frame":
        return self


Frames = dict[Path, Frame]
"""By placeholder."""


def placeholder(key: str) -> Path:
    return Path(f"{_MARK}{key}>")


def is_placeholder(path: Path) -> bool:
    return str(path).startswith(_MARK)


def is_table(value: object) -> bool:
    """A library that was never imported has made none."""
    kinds = {"pandas": "DataFrame", "datasets": "Dataset"}.items()
    return any(isinstance(value, getattr(sys.modules.get(m), kind, ())) for m, kind in kinds)


def without_tables(config: Mapping[str, Any], frames: Frames, prefix: str = "") -> dict[str, Any]:
    """`config` with a placeholder for each table, which is put in `frames`."""

    def stripped(value: Any, key: str) -> Any:
        if is_table(value):
            frames[placeholder(key)] = Frame(value)
            return str(placeholder(key))
        if isinstance(value, Mapping):
            return without_tables(value, frames, f"{key}.")
        if isinstance(value, list | tuple):
            return [stripped(item, f"{key}[{index}]") for index, item in enumerate(value)]
        return value

    return {key: stripped(value, f"{prefix}{key}") for key, value in config.items()}


Table = Any
"""A file's path, a pandas DataFrame, a Hugging Face Dataset, or `{"url": …, "query": …}`."""


@dataclass(frozen=True, eq=False)
class Place:
    """Where a function's argument has its records: a file, or a table and its placeholder."""

    path: Path
    table: Any = field(default=None, repr=False)


def table_or_path(given: Table, argument: str) -> Place:
    if is_table(given):
        return Place(placeholder(argument), given)
    if isinstance(given, Mapping) and "query" in given:
        return Place(placeholder("the query"), validate(Query, given, argument))
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"{argument}: give a file, a pandas DataFrame or a Hugging Face Dataset. For a list or "
            'a Series of texts, that is pd.DataFrame({"text": texts}).'
        )
    return Place(Path(given).expanduser())


def is_s3(path: Path) -> bool:
    """A `Path` keeps `s3://bucket/key` as `s3:/bucket/key`."""
    return path.parts[:1] == ("s3:",)


def location_text(path: Path) -> str:
    return f"s3://{'/'.join(path.parts[1:])}".replace(_KEPT, "") if is_s3(path) else str(path)


def query_of(path: Path) -> Query | None:
    return Query.model_validate_json(unquote(path.parts[1])) if path.parts[:1] == _SQL else None


def _query_path(query: Query) -> Path:
    """Its name is what a coordinator calls the records."""
    return Path(*_SQL, quote(query.model_dump_json(), ""), "query")


def is_file_location(path: Path) -> bool:
    return not (is_s3(path) or is_placeholder(path) or query_of(path))


def starting_at(path: Path, folder: Path) -> Path:
    if query := query_of(path):
        return _query_path(query.starting_at(folder))
    return folder / path.expanduser() if is_file_location(path) else path


def as_written(path: Path) -> str | dict[str, str]:
    return query.model_dump() if (query := query_of(path)) else location_text(path)


def _as_path(location: object) -> object:
    """To S3, `a//b` and `a/./b` are other keys than `a/b`. A `Path` would drop those parts."""
    if isinstance(location, Mapping) and location.keys() & Query.model_fields.keys():
        if location.keys() != Query.model_fields.keys():
            raise ValueError("a query has two keys, `url` and `query`; give both and no other")
        return _query_path(Query.model_validate(location))
    if not (isinstance(location, str) and location.startswith("s3://")):
        return location
    parts = location.removeprefix("s3://").split("/")
    return "s3://" + "/".join(_KEPT + part if part in ("", ".") else part for part in parts)


Location = Annotated[Path, BeforeValidator(_as_path), PlainSerializer(as_written, when_used="json")]
"""A file's path, its `s3://` URL, or a SQL query."""


def _one_or_several(given: object) -> str:
    return "several" if isinstance(given, list | tuple) else "one"


Locations = Annotated[
    Annotated[Location, Tag("one")]
    | Annotated[tuple[Location, ...], Field(min_length=1), Tag("several")],
    Discriminator(_one_or_several),
]


def listed(locations: Path | tuple[Path, ...]) -> tuple[Path, ...]:
    return locations if isinstance(locations, tuple) else (locations,)


def file_names(files: Iterable[Path]) -> str:
    """What a coordinator and a real site call its records."""
    return ", ".join(sorted(file.name for file in files))


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is no encoding; write one such as utf-8 or cp1250") from None
    return codecs.lookup(name).name


class Partition(Schema):
    """How pooled files, or the synthetic cohort, are divided; the cohort takes only `sites`."""

    kind: Literal["iid", "linear", "square", "exponential", "dirichlet"] = "iid"
    """Site i gets a share in proportion to 1, i, i² or eⁱ; `dirichlet` skews the labels."""
    sites: Annotated[int, Field(ge=1, le=MOST_SITES)] = 3
    """Number of sites."""
    alpha: Positive = 0.5
    """Concentration for `dirichlet`; smaller is more skewed."""


class RecordKeys(Schema):
    """What a pipeline and a site's own file both say of the records."""

    text: Annotated[tuple[Column, ...], OneOrMany, Field(min_length=1)] = ("text",)
    """The text column, by name or by number from 1; two for pairs; or those of a prompt, joined."""
    label: Column | Annotated[tuple[Column, ...], Field(min_length=1)] = "label"
    """The label column. With several labels a record, it may be a list of 0/1 columns."""
    target: Column | None = None
    """With `task: generate`: the text to write. Default: `target`, or a known kind of chat file."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """With several labels in a cell, what is between them. Default: `;` or `|`."""
    labels: tuple[str, ...] = ()
    """Every label. The list is public, so it is declared and never read from the records."""
    aliases: dict[str, Annotated[tuple[str, ...], OneOrMany]] = Field(default_factory=dict)
    """For entities: by label, the files' other names for it. Those under `ignored` are left out."""
    offsets: dict[str, Annotated[tuple[Miscount, ...], OneOrMany]] = Field(default_factory=dict)
    """For entities: by a file's name, how its tool counted characters. `check` says if needed."""
    group: Column | None = None
    """A column, such as a patient id, whose rows are protected as one unit; `none` for each row."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """Of text files that are not UTF-8, such as `cp1250`. Default: detected where certain."""
    local_ids: bool = False
    """With `group`: each site has ids of its own, so the same id at two sites is two people."""
    max_records_per_unit: Count = 64
    """With `group`: a unit's records past this many are left out."""
    id: Accounts | dict[SiteName, Accounts] | None = None
    """The ledger account that pays, a list of them, or each site's. Default: one for each site."""
    new_ids: bool = False
    """With `group`: the account's patients have other ids now, so each is taken to have paid."""
    round_sizes_to: Count = 1
    """Sites declare their numbers of units rounded to a multiple of this."""
    spent_units: Literal["refuse", "leave_out"] = "refuse"
    """If a unit's lifetime budget may not cover a run: refuse it, or go on without the unit."""

    @property
    def group_column(self) -> str | None:
        return None if (self.group or NO_GROUP).casefold() == NO_GROUP else self.group


class DataConfig(RecordKeys):
    """Where the records are, and which unit is protected."""

    files: Annotated[tuple[Location, ...], OneOrMany] = ()
    """Pooled files, divided by `partition`."""
    sites: dict[SiteName, Locations] = Field(default_factory=dict, max_length=MOST_SITES)
    """By site name, its file or a list of files."""
    synthetic: Literal["vitals"] | None = None
    """A generated cohort, with its own labels and public test set."""
    records_per_site: (
        Annotated[int, Field(ge=2, le=1_000_000)]
        | Annotated[
            dict[SiteName, Annotated[int, Field(ge=2)]], Field(min_length=1, max_length=MOST_SITES)
        ]
    ) = 50
    """Size of each site of the synthetic cohort: one for all, or by site name."""
    validation: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Each site's private validation share. Default: by their sizes; 0 with `public_validation`."""
    public_validation: Location | None = None
    """A public file that is scored exactly after each round."""
    public_test: Location | None = None
    """A public file that is scored exactly, once, at the end. Never patient data."""
    public_text: Location | None = None
    """Public text like the sites' own; centring on it saves that share of the budget."""
    public: bool = False
    """The records are stand-in data: the same noise in training, exact metrics, no charge."""
    sample: Count | None = None
    """Use only this many units of the pooled files, drawn with `seed`."""
    partition: Partition = Partition()
    _frames: Frames = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [key for key in ("files", "sites", "synthetic") if getattr(self, key)]
        if len(given) != 1:
            found = f", not {' and '.join(given)}" if given else ""
            raise ValueError(f"give exactly one of files, sites and synthetic{found}")
        if isinstance(self.id, dict) and (unknown := sorted(self.id.keys() - self.sites.keys())):
            raise ValueError(f"id names {unknown[0]!r}, which is not among sites")
        return self

    @property
    def validation_share(self) -> float:
        """See `for_sizes`. Without it, the share is that of a real site's own file."""
        if self.validation is not None:
            return self.validation
        return 0.0 if self.public_validation else _USUAL_SHARE

    def for_sizes(self, units: Iterable[int], classes: int) -> Self:
        """With the default validation share for sites that have so many units.

        Large sites hold back less, and train on more. Small ones hold back more, if that gives
        them a usable score.
        """
        if self.validation is not None or self.public_validation or self.round_sizes_to > 1:
            return self  # The share would tell of the sizes that rounding hides.
        typical, total = statistics.median(sizes := list(units)), sum(sizes)
        wanted = _AMPLE_A_CLASS * max(classes, 6)
        ample = (s for s in (0.05, 0.1) if s * typical >= _AMPLE_AT_A_SITE and s * total >= wanted)
        is_short = _USUAL_SHARE * typical < _USABLE_AT_A_SITE <= 0.3 * typical
        return self.model_copy(
            update={"validation": next(ample, 0.3 if is_short else _USUAL_SHARE)}
        )

    @property
    def site_files(self) -> dict[str, tuple[Path, ...]]:
        return {name: listed(locations) for name, locations in self.sites.items()}

    @property
    def private_files(self) -> tuple[Path, ...]:
        return (*self.files, *chain(*self.site_files.values()))

    @property
    def locations(self) -> list[Path]:
        """Of every file that it names."""
        public = (getattr(self, key) for key in PUBLIC_FILES)
        return [*self.private_files, *filter(None, public)]

    def relocated(self, places: Mapping[Path, Path]) -> Self:
        changes = {key: places.get(getattr(self, key), getattr(self, key)) for key in PUBLIC_FILES}
        files = tuple(places.get(path, path) for path in self.files)
        sites = {n: tuple(places.get(p, p) for p in own) for n, own in self.site_files.items()}
        return self.model_copy(update={**changes, "files": files, "sites": sites})

    def with_queries_as_tables(self) -> Self:
        """Each has a placeholder, which is short enough for a message."""
        by_key = {f"sites.{site}": files for site, files in self.site_files.items()}
        by_key |= {"files": self.files} | {key: (getattr(self, key),) for key in PUBLIC_FILES}
        names = {
            path: placeholder(f"the query of data.{key}" + f"[{at}]" * (len(paths) > 1))
            for key, paths in by_key.items()
            for at, path in enumerate(paths)
            if path and query_of(path)
        }
        config = self.relocated(names) if names else self
        config.hold(self.frames | {name: Frame(query_of(path)) for path, name in names.items()})
        return config

    def hold(self, frames: Frames) -> None:
        """Takes those of `frames` that its placeholders stand for."""
        self._frames = {path: frames[path] for path in self.locations if path in frames}

    @property
    def frames(self) -> Frames:
        return self._frames

    def table(self, path: Path) -> Any:
        """The table that a placeholder stands for; None for a file."""
        if is_placeholder(path) and path not in self._frames:
            raise InputError(
                f"{path} was in memory, and is not stored. Give it again under that key, in the "
                "`overrides` of the Python function, or name a file."
            )
        return self._frames[path].table if path in self._frames else None

    def accounts_of(self, site: str) -> tuple[str, ...]:
        """Those that `id` declares; none if the site has its default one."""
        named = self.id.get(site, ()) if isinstance(self.id, dict) else self.id or ()
        return (named,) if isinstance(named, str) else tuple(dict.fromkeys(named))

    @property
    def is_stand_in(self) -> bool:
        """The records are public or made up, so no lasting account follows them."""
        return self.public or self.synthetic is not None

    @property
    def sizes_depend_on_labels(self) -> bool:
        """Of private records, so that publishing the sites' sizes is a release without noise."""
        is_skewed = self.partition.kind == "dirichlet" and self.partition.sites > 1
        return is_skewed and bool(self.files) and not self.public

    @property
    def unit(self) -> str:
        """What one guarantee covers: `record`, or `group:` and the column."""
        column = self.group_column
        return f"group:{column.strip().casefold()}" if column else "record"


_DEFAULTS = DataConfig(synthetic="vitals")


_UNUSED_KEYS = {
    "files": ("records_per_site",),
    "sites": ("records_per_site", "sample", "partition"),
    "synthetic": (
        "text",
        "label",
        "target",
        "label_separator",
        "aliases",
        "offsets",
        "group_column",
        "local_ids",
        "max_records_per_unit",
        "id",
        "public_test",
        "sample",
        "partition.kind",
        "partition.alpha",
    ),
}


def refuse_unused_keys(config: DataConfig) -> None:
    """Raise InputError for a key that differs from its default but would have no effect."""
    source = next(source for source in _UNUSED_KEYS if getattr(config, source))
    for key in _UNUSED_KEYS[source]:
        if attrgetter(key)(config) != attrgetter(key)(_DEFAULTS):
            name = key.removesuffix("_column")
            raise InputError(f"data.{name} has no meaning with data.{source}. Remove it.")
    if not config.group_column and config.max_records_per_unit != _DEFAULTS.max_records_per_unit:
        raise InputError(
            "data.max_records_per_unit has no meaning without data.group, where each row is a "
            "unit. Name the column that says whose a row is, or remove the key."
        )
    if config.local_ids and config.files and not config.public:
        raise InputError("data.local_ids has no meaning with pooled data.files. Remove it.")
    for key in ("local_ids", "new_ids"):
        if getattr(config, key) and not config.group_column:
            raise InputError(f"data.{key} has no meaning without data.group. Remove it.")
    if config.synthetic and tuple(map(canonical, config.labels)) not in ((), VITALS_LABELS):
        raise InputError(
            f"The vitals cohort has its own labels: {', '.join(VITALS_LABELS)}. Remove data.labels."
        )
