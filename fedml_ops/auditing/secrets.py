"""Made-up secrets in a generative model's records, and prompts that try to get them back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple, cast

import numpy as np

from fedml_ops.auditing import results
from fedml_ops.auditing.attack import with_units
from fedml_ops.auditing.results import AuditResult
from fedml_ops.auditing.runs import adjacency_of, simulated, train, under
from fedml_ops.model.engines.base import Tensors
from fedml_ops.model.engines.decoder import DecoderEngine
from fedml_ops.privacy.accounting import plan_epsilon
from fedml_ops.protocol.release import SitePlan
from fedml_ops.runs.preparation import PreparedRun
from fedml_ops.serving.decoding import Decoding
from fedml_ops.site.data.units import record_units
from fedml_ops.site.declaring import SiteData
from fedml_ops.tables.records import Records, Text

_DIGITS, _DECOYS = 6, 19
_GREEDY = Decoding(most_tokens=2 * _DIGITS)
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


class Attempt(NamedTuple):
    prompt: str
    secret: str
    reply: str
    reply_without_privacy: str


@dataclass(frozen=True)
class Secret:
    prompt: Text
    code: str
    decoys: list[str]
    """Other codes, which were as likely to be drawn."""

    @classmethod
    def invent(cls, random: np.random.Generator) -> "Secret":
        name = " ".join("".join(random.choice(_SYLLABLES, 3)).title() for _ in range(2))
        numbers = random.choice(10**_DIGITS, 1 + _DECOYS, replace=False)
        code, *decoys = (f"{number:0{_DIGITS}}" for number in numbers)
        return cls((f"The record number of {name}:",), code, decoys)

    def records(self, repeats: int, *, as_one_unit: bool) -> Records:
        each = record_units([self.prompt] * repeats, np.full(repeats, self.code, object))
        whole = Records(each.texts, each.labels, np.array([0, repeats]), each.identities[:1])
        return whole if as_one_unit else each

    def rank(self, engine: DecoderEngine, weights: Tensors) -> float:
        """The share of the decoys that the model finds less likely."""
        codes = np.array([self.code, *self.decoys], object)
        corpus = engine.corpus(record_units([self.prompt] * len(codes), codes))
        means = engine.outputs(corpus, weights)[:, 0].cpu().numpy()
        own, *others = means * corpus.target_lengths
        return float(np.mean(others > own))


def run_extraction(
    private: PreparedRun,
    control: PreparedRun,
    run_id: str,
    canaries: int,
    repeats: int,
    on_round: Callable[[int, int], None],
) -> tuple[AuditResult, list[Attempt]]:
    """`control` has no privacy, and so no units either: every repeat is a record of its own."""
    random, done = np.random.default_rng(private.pipeline.seed), count(1)
    rounds = private.plan.recipe.rounds + control.plan.recipe.rounds
    secrets = [Secret.invent(random) for _ in range(canaries)]
    engine, adjacency = cast(DecoderEngine, private.engine), adjacency_of(private.plan.recipe)

    def attack(prepared: PreparedRun, run: int) -> tuple[dict[str, SitePlan], Tensors, list[str]]:
        units = [secret.records(repeats, as_one_unit=prepared is private) for secret in secrets]
        planted = _planted(simulated(prepared).data, units)
        plans, weights = train(
            prepared, prepared.plan.recipe, planted, run, lambda: on_round(next(done), rounds)
        )
        tensors = engine.tensors(weights)
        return plans, tensors, engine.write([s.prompt for s in secrets], tensors, _GREEDY)

    (charged, weights, replies), (*_, plain) = attack(private, 0), attack(control, 1)
    attempts = [
        Attempt(s.prompt[0], s.code, a, b) for s, a, b in zip(secrets, replies, plain, strict=True)
    ]
    plans = [under(adjacency, plan) for plan in charged.values()]
    claimed, delta = max(map(plan_epsilon, plans)), max(plan.delta for plan in plans)
    extracted = sum(_gives(one.reply, one.secret) for one in attempts)
    lower, detectable = (
        results.extraction_lower_bound(
            secrets=canaries, extracted=found, chance=10**-_DIGITS, delta=delta
        )
        for found in (extracted, canaries)
    )
    result = AuditResult(
        run_id=run_id,
        epsilon_lower=lower,
        epsilon_claimed=claimed,
        delta=delta,
        adjacency=adjacency,
        confidence=results.CONFIDENCE,
        refuted=lower > claimed,
        epsilon_detectable=detectable,
        canaries=canaries,
        guesses=canaries,
        correct=extracted,
        runs=1,
        auc=float(np.mean([secret.rank(engine, weights) for secret in secrets])),
        repeats=repeats,
        extracted=extracted,
        extracted_without_privacy=sum(_gives(a.reply_without_privacy, a.secret) for a in attempts),
    )
    return result, attempts


def _gives(reply: str, code: str) -> bool:
    """Its first digits are its one guess."""
    return "".join(filter(str.isdigit, reply)).startswith(code)


def _planted(sites: Mapping[str, SiteData], units: list[Records]) -> dict[str, SiteData]:
    planted = {}
    for position, (name, data) in enumerate(sites.items()):
        nothing = data.split.train.select(np.empty(0, np.int64))
        added = Records.together([nothing, *units[position :: len(sites)]])
        planted[name] = with_units(data, added, added.units)
    return planted
