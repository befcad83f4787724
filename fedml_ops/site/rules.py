"""What a real site refuses. It takes nothing from a coordinator on trust."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fedml_ops.config.data import file_names
from fedml_ops.config.federation import SiteFile
from fedml_ops.errors import RefusedError
from fedml_ops.model.backbone import Backbone, load_backbone
from fedml_ops.model.spec import has_parts
from fedml_ops.protocol.messages import Describe, OpenEvaluation
from fedml_ops.protocol.recipe import ModelSpec, Recipe, Sharing
from fedml_ops.spelling import canonical
from fedml_ops.tasks import task_of


def check_terms(site: SiteFile, terms: Describe) -> None:
    """The pipeline must describe the records as the site does, or its run would be mislabelled."""
    data = site.data
    if terms.site != site.name:
        raise refusal(site, f"the name {terms.site!r}, under which the link lists its key")
    if terms.exact_metrics:
        raise refusal(site, "to release exact metrics. Remove data.public")
    if terms.file != file_names(site.data_config.private_files):
        raise refusal(site, f"to read {terms.file!r}, which its site file does not name")
    if terms.grouped != bool(data.group_column):
        unit, fix = ("groups", "Set") if data.group_column else ("single records", "Remove")
        raise refusal(site, f"another unit of privacy: it protects {unit}. {fix} data.group")
    if terms.validation_share != data.validation:
        raise refusal(site, f"to split its records anew. Set data.validation: {data.validation:g}")
    _check_task(site, terms.task, terms.labels, terms.pairs)


def check_recipe(site: SiteFile, recipe: Recipe) -> None:
    if recipe.guarantee.epsilon is None:
        raise refusal(site, "to train without privacy. Set privacy.epsilon")
    if recipe.guarantee.repeatable_seed is not None and not site.allow_repeatable_noise:
        raise refusal(
            site, "repeatable noise, which hides nothing. Remove privacy.repeatable_noise"
        )
    if recipe.guarantee.sites_per_person < (sites := site.sites_per_person):
        raise refusal(
            site, f"a run that is priced for fewer sites. Set privacy.sites_per_person: {sites}"
        )
    # A model that is only scored may be from before a label was added.
    labels = recipe.model.labels if recipe.phases else site.data.labels
    _check_task(site, recipe.model.task, labels, recipe.model.pairs)


def check_evaluation(site: SiteFile, request: OpenEvaluation) -> None:
    """Each of its models passes `check_recipe` too."""
    _check_task(site, site.task, request.labels, len(site.data.text) == 2)


def check_roster(site: SiteFile, sharing: Sharing | None, roster: Sequence[str]) -> None:
    """A coordinator could invent peers, or leave out the honest ones."""
    if sharing is None:
        return
    if strangers := [name for name in roster if name != site.name and name not in site.peers]:
        raise refusal(site, f"to mask with {strangers[0]!r}, whose key its `peers` does not pin")
    absent = sorted(site.peers.keys() - {site.name, *roster})
    honest = max(1, site.honest_sites - len(absent))
    if min(sharing.honest_sites, site.honest_sites) > honest:
        raise refusal(
            site,
            f"a run without {', '.join(absent[:5])}, which may be among its {site.honest_sites} "
            f"honest sites. Include them, or lower privacy.honest_sites to {honest}",
        )


def allowed_backbones(site: SiteFile, spec: ModelSpec | None = None) -> Iterator[Backbone]:
    """Loads the site's own models in turn. A name from the coordinator only sets their order."""
    head, classes = (spec.head, len(spec.labels)) if spec else (task_of(site).heads[0], 0)
    for entry in sorted(site.models, key=lambda entry: not spec or not entry.startswith(spec.name)):
        name, _, revision = (entry, "", "") if Path(entry).is_absolute() else entry.partition("@")
        yield load_backbone(
            name, revision=revision or None, device=site.device, head=head, classes=classes
        )


def backbone_for(site: SiteFile, spec: ModelSpec) -> Backbone:
    """The allowed model that has the very weights, config and tokenizer of the coordinator's."""
    nearest = ["weights"]
    for backbone in allowed_backbones(site, spec):
        if not (differences := backbone.differences(spec)):
            if not has_parts(backbone, spec):
                raise refusal(site, "modules, layers or a length that the model does not have")
            return backbone
        nearest = nearest if "weights" in differences else differences
    names = ", ".join(Path(m).name if Path(m).is_absolute() else m for m in site.models)
    what = "weights are not those" if "weights" in nearest else f"{nearest[0]} is not that"
    raise refusal(site, f"the model {spec.name!r}: its {what} of {names}")


def refusal(site: SiteFile, what: str) -> RefusedError:
    return RefusedError(f"Site {site.name!r} refuses {what}.")


def _check_task(site: SiteFile, task: str, labels: tuple[str, ...], pairs: bool) -> None:
    if task != site.task:
        raise refusal(site, f"another task. Set `task: {site.task}`")
    if list(map(canonical, labels)) != list(map(canonical, site.data.labels)):
        raise refusal(site, f"other labels. Set data.labels: [{', '.join(site.data.labels)}]")
    if pairs != (len(site.data.text) == 2):
        raise refusal(site, f"another task: its records have {len(site.data.text)} text columns")
