"""How a model chooses its tokens. Nothing comes from a base model's generation_config.json."""

from collections.abc import Sequence
from typing import Any, NamedTuple

MOST_BEAMS = 16


class Decoding(NamedTuple):
    most_tokens: int
    beams: int = 1
    temperature: float = 0
    top_p: float = 1

    def settings(self, ends: Sequence[int]) -> dict[str, Any]:
        """Those of a `GenerationConfig`.

        A search ends once it has `beams` whole replies. Going on finds ones that repeat themselves,
        since a repeat is so likely that it raises their mean score.
        """
        sampling = {"temperature": float(self.temperature), "top_k": 0, "top_p": self.top_p}
        return {
            "max_new_tokens": self.most_tokens,
            "num_beams": self.beams,
            **({"early_stopping": True} if self.beams > 1 else {}),
            "do_sample": bool(self.temperature),
            **(sampling if self.temperature else {}),
            "eos_token_id": list(ends),
            "pad_token_id": ends[0],
        }
