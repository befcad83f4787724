"""Lets `transformers.pipeline` run a packaged model. A copy lies at the top of the model's folder.

transformers imports that copy from a cache of its own, so it finds the runtime by the folder.
"""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel, TextClassificationPipeline


class PackagedConfig(PretrainedConfig):  # type: ignore[misc]
    model_type = "fedml_ops"


class PackagedModel(PreTrainedModel):  # type: ignore[misc]
    """Takes texts, since how they are cut and prompted is part of the model. It runs on the CPU."""

    config_class = PackagedConfig

    def __init__(self, config: PackagedConfig, predictor: Any) -> None:
        super().__init__(config)
        self.predictor = predictor
        self.anchor = torch.nn.Parameter(torch.zeros(0))  # A pipeline asks a weight for its device.

    @classmethod
    def from_pretrained(cls, folder: str, *_: Any, **options: Any) -> "PackagedModel":
        config = options.get("config") or PackagedConfig.from_pretrained(folder)
        runtime = _imported(Path(folder, "code", config.runtime))
        return cls(config, runtime.Predictor(Path(folder, "data", "classifier")))

    def forward(self, texts: list[list[str]]) -> dict[str, torch.Tensor]:
        return {"logits": torch.from_numpy(self.predictor.logits(texts))}


class PackagedPipeline(TextClassificationPipeline):  # type: ignore[misc]
    _load_tokenizer = False

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """A text may have several labels, of which the top one alone would hide the others."""
        if self.model.config.problem_type == "multi_label_classification":
            options.setdefault("top_k", None)
        return super().__call__(inputs, **options)

    def check_model_type(self, supported_models: Any) -> None:
        pass

    def get_iterator(self, inputs: Any, num_workers: int, batch_size: int, *params: Any) -> Any:
        """Texts are not padded into batches, so `batch_size` changes nothing."""
        return super().get_iterator(inputs, 0, 1, *params)

    def preprocess(self, inputs: Any, **_: Any) -> dict[str, Any]:
        columns = self.model.predictor.columns
        given = inputs if isinstance(inputs, dict) else {"text": inputs}
        if not all(isinstance(given.get(name), str) and given[name].strip() for name in columns):
            raise ValueError(f"Give each input a {' and a '.join(columns)} that is not empty.")
        return {"texts": [[given[name] for name in columns]]}


def _imported(package: Path) -> Any:
    if package.name not in sys.modules:
        spec = importlib.util.spec_from_file_location(package.name, package / "__init__.py")
        if spec is None or spec.loader is None:
            raise ImportError(f"{package} is missing. Export the model again.")
        sys.modules[package.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules[package.name]
