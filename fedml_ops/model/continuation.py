"""What a model keeps of the one that it starts from."""

from collections.abc import Sequence

import numpy as np

from fedml_ops.common.errors import InputError
from fedml_ops.common.text import label_key
from fedml_ops.config.pipeline import ModelConfig
from fedml_ops.model import head
from fedml_ops.model.layers import head_rows
from fedml_ops.model.networks import is_lora
from fedml_ops.protocol.messages import Weights
from fedml_ops.protocol.recipe import ModelSpec

_FEATURES = ("head", "pool_layers", "pool_first_token", "prompt")
"""They decide what the centre and the head mean."""
_READING = ("max_length", "long_text", "max_chunks")
_ADAPTER = ("rank", "alpha")


def continued_config(config: ModelConfig, parent: ModelSpec) -> ModelConfig:
    """With the parent's value for each key that the pipeline leaves out.

    The prompt and LoRA's modules are stored as the encoder calls them: see `continued_spec`.
    """
    keys = ["name", "revision", "head", *_READING]
    keys += ["pool_layers", "pool_first_token"] if parent.head == "centred" else []
    keys += [*_ADAPTER, "layers", "dropout", "train_a"] if parent.rank else []
    keys = [key for key in keys if key != "max_chunks" or parent.long_text == "chunks"]
    keys = [key for key in keys if key != "revision" or config.name in (None, parent.name)]
    stated = config.model_dump(exclude_unset=True, exclude_none=True)
    return config.model_copy(update={k: getattr(parent, k) for k in keys if k not in stated})


def continued_spec(spec: ModelSpec, config: ModelConfig, parent: ModelSpec) -> ModelSpec:
    """Raises `InputError` if the parent's weights would mean something else in `spec`."""
    kept: dict[str, object] = {"prompt": parent.prompt} if config.prompt is None else {}
    if parent.rank and "modules" not in config.model_fields_set and spec.layers == parent.layers:
        kept["targets"] = parent.targets
    spec = spec.model_copy(update=kept)
    require_continuation(spec, parent)
    return spec


def require_continuation(spec: ModelSpec, parent: ModelSpec) -> None:
    if changed := [part for part, digest in parent.pins.items() if spec.pins.get(part) != digest]:
        raise InputError(
            f"model.start_from was trained on {parent.name!r}, and {spec.name!r} differs from that "
            f"in its {' and '.join(changed)}. Remove model.name, or restore the encoder."
        )
    for key in (*_FEATURES, *(_ADAPTER if parent.rank else ())):
        if (own := getattr(spec, key)) != (theirs := getattr(parent, key)):
            raise InputError(
                f"model.{key} is {own}, but model.start_from has {theirs}, which it keeps. Remove "
                "the key."
            )
    if spec.chat_format != parent.chat_format and not parent.has_frames:
        raise InputError(
            f"The chat template of {spec.name!r} has changed since model.start_from was trained. "
            "Restore it."
        )
    if parent.rank and not set(parent.targets) <= set(spec.targets):
        raise InputError(
            "model.layers and model.modules must include all that model.start_from has adapted: "
            f"{', '.join(parent.targets)}. Remove those keys, or add to them."
        )
    label_positions(parent, spec.labels, spec.task, pairs=spec.pairs, who="model.start_from")


def label_positions(
    model: ModelSpec, labels: Sequence[str], task: str, *, pairs: bool, who: str
) -> list[int]:
    """Where each of the model's labels is among `labels`.

    Raises:
        InputError: One is not, or the model has another task.
    """
    if (model.task, model.pairs) != (task, pairs):
        reads = "pairs of texts" if model.pairs else "single texts"
        raise InputError(
            f"{who} has `task: {model.task}` and reads {reads}. The pipeline must too."
        )
    positions = {label_key(label): at for at, label in enumerate(labels)}
    if lost := [label for label in model.labels if label_key(label) not in positions]:
        raise InputError(f"{who} has the label {lost[0]!r}. Add it to data.labels.")
    return [positions[label_key(label)] for label in model.labels]


def kept_labels(spec: ModelSpec, parent: ModelSpec) -> list[int]:
    return label_positions(parent, spec.labels, spec.task, pairs=spec.pairs, who="The parent")


def carried_over(start: Weights, spec: ModelSpec, old: Weights, parent: ModelSpec) -> Weights:
    """`start`, with the parent's weights `old` in their places. New labels keep their rows."""
    weights, rows = dict(start), head_rows(spec, kept_labels(spec, parent))
    by_label = _by_label(start, spec)
    for name, value in old.items():
        if name in by_label:
            weights[name] = start[name].copy()
            weights[name][rows] = value
        elif parent.rank or not is_lora(name):
            weights[name] = value
    return weights


def starts_from(start: Weights, spec: ModelSpec, old: Weights, parent: ModelSpec) -> bool:
    """Whether `start` has the parent's weights. The labels' counts may have moved the biases."""
    expected, by_label = carried_over(start, spec, old, parent), _by_label(start, spec)

    def is_kept(name: str) -> bool:
        if name in by_label and name.endswith(".bias"):
            return True
        part = np.s_[:, :-1] if name == head.WEIGHT else np.s_[:]
        return np.array_equal(start[name][part], expected[name][part])

    return all(map(is_kept, start))


def _by_label(weights: Weights, spec: ModelSpec) -> set[str]:
    """The weights that have a row for each label: those of the head's last layer."""
    if spec.head == "causal":
        return set()
    if spec.head == "centred":
        return {head.WEIGHT}
    names = [n for n, w in weights.items() if not is_lora(n) and len(w) == len(spec.labels)]
    last = max(names, key=lambda name: ("classifier" in name and "pre_" not in name, name))
    return {name for name in names if name.rpartition(".")[0] == last.rpartition(".")[0]}


def counts_alike(one: ModelSpec, other: ModelSpec) -> bool:
    """A decoder's scores are of tokens, so they depend on its tokenizer."""
    return one.head != "causal" or one.tokenizer_sha256 == other.tokenizer_sha256
