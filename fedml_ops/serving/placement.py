"""Where a model's frozen weights are kept: on a GPU, whole in memory, or on disk."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


def memory_bytes() -> int:
    """This machine's, or its container's."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # There is no container, or it has no limit.
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


class Placement(NamedTuple):
    device: str = "auto"
    most_bytes: float | None = None
    """On a CPU, a causal model that is larger in fp32 stays on disk. By default, 60% of memory."""

    @property
    def torch_device(self) -> Any:
        import torch

        found = "cuda" if torch.cuda.is_available() else "cpu"
        return torch.device(found if self.device == "auto" else self.device)


ANYWHERE, ON_CPU = Placement(), Placement("cpu")
LIGHT = Placement("cpu", 2e9)
"""For a few passes over invented text, which a small machine can make a tensor at a time."""
ON_DISK = Placement("cpu", 0)


def checkpoint_files(name: str, revision: str | None) -> list[Path]:
    """The safetensors files of a folder or of a model on the hub; none if it has another format."""
    from huggingface_hub import errors, hf_hub_download

    def find(file: str) -> Path | None:
        if Path(name).is_dir():
            return Path(name, file) if Path(name, file).exists() else None
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(name, file, revision=revision))
        return None

    if single := find(_SINGLE):
        return [single]
    index = find(_INDEX)
    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else []
    return [find(shard) or Path(name, shard) for shard in shards]


def causal_model(
    name: str, revision: str | None, config: Any, placement: Placement
) -> tuple[Any, set[str]]:
    """A model that computes in fp32, and the weights that its checkpoint lacks."""
    import torch
    import transformers

    from . import weights

    device, options = placement.torch_device, {"dtype": torch.float32, "output_loading_info": True}
    is_quantized = hasattr(config, "quantization_config")
    tensors = weights.on_disk([] if is_quantized else checkpoint_files(name, revision))
    most = 0.6 * memory_bytes() if placement.most_bytes is None else placement.most_bytes
    fits = device.type == "cpu" and 4 * sum(tensor.numel() for tensor in tensors.values()) <= most
    if fits or not tensors:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, config=config, trust_remote_code=False, **options
        )
    else:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        # Some families' causal class is the text model of a checkpoint that also reads images.
        config = config if isinstance(config, kind.config_class) else config.get_text_config()
        model, report = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    model.requires_grad_(False).eval()
    # `generate` takes from here whatever it is not told, such as a penalty on repeats.
    model.generation_config = transformers.GenerationConfig()
    if device.type != "cpu":
        weights.hold(model, device)
    return model, set(report["missing_keys"])
