"""The frozen pretrained model. A process loads it once, and all sites share it."""

import copy
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.pytorch_utils
from tokenizers import Tokenizer
from torch import nn

from fedml_ops.common.errors import InputError, cause_of
from fedml_ops.config.settings import moved
from fedml_ops.model.adapter import refuse_personal
from fedml_ops.model.architectures import BY_MODEL_TYPE, Architecture
from fedml_ops.model.chat_format import chat_format
from fedml_ops.model.costs import Costs, Home, Shape
from fedml_ops.protocol.recipe import ChatFormat, Head, ModelSpec, Recipe
from fedml_ops.serving.networks import MANIFEST, from_hub, snapshot, weights_sha256
from fedml_ops.serving.placement import ON_CPU, Placement, causal_model
from fedml_ops.serving.spans import plain
from fedml_ops.serving.weights import is_stored

NO_TOKENIZER_FILE = (
    "its model's tokenizer exists only in Python, and serving needs one with a tokenizer.json"
)

TRAINED_MARK = "fedml_ops_trained"
"""In the config of an encoder into which an adapter was merged."""

LINEAR_KINDS = nn.Linear, transformers.pytorch_utils.Conv1D

_INCIDENTAL_CONFIG = {"_name_or_path", "transformers_version", "architectures", "dtype"}
_INCIDENTAL_CONFIG |= {"id2label", "label2id", "problem_type", "use_cache"}


