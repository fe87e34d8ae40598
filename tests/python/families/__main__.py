"""Writes tiny models with seeded random configs, and prints PyTorch's numbers for each.

Each line of input asks for one. To look at a model that fails, from `tests/python`:

    echo gemma4 3 /tmp/model | python -m families
"""

import copy
import json
import sys
import traceback
from pathlib import Path

import torch
import transformers
from reference import FIXTURES

from . import answers, configs, files
from .draw import Draw

CONTAINERS = ["safetensors", "published", "lora", "bare", "safetensors", "bin", "published", "lora", "shards"]
REFUSED_SEED = 4
PROMPT, NEW_TOKENS = "On Monday, Mina counted", 8
TOKENIZER = transformers.AutoTokenizer.from_pretrained(FIXTURES / "hf-llama")


def load(auto, folder):
    # Only eager attention caps its scores.
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, report = auto.from_pretrained(folder, dtype=torch.float32, **options)
    assert not report["missing_keys"], report
    return model.eval()


def ask_for_mish(given):
    """Names an activation that is not implemented, and returns its key."""
    text = given.get("text_config", given)
    for key in ("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act"):
        if key in text:
            text[key] = "mish"
            return key
    return None


def write(d, given, container, folder):
    """Returns the model as transformers reads it back, and how stepwatch is to be given it."""
    is_wrapped = "vision_config" in given
    auto = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(given)))
    files.shake(model.state_dict())
    # Gemma 4 does not scale its scores. With gains near 1, a rounding of its weights moves PyTorch's losses by 1e-3.
    for name, gain in model.state_dict().items():
        if given["model_type"].startswith("gemma4") and name.endswith("q_norm.weight"):
            gain *= 0.3
        # Its router shrinks its input, which would leave every expert in a near tie.
        if name.endswith("router.scale"):
            gain *= len(gain) ** 0.5
    model.to(d.one(torch.float32, torch.bfloat16, torch.float16))
    if container == "published":
        model.save_pretrained(folder)
        files.as_published(folder, model.config.get_text_config())
    else:
        model.save_pretrained(folder, max_shard_size=d.one("40KB", "1GB"), save_original_format=d.flip())
    # A saved config has every key, in its newest spelling.
    if container == "published" or d.flip():
        (folder / "config.json").write_text(json.dumps(given | {"architectures": [type(model).__name__]}))
    state = model.state_dict()

    # Trainers also load Qwen3.5's decoder out of its wrapper, and then save it or an adapter on it.
    if given["model_type"] in ("qwen3_5", "qwen3_5_moe") and container in ("lora", "safetensors") and d.flip():
        if model.config.tie_word_embeddings == model.config.text_config.tie_word_embeddings:
            auto = transformers.AutoModelForCausalLM
        if container == "safetensors":
            load(auto, folder).save_pretrained(folder / "again")
            folder /= "again"
    model = load(auto, folder)
    if container == "lora":
        return files.adapt(d, model, folder / "adapter"), {"checkpoint": folder / "adapter"}
    if container in ("bin", "shards", "bare"):
        return model, files.pickle(d, container, folder, state)
    return model, {"checkpoint": folder}


def case(family, seed, folder):
    d = Draw(f"{family} {seed}")
    torch.manual_seed(d.getrandbits(32))
    given, container = configs.config(d, family), CONTAINERS[seed % len(CONTAINERS)]
    refusal = ask_for_mish(given) if seed == REFUSED_SEED else None
    model, made = write(d, given, container, folder)
    made["sequences"] = answers.sequences(d, model, model.config.get_text_config().vocab_size)
    starts = [[510, *TOKENIZER.encode(PROMPT, add_special_tokens=False)], made["sequences"][0]["tokens"][:60]]
    made["continuations"] = [answers.continued(model, start, NEW_TOKENS, len(TOKENIZER)) for start in starts]
    about = f"{container}, {json.dumps({key: value for key, value in given.items() if key != 'vision_config'})}"
    return made | {"about": about, "refusal": refusal, "prompt": PROMPT, "vocabulary": len(TOKENIZER)}


for line in sys.stdin:
    family, seed, folder = line.rstrip("\n").split(" ", 2)
    try:
        answer = {"Ok": case(family, int(seed), Path(folder))}
    except Exception:
        answer = {"Err": traceback.format_exc()}
    print(json.dumps(answer, default=str), flush=True)
