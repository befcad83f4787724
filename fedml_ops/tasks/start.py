"""The weights that a run starts from. They depend on public facts only."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from fedml_ops.model import head
from fedml_ops.model.corpus import unlabelled
from fedml_ops.model.engines import Engine
from fedml_ops.model.engines.decoder import DecoderEngine
from fedml_ops.model.engines.encoder import EncoderEngine
from fedml_ops.protocol.messages import Weights
from fedml_ops.tables.records import Text


def starting_weights(engine: Engine, seed: int, public_text: Sequence[Text] | None) -> Weights:
    """A centred head starts from the labels' names, and is centred on `public_text` if given."""
    if isinstance(engine, DecoderEngine):
        return engine.starting_weights(seed)
    spec, weights = engine.spec, engine.network.initial_weights(seed)
    if not isinstance(engine, EncoderEngine) or spec.head == "stock":
        return weights

    def features(texts: Sequence[Text]) -> Tensor:
        corpus = engine.corpus(unlabelled(texts))
        return corpus.chunk_means(engine.frozen_features(corpus)).float().cpu()

    if public_text:
        weights[head.CENTRE] = features(public_text).mean(0).numpy()
    if not spec.pairs:
        names = features([(label.replace("_", " "),) for label in spec.labels])
        directions = functional.normalize(names - names.mean(0), dim=1)
        weights[head.WEIGHT][:, :-1] = LABEL_PRIOR * directions.numpy()
    return weights


LABEL_PRIOR = 10.0
"""The length of each class's starting weights, which point at the features of its name."""