@dataclass(frozen=True, eq=False)
class Backbone:
    """A model in evaluation mode whose weights never change."""

    name: str
    revision: str | None
    """The commit on the hub; None for a folder."""
    model: Any
    tokenizer: Any
    untrained: frozenset[str] = frozenset()
    """Weights that the checkpoint lacks: a new stock head, or a pooler."""

    @property
    def config(self) -> Any:
        """That of the text model, where there is a vision tower too."""
        return self.model.config.get_text_config()

    @property
    def depth(self) -> int:
        return int(self.config.num_hidden_layers)

    @property
    def width(self) -> int:
        return int(self.config.hidden_size)

    @property
    def window(self) -> int:
        """The most tokens that the model can read."""
        positions = getattr(self.config, "max_position_embeddings", 512)
        # RoBERTa's family numbers positions from after the padding id.
        padding = getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", None)
        skipped = 0 if padding is None else padding + 1
        return int(min(self.tokenizer.model_max_length, positions - skipped))

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.dtype
        return dtype

    @property
    def architecture(self) -> Architecture | None:
        config = self.model.config
        relative = getattr(config, "position_embedding_type", "absolute") != "absolute"
        if relative or getattr(config, "is_decoder", False):
            return None
        return BY_MODEL_TYPE.get(config.model_type)

    @property
    def is_stored(self) -> bool:
        """Whether its matrices are kept in the checkpoint's type: see `serving.weights`."""
        return is_stored(self.model)

    @property
    def home(self) -> Home:
        """Only in `memory` is there room for rounded copies of the weights."""
        return "gpu" if self.device.type != "cpu" else "disk" if self.is_stored else "memory"

    def costs(self, recipe: Recipe) -> Costs:
        """As `plan` estimates them, for one record of `max_length` tokens a unit."""
        known = {"hidden_size": self.width, "num_hidden_layers": self.depth}
        config = {"vocab_size": len(self.tokenizer)} | self.config.to_dict() | known
        return Costs(recipe, Shape.of(config), recipe.model.max_length, self.home)

    @property
    def linear_modules(self) -> dict[str, nn.Module]:
        """By their paths: an encoder's within its base model, whatever its head.

        Those of a vision or audio tower are left out.
        """
        is_causal = self.model.can_generate()
        modules = (self.model if is_causal else self.model.base_model).named_modules()
        own = set((self.model.get_decoder() if is_causal else self.model).modules())
        return {path: m for path, m in modules if isinstance(m, LINEAR_KINDS) and m in own}

    @property
    def has_experts(self) -> bool:
        """transformers keeps them as stacks of matrices, and not as linear modules."""
        return any(".experts." in name for name, _ in self.model.named_parameters())

    def twin(self) -> Any:
        """A model with its own modules and config, which shares the frozen tensors."""
        frozen = chain(self.model.parameters(), self.model.buffers())
        return copy.deepcopy(self.model, {id(tensor): tensor for tensor in frozen})

    @property
    def parts(self) -> Architecture:
        """The architecture, for callers that have found it to be known."""
        if self.architecture is None:
            raise ValueError(f"the parts of {self.name} are not known")
        return self.architecture

    @cached_property
    def fingerprint(self) -> str:
        return weights_sha256(self.model, self.untrained)

    @cached_property
    def config_sha256(self) -> str:
        """Of the settings that differ from their defaults, which a later library may add to."""
        config = self.model.config
        given, usual = config.to_dict(), type(config)().to_dict()
        keys = {key for key in given.keys() - _INCIDENTAL_CONFIG if given[key] != usual.get(key)}
        settings = {key: given[key] for key in {*keys, "model_type"}}
        return _sha256(json.dumps(settings, sort_keys=True, default=str))

    @cached_property
    def tokenizer_json(self) -> str | None:
        """The tokenizer as a model is served with it; None if it exists only in Python."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            return None
        return str(plain(Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())).to_str())

    @cached_property
    def tokenizer_sha256(self) -> str:
        if self.tokenizer_json:
            return _sha256(self.tokenizer_json)
        options = {k: v for k, v in self.tokenizer.init_kwargs.items() if isinstance(v, bool)}
        return _sha256(json.dumps([self.tokenizer.get_vocab(), options], sort_keys=True))

    @cached_property
    def chat_format(self) -> ChatFormat:
        """Of a causal model."""
        return chat_format(self.tokenizer, self.name, self.revision)

    def differences(self, spec: ModelSpec) -> list[str]:
        """Which of its weights, config and tokenizer are not those that `spec` pins."""
        own = {
            "weights": self.fingerprint,
            "config": self.config_sha256,
            "tokenizer": self.tokenizer_sha256,
        }
        return [part for part, digest in spec.pins.items() if own[part] != digest]


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def load_backbone(
    name: str,
    *,
    revision: str | None = None,
    head: Head = "centred",
    classes: int = 0,
    placement: Placement = ON_CPU,
) -> Backbone:
    """Loads a model from the hub or a folder; a `stock` head is made for so many `classes`.

    Raises:
        InputError: The model cannot be had whole. There is no fallback.
    """
    folder = Path(moved(name))
    if folder.is_absolute() and not folder.is_dir():
        raise InputError(f"model.name: the folder {name} does not exist. Correct the path.")
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    if files and _was_trained_here(folder):
        refuse_personal(folder)
        raise _trained_model(name)
    edition = tuple(file.stat().st_mtime_ns for file in files)
    if head != "causal":  # An encoder is always whole, so one copy serves every use.
        placement = Placement(placement.torch_device.type)
    classes = classes if head == "stock" else 0
    return _load(name, revision, classes, head == "causal", placement, edition)


def backbone_of(spec: ModelSpec, placement: Placement) -> Backbone:
    """Raises `InputError` unless it is still the one that the model was trained on."""
    backbone = load_backbone(
        spec.name,
        revision=spec.revision,
        placement=placement,
        head=spec.head,
        classes=len(spec.labels),
    )
    if changed := backbone.differences(spec):
        raise InputError(
            f"The base model {spec.name!r} has changed since training, in its "
            f"{' and '.join(changed)}. Restore it."
        )
    return backbone


def _was_trained_here(folder: Path) -> bool:
    """An export, its adapter, or its merged encoder, which may be too old to have the mark."""
    own = (folder / "classifier.json", folder / MANIFEST, folder / "data/classifier" / MANIFEST)
    is_merged = folder.name == "merged" and (folder.parent / MANIFEST).exists()
    config = folder / "config.json"
    is_marked = config.is_file() and f'"{TRAINED_MARK}"'.encode() in config.read_bytes()
    return is_merged or is_marked or any(path.exists() for path in own)


def _trained_model(name: str) -> InputError:
    return InputError(
        f"model.name: {name!r} was trained by fedml-ops, and as a plain model it would shed its "
        "ε. Give the whole export, or the registered model, as model.start_from."
    )


@lru_cache(maxsize=2)
def _load(
    name: str,
    revision: str | None,
    classes: int,
    causal: bool,
    placement: Placement,
    _edition: object,
) -> Backbone:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        read = partial(_read, classes=classes, causal=causal, placement=placement)
        model, tokenizer, missing = from_hub(moved(name), revision, read)
    except _NotCausalError:
        raise InputError(
            f"model.name: {name!r} is not a causal language model, which `task: generate` needs. "
            "Choose one such as GPT-2, Llama or Qwen, or remove the key."
        ) from None
    except torch.OutOfMemoryError:
        raise InputError(
            f"model.name: the weights of {name!r} do not fit in the GPU's free memory. Stop what "
            "else runs there, or choose a smaller model."
        ) from None
    except Exception as error:  # The hub, the network and each file format have their own.
        raise InputError(
            f"model.name: cannot load {name!r} ({cause_of(error)}). Check the name and the "
            "connection to the model hub, or give a folder that holds the model and its tokenizer."
        ) from error

    if hasattr(model.config, TRAINED_MARK):
        raise _trained_model(name)
    if not causal and (model.config.is_encoder_decoder or tokenizer.pad_token_id is None):
        raise InputError(
            f"model.name: {name!r} is not a text encoder. Choose one such as BERT, or for a causal "
            "language model, set `task: generate`."
        )
    prefix = f"{model.base_model_prefix}."
    in_encoder = [key for key in missing if not classes or key.startswith(prefix)]
    lacking = [key for key in in_encoder if "pooler" not in key]
    if lacking:
        raise InputError(
            f"model.name: {name!r} has no pretrained value for {min(lacking)}, which would stay "
            "random. Choose a complete checkpoint."
        )
    tokenizer.padding_side = tokenizer.truncation_side = "right"
    if getattr(model.config, "type_vocab_size", 0) < 2:  # It has no segments; its tokenizer may.
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return Backbone(name, _commit(name, revision), model, tokenizer, frozenset(missing))


class _NotCausalError(Exception):
    pass


def _read(
    name: str, revision: str | None, classes: int, causal: bool, placement: Placement
) -> tuple[Any, Any, set[str]]:
    where = {"revision": revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(
        name, **where, **({"num_labels": classes} if classes else {})
    )
    # transformers can put a causal head on most encoders, which would then see the answer.
    is_encoder = (
        type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder
    )
    if causal and (is_encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise _NotCausalError
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("its tokenizer has no vocabulary")
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    if causal:
        model, missing = causal_model(name, revision, config, placement)
        return model, tokenizer, missing
    if getattr(config, "attention_type", None) == "block_sparse":
        config.attention_type = "original_full"  # Or BigBird chooses by a batch's longest text.
    kind = transformers.AutoModelForSequenceClassification if classes else transformers.AutoModel
    model, report = kind.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=bool(classes),  # Its own head may be for other classes.
        **where,
    )
    model.requires_grad_(False).eval().to(placement.torch_device)
    return model, tokenizer, {*report["missing_keys"], *(k for k, *_ in report["mismatched_keys"])}


def _commit(name: str, revision: str | None) -> str | None:
    if Path(name).is_absolute() or Path(name).is_dir():
        return None
    folder = snapshot(name, revision)
    return folder.name if folder else revision
