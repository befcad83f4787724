"""From a run's evidence to the claim that its certificate makes."""

from collections.abc import Iterable

from fedml_ops.privacy.accounting import round_up
from fedml_ops.privacy.attacks import TradeOff
from fedml_ops.registry.certificate import Attack, Claim
from fedml_ops.registry.evidence import Evidence

_ASSUMPTIONS = (
    "The guarantee holds for each site against everyone outside it, the coordinator and the "
    "MLflow server included.",
    "A patient has one id at a site, and keeps it unless a run declares new ones.",
    "The configuration, the labels, the sites' names and their numbers of units are public.",
    "Each site ran unmodified software, kept its noise and its key secret, and signed what it did.",
    "The coordinator built the adapter from the signed releases and public facts alone, and "
    "declared every earlier release that it reused.",
    "The total is for adding or removing a unit, and counts what the ledger was charged. Other "
    "uses of the same records are not in it.",
    "An observer's own clock and floating-point effects are outside the guarantee, as is the data "
    "on which the base model was pretrained.",
)
_PUBLIC_DATA = (
    "The data was marked public: its validation scores are exact and nothing was charged. ε covers "
    "training alone, and not the choice of run and round."
)
_LINEAGE = (
    "ε includes the runs of its lineage. Runs that were charged to different accounts have no unit "
    "in common."
)
_SHARED_NOISE = (
    "At least {} sites added their share of the noise and kept their keys. If all others collude "
    "against one, `epsilon_alone` holds for it in place of `epsilon` and the attack bounds."
)


def claim(evidence: Evidence, round: int) -> Claim:
    plans = evidence.every_plan
    releases = [r for plan in plans for r in (*plan.reused, *plan.releases)]
    replaces = all(plan.adjacency == "replace_one" for plan in plans)
    return Claim(
        run_id=evidence.run_id,
        round=round,
        adapter_sha256=evidence.adapters[round],
        **dict(evidence.guarantee),
        sites_per_person=evidence.sites_per_person,
        site_epsilons=evidence.epsilons,
        unit=_distinct(plan.unit for plan in plans),
        adjacency="replace one unit" if replaces else "add or remove one unit",
        samplers=tuple(sorted({release.sampler for release in releases})),
        accountant=_distinct(plan.accountant for plan in plans),
        public_data=evidence.public_data,
        attack=_attack(evidence),
        scores=evidence.scores(round),
    )


def assumptions(evidence: Evidence) -> tuple[str, ...]:
    conditional = {
        _SHARED_NOISE.format(evidence.guarantee.honest_sites): evidence.guarantee.honest_sites > 1,
        _PUBLIC_DATA: evidence.public_data,
        _LINEAGE: bool(evidence.ancestors),
    }
    sites = f"A person is at no more than {evidence.sites_per_person} site(s) (sites_per_person)."
    return (*_ASSUMPTIONS, sites, *(line for line, holds in conditional.items() if holds))


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(sorted(set(values)))


def _attack(evidence: Evidence) -> Attack:
    limits = TradeOff.of_plans(evidence.every_plan)
    if any(plan.inheritance and plan.inheritance.shared for plan in evidence.every_plan):
        limits = TradeOff.of_guarantee(evidence.guarantee.epsilon, evidence.guarantee.delta)
    return Attack(
        advantage=round_up(limits.advantage),
        true_positives_at_1_percent=round_up(limits.true_positive_rate(0.01)),
    )
