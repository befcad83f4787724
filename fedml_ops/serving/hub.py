"""Loads a pretrained model, and asks the hub only for what is not on this machine."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Loaded = TypeVar("Loaded")


def from_hub(name: str, revision: str | None, load: Callable[..., Loaded]) -> Loaded:
    """Calls `load(name, revision=…)`. Given a name, transformers asks even with a download."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    # Or transformers asks a service to convert a model that has only `.bin` weights.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    if Path(name).is_absolute() or Path(name).is_dir():
        return load(name, revision=None)
    if folder := snapshot(name, revision):
        with suppress(OSError, ValueError):  # Its download may have been cut short.
            return load(str(folder), revision=None)
    # One request that fails at once, where the loaders would retry for minutes.
    get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision))
    return load(name, revision=revision)


def snapshot(name: str, revision: str | None) -> Path | None:
    """The folder of an earlier download, which is named after its commit."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None
