"""The training settings that a pipeline leaves out, where they differ from those for labels."""

from typing import Any

from fedml_ops.config.pipeline import Pipeline
from fedml_ops.protocol.recipe import ModelSpec, Phase
from fedml_ops.tasks.defaults import Scale, stated_settings
from fedml_ops.tasks.labels import defaults

ENCODER = "google-bert/bert-base-cased"
_FURTHER, _LONGEST_STEP = 1.25, 8.0
"""A note's many words give a clearer gradient than one label. The step is in clipping norms."""
_PLAIN_EPOCHS, _PLAIN_RATES = 10, {"adamw": 0.1, "sgd": 1.0}


def phases(pipeline: Pipeline, spec: ModelSpec, scale: Scale, share: float) -> tuple[Phase, ...]:
    given = stated_settings(pipeline)

    def for_the_head(phase: Phase) -> Phase:
        changes: dict[str, Any]
        if scale.noise:
            rate = min(_FURTHER * phase.learning_rate, _LONGEST_STEP / phase.clip)
            changes = {"learning_rate": rate}
        else:  # Nothing is clipped, and the gradient's norm falls a hundredfold.
            optimizer = given.get("optimizer", "adamw")
            changes = {"optimizer": optimizer, "learning_rate": _PLAIN_RATES[optimizer]}
            changes |= {"batch_size": 16, "server_momentum": 0, "decay": 0.5}
            changes |= {"local_steps": None, "local_epochs": _PLAIN_EPOCHS / phase.rounds}
        return phase.model_copy(update=changes | given)

    usual = defaults.phases(pipeline, spec, scale, share, defaults.HEAD_CLIP)
    return tuple(phase if phase.lora else for_the_head(phase) for phase in usual)
