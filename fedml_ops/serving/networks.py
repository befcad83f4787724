"""The encoder and its head, in each form. Each imports its framework only when it is loaded."""

import hashlib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .placement import Placement, causal_model
from .windows import pooled

Loaded = TypeVar("Loaded")
MANIFEST, TOKENIZER, CONFIG = "serving.json", "tokenizer.json", "config.json"


Tokens = dict[str, NDArray[np.int64]]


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


class ModelError(ValueError):
    """The model cannot be loaded as it was packaged."""


class OnnxNetwork:
    """Its graph takes one text, since int8 scales are taken from all that is computed at once."""

    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        threads = os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
        self._session = onnxruntime.InferenceSession(
            str(folder / "model.onnx"), options, providers=["CPUExecutionProvider"]
        )
        self._inputs = [wanted.name for wanted in self._session.get_inputs()]

    def __call__(self, batch: Tokens) -> Any:
        rows = range(len(batch["input_ids"]))
        feeds = ({name: batch[name][row : row + 1] for name in self._inputs} for row in rows)
        return np.concatenate([self._session.run(None, feed)[0] for feed in feeds])


class TorchNetwork:
    """The encoder as `transformers` and `peft` run it, in fp32, and its head."""

    def __init__(self, folder: Path, manifest: dict[str, Any], placement: Placement) -> None:
        from safetensors.torch import load_file

        self._manifest, self._head, self._device = manifest, None, placement.torch_device
        if manifest["head"] == "centred":
            self._head = load_file(folder / "adapter" / "head.safetensors", str(self._device))
        self.encoder = trained_model(folder, manifest, placement)
        if path := manifest["layers_module"]:
            self.encoder.config.num_hidden_layers = depth = max(1, *manifest["pool_layers"])
            del self.encoder.get_submodule(path)[depth:]  # The head reads none of these.

    def __call__(self, batch: Tokens) -> Any:
        import torch

        with torch.inference_mode():
            tensors = {name: torch.from_numpy(ids).to(self._device) for name, ids in batch.items()}
            return self.logits(tensors).cpu().numpy()

    def logits(self, batch: dict[str, Any]) -> Any:
        from torch.nn.functional import linear, normalize

        if (head := self._head) is None:
            return self.encoder(**batch).logits
        hidden = self.encoder(**batch, output_hidden_states=True).hidden_states
        back = self._manifest["mask_from_end"]

        def pool(state: Any) -> Any:
            if self._manifest["long_text"] == "windows":
                return state.flatten(0, 1)
            return state[:, -back] if back else state.mean(1)

        features = pooled(
            (hidden[layer] for layer in self._manifest["pool_layers"]),
            pool,
            first_token=self._manifest["pool_first_token"],
        )
        return linear(normalize(features - head["centre"]), head["weight"], head["bias"])


def weights_sha256(model: Any, untrained: Collection[str]) -> str:
    """Of the pretrained weights in fp32, however they are kept."""
    from .weights import blocks

    digest = hashlib.sha256()
    for name, weight in sorted(model.named_parameters()):
        if name not in untrained:
            digest.update(name.encode())
            for block in blocks(weight):
                digest.update(block.numpy().data)
    return digest.hexdigest()


def trained_model(folder: Path, manifest: dict[str, Any], placement: Placement) -> Any:
    if manifest["form"] == "merged":
        model = _pretrained(str(folder / "merged"), None, folder, manifest, placement)
    else:
        from peft import PeftModel

        base = base_model(folder, manifest, placement)
        model = PeftModel.from_pretrained(base, folder / "adapter", torch_device="cpu")
    return model.requires_grad_(False).eval()


def base_model(folder: Path, manifest: dict[str, Any], placement: Placement) -> Any:
    """Raises `ModelError` unless it has the very weights that the adapter was trained on."""
    base = manifest["base_model"]
    if manifest["form"] == "bundle":
        model = _pretrained(str(folder / "base"), None, folder, manifest, placement)
    else:
        model = _pretrained(base["name"], base["revision"], folder, manifest, placement)
    if weights_sha256(model, base["untrained"]) != base["sha256"]:
        raise ModelError(
            f"The base model {base['name']!r} has other weights than the adapter was trained on. "
            "Restore it."
        )
    return model


def _pretrained(
    name: str, revision: str | None, folder: Path, manifest: dict[str, Any], placement: Placement
) -> Any:
    import torch
    import transformers

    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    kind: Any = transformers.AutoModel
    if manifest["head"] == "stock":
        kind = transformers.AutoModelForSequenceClassification
        options["ignore_mismatched_sizes"] = True
    if manifest["format_version"] > 1:  # The config of training, whatever the base model's is now.
        options["config"] = transformers.AutoConfig.from_pretrained(folder / CONFIG)
    elif manifest["head"] == "stock":
        options["num_labels"] = len(manifest["labels"])

    def load(name: str, revision: str | None) -> Any:
        if manifest["head"] == "causal":
            return causal_model(name, revision, options["config"], placement)[0]
        return kind.from_pretrained(name, revision=revision, **options).to(placement.torch_device)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return from_hub(name, revision, load)
    except torch.OutOfMemoryError:
        raise ModelError(
            f"The base model {name!r} does not fit in the GPU's free memory. Stop what else runs "
            "there, or hide the GPU with CUDA_VISIBLE_DEVICES=-1."
        ) from None
    except Exception as error:  # The hub, the network and each file format have their own.
        raise ModelError(
            f"The base model {name!r} cannot be loaded here. Restore its folder or the connection "
            "to the model hub, or use `fedml-ops export --form bundle` where it can be loaded."
        ) from error
