"""A generative model's scores.

Loss and token accuracy are bounded sums over units: each is a mean over a record's target, then
over a unit's records. BLEU, ROUGE and samples are not noised, so they are for public records only.
"""

import json
import math
import re
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedml_ops.protocol.scores import MOST_LOSS, Estimate, Scales, Scores
from fedml_ops.serving.chats import Chat
from fedml_ops.serving.decoding import Decoding
from fedml_ops.tasks import intervals
from fedml_ops.tasks.generate.formats import shown
from fedml_ops.tasks.intervals import Floats

if TYPE_CHECKING:
    from fedml_ops.model.engines.base import Tensors
    from fedml_ops.model.engines.decoder import DecoderEngine
    from fedml_ops.tables.records import Records

SCALES: Scales = (1.47, 1.35, 1)
"""Of right and wrong tokens, and of the loss and what it lacks of `MOST_LOSS`. Each pair adds up
to 1 for a unit, so together their norm is below 2."""
_MOST_SAMPLES = 50
MOST_PROMPTS = 1000
"""Of a larger file, evenly spaced ones are written for."""


def bounded(outputs: NDArray[np.floating]) -> tuple[Floats, Floats]:
    """Each record's accuracy and its share of `MOST_LOSS`, from 0 to 1 whatever the model did."""
    losses, accuracies = np.asarray(outputs, np.float64).reshape(-1, 2).T
    return np.nan_to_num(accuracies).clip(0, 1), np.nan_to_num(losses / MOST_LOSS, nan=1).clip(0, 1)


def counts(outputs: NDArray[np.floating], shares: Floats) -> Floats:
    accuracies, losses = bounded(outputs)
    pairs = ((accuracies, 1 - accuracies), (losses, 1 - losses))
    return np.array(
        [scale * (shares @ x) for scale, pair in zip(SCALES, pairs, strict=False) for x in pair]
    )


def loss(lead: float, units: float, noise: float) -> Estimate:
    """From the sum of the units' losses, each from −1 to 1.

    No numbers from 0 to 1 vary more than a coin with their mean does, so the interval is a share's.
    """
    return intervals.scaled(intervals.share((units + lead) / 2, units, noise / 2), MOST_LOSS)


def exact_scores(outputs: NDArray[np.floating]) -> Scores:
    """For public records only, whose loss needs no bound. The intervals are as wide as a site's."""
    (accuracies, shares), count = bounded(outputs), len(outputs)
    accuracy = intervals.share(accuracies.sum(), count, 0)
    mean = float(np.nan_to_num(outputs[:, 0], nan=MOST_LOSS, posinf=1e9).mean(dtype=np.float64))
    down, up = loss((2 * shares - 1).sum(), count, 0).errors
    exact = Estimate.of(mean, (mean - down, mean + up), span=MOST_LOSS)
    return Scores(metrics={"accuracy": accuracy, "loss": exact})


@dataclass(frozen=True)
class Generations:
    prompts: list[Chat]
    outputs: list[str]
    references: list[list[str]]
    """For each prompt, the targets of all rows that have it."""

    @classmethod
    def of(
        cls, engine: "DecoderEngine", weights: "Tensors", public: "Records", beams: int
    ) -> "Generations":
        """A model that does not stop is stopped at the length of the longest target."""
        template, by_prompt = engine.network.prompter.template, dict[str, tuple[Chat, list[str]]]()
        for chat in map(Chat.of, public.texts, public.labels):
            for at in filter(None, chat.learned):  # A greeting has no prompt.
                asked = chat.before(at)
                key = json.dumps([asked.messages, asked.tools])
                by_prompt.setdefault(key, (asked, []))[1].append(template.written(chat, at))
        kept = list(by_prompt.values())[:: math.ceil(len(by_prompt) / MOST_PROMPTS)]
        prompts, references = [prompt for prompt, _ in kept], [own for _, own in kept]
        targets = [target for own in references for target in own]
        longest = max(map(len, engine.network.prompter.tokenizer.encode_batch(targets))) + 2
        decoding = Decoding(min(longest, engine.spec.max_length), beams)
        return cls(prompts, engine.write(prompts, weights, decoding), references)

    @property
    def samples(self) -> list[dict[str, str]]:
        """Evenly spaced."""
        each = zip(map(_shown, self.prompts), self.outputs, self.references, strict=True)
        rows = [{"prompt": p, "output": o, "target": r[0]} for p, o, r in each]
        return rows[:: math.ceil(len(rows) / _MOST_SAMPLES)]

    @property
    def bleu(self) -> float:
        """SacreBLEU's corpus score, from 0 to 100. Replies of under four words can score too."""
        from sacrebleu.metrics.bleu import BLEU

        most = max(map(len, self.references))
        padded = [[*own, *[None] * (most - len(own))] for own in self.references]
        return (
            BLEU(force=True, effective_order=True)
            .corpus_score(self.outputs, list(zip(*padded, strict=True)))
            .score
        )

    @property
    def rouge_l(self) -> float:
        """The mean F-measure against each output's closest reference, from 0 to 100."""
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer(["rougeL"], tokenizer=_Words())
        pairs = zip(self.references, self.outputs, strict=True)
        return 100 * fmean(scorer.score_multi(*pair)["rougeL"].fmeasure for pair in pairs)


def _shown(prompt: Chat) -> str:
    return "\n".join(shown(prompt)) if len(prompt) > 1 else prompt[0]


class _Words:
    """As ROUGE's own tokenizer, which keeps no letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(r"[^\W_]+", text.lower())
