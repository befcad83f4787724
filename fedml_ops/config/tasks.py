"""The keys of a pipeline that mean something for one kind of task alone."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

_OF_LABELS = {
    "data": ("label", "labels", "label_separator", "public_text"),
    "model": ("head", "pool_layers", "pool_first_token", "prompt", "long_text", "max_chunks"),
    "training": ("head_rounds",),
    "privacy": ("centre_share", "histogram_share"),
}
_NEEDS_LABELS = {
    "model.rank": (0,),
    "data.partition.kind": ("dirichlet",),
    "training.metric": ("macro_f1", "micro_f1"),
    "training.site_selection": ("labels",),
}


def misfits(keys: Any) -> Iterator[str]:
    """Of a pipeline or a site's file, each as a clause with its fix."""
    if keys.task != "generate":
        if keys.data.target:
            yield "data.target is for `task: generate`; set that, or name data.label"
        if hasattr(keys, "training") and keys.training.epochs:
            yield "training.epochs is for `task: generate`; give training.local_epochs"
        return
    if len(keys.data.text) > 1:
        yield "`task: generate` reads one column as its prompt; join the two of data.text"
    for name, own in _OF_LABELS.items():
        section = getattr(keys, name, None)
        stated = section.model_dump(exclude_defaults=True) if section else {}
        for key in (key for key in own if stated.get(key)):
            fix = "name the text to write as data.target" if key == "label" else "remove it"
            yield f"{name}.{key} has no meaning for `task: generate`; {fix}"
    for key, values in _NEEDS_LABELS.items() if hasattr(keys, "training") else ():
        if (value := attrgetter(key)(keys)) in values:
            yield f"`task: generate` has no labels and no head, so {key} cannot be {value}"
