"""A model to continue or to evaluate: a registered version, an export or a run, once verified."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.model.adapter import adapter_digest, spec_of
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.reports import Ancestor, Lineage, SignedModel, ancestors, authentic
from fedml_ops.registry import files
from fedml_ops.registry.locations import opened, refuse_revoked, run_instead
from fedml_ops.registry.verification import check
from fedml_ops.tracking.lookup import StoredRun

BASE = "base"
"""What `evaluate` calls the model before training."""


@dataclass(frozen=True)
class TrainedModel:
    reference: str
    """It names this very model for good, as an alias would not."""
    title: str
    adapter: dict[str, bytes]
    lineage: Lineage
    """It is the last of them. Empty for a base model."""

    @cached_property
    def spec(self) -> ModelSpec:
        return spec_of(self.adapter)

    @cached_property
    def ancestors(self) -> list[Ancestor]:
        return ancestors(self.lineage)

    @property
    def run_id(self) -> str:
        return self.lineage[-1].run_id


def open_model(model: Any) -> TrainedModel:
    """By what `predict` takes.

    Raises:
        InputError: There is no such model.
        RefusedError: It does not verify, or this store has revoked its run or an ancestor.
    """
    reference = getattr(model, "run_id", None) or model
    with ExitStack() as stack:
        try:
            folder, identity = stack.enter_context(opened(reference))
        except InputError as error:
            found = _of_run(run_instead(str(reference), error))
        else:
            certificate, _ = check(folder, identity)
            own = SignedModel(**certificate.model_dump(include={"run_id", "round", "sites"}))
            title = f"{certificate.name}/{certificate.version}"
            found = TrainedModel(
                f"models:/{title}" if identity else str(folder.absolute()),
                title if identity else Path(folder).absolute().name,
                files.read_adapter(folder / files.PAYLOAD / "adapter"),
                (*certificate.lineage, own),
            )
    refuse_revoked(reference, found.run_id, found.lineage)
    return found


def _of_run(run: StoredRun) -> TrainedModel:
    record, adapter = run.privacy_record(), run.adapter("adapter")
    if run.status != "FINISHED" or not (record and adapter):
        raise InputError(f"Run {run.id} has no adapter. Name a run that has finished training.")
    try:
        reports, digest = authentic(run.id, record.sites).values(), adapter_digest(adapter)
        signed = [{r for r, own in report.adapters.items() if own == digest} for report in reports]
        if not (rounds := set.intersection(*signed)):
            raise RefusedError("not every site signed its adapter")
        own = SignedModel(run_id=run.id, round=max(rounds), sites=record.sites)
        ancestors(lineage := (*record.lineage, own))
    except RefusedError as error:
        raise RefusedError(f"Run {run.id} is refused: {error}.") from None
    return TrainedModel(f"runs:/{run.id}", run.name or run.id[:8], adapter, lineage)
