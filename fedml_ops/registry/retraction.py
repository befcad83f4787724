"""Takes a registration back: the champion's alias, or a version for good."""

from collections.abc import Iterator
from contextlib import suppress

from fedml_ops.common.errors import InputError, RefusedError
from fedml_ops.config.policy import PolicySource
from fedml_ops.config.settings import Settings
from fedml_ops.registry import files
from fedml_ops.registry.locations import require_consent
from fedml_ops.registry.officers_report import keep_in_mlflow
from fedml_ops.registry.results import Promotion, Revocation
from fedml_ops.registry.verification import check, require
from fedml_ops.registry.versions import CHAMPION, Versions, our_models, resolve
from fedml_ops.tasks import checked_policy
from fedml_ops.tracking import budget_page, revocations
from fedml_ops.tracking.model_version import ModelVersion
from fedml_ops.tracking.revocations import every_version
from fedml_ops.tracking.store import Store

_LONGEST_REASON = 1000


def rollback(
    name: str,
    *,
    policy: PolicySource | None = None,
    dry_run: bool = False,
    allow_withdrawn: bool = False,
) -> Promotion:
    """Gives `champion` back to the version that held it before. Each call goes one further back.

    That version must verify, and meet `policy`, or else the policy of the present champion. Revoked
    versions are passed over, and a revoked champion is rolled back like any other. A version that
    was trained on someone who has since withdrawn needs `allow_withdrawn`.

    Raises:
        InputError: The model has no champion.
        RefusedError: There is no such version. The alias stays.
    """
    limits = None if policy is None else checked_policy(policy)
    settings = Settings.load()
    versions = Versions(store := Store(settings), name)
    with versions.lock(settings):
        if (champion := versions.last_champion()) is None:
            raise InputError(f"No model {name!r} has a champion to roll back. Check the name.")
        earlier = _before(versions, champion)
        if limits is None:  # A damaged champion is the very one to roll back.
            with versions.fetched(champion) as folder, suppress(RefusedError):
                limits = files.read_certificate(folder).policy
        with versions.fetched(earlier) as folder:
            try:
                certificate, evidence = check(folder, (name, earlier))
                require(limits or certificate.policy, certificate, evidence)
            except RefusedError as error:
                raise RefusedError(
                    f"Version {earlier} of {name!r} cannot be champion again: {error}. "
                    f"Version {champion} keeps the alias."
                ) from None
        if not allow_withdrawn:
            require_consent(certificate.run_id, certificate.lineage)
        if not dry_run:
            versions.tidy()
            versions.roll_back(champion, earlier)
            for changed in (champion, earlier):
                keep_in_mlflow(versions, changed)
            budget_page.refresh(store)
    decision = f"it was champion before version {champion}"
    return Promotion(
        name=name,
        champion=earlier,
        promoted=True,
        decision=decision,
        dry_run=dry_run,
        url=versions.url(earlier),
    )


def _before(versions: Versions, champion: int) -> int:
    passed = [champion]
    while (earlier := versions.replaced_by(passed[-1])) is not None and earlier not in passed:
        if not versions.revoked(earlier):
            return earlier
        passed.append(earlier)
    if passed[1:]:
        raise RefusedError(
            f"Every earlier champion of {versions.name!r} is revoked. Train a new model with "
            "--set model.start_from=null, and register that."
        )
    raise RefusedError(f"Version {champion} of {versions.name!r} replaced no other champion.")


def revoke(model: str, *, reason: str, dry_run: bool = False) -> Revocation:
    """Revokes a version's run for good, and so every model that came from it or descends from it.

    They lose their aliases, fail `verify`, and cannot be used, continued or registered. Nothing
    that was released or copied comes back. If it is interrupted, call it again.

    Args:
        model: `models:/NAME/VERSION` or `models:/NAME@ALIAS`.
        reason: Everyone who can read the registry sees it, so it must name no patient.
        dry_run: List what depends on it, and change nothing.

    Raises:
        InputError: There is no such version, or no reason.
    """
    if not 0 < len(reason := " ".join(reason.split())) <= _LONGEST_REASON:
        raise InputError(f"Give a --reason of 1 to {_LONGEST_REASON:,} characters.")
    settings = Settings.load()
    store = Store(settings)
    versions, number = resolve(store, model)
    if not (run_ids := versions.run_ids(number)):
        raise InputError(f"{model} names no run, so fedml-ops did not register it. Delete it.")
    run_id = run_ids[0]
    reason = revocations.revoked_runs(store).reasons.get(run_id, reason)
    if not dry_run:
        # From this write on, nothing of the run can be used. The rest only tidies MLflow.
        revocations.record(store, run_id, reason)
        revocations.tidy(store)
    affected = [version for version in _with_signed_lineage(store) if version.depends_on({run_id})]
    if not dry_run:
        # The alias in `model` goes last, so that an interrupted call can be repeated as it was.
        alias = model.partition("@")[2] or CHAMPION
        for version in sorted(
            affected, key=lambda v: (v.name, v.version) == (versions.name, number)
        ):
            with (own := Versions(store, version.name)).lock(settings):
                own.retire(version.version, last_alias=alias)
                keep_in_mlflow(own, version.version)
        budget_page.refresh(store)
    return Revocation(
        reason=reason,
        revoked=tuple(version for version in affected if version.run_id == run_id),
        descendants=tuple(version for version in affected if version.run_id != run_id),
        dry_run=dry_run,
        url=versions.url(number),
    )


def _with_signed_lineage(store: Store) -> Iterator[ModelVersion]:
    """Every version. Those of our models have the ancestors that their certificates name."""
    ours = {versions.name: versions for versions in our_models(store)}
    for version in every_version(store):
        if version.name in ours and (run_ids := ours[version.name].run_ids(version.version)):
            version = version.model_copy(update={"run_id": run_ids[0], "lineage": run_ids[1:]})
        yield version
