"""Runs a packaged classifier: `Predictor(folder).probabilities([("a text",)])`.

A copy of this file travels inside every model, as its MLflow loader, so of fedml_ops it imports
only `windows`, which travels with it. The int8 form needs only numpy, tokenizers and onnxruntime.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ..training.windows import windows

FORMAT_VERSION = 2
MANIFEST, TOKENIZER, CONFIG = "serving.json", "tokenizer.json", "config.json"
COLUMNS = ("text", "text_pair")

_CHARACTERS_PER_TOKEN = 100
"""Far more than a token takes. Text past this many for each token is not even tokenised."""
_TOKENS_AT_ONCE = 2048

Tokens = dict[str, NDArray[np.int64]]


class ModelError(ValueError):
    """The model cannot be loaded as it was packaged."""


class OtherOutputsError(ModelError):
    """It loads, but does not answer as it did in training."""


def agree(logits: Any, others: Any) -> bool:
    """To well within what rounding on other hardware explains."""
    is_alike = np.shape(logits) == np.shape(others)
    return is_alike and bool(np.allclose(logits, others, rtol=0.01, atol=0.01))


class Predictor:
    """A text's probabilities do not depend on the others: in fp32 to rounding, in int8 at all."""

    def __init__(self, folder: Path | str) -> None:
        folder = Path(folder)
        self.manifest = manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise ModelError("The model was packaged by a later release. Upgrade fedml-ops.")
        self.labels: list[str] = manifest["labels"]
        self.columns = COLUMNS[: 1 + manifest["pairs"]]
        self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._length = manifest["max_length"] - len(manifest["prompt_ids"])
        if manifest["long_text"] == "start":
            self._tokenizer.enable_truncation(self._length)
        kind = OnnxNetwork if manifest["form"] == "int8" else TorchNetwork
        self.network = kind(folder, manifest)
        # int8 rounds on purpose. The network that it was made from was checked.
        probe = manifest.get("probe") if manifest["form"] != "int8" else None
        if probe and not agree(self.logits(probe["texts"]), probe["logits"]):
            raise OtherOutputsError(
                "The model does not give the outputs that its sites recorded in training. Install "
                "the versions in its requirements.txt, and restore its base model."
            )

    def probabilities(self, texts: Sequence[Sequence[object]]) -> NDArray[np.float64]:
        """A row for each text or pair. One with an empty or missing text gets NaN."""
        logits = self.logits(texts)
        odds = np.exp(logits - logits.max(1, keepdims=True))
        probabilities: NDArray[np.float64] = odds / odds.sum(1, keepdims=True)
        return probabilities

    def logits(self, texts: Sequence[Sequence[object]]) -> NDArray[np.float64]:
        by_length, counts = defaultdict(list), np.zeros((len(texts), 1))
        for position, parts in enumerate(texts):
            for tokens in self.chunks(parts):
                by_length[len(tokens["input_ids"])].append((position, tokens))
                counts[position] += 1
        sums = np.zeros((len(texts), len(self.labels)))
        for length, group in by_length.items():  # Equal lengths need no padding.
            size = max(1, _TOKENS_AT_ONCE // length)
            for start in range(0, len(group), size):
                positions, rows = zip(*group[start : start + size], strict=True)
                batch = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
                np.add.at(sums, list(positions), self.network(batch))
        logits: NDArray[np.float64] = sums / np.where(counts, counts, np.nan)
        return logits

    def chunks(self, parts: Sequence[object]) -> list[Tokens]:
        """As in training: a text that is too long is cut or divided, and its prompt never is."""
        manifest, prompt = self.manifest, self.manifest["prompt_ids"]
        is_start = manifest["long_text"] == "start"
        longest = _CHARACTERS_PER_TOKEN * manifest["max_length"] if is_start else None
        texts = [_cleaned(part, longest) for part in parts]
        if not all(texts):
            return []
        encoded = self._tokenizer.encode(texts[0], texts[1] if len(texts) > 1 else None)
        whole, chunks = np.array([encoded.ids, encoded.type_ids], np.int64), []
        for kept in windows(encoded.sequence_ids, length=self._length, most=manifest["max_chunks"]):
            ids, segments = whole[:, kept]
            chunks.append({"input_ids": np.insert(ids, -1, prompt)})
            if manifest["segments"]:
                chunks[-1]["token_type_ids"] = np.pad(segments, (0, len(prompt)), "edge")
        return chunks

    @property
    def outputs(self) -> list[str]:
        return output_names(self.labels)

    def answers(self, texts: Sequence[Sequence[object]]) -> list[list[Any]]:
        """The values of `outputs` for each text: all None where it is empty or missing."""
        return [
            [None] * len(self.outputs)
            if np.isnan(row).any()
            else [self.labels[row.argmax()], *row.tolist()]
            for row in self.probabilities(texts)
        ]

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """MLflow's entry: a data frame of `columns` in, one of `outputs` out."""
        import pandas as pd

        frame = model_input[list(self.columns)]
        if len(frame) == 1 and isinstance(frame.iloc[0, 0], list):
            # MLflow reads {"text": ["a", "b"]} as one row that holds a list.
            frame = pd.DataFrame(frame.iloc[0].to_dict())
        answers = self.answers(frame.astype(object).where(frame.notna(), None).to_numpy().tolist())
        # NaN is not JSON, so a frame with gaps keeps them as None.
        has_gaps = any(row[0] is None for row in answers)
        return pd.DataFrame(answers, frame.index, self.outputs, object if has_gaps else None)


def output_names(labels: Sequence[str]) -> list[str]:
    return ["prediction", *(f"probability_{label}" for label in labels)]


def _cleaned(text: object, longest: int | None) -> str:
    if isinstance(text, list | tuple | dict | np.ndarray):
        raise ValueError("A text is a list or an object. Give one string in each cell.")
    cut = "" if text is None else str(text).strip()[:longest]
    return cut.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()


class OnnxNetwork:
    """Its graph takes one text, since int8 scales are taken from all that is computed at once."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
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
    """The encoder as `transformers` and `peft` run it, in fp32 on the CPU, and its head."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        from safetensors.torch import load_file

        self._manifest, self._head = manifest, None
        if manifest["head"] == "centred":
            self._head = load_file(folder / "adapter" / "head.safetensors")
        if manifest["form"] == "merged":
            self.encoder = _pretrained(str(folder / "merged"), None, folder, manifest)
        else:
            from peft import PeftModel

            base = base_model(folder, manifest)
            self.encoder = PeftModel.from_pretrained(base, folder / "adapter", torch_device="cpu")
        self.encoder.requires_grad_(False).eval()
        if path := manifest["layers_module"]:
            self.encoder.config.num_hidden_layers = depth = max(1, *manifest["pool_layers"])
            del self.encoder.get_submodule(path)[depth:]  # The head reads none of these.

    def __call__(self, batch: Tokens) -> Any:
        import torch

        with torch.inference_mode():
            return self.logits({name: torch.from_numpy(ids) for name, ids in batch.items()}).numpy()

    def logits(self, batch: dict[str, Any]) -> Any:
        import torch
        from torch.nn.functional import linear, normalize

        if self._head is None:
            return self.encoder(**batch).logits
        hidden = self.encoder(**batch, output_hidden_states=True).hidden_states
        states = [hidden[layer] for layer in self._manifest["pool_layers"]]
        back = self._manifest["mask_from_end"]
        parts = []
        for state in states:
            parts.append(normalize(state[:, -back] if back else state.mean(1)))
            if self._manifest["pool_first_token"]:
                parts.append(normalize(state[:, 0]))
        features = torch.cat(parts, 1) / len(parts) ** 0.5 - self._head["centre"]
        return linear(normalize(features), self._head["weight"], self._head["bias"])


def base_model(folder: Path, manifest: dict[str, Any]) -> Any:
    """Raises `ModelError` unless it has the very weights that the adapter was trained on."""
    base = manifest["base_model"]
    if manifest["form"] == "bundle":
        model = _pretrained(str(folder / "base"), None, folder, manifest)
    else:
        model = _pretrained(base["name"], base["revision"], folder, manifest)
    digest = hashlib.sha256()
    for name, weight in sorted(model.named_parameters()):
        if name not in base["untrained"]:
            digest.update(name.encode() + weight.detach().numpy().tobytes())
    if digest.hexdigest() != base["sha256"]:
        raise ModelError(
            f"The base model {base['name']!r} has other weights than the adapter was trained on. "
            "Restore it."
        )
    return model


def _pretrained(name: str, revision: str | None, folder: Path, manifest: dict[str, Any]) -> Any:
    import torch
    import transformers

    options: dict[str, Any] = {
        "revision": revision,
        "dtype": torch.float32,
        "trust_remote_code": False,
    }
    kind: Any = transformers.AutoModel
    if manifest["head"] == "stock":
        kind = transformers.AutoModelForSequenceClassification
        options["ignore_mismatched_sizes"] = True
    if manifest["format_version"] > 1:  # The config of training, whatever the base model's is now.
        options["config"] = transformers.AutoConfig.from_pretrained(folder / CONFIG)
    elif manifest["head"] == "stock":
        options["num_labels"] = len(manifest["labels"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        try:
            return kind.from_pretrained(name, local_files_only=True, **options)
        except (OSError, ValueError):
            if Path(name).is_absolute():
                raise
            return kind.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"The base model {name!r} cannot be loaded here. Restore its folder or the connection "
            "to the model hub, or use `fedml-ops export --form bundle` where it can be loaded."
        ) from error


def _load_pyfunc(path: str) -> Predictor:
    return Predictor(path)
