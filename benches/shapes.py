"""Models of real shapes, with random weights. `shapes.py NAME FOLDER` writes one."""

import json
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

# Family, type, then hidden size, feed-forward size, layers, heads, key heads and vocabulary. The weights are random.
SHAPES = {
    "llama-10m": ("llama", torch.float32, 128, 512, 14, 2, 2, 50_257),
    "nanochat-d4": ("nanochat", torch.float32, 256, 1024, 4, 2, 2, 50_257),
    "qwen-0.5b": ("qwen2", torch.bfloat16, 896, 4864, 24, 14, 2, 151_936),
    "qwen-3b": ("qwen2", torch.bfloat16, 2048, 11_008, 36, 16, 2, 151_936),
    "llama-8b": ("llama", torch.bfloat16, 4096, 14_336, 32, 32, 8, 128_256),
    "qwen3.5-0.8b": ("qwen3_5_text", torch.bfloat16, 1024, 3584, 24, 8, 2, 248_320),
    "moe-1.3b": ("qwen3_moe", torch.bfloat16, 1024, 512, 24, 16, 8, 50_257),
}
# What a shape sets besides. The mixture has the sizes of Granite's 1B, of which a token meets 400M.
OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "nanochat-d4": {"rms_norm_eps": 1.1920929e-7, "tie_word_embeddings": False},
    "llama-8b": {"tie_word_embeddings": False},
    "qwen3.5-0.8b": {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "moe-1.3b": {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "norm_topk_prob": True},
}
SIZE_KEYS = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
]


def shaped_config(name: str) -> Any:
    family, dtype, *sizes = SHAPES[name]
    settings = dict(zip(SIZE_KEYS, sizes, strict=True)) | {"max_position_embeddings": 1024, "pad_token_id": None}
    own = {"tie_word_embeddings": True} | OWN_SETTINGS.get(name, {})
    return transformers.AutoConfig.for_model(
        family, **settings, **own, bos_token_id=50_256, eos_token_id=50_256, dtype=dtype
    )


def random_model(name: str) -> Any:
    config = shaped_config(name)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype)


def write_random(name: str, folder: Path, tokenizer: str) -> None:
    """A file a tensor, each cut from one stock of values, so that a model larger than memory is soon written."""
    config, draw = shaped_config(name), torch.Generator().manual_seed(0)
    with torch.device("meta"):
        shapes = {key: value.shape for key, value in random_model(name).named_parameters()}
    stock = (0.02 * torch.randn(2**24 + 1, generator=draw)).to(config.dtype)
    stock = stock.repeat(2 + max(shape.numel() for shape in shapes.values()) // len(stock))
    config.save_pretrained(folder)
    transformers.GPT2Tokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    files = {key: f"model-{number:05}-of-{len(shapes):05}.safetensors" for number, key in enumerate(shapes, 1)}
    for key, shape in shapes.items():
        start = int(torch.randint(2**24, (), generator=draw))
        values = stock[start : start + shape.numel()].reshape(shape) + ("norm" in key)
        safetensors.torch.save_file({key: values}, folder / files[key], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


if __name__ == "__main__":
    write_random(sys.argv[1], Path(sys.argv[2]), "openai-community/gpt2")
