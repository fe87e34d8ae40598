"""`adapters.py DIR COUNT BASE...` saves COUNT seeded random PEFT adapters on each fixture, and prints their losses."""

import copy
import json
import random
import re
import sys
from pathlib import Path

import peft
import torch
import transformers
from reference import FIXTURES, texts, token_losses
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

CONTEXT = 48
TEXT = texts("val.jsonl")[0][:120]
NOT_TEXT = re.compile("vis|audio|multi_modal")
# PEFT will not adapt this layer of these families.
MAMBA_OUTPUTS = {"falcon_h1": "out_proj", "nemotron_h": "out_proj"}


def load(folder, **changes):
    architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = architecture.from_pretrained(folder, dtype=torch.float32, ignore_mismatched_sizes=True, **changes)
    return model.dequantize(dtype=torch.float32) if getattr(model, "is_quantized", False) else model


def stacks(model):
    return [name for name, weight in model.named_parameters() if weight.ndim == 3 and ".experts." in name]


def bases(name, out):
    """The fixture and, if it has experts, the same with them stacked on disk, and with square ones."""
    model = load(FIXTURES / name)
    found = [(FIXTURES / name, model)]
    if stacks(model):
        model.save_pretrained(out / f"{name}-stacked", save_original_format=False)
        found.append((out / f"{name}-stacked", model))
    if name in ["hf-gpt-oss", "hf-qwen3-moe"]:
        key = "intermediate_size" if name == "hf-gpt-oss" else "moe_intermediate_size"
        square = load(FIXTURES / name, **{key: model.config.hidden_size})
        for stack in stacks(square):
            square.get_parameter(stack).data.normal_(std=0.1)
        square.save_pretrained(out / f"{name}-square")
        found.append((out / f"{name}-square", square))
    return found


def leaf(name):
    return name.rpartition(".")[2]


def some(r, choices):
    choices = sorted(set(choices))
    return r.sample(choices, r.randint(1, len(choices))) if choices else []


def draw(r, model):
    """Settings for a LoraConfig."""
    modules = {name: module for name, module in model.named_modules() if not NOT_TEXT.search(name)}
    names = {module: name for name, module in modules.items()}
    embedding, head = leaf(names[model.get_input_embeddings()]), leaf(names[model.get_output_embeddings()])
    linear = {leaf(name) for name, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)}
    linear -= {head, MAMBA_OUTPUTS.get(model.config.model_type)}
    tables = [leaf(name) for name, module in modules.items() if isinstance(module, torch.nn.Embedding)]
    routers = [name for name, module in modules.items() if re.search("Top[kK]Router", type(module).__name__)]

    settings = {"r": r.choice([1, 2, 3, 4, 35]), "lora_alpha": r.choice([1, 3, 8]), "use_rslora": r.random() < 0.3}
    # Full names keep the vision tower out, where short ones may meet layers that PEFT cannot adapt.
    chosen = some(r, linear)
    targets = [name for name in modules if leaf(name) in chosen] if r.random() < 0.5 else chosen
    saved, parameters = [], []
    if stacks(model) and r.random() < 0.7:
        parameters = some(r, [f"experts.{leaf(name)}" for name in stacks(model)])
        parameters += [f"{leaf(name)}.weight" for name in routers[:1] if r.random() < 0.5]
    elif r.random() < 0.4:
        settings["use_dora"] = True
    elif r.random() < 0.3:
        settings["lora_bias"] = True
    elif r.random() < 0.3:
        parameters = [f"{r.choice([*chosen, embedding])}.weight"]
        targets = [name for name in targets if f"{leaf(name)}.weight" not in parameters]

    rows = {}
    for name in [*tables, head]:
        way = r.choice(["frozen", "frozen", "adapted", "adapted", "saved", "rows"])
        if f"{name}.weight" in parameters:
            continue
        if way == "adapted" and (name == head or "lora_bias" not in settings):
            targets.append(name)
        elif way == "saved":
            saved.append(name)
        elif way == "rows" and name in [embedding, head]:
            rows[name] = r.sample(range(250, 300), 25)
    if rows:
        settings["trainable_token_indices"] = rows[embedding] if list(rows) == [embedding] else rows
    if r.random() < 0.3:
        norms = [name for name, module in modules.items() if "Norm" in type(module).__name__]
        saved += r.sample(norms, 2)
    if not parameters and r.random() < 0.4:
        saved += some(r, [*routers[:1], *[name.rpartition(".")[0] for name in stacks(model)[:1]]])

    patterns = [*chosen, embedding, head, r"[01]\.mlp\..*", "gate", r"gate\.weight", "experts", *parameters]
    for key, values in [("rank_pattern", [1, 2, 5]), ("alpha_pattern", [2, 5])]:
        if r.random() < 0.5:
            settings[key] = {pattern: r.choice(values) for pattern in sorted(r.sample(patterns, 3))}
    if r.random() < 0.15 and not parameters:
        targets = "all-linear"
    return settings | {
        "target_modules": targets,
        "target_parameters": parameters or None,
        "modules_to_save": saved or None,
        "bias": r.choice(["none", "none", "all", "lora_only"]),
        "ensure_weight_tying": r.random() < 0.3,
        "init_lora_weights": r.choice([True, True, "gaussian", "nora"]),
    }


