"""Checkpoints of real shapes with random weights. They need no download and little memory."""

import json
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from fedml_ops.model.corpus import invented_texts
from fedml_ops.model.engines.decoder import invented_exchanges

_LLAMA_3 = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"tie_word_embeddings": True},
    "llama-3.1-8b": _LLAMA_3
    | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "tiny": {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 2048}
    | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
}
REAL_SHAPES = [name for name in SHAPES if name != "tiny"]
_END = "<|end|>"


def random_model(shape: str, parent: Path) -> Path:
    """The folder of a model in bf16. One that is already in `parent` is used again."""
    folder = parent.resolve() / shape
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return folder
    sizes = SHAPES[shape] | {"max_position_embeddings": 8192, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.LlamaConfig(**sizes, dtype="bfloat16")
    config.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    torch.manual_seed(0)
    files: dict[str, str] = {}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, like in model.named_parameters():
        weight = torch.ones(like.shape, dtype=torch.bfloat16, device=device)
        if weight.ndim == 2:
            weight.normal_(0, 0.02)
        files[name] = f"model-{len(files):05}.safetensors"
        save_file({name: weight.cpu()}, folder / files[name], {"format": "pt"})
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def _tokenizer() -> Any:
    """It knows the words of the invented texts, which are thus as short as with a real one."""
    exchanges = invented_exchanges()
    texts = [text for (text,) in (*invented_texts(50, pairs=False), *exchanges.texts)]
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [*texts, *exchanges.labels], 2048, 1, show_progress=False, special_tokens=[_END]
    )
    whole = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, eos_token=_END)
