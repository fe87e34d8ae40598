"""Writes tiny models with seeded random configs, in every container, and prints PyTorch's numbers for each."""

import json
import random
import sys
from pathlib import Path

import peft
import torch
import transformers
from reference import FIXTURES, greedy, texts, token_losses

COUNT, CONTEXT, NEW_TOKENS = 252, 40, 14
FAMILIES = [
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "olmo2",
    "phi3",
    "gemma3_text",
    "gemma3",
]
ACTIVATIONS = ["silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2"]
ROPES = ["default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"]
PREFIXES = ["", "module.", "_orig_mod.", "module._orig_mod.", "_fsdp_wrapped_module."]


def rope(r, kind, width, share):
    made = {"rope_type": kind, "rope_theta": r.choice([100.0, 1e4, 5e5])}
    if share < 1:
        made["partial_rotary_factor"] = share
    if kind != "default" and not (kind == "longrope" and r.random() < 0.5):
        made["factor"] = r.choice([1.5, 4.0, 8.0])
    if kind in ("yarn", "llama3", "longrope"):
        made["original_max_position_embeddings"] = r.choice([8, 12, 64])
    if kind == "llama3":
        made |= {"low_freq_factor": r.choice([0.5, 1.0]), "high_freq_factor": r.choice([2.0, 4.0])}
    if kind == "yarn":
        extras = [{"beta_fast": 4.0}, {"beta_slow": 0.5}, {"truncate": False}, {"mscale": 1.0, "mscale_all_dim": 0.6}]
        made |= {key: value for extra in r.sample(extras, r.randint(0, 4)) for key, value in extra.items()}
    if kind == "longrope":
        made |= {
            key: [r.uniform(1, 4) for _ in range(int(width * share) // 2)] for key in ("short_factor", "long_factor")
        }
    if kind in ("yarn", "longrope") and r.random() < 0.3:
        made["attention_factor"] = 1.3
    if kind == "proportional":
        made["partial_rotary_factor"] = 0.5
    return made


def settings(r, family, kind):
    def flip():
        return r.random() < 0.5

    layers, heads, width = r.randint(1, 3), r.choice([2, 4, 6]), r.choice([8, 16])
    activation, epsilon, window = r.choice(ACTIVATIONS), r.choice([1e-6, 1e-5, 1e-2]), r.choice([3, 9, 17])
    # The larger vocabulary takes more than one block of the output head.
    made = {"vocab_size": r.choice([512, 530, 4500]), "tie_word_embeddings": flip()}
    made |= {"bos_token_id": 510, "eos_token_id": 511, "pad_token_id": None}
    if family == "gpt2":
        made |= {"n_layer": layers, "n_head": heads, "n_embd": heads * width, "n_inner": r.choice([None, 37])}
        made |= {"activation_function": activation, "layer_norm_epsilon": epsilon, "n_positions": CONTEXT}
        keys = ("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn")
        return made | {key: flip() for key in keys}

    made |= {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": heads * width}
    made |= {"intermediate_size": r.choice([24, 37]), "max_position_embeddings": r.choice([12, 96])}
    made["hidden_activation" if family == "gemma3_text" else "hidden_act"] = activation
    if family == "gpt_neox":
        made |= {"use_parallel_residual": flip(), "attention_bias": flip(), "layer_norm_eps": epsilon}
        share = 1 if kind == "proportional" else r.choice([0.5, 0.75, 1])
        return made | {"rope_parameters": {"partial_rotary_factor": 1.0} | rope(r, kind, width, share)}

    made |= {"num_key_value_heads": r.choice([1, 2, heads]), "rms_norm_eps": epsilon}
    if family == "phi3":
        made["rope_parameters"] = rope(r, r.choice(["default", "longrope"]), width, r.choice([0.5, 0.75, 1]))
        made["original_max_position_embeddings"] = made["rope_parameters"].pop("original_max_position_embeddings", 12)
        return made | {"sliding_window": r.choice([None, window]), "max_position_embeddings": 96}

    made["head_dim"] = r.choice([width, 12])
    made["rope_parameters"] = rope(r, kind, made["head_dim"], 1)
    types = [r.choice(["sliding_attention", "full_attention"]) for _ in range(layers)]
    if family not in ("mistral", "qwen2"):
        made["attention_bias"] = flip()
    if family in ("llama", "smollm3"):
        made["mlp_bias"] = flip()
    if family == "mistral":
        made["sliding_window"] = r.choice([None, window])
    if family in ("qwen2", "qwen3", "qwen3_moe", "smollm3"):
        made |= {"use_sliding_window": flip(), "sliding_window": window}
    if family in ("qwen2", "qwen3"):
        made |= (
            {"layer_types": types} if made["use_sliding_window"] and flip() else {"max_window_layers": r.randint(0, 2)}
        )
    if family == "smollm3":
        made |= {"no_rope_layers": [r.randint(0, 1) for _ in types]} if flip() else {"no_rope_layer_interval": 2}
    if family == "qwen3_moe":
        made |= {"num_experts": 4, "num_experts_per_tok": r.randint(1, 3), "moe_intermediate_size": 12}
        made |= {
            "norm_topk_prob": flip(),
            "decoder_sparse_step": r.choice([1, 1, 2]),
            "mlp_only_layers": r.choice([[], [0]]),
        }
    if family == "gemma3_text":
        made |= {"layer_types": types} if flip() else {"sliding_window_pattern": 2}
        made |= {"sliding_window": window, "query_pre_attn_scalar": r.choice([4, 30])}
        made |= {"final_logit_softcapping": r.choice([None, 3.0]), "attn_logit_softcapping": r.choice([None, 2.0])}
        local = {"rope_type": "default", "rope_theta": 300.0}
        made["rope_parameters"] = {"full_attention": made["rope_parameters"], "sliding_attention": local}
        if "layer_types" not in made:
            made["num_hidden_layers"] = max(2, layers)
        elif len(set(types)) < 2:
            made |= {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
    return made


def as_version_4(config, given):
    """Rewrites a saved config in the older spelling, without the keys that version 4 worked out for itself."""
    for key in {"layer_types", "no_rope_layers", "_sliding_window_pattern"} - set(given):
        config.pop(key, None)
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    if not (parameters := config.pop("rope_parameters", None)):
        return
    if "sliding_attention" in parameters:
        config["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
        parameters = parameters["full_attention"]
    neox = config["model_type"] == "gpt_neox"
    config["rotary_emb_base" if neox else "rope_theta"] = parameters.pop("rope_theta")
    if "partial_rotary_factor" in parameters and parameters["rope_type"] != "proportional":
        config["rotary_pct" if neox else "partial_rotary_factor"] = parameters.pop("partial_rotary_factor")
    if config["model_type"] != "gemma3_text":
        parameters["type"] = parameters.pop("rope_type")
    config["rope_scaling"] = None if parameters.get("type") == "default" else parameters


@torch.no_grad()
def shake(parameters):
    """Large enough that every weight, gain and bias shows in the loss."""
    for weight in parameters:
        if weight.ndim == 1:
            weight.add_(0.3 * torch.randn_like(weight))
        else:
            weight.normal_(std=0.85 * min(weight.shape[-2:]) ** -0.5)


def adapt(r, model, family, folder):
    names = {
        name.rsplit(".", 1)[-1]
        for name, module in model.named_modules()
        if "vision" not in name and type(module).__name__ in ("Linear", "Conv1D")
    }
    targets = sorted(
        names - {"lm_head", "embed_out"} - ({"gate_proj", "up_proj", "down_proj"} if family == "qwen3_moe" else set())
    )
    targets = r.sample(targets, r.randint(2, len(targets)))
    whole = {"gpt2": ["ln_f", "wte"], "gpt_neox": ["final_layer_norm", "embed_in"]}.get(
        family, ["post_attention_layernorm", "embed_tokens"]
    )
    config = peft.LoraConfig(
        r=r.choice([2, 4]),
        lora_alpha=r.choice([1, 3]),
        use_rslora=r.random() < 0.5,
        target_modules=targets,
        rank_pattern={targets[0]: 3},
        alpha_pattern={f"0\\..*{targets[1]}": 5},
        fan_in_fan_out=family == "gpt2",
        modules_to_save=r.choice([None, whole[:1], [*whole, "lm_head"], ["lm_head"]]),
    )
    adapted = peft.get_peft_model(model, config)
    shake(weight for weight in adapted.parameters() if weight.requires_grad)
    adapted.save_pretrained(folder)
    return adapted.eval()


def build(seed, folder):
    r = random.Random(seed)
    torch.manual_seed(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    given = settings(r, "gemma3_text" if family == "gemma3" else family, ROPES[seed % len(ROPES)])
    refusal = next((key for key in ("hidden_act", "activation_function") if key in given and seed % 41 == 0), None)
    if refusal:
        given[refusal] = "mish"
    if family == "gemma3":
        vision = {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 14,
            "patch_size": 14,
        }
        wrapper = {
            "vision_config": vision,
            "mm_tokens_per_image": 1,
            "tie_word_embeddings": given["tie_word_embeddings"],
        }
        config = transformers.Gemma3Config(text_config=json.loads(json.dumps(given)), **wrapper)
    else:
        config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(given)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    shake(model.parameters())
    model.to(r.choice([torch.float32, torch.bfloat16, torch.float16]))
    model.save_pretrained(folder, max_shard_size=r.choice(["40KB", "1GB"]))
    if r.random() < 0.5:
        saved = json.loads((folder / "config.json").read_text())
        as_version_4(saved.get("text_config", saved), given)
        (folder / "config.json").write_text(json.dumps(saved))
    state = model.state_dict()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    case = {
        "checkpoint": folder,
        "refusal": refusal,
        "about": f"{seed} {family}",
        "limit": CONTEXT if family == "gpt2" else None,
    }
    container = r.choice(["safetensors", "safetensors", "bin", "shards", "bare", "lora"])
    if container in ("bin", "shards", "bare"):
        for stale in folder.glob("model*"):
            stale.unlink()
    if container == "bin":
        torch.save(state, folder / "pytorch_model.bin")
    elif container == "shards":
        places = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(state)}
        for shard in set(places.values()):
            torch.save({name: state[name] for name in state if places[name] == shard}, folder / shard)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    elif container == "bare":
        prefix = r.choice(PREFIXES)
        # Stored transposed, so that the reader meets strides.
        state = {prefix + name: value.mT.contiguous().mT if value.ndim == 2 else value for name, value in state.items()}
        torch.save(r.choice([state, {"model": state, "step": 7}]), folder / "weights.pt")
        case |= {"checkpoint": folder / "weights.pt", "model_config": folder / "config.json"}
    elif container == "lora":
        model = adapt(r, model, family, folder / "adapter")
        case["checkpoint"] = folder / "adapter"
    case["about"] += f" {container}"
    return model, case


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "hf-llama")
    text, prompt = texts("val.jsonl")[0][:300], "On Monday, Mina counted"
    tokens, start = ([510, *tokenizer.encode(one, add_special_tokens=False)] for one in (text, prompt))
    for seed in range(COUNT):
        model, case = build(seed, Path(sys.argv[1]) / str(seed))
        written = greedy(model, start, NEW_TOKENS, len(tokenizer), case.pop("limit"))
        case |= {
            "text": text,
            "prompt": prompt,
            "context": CONTEXT,
            "nats": token_losses(model, tokens, CONTEXT),
            "greedy": written,
        }
        print(json.dumps(case, default=str))


main()
