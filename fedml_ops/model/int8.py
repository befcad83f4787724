"""From a merged model to an ONNX graph with 8-bit weights."""

import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

from fedml_ops.common.errors import InputError, cause_of
from fedml_ops.model.corpus import invented_texts
from fedml_ops.serving.networks import Tokens

_OPSET = 17
_TOLERANCE = 2e-3


class _Graph(torch.nn.Module):
    def __init__(self, network: Any, inputs: list[str]) -> None:
        super().__init__()
        self.encoder, self._network, self._inputs = network.encoder, network, inputs

    def forward(self, *ids: torch.Tensor) -> Any:
        return self._network.logits(dict(zip(self._inputs, ids, strict=True)))


class _ScaledByToken(torch.nn.Module):
    """The same linear layer, which sees each token's values scaled to at most 1.

    ONNX Runtime takes one int8 scale for a whole tensor. In the feed-forward block a few tokens
    have values so large that all others would be rounded to a handful of levels.
    """

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        peak = values.abs().amax(-1, keepdim=True) + 1e-9
        product = torch.nn.functional.linear(values / peak, self.layer.weight) * peak
        return product if self.layer.bias is None else product + self.layer.bias


class _Int8Embedding(torch.nn.Module):
    """Word vectors with a scale each, where ONNX Runtime would give the whole table one."""

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self.scales = table.abs().amax(1, keepdim=True).clamp(min=1e-9) / 127
        self.levels = (table / self.scales).round().to(torch.int8)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.levels[ids].float() * self.scales[ids]


def write_int8(predictor: Any, path: Path) -> None:
    """The graph takes one text of any length, and keeps only the layers that the head reads.

    It changes the predictor's modules, so the predictor is of no use afterwards.

    Raises:
        InputError: The encoder cannot be traced, or its trace holds for one length only.
    """
    (text,) = invented_texts(1, pairs=predictor.manifest["pairs"])
    example, *probes = (
        {name: ids[None] for name, ids in predictor.chunks(parts)[0].items()}
        for parts in (text, ["a"] * len(text), [" ".join([part] * 30) for part in text])
    )
    encoder = predictor.network.encoder.base_model
    if type(words := encoder.get_input_embeddings()) is torch.nn.Embedding:
        encoder.set_input_embeddings(_Int8Embedding(words.weight))
    expected = [predictor.network(probe) for probe in probes]
    for name, layer in list(encoder.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer.in_features > layer.out_features:
            encoder.set_submodule(name, _ScaledByToken(layer))
    with tempfile.TemporaryDirectory() as scratch:
        exact = Path(scratch, "fp32.onnx")
        try:
            _trace(predictor.network, example, exact)
            _compare(probes, expected, exact)
        except Exception as error:  # torch and ONNX Runtime each have several of their own.
            raise InputError(
                f"{predictor.manifest['base_model']['name']!r} cannot be exported to ONNX "
                f"({cause_of(error)}). Use the merged form."
            ) from error
        _quantise(exact, path)


def _trace(network: Any, example: Tokens, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # `_compare` tests what they warn of.
        torch.onnx.export(
            _Graph(network, list(example)).eval(),
            tuple(map(torch.from_numpy, example.values())),
            str(path),
            input_names=list(example),
            output_names=["logits"],
            dynamic_axes={name: {1: "tokens"} for name in example},
            opset_version=_OPSET,
            dynamo=False,
        )


def _compare(probes: list[Tokens], expected: list[Any], path: Path) -> None:
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    for probe, wanted in zip(probes, expected, strict=True):
        (logits,) = session.run(None, {i.name: probe[i.name] for i in session.get_inputs()})
        if not np.allclose(logits, wanted, rtol=_TOLERANCE, atol=_TOLERANCE):
            raise ValueError("the graph gives other logits than the model")


def _quantise(exact: Path, path: Path) -> None:
    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    logging.root.addFilter(is_error)  # It advises on the root logger, for every model.
    try:
        # Without VNNI, sums of products are held in 16 bits, which full-range weights overflow.
        # The head is a Gemm, which is left in fp32 by not being a MatMul.
        quantize_dynamic(
            exact,
            path,
            op_types_to_quantize=["MatMul"],
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,
        )
    finally:
        logging.root.removeFilter(is_error)
