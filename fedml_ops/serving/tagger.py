"""Runs a packaged model that finds spans: `Tagger(folder).entities(["a text"])`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .networks import Tokens
from .runtime import Predictor, cell_text
from .spans import WindowedText, column_of

Entity = dict[str, Any]
FIELDS = {"start": "long", "end": "long", "type": "string", "score": "double", "text": "string"}


class Tagger(Predictor):
    """Offsets count the characters of the text as it was given, as Python's `text[start:end]`."""

    def entities(self, texts: Sequence[object]) -> list[list[Entity]]:
        return [
            [
                dict(zip(FIELDS, (a, b, self.labels[kind], score, text[a:b]), strict=True))
                for (a, b, kind), score in reading.spans(logits)
            ]
            for text, reading, logits in map(self._read, texts)
        ]

    def logits(self, texts: Sequence[Sequence[object]]) -> NDArray[np.float64]:
        """The mean over each text's words, which serves only to check the model."""
        return np.array([self._read(text)[2].mean(0) for (text,) in texts], np.float64)

    def outcomes(self, texts: Sequence[Sequence[str]], labels: Any) -> NDArray[Any]:
        read = (self._read(text) for (text,) in texts)
        return column_of([reading.marks(logits) for _, reading, logits in read])

    def chunks(self, parts: Sequence[object]) -> list[Tokens]:
        return self._chunks(WindowedText.of(str(parts[0]), self._tokenizer, self._length))

    @property
    def outputs(self) -> list[str]:
        return ["entities"]

    def answers(
        self, texts: Sequence[Sequence[object]], note: Callable[[str, int], None]
    ) -> list[list[Any]]:
        return [[self.entities(row)[0] if cell_text(row[0]) else None] for row in texts]

    def _output_specs(self) -> list[Any]:
        from mlflow.types import ColSpec
        from mlflow.types.schema import Array, Object, Property

        entity = Object([Property(name, kind) for name, kind in FIELDS.items()])
        return [ColSpec(Array(entity), self.outputs[0])]

    def _chunks(self, reading: WindowedText) -> list[Tokens]:
        segments = ["token_type_ids"] * self.manifest["segments"]
        return [
            {"input_ids": window.ids} | dict.fromkeys(segments, np.zeros_like(window.ids))
            for window in reading.windows
        ]

    def _read(self, given: object) -> tuple[str, WindowedText, NDArray[np.float32]]:
        text = str(given).encode(errors="replace").decode()  # Half of an emoji becomes `?`.
        reading = WindowedText.of(text, self._tokenizer, self._length)
        logits = [
            self.network({name: ids[None] for name, ids in chunk.items()})[window.is_read]
            for chunk, window in zip(self._chunks(reading), reading.windows, strict=True)
        ]
        return text, reading, np.concatenate(logits)
