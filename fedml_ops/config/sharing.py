"""The settings that shared noise has no analysis of."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedml_ops.config.pipeline import Pipeline


def obstacles_to_sharing(pipeline: "Pipeline") -> Iterator[str]:
    """Each as a clause, with its fix."""
    training = pipeline.training
    if (training.local_steps or 1) > 1 or training.local_epochs:
        yield (
            "a site takes one step between aggregations, since a second would start from weights "
            "that its share of the noise does not protect; remove training.local_steps and "
            "local_epochs, and raise training.rounds for more steps"
        )
    if training.site_fraction < 1:
        yield "every site adds its share to every sum; remove training.site_fraction"
    if training.top_k < 1 or training.update_bits < 32:
        yield "a masked sum cannot be compressed; remove training.top_k and update_bits"
    if training.sampler != "poisson":
        yield (
            f"all sites add the same noise, but the {training.sampler} sampler's depends on a "
            "site's size; remove training.sampler"
        )
    if any(own.batch_size for own in pipeline.per_site.values()):
        yield "all sites sample at one rate; remove batch_size from per_site"
