"""Quantised weights, with what their own libraries make of them.

`tensors DIR ROUNDS LARGEST` writes `saved`, `plain` and `expected` tensors. `plain` ones are to be quantised as their
names say, and `expected` has all of them dequantised. `tests/fixtures/quantised` is that of `tensors DIR 1 40`.
`models DIR FAMILIES` saves quantised models and QLoRA adapters, of at most so many families, and prints their losses.
`train DIR` is a QLoRA run in DIR/out.
"""

import itertools
import json
import os
import random
import shutil
import sys
from pathlib import Path

# On import, bitsandbytes would look on the hub for a faster kernel.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TORCH_COMPILE_DISABLE"] = "1"

import bitsandbytes
import peft
import torch
import transformers
from reference import FIXTURES, texts, token_losses
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FLOAT8_BLOCK = (16, 32)
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
FAMILIES = ["gpt2", "gpt-neox", "phi3", "qwen3-moe", "mixtral", "gemma4", "gemma4-moe", "gpt-oss", "deepseek-v3"]
FAMILIES += ["ministral3", "muse-glimmer", "qwen3-5-moe", "qwen3-next", "lfm2", "nemotron-h", "granite4"]

draw = random.Random(0)
torch.manual_seed(0)


def weights(*shape):
    """Rows of unlike sizes, some small enough to be subnormal in f16, and a stretch of zeros."""
    values = torch.randn(shape) * 10 ** (-3.5 * torch.rand(*shape[:-1], 1))
    values.view(-1)[128:200] = 0
    return values


def float8(values, block, scale_type=torch.float32):
    """Codes, scales and transformers' reading of them. It knows only whole blocks, so ragged ones are padded for it."""
    *stack, rows, columns = values.shape
    padded = torch.nn.functional.pad(values, (0, -columns % block[1], 0, -rows % block[0]))
    tiles = padded.reshape(*stack, padded.shape[-2] // block[0], block[0], -1, block[1])
    scales = tiles.abs().amax((-3, -1)).clamp(min=1e-9) / 448
    scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu) if scale_type.itemsize == 1 else scales.to(scale_type)
    codes = (tiles / scales.float()[..., :, None, :, None]).clamp(-448, 448).to(torch.float8_e4m3fn).view(padded.shape)
    scales = scales.view(scale_type)
    read = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return codes[..., :rows, :columns].contiguous(), scales, read[..., :rows, :columns]


def mxfp4(experts, outputs, inputs, exponents):
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    return blocks, torch.randint(*exponents, blocks.shape[:-1], dtype=torch.uint8)


def tensors(folder, rounds, largest):
    saved, plain, expected = {}, {}, {}
    four_bit = bitsandbytes.functional
    widths = itertools.cycle([lambda: 64 * draw.randint(1, 4), lambda: 8 * draw.randint(2, 40), lambda: size() | 1])
    storages = itertools.cycle([torch.uint8, torch.bfloat16, torch.uint8, torch.float32, torch.float16])

    def size():
        return draw.randint(2, largest)

    for turn in range(rounds):
        for index, (dtype, kind, double) in enumerate(itertools.product(FLOATS, ["nf4", "fp4"], [False, True])):
            name, storage, width = f"{turn}-{index}.weight", next(storages), next(widths)()
            # A wider type of storage must be filled.
            values = weights(size() if storage == torch.uint8 else 8 * (1 + size() // 8), width).to(dtype)
            block = draw.choice([32, 64, 64, 64, 128, 256, 4096])
            settings = {"quant_type": kind, "compress_statistics": double}
            codes, state = four_bit.quantize_4bit(values, blocksize=block, quant_storage=storage, **settings)
            saved |= {name: codes} | {f"{name}.{key}": part for key, part in state.as_dict(packed=True).items()}
            expected[name] = four_bit.dequantize_4bit(codes, state)

            name = f"{turn}.{kind}.{'double' if double else 'single'}.{str(dtype).removeprefix('torch.')}"
            plain[name] = weights(size(), next(widths)()).to(draw.choice([dtype, torch.bfloat16]))
            expected[name] = four_bit.dequantize_4bit(*four_bit.quantize_4bit(plain[name].to(dtype), **settings))
            next(widths)

        name = f"{turn}.experts"
        blocks, scales = mxfp4(2, size(), 32 * (5 + turn), (100, 135))
        saved |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales)

        rows, columns = size(), size() + 130
        for index, (shape, block, scale_type, scale_shape) in enumerate(
            [
                ((rows, columns), FLOAT8_BLOCK, torch.float32, None),
                ((2, size(), size()), FLOAT8_BLOCK, torch.bfloat16, None),
                ((size(), 64), (1, 32), torch.uint8, None),
                ((size(), size()), FLOAT8_BLOCK, torch.float8_e8m0fnu, None),
                ((rows, columns), (rows, columns), torch.bfloat16, ()),
                ((3, 9, rows), (9, rows), torch.float32, (3, 1, 1)),
            ]
        ):
            name = f"{turn}-{index}.float8"
            saved[name], scales, expected[name] = float8(weights(*shape), block, scale_type)
            saved[f"{name}_scale_inv"] = scales if scale_shape is None else scales.view(scale_shape)
    for name, group in [("saved", saved), ("plain", plain), ("expected", expected)]:
        save_file({key: value.contiguous() for key, value in group.items()}, folder / f"{name}.safetensors")


def load(path, **settings):
    config = transformers.AutoConfig.from_pretrained(path)
    return getattr(transformers, config.architectures[0]).from_pretrained(path, **settings)


def four_bits(kind, double, skipped=None):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double, llm_int8_skip_modules=skipped
    )


