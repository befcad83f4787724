"""What a model writes for public prompts, beside their targets: BLEU, ROUGE and samples.

Nothing here is noised, so it must never be given a site's records.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedml_ops.model.engines.base import Tensors
    from fedml_ops.model.engines.decoder import DecoderEngine
    from fedml_ops.tables.records import Records

_MOST_SAMPLES = 50
MOST_PROMPTS = 1000
"""Of a larger file, evenly spaced ones are written for."""


@dataclass(frozen=True)
class Writings:
    prompts: list[tuple[str, ...]]
    outputs: list[str]
    references: list[list[str]]
    """For each prompt, the targets of all rows that have it."""

    @classmethod
    def of(cls, engine: "DecoderEngine", weights: "Tensors", public: "Records") -> "Writings":
        """A model that does not stop is stopped at the length of the longest target."""
        by_prompt = defaultdict(list)
        for prompt, target in zip(public.texts, public.labels, strict=True):
            by_prompt[prompt].append(target)
        prompts = list(by_prompt)[:: -(-len(by_prompt) // MOST_PROMPTS)]
        longest = int(engine.corpus(public).target_lengths.max())
        return cls(
            prompts, engine.write(prompts, weights, longest), [by_prompt[p] for p in prompts]
        )

    @property
    def samples(self) -> list[dict[str, str]]:
        """Evenly spaced."""
        each = zip(self.prompts, self.outputs, self.references, strict=True)
        rows = [{"prompt": "\n".join(p), "output": o, "target": r[0]} for p, o, r in each]
        return rows[:: math.ceil(len(rows) / _MOST_SAMPLES)]

    @property
    def bleu(self) -> float:
        """SacreBLEU's default corpus score, from 0 to 100."""
        from sacrebleu.metrics.bleu import BLEU

        most = max(map(len, self.references))
        padded = [[*own, *[None] * (most - len(own))] for own in self.references]
        return BLEU(force=True).corpus_score(self.outputs, list(zip(*padded, strict=True))).score

    @property
    def rouge_l(self) -> float:
        """The mean F-measure against each output's closest reference, from 0 to 100."""
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(["rougeL"], tokenizer=_Words())
        pairs = zip(self.references, self.outputs, strict=True)
        return 100 * fmean(scorer.score_multi(*pair)["rougeL"].fmeasure for pair in pairs)


class _Words:
    """As ROUGE's own tokenizer, which keeps no letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(r"[^\W_]+", text.lower())
