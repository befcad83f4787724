"""One site's records, divided so that no model has trained on those that score it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import suggestion
from fedml_ops.config.federation import SiteFile, load_site_file
from fedml_ops.config.loading import read_yaml
from fedml_ops.config.pipeline import Pipeline, PipelineSource, load_pipeline
from fedml_ops.protocol.release import SIDES
from fedml_ops.registry.trained import TrainedModel
from fedml_ops.reporting import figures
from fedml_ops.site.evaluation import untrained_units
from fedml_ops.site.local import LocalSites
from fedml_ops.tables.records import Records

FEWEST_UNITS = 10


def pipeline_of(
    source: PipelineSource,
    site: str | None,
    overrides: Mapping[str, Any] | None,
    data_folder: Path | str | None,
) -> tuple[Pipeline, SiteFile | None]:
    """From a pipeline or a site file. Of sites with files of their own, it names `site` alone."""
    file = None
    if isinstance(source, Path | str) and "coordinator" in read_yaml(Path(source).expanduser()):
        file = load_site_file(source)
        data = file.data_config.model_dump(mode="json", exclude_defaults=True)
        source = {"task": file.task, "data": data, "training": {"device": file.device}}
    pipeline = load_pipeline(source, overrides, data_folder)
    if data_sites := pipeline.data.sites:
        site = chosen_site(site, data_sites)
        own = {"sites": {site: data_sites[site]}, "id": pipeline.data.accounts_of(site) or None}
        pipeline = pipeline.model_copy(update={"data": pipeline.data.model_copy(update=own)})
    return pipeline, file


def chosen_site(site: str | None, sites: Mapping[str, object]) -> str:
    if site is None and len(sites) == 1:
        return next(iter(sites))
    if site is None or site not in sites:
        names = ", ".join([*list(sites)[:8], *["…"] * (len(sites) > 8)])
        problem = "name the site to tune for." if site is None else f"there is no site {site!r}."
        raise InputError(
            f"--site: {problem}{suggestion(site or '', sites) or f' Choose from {names}.'}"
        )
    return site


@dataclass(frozen=True)
class OwnRecords:
    train: Records
    held_out: Records
    notes: tuple[str, ...]

    @classmethod
    def of(cls, sites: LocalSites, site: str, model: TrainedModel) -> "OwnRecords":
        """A validation unit that the federated model was trained on joins the training units."""
        data, split = sites.data[site], sites.data[site].split
        is_withdrawn = is_left_out = np.zeros(split.units, bool)
        if data.units:
            every = np.arange(data.identity.records.units)
            own = np.concatenate([every[data.units[side]] for side in SIDES])
            is_withdrawn = sites.ledger.register.withdrawn(data.identity)[own]
            is_left_out = np.broadcast_to(data.identity.left_out, len(every))[own] | is_withdrawn
        roster = list(model.ancestors[-1].reports)
        unseen, unsure = untrained_units(
            data, sites.ledger, split.validation.units, model.ancestors, roster
        )
        is_held_out = np.append(np.zeros(split.train.units, bool), unseen)
        records = Records.together([split.train, split.validation])
        train, held_out = (
            records.select(np.flatnonzero(side & ~is_left_out))
            for side in (~is_held_out, is_held_out)
        )
        if train.units < FEWEST_UNITS:
            raise InputError(
                f"Site {site!r} has {figures.count(train.units, 'unit')} to train on, and tuning "
                f"needs {FEWEST_UNITS}. Use the federated model as it is, or give more records."
            )
        notes = list(sites.dataset.notes)
        if withdrawn := int(is_withdrawn.sum()):
            notes.append(f"Left out {figures.count(withdrawn, 'withdrawn unit')}.")
        if copies := int(is_left_out.sum()) - withdrawn:
            notes.append(f"Left out {figures.count(copies, 'unit')} that a public file has too.")
        if unsure:
            notes.append(
                f"This ledger cannot tell whom run {unsure[0]} was trained on. If that includes "
                "held-out units, the federated and the personal scores on them are too high."
            )
        if not held_out.units:
            notes.append(
                "No unit can be held out, since the federated model may have trained on them all. "
                "New records, or data.public_test, would give scores."
            )
        return cls(train, held_out, tuple(notes))
