"""Rechecks a model from its own files: no data, no ledger and no tracked run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedml_ops.common.errors import FedmlOpsError, RefusedError
from fedml_ops.config.policy import Policy, PolicySource
from fedml_ops.model.adapter import spec_of
from fedml_ops.privacy.budget import Budget, total_epsilon
from fedml_ops.privacy.totals import overall, uncovered
from fedml_ops.protocol.charges import Spending
from fedml_ops.protocol.recipe import ModelSpec
from fedml_ops.protocol.release import counted_together
from fedml_ops.protocol.reports import Logits
from fedml_ops.registry import files, rules, totals
from fedml_ops.registry.certificate import Account, Certificate
from fedml_ops.registry.evidence import Evidence, claim, examine
from fedml_ops.registry.locations import Identity, opened, withdrawal_note
from fedml_ops.registry.results import Verification
from fedml_ops.serving.manifest import agree
from fedml_ops.serving.networks import MANIFEST, TOKENIZER
from fedml_ops.tasks import checked_policy, task_named

_TOLERANCE = 2e-4
"""ε is rounded up at the fourth decimal, where two machines may differ by one."""


def verify(model: Path | str, *, policy: PolicySource | None = None) -> Verification:
    """Checks a model's hashes and signatures, recomputes its guarantee, and applies the policy.

    A registered version must not be revoked, nor descend from one that is. A folder cannot know.

    Args:
        model: `models:/NAME@ALIAS`, `models:/NAME/VERSION`, or a folder that `export` wrote.
        policy: One of your own to hold it to, as well as the one in its certificate. Only keys
            that your own policy pins show who signed.

    Raises:
        RefusedError: With the reason, if anything does not hold.
        InputError: There is no such model, or the policy cannot be read.
    """
    own = None if policy is None else checked_policy(policy)
    with opened(model) as (folder, identity):
        return verified(folder, identity, own)


def verified(folder: Path, identity: Identity | None, own: Policy | None) -> Verification:
    certificate, evidence = check(folder, identity)
    if own:
        require(own, certificate, evidence)
    return Verification(
        certificate=certificate,
        certificate_sha256=files.sha256(folder / files.CERTIFICATE),
        policy=own or certificate.policy,
        notes=tuple(_notes(certificate)),
    )


def _notes(certificate: Certificate) -> Iterator[str]:
    try:
        if note := withdrawal_note(certificate.run_id, certificate.lineage):
            yield note
    except FedmlOpsError as error:
        yield f"Withdrawals were not checked. {error}"


def check(folder: Path, identity: Identity | None) -> tuple[Certificate, Evidence]:
    """Raises `RefusedError`, with the reason as a clause, unless the certificate holds."""
    certificate = files.read_certificate(folder)
    if identity and identity != (certificate.name, certificate.version):
        raise RefusedError(
            f"its certificate is that of {certificate.name!r}, version {certificate.version}"
        )
    evidence = examine(certificate.run_id, certificate.sites, certificate.lineage)
    adapter = files.read_adapter(folder / files.PAYLOAD / "adapter")
    if certificate.round not in evidence.rounds_of(adapter):
        raise RefusedError(f"its adapter is not the one signed for round {certificate.round}")
    _check_description(folder, certificate, adapter)
    _check_outputs(folder, evidence.logits(certificate.round), spec_of(adapter))
    stated, is_old = certificate.model_dump(), certificate.format_version == 1
    as_judged = replace(evidence, certificate_format=certificate.format_version)
    derived = claim(as_judged, certificate.round).model_dump()
    total = totals.total(evidence, certificate.accounts)
    if not (is_old and _covers(certificate.total, total)):
        derived["total"] = total.model_dump(exclude={"reason", "is_void"})
    # A certificate may state looser bounds on attacks than are known now.
    derived["attack"] = {k: max(v, stated["attack"][k]) for k, v in derived["attack"].items()}
    if stated["scores"] and derived["scores"]:  # It must state no score beyond the derived ones.
        derived["scores"] = dict.fromkeys(stated["scores"]) | derived["scores"]
    for key, claimed, found in _differences(stated, derived):
        raise RefusedError(
            f"its certificate gives {key} as {claimed}, but its records give {found}"
        )
    for account in certificate.accounts:
        _check_account(account, evidence, is_old=is_old)
        if account.spent.per_unit:
            _check_signed_limit(account, certificate.accounts, evidence)
    registered = _as_registered(certificate)
    if not all({"adapter", c.form} <= c.forms.keys() for c in (certificate, registered)):
        raise RefusedError("its certificate lacks the measurements of its form")
    for violation in rules.certificate_violations(certificate.policy, registered, as_judged):
        raise RefusedError(f"it fails the policy in its certificate: {violation.reason}")
    return certificate, evidence


def require(policy: Policy, certificate: Certificate, evidence: Evidence) -> None:
    """Raises `RefusedError` unless a checked model, in its own form, meets `policy`."""
    if violations := list(rules.certificate_violations(policy, certificate, evidence)):
        raise RefusedError(f"it fails the policy: {'; '.join(v.reason for v in violations)}")


def _as_registered(certificate: Certificate) -> Certificate:
    forms = certificate.registered_forms or certificate.forms
    form = certificate.policy.form or "adapter"
    return certificate.model_copy(update={"form": form, "forms": forms})


def _check_description(folder: Path, certificate: Certificate, adapter: dict[str, bytes]) -> None:
    """What the certificate and the loader say of the model must be what the signed adapter says."""
    spec = spec_of(adapter)
    base = {"name": spec.name, "revision": spec.revision, "sha256": spec.fingerprint}
    signed = {"labels": spec.labels, "pairs": spec.pairs, "task": spec.task, "base_model": base}
    manifest = files.read_manifest(folder / files.PAYLOAD)
    served = signed | spec.model_dump(
        include={"max_length", "long_text", "max_chunks", "head", "pool_layers", "pool_first_token"}
    )
    served |= spec.model_dump(include={"chat_format"}, exclude_none=True)
    problem_type = task_named(spec.task).problem_type
    for source, stated, derived in (
        ("certificate", certificate.model_dump(), signed),
        (MANIFEST, manifest, served | {"form": certificate.form, "problem_type": problem_type}),
    ):
        for key, claimed, found in _differences(stated, derived):
            raise RefusedError(f"its {source} gives {key} as {claimed}, but it is {found}")


def _check_outputs(folder: Path, signed: Sequence[Logits], spec: ModelSpec) -> None:
    """The loader holds the model to the logits in its manifest, which must be the signed ones."""
    payload = folder / files.PAYLOAD
    probe = files.read_manifest(payload).get("probe") or {}
    if not all(agree(probe.get("logits"), logits) for logits in signed):
        raise RefusedError(f"its {MANIFEST} lacks the outputs that its sites signed")
    tokenizer = payload / TOKENIZER
    if spec.tokenizer_sha256 not in (None, tokenizer.is_file() and files.sha256(tokenizer)):
        raise RefusedError(f"its {TOKENIZER} is not the one that it was trained with")


def _covers(stated: Spending, found: Spending) -> bool:
    """Format 1 gave some totals as higher than they are, or as estimates where they hold."""
    is_true = stated.epsilon >= found.epsilon - _TOLERANCE
    if not stated.certified:
        return is_true
    return is_true and (found.certified, found.limit, found.delta) == (
        True,
        stated.limit,
        stated.delta,
    )


def _check_account(account: Account, evidence: Evidence, *, is_old: bool) -> None:
    charges, spent = account.charges, account.spent
    charged = [charge.releases for charge in charges if charge.run_id == evidence.run_id]
    for site in account.sites:
        report = evidence.reports.get(site)
        own = counted_together(report.charged_plan.releases) if report else None
        if own in charged:
            charged.remove(own)
        elif own != ():
            raise RefusedError(f"account {account.name!r} leaves out the releases of site {site!r}")
    found = total_epsilon(charges, spent.delta, account.order, spent.honest_sites)
    budget = (
        spent.limit
        and account.order is not None
        and Budget(spent.limit, spent.delta, account.order, spent.honest_sites)
    )
    if spent.honest_sites > 1 and (
        spent.accepting(1) < total_epsilon(charges, spent.delta, account.order) - _TOLERANCE
    ):
        raise RefusedError(f"its certificate understates the ε alone of account {account.name!r}")
    if budget and spent.per_unit:
        found = min(found, budget.epsilon)
    if spent.epsilon < found - _TOLERANCE or (spent.epsilon > found + _TOLERANCE and not is_old):
        raise RefusedError(
            f"its certificate gives the total of account {account.name!r} as {spent.epsilon:g}, "
            f"but its releases cost {found:g}"
        )
    if (spent.certified or spent.per_unit) and not (
        budget
        and (budget.admission(charges) != "refused" or spent.per_unit)
        and budget.fits_each_unit(charges)
    ):
        raise RefusedError(f"the releases of account {account.name!r} do not fit its budget")
    if account.search_budget and Budget(*account.search_budget).admission(charges) == "refused":
        raise RefusedError(
            f"the releases of account {account.name!r} do not fit their search's budget"
        )
    if spent.certified and not is_old and (reason := uncovered(charges)):
        raise RefusedError(f"the total of account {account.name!r} is no guarantee: {reason}")


def _check_signed_limit(account: Account, accounts: Sequence[Account], evidence: Evidence) -> None:
    """Only a site knows who took part, so a budget for each unit rests on its signature."""
    for site in account.sites:
        signed = evidence.reports[site].spent
        stated = overall({other.name: other.spent for other in accounts if site in other.sites})
        if (
            not rules.guarantees(signed, stated.limit or 0, stated.delta, stated.honest_sites)
            or signed.search
        ):
            raise RefusedError(
                f"site {site!r} did not sign that each unit of account {account.name!r} is within "
                "its budget"
            )


def _differences(stated: Any, derived: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted keys of `derived` whose values `stated` does not have."""
    if isinstance(stated, Mapping) and isinstance(derived, Mapping):
        for name, value in derived.items():
            yield from _differences(stated.get(name), value, f"{key}.{name}".lstrip("."))
    elif isinstance(stated, list | tuple) and isinstance(derived, tuple):
        if len(stated) != len(derived) or any(
            next(_differences(*pair), None) for pair in zip(stated, derived, strict=True)
        ):
            yield key, list(stated), list(derived)
    elif isinstance(stated, float) and isinstance(derived, float):
        slack = 0 if key.endswith("delta") else _TOLERANCE
        if not math.isclose(stated, derived, abs_tol=slack):
            yield key, stated, derived
    elif stated != derived:
        yield key, stated, derived
