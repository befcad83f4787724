"""Refuses keys of the `data` section that its source of records would ignore."""

from operator import attrgetter

from fedml_ops.data import vitals
from fedml_ops.data.spelling import canonical
from fedml_ops.errors import InputError
from fedml_ops.schema.data import DataConfig

_DEFAULTS = DataConfig(synthetic="vitals")

_UNUSED_KEYS = {
    "files": ("records_per_site",),
    "sites": ("records_per_site", "sample", "partition"),
    "synthetic": (
        "text",
        "label",
        "group",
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
            raise InputError(f"data.{key} has no meaning with data.{source}. Remove it.")
    if not config.group and config.max_records_per_unit != _DEFAULTS.max_records_per_unit:
        raise InputError(
            "data.max_records_per_unit has no meaning without data.group, where each row is a "
            "unit. Name the column that says whose a row is, or remove the key."
        )
    if config.local_ids and config.files and not config.public:
        raise InputError("data.local_ids has no meaning with pooled data.files. Remove it.")
    if config.local_ids and not config.group:
        raise InputError("data.local_ids has no meaning without data.group. Remove it.")
    if config.synthetic and tuple(map(canonical, config.labels)) not in ((), vitals.LABELS):
        raise InputError(
            f"The vitals cohort has its own labels: {', '.join(vitals.LABELS)}. Remove data.labels."
        )
