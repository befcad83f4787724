"""An audit trains with the same sites, ledger, mechanisms and coordinator as any other run."""

from collections.abc import Callable, Mapping

from fedml_ops.coordinator.coordinator import Coordinator
from fedml_ops.coordinator.selection import schedule
from fedml_ops.protocol.messages import Transport, Weights
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Adjacency, SitePlan
from fedml_ops.runs.preparation import PreparedRun
from fedml_ops.runs.sites import transport_to
from fedml_ops.site.local import LocalSites
from fedml_ops.site.site_data import SiteData


def simulated(prepared: PreparedRun) -> LocalSites:
    if not isinstance(prepared.sites, LocalSites):
        raise TypeError("an audit plants canaries among records, so its sites must be simulated")
    return prepared.sites


def train(
    prepared: PreparedRun,
    recipe: Recipe,
    planted: Mapping[str, SiteData],
    run: int,
    on_round: Callable[[], None],
    eavesdropper: Callable[[Transport], Transport] = lambda transport: transport,
) -> tuple[dict[str, SitePlan], Weights]:
    """What each site was charged for, and the last round's weights."""
    engine = prepared.engine
    transport = transport_to(simulated(prepared), lambda _: engine, True, planted=planted)
    units, weights = {name: data.size.train for name, data in planted.items()}, prepared.weights
    coordinator = Coordinator(
        eavesdropper(transport), recipe, schedule(recipe, units), name="audit"
    )
    try:
        coordinator.open(f"audit-{run}")
        for round in coordinator.rounds(prepared.weights, engine.network):
            weights = round.weights
            on_round()
    finally:
        reports = coordinator.session.close()
    return {name: report.read().charged_plan for name, report in reports.items()}, weights


def adjacency_of(recipe: Recipe) -> Adjacency:
    """A sampler that is priced for an exact size cannot gain a unit, so it swaps one instead."""
    is_sized = any(phase.sampler != "poisson" for phase in recipe.phases)
    return "replace_one" if is_sized else recipe.guarantee.adjacency


def under(adjacency: Adjacency, plan: SitePlan) -> SitePlan:
    releases = tuple(r.model_copy(update={"adjacency": adjacency}) for r in plan.releases)
    return plan.model_copy(update={"releases": releases})