def adapt(r, base):
    """A trained adapter, drawn again until PEFT takes its settings. Also returns the number of added tokens."""
    while True:
        model = copy.deepcopy(base)
        # The most make a head of several blocks.
        settings, added = draw(r, model), r.choice([0, 0, 0, 0, 3, 4000])
        if added:
            model.resize_token_embeddings(model.get_input_embeddings().num_embeddings + added, mean_resizing=False)
        try:
            model = peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(settings))).eval()
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.data.copy_((weight + 0.04 * torch.randn_like(weight)).bfloat16())
            model(input_ids=torch.tensor([[1, 2]]))
        except (ValueError, TypeError, AttributeError, RuntimeError, KeyError):
            continue
        return model, settings, added


def wrappers(model):
    """PEFT's layers on stacked experts, by the names that it saves them under."""
    layers = model.named_modules()
    return {name: one for name, one in layers if isinstance(one, peft.tuners.lora.ParamWrapper) and one.num_experts > 1}


def factors(tensors, name, count):
    """Takes out one stack's A as [expert, rank, in], and its B as [expert, out, rank]."""
    a, b = tensors.pop(f"{name}.lora_A.weight"), tensors.pop(f"{name}.lora_B.weight")
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)


def as_peft_0_19_0(model, config, tensors):
    """That release gave A the outputs and B the inputs."""
    config["peft_version"] = "0.19.0"
    for name, layer in wrappers(model).items():
        a, b = factors(tensors, name, layer.num_experts)
        tensors[f"{name}.lora_A.weight"] = b.transpose(1, 2).flatten(0, 1)
        tensors[f"{name}.lora_B.weight"] = a.permute(2, 1, 0).flatten(1)


def as_peft_0_18(model, config, tensors):
    """So did earlier ones, except on experts that are stored as [expert, in, out]."""
    if model.config.model_type != "gpt_oss":
        as_peft_0_19_0(model, config, tensors)
    config["peft_version"] = "0.18.1"


def as_peft_0_17(model, config, tensors):
    as_peft_0_18(model, config, tensors)
    del config["peft_version"]


def as_unsloth(model, config, tensors):
    config["lora_B_layout"] = "grouped_by_expert"
    for name, layer in wrappers(model).items():
        b = tensors[f"{name}.lora_B.weight"]
        tensors[f"{name}.lora_B.weight"] = b.unflatten(1, (-1, layer.num_experts)).transpose(1, 2).flatten(1)


