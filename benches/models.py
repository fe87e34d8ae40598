"""The benchmark's models, each written for stepwatch, for transformers and, where it has the family, for llama.cpp."""

import json
import pickle
import shutil
import sys
from pathlib import Path
from typing import Any

import gguf
import tiktoken
import torch
import transformers
from huggingface_hub import snapshot_download
from shapes import random_model
from transformers.convert_slow_tokenizer import bytes_to_unicode

GPT2 = "openai-community/gpt2"
GPT2_PATTERN = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""

NANOCHAT_NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    **{f"self_attn.{part}_proj": f"attn.c_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn.c_proj",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
}


def write_nanochat(model: Any, tokenizer: Any, folder: Path) -> None:
    """transformers has nanochat's first generation, under other names."""
    state = model.state_dict()
    for theirs, ours in NANOCHAT_NAMES.items():
        state = {name.replace(theirs, ours): value for name, value in state.items()}
    (folder / "tokenizer").mkdir(parents=True)
    torch.save(state, folder / "model_000001.pt")
    keys = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "vocab_size": "vocab_size",
    }
    shape = {ours: getattr(model.config, theirs) for ours, theirs in keys.items()} | {"sequence_len": 1024}
    (folder / "meta_000001.json").write_text(json.dumps({"model_config": shape}))
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ranks = {
        bytes(map(byte_of.__getitem__, token)): rank for token, rank in tokenizer.get_vocab().items() if rank < 50_256
    }
    encoding = tiktoken.Encoding(
        "bench", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens={"<|bos|>": 50_256}
    )
    (folder / "tokenizer/tokenizer.pkl").write_bytes(pickle.dumps(encoding))


def write_gguf(model: Any, path: Path) -> None:
    """With no tokenizer, since the peer is handed token ids. Matrices are f16 if the model is 16-bit."""
    config, family = model.config, model.config.model_type
    writer = gguf.GGUFWriter(path, family)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if family == "gpt2":
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    architecture = next(known for known, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, value in model.named_parameters():
        value = value.detach()
        if family == "gpt2" and ".h." in name and value.ndim == 2:
            value = value.T
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring pairs for this family.
            value = value.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        dtype = torch.float16 if value.ndim == 2 and value.element_size() == 2 else torch.float32
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")) or name, value.to(dtype).contiguous().numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(name: str, folder: Path) -> None:
    published = snapshot_download(GPT2, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(published)
    model = transformers.AutoModelForCausalLM.from_pretrained(published) if name == "gpt2" else random_model(name)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder / "hf")
    tokenizer.save_pretrained(folder / "hf")
    if model.config.model_type == "nanochat":
        write_nanochat(model, tokenizer, folder / "own")
    elif name in ("gpt2", "llama-10m", "qwen-0.5b"):
        write_gguf(model, folder / "model.gguf")
    config, head = model.config, model.get_output_embeddings().weight
    layers = [
        value for key, value in model.named_parameters() if value.ndim == 2 and (".h." in key or ".layers." in key)
    ]
    sizes = {"layers": sum(value.numel() for value in layers), "head": head.numel(), "width": head.element_size()}
    stacked = sum(value.numel() for key, value in model.named_parameters() if ".experts." in key)
    sizes["experts"] = stacked
    sizes["chosen_share"] = config.num_experts_per_tok / config.num_experts if stacked else 0
    attending = [kind for kind in getattr(config, "layer_types", None) or [] if kind != "linear_attention"]
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes["attention"] = (len(attending) or config.num_hidden_layers) * config.num_attention_heads * head_width
    (folder / "sizes.json").write_text(json.dumps(sizes))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
