"""The ways in which a model reaches the disk."""

import json

import peft
import torch
from safetensors.torch import load_file, save_file

PREFIXES = ["", "module.", "_orig_mod.", "module._orig_mod.", "_fsdp_wrapped_module."]
TOWERS = ("vision", "visual", "multi_modal")


@torch.no_grad()
def shake(tensors):
    """Large enough that every weight, gain and bias shows in the loss."""
    for name, weight in tensors.items():
        # Some heads must remember across chunks.
        if name.endswith("A_log"):
            weight.uniform_(-5, 2)
        elif name.endswith("dt_bias"):
            weight.uniform_(-3, 1)
        elif weight.ndim < 2:
            weight.add_(0.3 * torch.randn_like(weight))
        else:
            weight.normal_(std=0.85 * weight.shape[-1] ** -0.5)


def dropped_tensors(text, names):
    """What published files of this family hold, and transformers passes over."""
    family, layers = text.model_type, text.num_hidden_layers
    stem = next(name for name in names if not any(tower in name for tower in TOWERS) and ".0." in name).split(".0.")[0]
    if family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h"):
        return ["mtp.fc.weight", "mtp.norm.weight", "mtp.layers.0.self_attn.q_proj.weight"]
    if family in ("deepseek_v3", "glm4_moe", "glm4_moe_lite"):
        parts = ["eh_proj", "enorm", "embed_tokens", "shared_head.head", "mlp.experts.0.up_proj", "self_attn.o_proj"]
        return [f"{stem}.{layers}.{part}.weight" for part in parts]
    if family in ("gemma4_text", "gemma4_unified_text"):
        sharing = range(layers - text.num_kv_shared_layers, layers)
        return [f"{stem}.{at}.self_attn.{part}.weight" for at in sharing for part in ("k_proj", "v_proj", "k_norm")]
    buffers = {
        "gpt2": ["attn.bias", "attn.masked_bias"],
        "gpt_neox": ["attention.bias", "attention.masked_bias", "attention.rotary_emb.inv_freq"],
        "llama": ["self_attn.rotary_emb.inv_freq"],
    }
    return [f"{stem}.0.{name}" for name in buffers.get(family, [])]


def as_published(folder, text):
    """Rewrites an unsharded save as the family's makers wrote theirs."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    tensors |= {name: torch.randn(3, 5) for name in dropped_tensors(text, tensors)}
    if text.model_type == "qwen3_vl_moe_text":
        inputs = {"experts.gate_up_proj": text.hidden_size, "experts.down_proj": text.moe_intermediate_size}
        for name, value in tensors.items():
            if any(name.endswith(end) and value.shape[1] != size for end, size in inputs.items()):
                tensors[name] = value.mT
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, path, {"format": "pt"})


def pickle(d, container, folder, state):
    """Replaces the safetensors files, and says how stepwatch is to be given what replaced them."""
    if d.flip():
        state = {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}
    for stale in folder.glob("model*"):
        stale.unlink()
    if container == "bin":
        torch.save(state, folder / "pytorch_model.bin")
        return {"checkpoint": folder}
    if container == "shards":
        places = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(state)}
        for shard in set(places.values()):
            torch.save({name: state[name] for name in state if places[name] == shard}, folder / shard)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
        return {"checkpoint": folder}
    prefix = d.choice(PREFIXES)
    # Stored transposed, so that the reader meets strides.
    state = {prefix + name: value.mT.contiguous().mT if value.ndim > 1 else value for name, value in state.items()}
    torch.save(d.one(state, {"model": state, "step": 7}), folder / "weights.pt")
    return {"checkpoint": folder / "weights.pt", "model_config": folder / "config.json"}


def adapt(d, model, folder):
    """Plain LoRA on some of the decoder's linear layers, but for those that PEFT would take for experts."""
    modules = {name: module for name, module in model.named_modules() if not any(tower in name for tower in TOWERS)}
    names = {name.split(".")[-1] for name, module in modules.items() if type(module).__name__ in ("Linear", "Conv1D")}
    names -= {"lm_head", "embed_out", "proj"}
    if any(name.endswith("experts") for name in modules) or "moe" in model.config.model_type:
        names -= {"gate_proj", "up_proj", "down_proj", "input_linear", "output_linear"}
    # A Mamba layer's fused kernel reads that weight directly, so PEFT refuses it.
    if any(hasattr(module, "D") for module in modules.values()):
        names -= {"out_proj"}
    targets = d.sample(sorted(names), d.randint(2, len(names)))
    present = {name.split(".")[-1] for name in modules}
    norms = sorted(present & {"ln_f", "final_layer_norm", "post_attention_layernorm", "ffn_norm", "norm_f"})
    tables = sorted(present & {"wte", "embed_in", "embed_tokens", "lm_head"})
    config = peft.LoraConfig(
        r=d.one(2, 4),
        lora_alpha=d.one(1, 3),
        use_rslora=d.flip(),
        target_modules=targets,
        # PEFT cannot adapt the clipped linear layers of Gemma 4's tower.
        exclude_modules=".*vision.*" if model.config.model_type == "gemma4" else None,
        rank_pattern={targets[0]: 3},
        alpha_pattern={f"0\\..*{targets[1]}": 5},
        fan_in_fan_out=model.config.model_type == "gpt2",
        modules_to_save=d.one(None, None, norms or None, norms + tables, ["lm_head"]),
    )
    adapted = peft.get_peft_model(model, config)
    shake({name: weight for name, weight in adapted.named_parameters() if weight.requires_grad})
    adapted.save_pretrained(folder)
    return adapted.eval()
