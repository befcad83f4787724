"""From a pipeline to a run that is checked and priced, with nothing spent."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedml_ops.errors import InputError
from fedml_ops.federation.coordinator import Coordinator
from fedml_ops.federation.selection import schedule
from fedml_ops.federation.site import Site
from fedml_ops.federation.transport import LocalTransport, Transport
from fedml_ops.planning import outcomes
from fedml_ops.planning.advice import Watch
from fedml_ops.privacy import totals
from fedml_ops.privacy.ledger.receipts import Receipts
from fedml_ops.schema.messages import Weights
from fedml_ops.schema.pipeline import Pipeline
from fedml_ops.schema.recipe import ModelSpec
from fedml_ops.schema.release import Release, uncertified
from fedml_ops.schema.results import RunPlan, SiteQuote
from fedml_ops.training import defaults, head
from fedml_ops.training.backbone import NO_TOKENIZER_FILE, load_backbone
from fedml_ops.training.cache import site_cache
from fedml_ops.training.engines import Engine, checked_engine
from fedml_ops.training.spec import resolve_model
from fedml_ops.training.start import starting_weights
from fedml_ops.workflows import recipes
from fedml_ops.workflows.remote import AnyWorkspace, RemoteWorkspace
from fedml_ops.workflows.workspace import Workspace


@dataclass(frozen=True)
class KnownCentre:
    """A centre that an earlier run released from the same data and features, and what it cost."""

    value: NDArray[np.float32]
    releases: Mapping[str, tuple[Release, ...]]


@dataclass(frozen=True)
class PreparedRun:
    pipeline: Pipeline
    workspace: AnyWorkspace
    plan: RunPlan
    engine: Engine
    weights: Weights
    coordinator: Coordinator
    watch: Watch


def prepare(
    pipeline: Pipeline,
    workspace: AnyWorkspace,
    *,
    allow_non_private: bool = False,
    scope: str = "",
    centre: KnownCentre | None = None,
    journals: Path | None = None,
    earlier: RunPlan | None = None,
) -> PreparedRun:
    """Loads the model, fills in the defaults, and has each site price its part.

    Simulated sites keep their `journals` in that folder. A run that is resumed keeps its `earlier`
    plan.

    Raises:
        InputError: The model cannot be loaded or trained as the pipeline asks.
        RefusedError: A budget cannot pay for the run.
    """
    data = pipeline.data
    sizes = {name: holding.size for name, holding in workspace.holdings.items()}
    scale = recipes.scale_of(pipeline, sizes)
    engine = _engine(pipeline, workspace, earlier.recipe.model if earlier else None)
    weights = starting_weights(engine, pipeline.seed, workspace.dataset.public_text)
    if centre:
        weights[head.CENTRE] = centre.value
    is_centred = centre is not None or data.public_text is not None
    width = 0 if is_centred else len(weights.get(head.CENTRE, ()))
    recipe = recipes.recipe_of(pipeline, engine.spec, scale, width)
    recipe = earlier.recipe if earlier else recipe

    lora = recipe.phases[-1].lora

    if isinstance(workspace, RemoteWorkspace):
        transport: Transport = workspace.transport
    else:
        allow_non_private |= data.public or data.synthetic is not None
        transport = _simulation(workspace, engine, allow_non_private, journals)
    coordinator = Coordinator(
        transport,
        recipe,
        schedule(recipe, {name: size.train for name, size in sizes.items()}),
        name=pipeline.name,
        scope=scope,
        reused=centre.releases if centre else None,
        min_sites=pipeline.federation.min_sites if pipeline.federation else None,
        receipts=Receipts(workspace.settings, real=pipeline.federation is not None),
    )
    trained = engine.classifier.trained_names(lora=lora)
    quotes = earlier.sites if earlier else coordinator.quote()
    plan = RunPlan(
        name=pipeline.name,
        recipe=recipe,
        sites=quotes,
        public_data=data.public,
        trained_parameters=sum(weights[name].size for name in trained),
        total_parameters=engine.classifier.parameter_count(),
        warnings=(
            *workspace.notes,
            *engine.long_text_notes(workspace.dataset.texts),
            *recipes.guarantee_warnings(scale),
            *_ledger_warnings(quotes),
            *([] if engine.backbone.tokenizer_json else [uncertified(NO_TOKENIZER_FILE)]),
        ),
        total=totals.overall({name: quote.after for name, quote in quotes.items()}),
    )
    task = outcomes.task_of(pipeline, engine.spec)
    comparable = outcomes.comparable(workspace.settings.home, task)
    watch = Watch(pipeline.requirements, plan, task, comparable)
    plan = plan.model_copy(update={"warnings": (*plan.warnings, *watch.warnings)})
    return PreparedRun(pipeline, workspace, plan, engine, weights, coordinator, watch)


def _ledger_warnings(quotes: Mapping[str, SiteQuote]) -> Iterable[str]:
    return dict.fromkeys(warning for quote in quotes.values() for warning in quote.warnings)


def _simulation(
    workspace: Workspace, engine: Engine, allow_non_private: bool, journals: Path | None
) -> LocalTransport:
    sites = {
        name: Site(
            holding,
            ledger=workspace.ledger,
            key=workspace.signing_key(name),
            engine_for=lambda recipe: engine,
            allow_non_private=allow_non_private,
            journals=journals,
        )
        for name, holding in workspace.holdings.items()
    }
    return LocalTransport(sites)


def _engine(pipeline: Pipeline, workspace: AnyWorkspace, earlier: ModelSpec | None) -> Engine:
    config, labels, settings = pipeline.model, workspace.dataset.labels, workspace.settings
    pairs, compute = len(pipeline.data.text) == 2, recipes.compute_of(pipeline)
    backbone = load_backbone(
        config.name or defaults.encoder(pairs=pairs),
        revision=config.revision,
        stock_classes=len(labels) if config.head == "stock" else 0,
        device=compute.device,
    )
    rank = defaults.rank(pipeline)
    spec = resolve_model(config, backbone, labels=labels, pairs=pairs, rank=rank)
    if earlier not in (None, spec, spec.unpinned()):
        raise InputError(
            f"The model {spec.name} is not what this run began with. Restore its weights, config "
            "and tokenizer, or start a new run."
        )
    return checked_engine(backbone, earlier or spec, compute, site_cache(settings), lora=rank > 0)
