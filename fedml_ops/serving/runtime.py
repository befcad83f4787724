"""Runs a packaged classifier: `Predictor(folder).probabilities([("a text",)])`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from .answers import LABEL_ANSWERS, LabelAnswers
from .chats import cleaned, require_short
from .manifest import check_probe, read_manifest
from .networks import (
    TOKENIZER,
    ModelError,
    OnnxNetwork,
    Tokens,
    TorchNetwork,
)
from .placement import ANYWHERE, Placement
from .spans import plain
from .windows import windows

COLUMNS = ("text", "text_pair")

_CHARACTERS_PER_TOKEN = 100
"""Far more than a token takes. Text past this many for each token is not even tokenised."""
_TOKENS_AT_ONCE = 2048


class Predictor:
    """A text's probabilities do not depend on the others: in fp32 to rounding, in int8 at all."""

    is_on_disk = False

    def __init__(
        self, folder: Path | str, base_model: str | None = None, placement: Placement = ANYWHERE
    ) -> None:
        """`base_model` says where the adapter form's base model is, if it has moved."""
        folder = Path(folder)
        self.manifest = manifest = read_manifest(folder, base_model)
        if manifest["head"] == "causal":
            raise ModelError(
                "The model writes text, and has no labels. Load it with TextGenerator."
            )
        self.labels: list[str] = manifest["labels"]
        self.columns = COLUMNS[: 1 + manifest["pairs"]]
        self._tokenizer = plain(Tokenizer.from_file(str(folder / TOKENIZER)))
        self._length = manifest["max_length"] - len(manifest["prompt_ids"])
        if manifest["long_text"] == "start":
            self._tokenizer.enable_truncation(self._length)
        is_onnx = manifest["form"] == "int8"
        self.network = OnnxNetwork(folder) if is_onnx else TorchNetwork(folder, manifest, placement)
        check_probe(manifest, self.logits)

    @property
    def task(self) -> LabelAnswers:
        if self.manifest["problem_type"] not in LABEL_ANSWERS:
            raise ModelError("The model finds spans, and labels no text. Use `Tagger.entities`.")
        return LABEL_ANSWERS[self.manifest["problem_type"]]

    def use_beams(self, beams: int) -> None:
        raise ModelError("Beams are for a model that writes text. Leave them out.")

    def probabilities(self, texts: Sequence[Sequence[object]]) -> NDArray[np.float64]:
        """A row for each text or pair. One with an empty or missing text gets NaN."""
        return self.task.probabilities(self.logits(texts)).astype(np.float64)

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

    def outcomes(self, texts: Sequence[Sequence[str]], labels: Any) -> NDArray[Any]:
        """What is scored against `labels`."""
        return self.task.decide(self.logits(texts))

    def chunks(self, parts: Sequence[object]) -> list[Tokens]:
        """As in training: a text that is too long is cut or divided, and its prompt never is."""
        manifest, prompt = self.manifest, self.manifest["prompt_ids"]
        is_start = manifest["long_text"] == "start"
        longest = _CHARACTERS_PER_TOKEN * manifest["max_length"] if is_start else None
        texts = [cell_text(part, longest) for part in parts]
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

    def answers(
        self, texts: Sequence[Sequence[object]], note: Callable[[str, int], None]
    ) -> list[list[Any]]:
        """The values of `outputs` for each text: all None where it is empty or missing."""
        logits = self.logits(texts)
        rows = zip(self.task.decide(logits), self.task.probabilities(logits), strict=True)
        return [
            [None] * len(self.outputs)
            if np.isnan(row).any()
            else [self.task.name(decision, self.labels), *row.tolist()]
            for decision, row in rows
        ]

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """MLflow's entry: a data frame of `columns` in, one of `outputs` out."""
        return answered(model_input[list(self.columns)], self.answers, self.outputs)

    def mlflow_interface(self, examples: Sequence[Sequence[str]]) -> dict[str, Any]:
        """The arguments of `mlflow.pyfunc.save_model` that describe `predict`."""
        import pandas as pd
        from mlflow.models import ModelSignature
        from mlflow.types import ColSpec, Schema

        texts = [ColSpec("string", name) for name in self.columns]
        return {
            "signature": ModelSignature(Schema([*texts]), Schema(self._output_specs())),
            "input_example": pd.DataFrame(examples, columns=self.columns),
        }

    def _output_specs(self) -> list[Any]:
        from mlflow.types import ColSpec

        label, *probabilities = self.outputs
        return [ColSpec("string", label), *(ColSpec("double", name) for name in probabilities)]


def answered(frame: Any, answer: Callable[..., list[list[Any]]], outputs: list[str]) -> Any:
    """If there is anything to say of a row, a column `warning` follows the outputs."""
    import pandas as pd

    if len(frame) == 1 and isinstance(frame.iloc[0, 0], list | np.ndarray):
        # MLflow reads {"text": ["a", "b"]} as one row that holds a list.
        frame = pd.DataFrame(frame.iloc[0].to_dict())
    cells, notes = frame.astype(object).where(frame.notna(), None), defaultdict(list)
    answers = answer(cells.to_numpy().tolist(), lambda event, at: notes[at].append(f"It {event}."))
    # NaN is not JSON, so a frame with gaps keeps them as None.
    has_gaps = any(row[0] is None for row in answers)
    result = pd.DataFrame(answers, frame.index, outputs, object if has_gaps else None)
    if notes:
        result["warning"] = [" ".join(notes[at]) for at in range(len(answers))]
    return result


def output_names(labels: Sequence[str]) -> list[str]:
    return ["prediction", *(f"probability_{label}" for label in labels)]


def cell_text(text: object, longest: int | None = None) -> str:
    if isinstance(text, list | tuple | dict | np.ndarray):
        raise ValueError("A text is a list or an object. Give one string in each cell.")
    require_short(kept := "" if text is None else cleaned(str(text), longest), "text")
    return kept