def dequantised(source, model):
    """The model in f32, with the weights that the quantised one multiplies by."""
    whole = load(source, dtype=torch.float32)
    for name, module in model.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            values = bitsandbytes.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
            values, target = values.view(module.weight.quant_state.shape), whole.get_submodule(name)
            target.weight.data = (values if isinstance(target, torch.nn.Linear) else values.T).float()
    return whole


def report(checkpoint, source, model):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(source), texts("val.jsonl")[0]
    prefix = json.loads((source / "expected.json").read_text())["prefix_token_id"]
    nats = token_losses(model.eval(), [prefix, *tokenizer(text, add_special_tokens=False).input_ids], 64)
    print(json.dumps({"checkpoint": str(checkpoint), "tokenizer": str(source), "text": text, "nats": nats}))


def resaved(source, target, settings, convert):
    """Reports on a copy in which `convert` has replaced each tensor by some."""
    shutil.copytree(source, target)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    parts = [convert(name, values) for name, values in load_file(source / "model.safetensors").items()]
    save_file({name: values for part in parts for name, values in part.items()}, target / "model.safetensors")
    reader = transformers.Mxfp4Config if settings["quant_method"] == "mxfp4" else transformers.FineGrainedFP8Config
    report(target, source, load(target, dtype=torch.float32, quantization_config=reader(dequantize=True)))


def as_mxfp4(name, values):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: values}
    experts, inputs, outputs = values.shape
    return dict(zip([f"{name}_blocks", f"{name}_scales"], mxfp4(experts, outputs, inputs, (120, 123)), strict=True))


def as_float8(block):
    def convert(name, values):
        if not name.endswith("_proj.weight") or "vision" in name:
            return {name: values}
        codes, scales, _ = float8(values.float(), block or values.shape)
        static = {} if block else {name.replace(".weight", ".activation_scale"): torch.tensor(0.5)}
        return {name: codes, f"{name}_scale_inv": scales if block else scales.view(()), **static}

    return convert


def models(folder, families):
    kinds = itertools.cycle([("nf4", True), ("fp4", False), ("nf4", False), ("fp4", True), ("nf4", True)])
    skips = {
        "mixtral": ["model.layers.1.self_attn", "k_proj"],
        "ministral3": ["lm_head", r"model.language_model.layers.0.*"],
    }
    for family in FAMILIES[:families]:
        source = FIXTURES / f"hf-{family}"
        model = load(source, dtype=torch.float32, quantization_config=four_bits(*next(kinds), skips.get(family)))
        whole = dequantised(source, model)
        model.save_pretrained(folder / family)
        report(folder / family, source, whole)

        # As axolotl leaves a run: the config of the loaded model beside the checkpoints.
        run, targets = folder / f"{family}-run", r"(?!.*vis).*\.(q_proj|o_proj|dense|attn.c_proj)"
        model.config.save_pretrained(run)
        adapted = peft.get_peft_model(whole, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
        adapted.save_pretrained(run / "checkpoint-1")
        report(run / "checkpoint-1", source, adapted)

    # MXFP4 needs widths that are multiples of 32.
    source = shutil.copytree(FIXTURES / "hf-gpt-oss", folder / "gpt-oss-wider")
    config = transformers.AutoConfig.from_pretrained(source, hidden_size=64, intermediate_size=160)
    transformers.GptOssForCausalLM(config).save_pretrained(source)
    resaved(source, folder / "mxfp4", {"quant_method": "mxfp4"}, as_mxfp4)
    blocks = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    resaved(FIXTURES / "hf-qwen3-moe", folder / "fp8-blocks", blocks, as_float8((8, 8)))
    whole = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
    resaved(FIXTURES / "hf-ministral3", folder / "fp8-whole", whole, as_float8(None))


def train(folder):
    import datasets
    import trl

    os.chdir(folder)
    shutil.copytree(FIXTURES / "hf-qwen3", "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained("base", pad_token="<|endoftext|>")
    rows = [{"prompt": text[:30], "completion": text[30:70]} for text in texts("val.jsonl")]
    Path("val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:16]))
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    often = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "eval_on_start": True}
    loading = {"model_init_kwargs": {"quantization_config": four_bits("nf4", True)}}
    trainer = trl.SFTTrainer(
        "base",
        args=trl.SFTConfig(
            "out", max_steps=6, learning_rate=3e-3, per_device_eval_batch_size=16, **quiet, **often, **loading
        ),
        train_dataset=datasets.Dataset.from_list(rows[16:]),
        eval_dataset=datasets.Dataset.from_list(rows[:16]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    for module in trainer.model.modules():
        # Some CPUs would evaluate in bf16.
        module.support_avx512bf16_for_cpu = False
    trainer.train()
    for entry in trainer.state.log_history:
        if "eval_loss" in entry:
            print(json.dumps({"step": entry["step"], "loss": entry["eval_loss"]}))


action, place, *numbers = sys.argv[1:]
{"tensors": tensors, "models": models, "train": train}[action](Path(place).absolute(), *map(int, numbers))
