"""The range of every number in a recipe. Outside it, clipping or accounting could fail."""

from collections.abc import Iterator, Sequence

from fedml_ops import schema
from fedml_ops.config.data import MOST_SITES
from fedml_ops.config.pipeline import HIGHEST_RANK
from fedml_ops.config.training import MOST_LOCAL_STEPS, MOST_ROUNDS
from fedml_ops.errors import InputError
from fedml_ops.protocol.recipe import Recipe
from fedml_ops.protocol.release import Release

MOST_STEPS = 1_000_000
"""In one site's run."""
MOST_SUMS = 5000
"""With shared noise, each step is a message and a charge of its own."""
_MOST_CENTRE_STEPS = 100
_LEAST_SHARE = 1e-9

_Range = tuple[str, float | None, float, float]


def out_of_range(recipe: Recipe, reused: Sequence[Release], *, trains: bool = True) -> str | None:
    """In words, the first number of one site's recipe that no pipeline can ask for."""
    for what, value, least, most in _ranges(recipe, reused, trains):
        if value is not None and not least <= value <= most:
            return f"{what} of {value:g}: it accepts {least:g} to {most:g}"
    return None


def require_few_steps(recipe: Recipe, units: int) -> None:
    """Raises `InputError` if a site of that size would take more steps than the limits allow."""
    in_a_round = max(phase.steps(units) for phase in recipe.phases)
    in_all = sum(phase.rounds * phase.steps(units) for phase in recipe.phases)
    for steps, where, most in (
        (in_a_round, "a round", MOST_LOCAL_STEPS),
        (in_all, "the run", MOST_SUMS if recipe.sharing else MOST_STEPS),
    ):
        if steps > most:
            raise InputError(
                f"A site of {units:,} training units would take {steps:,} steps in {where}, and "
                f"the limit is {most:,}. Lower training.rounds, local_steps or local_epochs, or "
                "raise training.batch_size."
            )


def _ranges(recipe: Recipe, reused: Sequence[Release], trains: bool) -> Iterator[_Range]:
    model, guarantee = recipe.model, recipe.guarantee
    yield "an ε", guarantee.epsilon, schema.LEAST_EPSILON, schema.MOST_EPSILON
    yield "a δ", guarantee.delta, schema.LEAST_DELTA, 1
    yield "a number of sites per person", guarantee.sites_per_person, 1, MOST_SITES
    yield "a number of rounds", recipe.rounds, trains, MOST_ROUNDS
    yield "a rank", model.rank, 0, HIGHEST_RANK
    yield "a dropout", model.dropout, 0, 1
    yield "a number of bits", recipe.compression.bits, 16, 32
    yield "a top_k", recipe.compression.top_k, 0, 1
    yield "a number of centring steps", len(recipe.centre_radii), 0, _MOST_CENTRE_STEPS
    for radius in recipe.centre_radii:
        yield "a centring radius", radius, schema.LEAST_CLIP, schema.MOST_CLIP
        yield "a centre's share", recipe.centre_share, _LEAST_SHARE, 1
    yield "a histogram's share", recipe.histogram_share or None, _LEAST_SHARE, 1
    for phase in recipe.phases:
        yield "a clip", phase.clip, schema.LEAST_CLIP, schema.MOST_CLIP
        yield "a phase's share", phase.share, _LEAST_SHARE, 1
        yield "a number of local steps", phase.local_steps, 1, MOST_LOCAL_STEPS
        yield "a number of local epochs", phase.local_epochs, 0, MOST_LOCAL_STEPS
    yield "a number of reused steps", sum(r.steps for r in reused), 0, _MOST_CENTRE_STEPS