def as_modules(model, config, tensors):
    """Under transformers 4, each matrix of each expert was a module with an adapter of its own."""
    is_mixtral = model.config.model_type == "mixtral"
    gate, up, down = ["w1", "w3", "w2"] if is_mixtral else ["gate_proj", "up_proj", "down_proj"]
    for name, layer in wrappers(model).items():
        a, b = factors(tensors, name, layer.num_experts)
        parts = {"gate_up_proj": [gate, up], "up_proj": [up], "down_proj": [down]}[layer.parameter_name]
        at = name.removesuffix(".base_layer").replace(".mlp.", ".block_sparse_moe." if is_mixtral else ".mlp.")
        for expert in range(layer.num_experts):
            for part, rows in zip(parts, b[expert].chunk(len(parts)), strict=True):
                module = f"{at}.{expert}.{part}"
                tensors |= {f"{module}.lora_A.weight": a[expert], f"{module}.lora_B.weight": rows}
                pattern = "^" + module.removeprefix("base_model.model.")
                config["rank_pattern"] = {pattern: layer.r["default"]} | config["rank_pattern"]
                config["alpha_pattern"] = {pattern: layer.lora_alpha["default"]} | config["alpha_pattern"]
    config["target_parameters"] = [name for name in config["target_parameters"] if not name.endswith("_proj")]


def as_other_wrapper(model, config, tensors):
    """As if trained on the bare text model where the base is wrapped, and the reverse."""
    wrapped, bare = "base_model.model.model.language_model.", "base_model.model.model."
    old, new = (wrapped, bare) if any(name.startswith(wrapped) for name in tensors) else (bare, wrapped)
    for name in list(tensors):
        tensors[name.replace(old, new)] = tensors.pop(name)
    for key in ["target_parameters", "trainable_token_indices"]:
        config[key] = json.loads(json.dumps(config[key]).replace(old[17:], new[17:]))


def as_bf16(model, config, tensors):
    tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if ".lora_" in name}


def rewrite(r, model, folder):
    """Spells some adapters as other writers do, without changing what they compute."""
    ways = [None, as_bf16, as_other_wrapper]
    if wrappers(model):
        ways += [as_peft_0_19_0, as_peft_0_18, as_peft_0_17, as_unsloth]
        ways += [] if model.config.model_type == "gpt_oss" else [as_modules]
    if way := r.choice(ways):
        config_file, file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        config, tensors = json.loads(config_file.read_text()), load_file(file)
        way(model, config, tensors)
        config_file.write_text(json.dumps(config))
        save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, file)
    return way


def loses_added_rows(model, folder):
    """PEFT may save the new rows of only one of an embedding and a head that are not tied."""
    saved = load_file(folder / "adapter_model.safetensors")
    weights = dict(model.named_parameters(remove_duplicate=False))
    rows = model.get_input_embeddings().weight.shape[0]
    spelled = {name: name.replace(".modules_to_save.default", "") for name in weights}
    kept = {id(weight) for name, weight in weights.items() if spelled[name] in saved or name in saved}
    needed = [name for name, weight in weights.items() if len(weight) == rows and name.endswith("weight")]
    return any(id(weights[name]) not in kept for name in needed if not re.search("lora_|original_module", name))


def main(out, count, names):
    for name in names:
        torch.manual_seed(0)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(FIXTURES / "hf-llama")
        tokens = [tokenizer.bos_token_id, *tokenizer.encode(TEXT, add_special_tokens=False)]
        choices = bases(name, out)
        for seed in range(count):
            r = random.Random(f"{name} {seed}")
            torch.manual_seed(seed)
            base_folder, base = choices[seed % len(choices)]
            model, settings, added = adapt(r, base)
            folder = out / f"{name}-{seed}"
            model.save_pretrained(folder, save_embedding_layers=True if added else "auto")
            case = {"adapter": str(folder), "base": str(base_folder), "text": TEXT, "context": CONTEXT}
            excuses = ["tokens were added"] if added and loses_added_rows(model, folder) else []
            way = rewrite(r, model, folder)
            if way is as_peft_0_17 and (base_folder.name.endswith("moe-square") or "nemotron" in name):
                excuses.append("can be read in two ways")
            case["may_be_refused"] = excuses
            case["about"] = f"{folder.name}: {settings}, {added} added, {way and way.__name__}"
            print(json.dumps(case | {"tokens": tokens, "nats": token_losses(model, tokens, CONTEXT)}))


main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
