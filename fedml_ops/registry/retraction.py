"""Takes a registration back: the champion's alias, or a version for good."""

from contextlib import suppress

from fedml_ops.config.policy import PolicySource, load_policy
from fedml_ops.config.settings import Settings
from fedml_ops.errors import InputError, RefusedError
from fedml_ops.registry import files
from fedml_ops.registry.results import Promotion, Revocation
from fedml_ops.registry.verification import check, require
from fedml_ops.registry.versions import Versions, resolve
from fedml_ops.tracking import budget_page
from fedml_ops.tracking.store import Store
from fedml_ops.tracking.versions import every_version

_LONGEST_REASON = 1000


def rollback(name: str, *, policy: PolicySource | None = None, dry_run: bool = False) -> Promotion:
    """Gives `champion` back to the version that held it before. Each call goes one further back.

    That version must verify, and meet `policy`, or else the policy of the present champion. Revoked
    versions are passed over, and a revoked champion is rolled back like any other.

    Raises:
        InputError: The model has no champion.
        RefusedError: There is no such version. The alias stays.
    """
    limits = None if policy is None else load_policy(policy)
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
        if not dry_run:
            versions.roll_back(champion, earlier)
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
    but = f" but version {passed[1]}, which was revoked" if passed[1:] else ""
    raise RefusedError(f"Version {champion} of {versions.name!r} replaced no other champion{but}.")


def revoke(model: str, *, reason: str, dry_run: bool = False) -> Revocation:
    """Revokes a version for good, with every other version that came from the same run.

    They lose their aliases, fail `verify`, and cannot be continued or rolled back to. Nothing that
    was released or copied comes back, and their descendants are only listed.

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
    known = every_version(store)
    (named,) = (v for v in known if (v.name, v.version) == (versions.name, number))
    revoked = tuple(version for version in known if version.run_id == named.run_id)
    for version in () if dry_run else revoked:
        with (own := Versions(store, version.name)).lock(settings):
            own.revoke(version.version, reason)
    if not dry_run:
        budget_page.refresh(store)
    return Revocation(
        reason=named.revoked or reason,
        revoked=revoked,
        descendants=tuple(version for version in known if named.run_id in version.lineage),
        dry_run=dry_run,
        url=named.url,
    )
