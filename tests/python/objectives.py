"""Real tiny runs of TRL's trainers on a fixture model.

`lora DIR`, `full DIR` and `grpo DIR` train in DIR/out, from DIR/base, and write their held-out rows to DIR/val.jsonl.
`continued DIR` goes on training an adapter. `variants DIR` saves one adapter under each kind of DPO loss, and prints
what DPOTrainer evaluates it to.
"""

import json
import os
import random
import shutil
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

FIXTURES = Path(__file__).parent.parent / "fixtures"
PEOPLE = ["baker", "teacher", "farmer", "sailor", "doctor", "miller"]
COLOURS = ["green", "red", "blue", "white"]
THINGS = ["rope", "wheel", "lamp", "basket", "boat"]
REFUSALS = ["No idea.", "Ask the {person}.", "The {thing} will wait until Friday, and the {person} will wait."]
VARIANTS: dict[str, dict[str, Any]] = {
    **{name: {"loss_type": [name]} for name in ["sigmoid", "sigmoid_norm", "hinge", "ipo", "discopop"]},
    **{name: {"loss_type": [name]} for name in ["nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"]},
    **{name: {"loss_type": [name], "label_smoothing": 0.1} for name in ["exo_pair", "robust", "udpo"]},
    **{name: {"f_divergence_type": name} for name in ["forward_kl", "js_divergence", "alpha_divergence"]},
    "mixed": {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]},
    "length_desensitised": {"ld_alpha": 0.4},
    "truncated": {"max_length": 20},
    "aot": {"loss_type": ["aot"]},
}

action, folder = sys.argv[1], Path(sys.argv[2]).absolute()
os.chdir(folder)
torch.set_num_threads(1)
torch.manual_seed(0)
datasets.disable_progress_bars()
shutil.copytree(FIXTURES / "hf-qwen3", folder / "base")
tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base", pad_token="<|endoftext|>")


def pairs(count, seed):
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        person, colour, thing = draw.choice(PEOPLE), draw.choice(COLOURS), draw.choice(THINGS)
        rows.append(
            {
                "prompt": f"Who carried the {colour} {thing}?",
                "chosen": f" The {person} carried the {colour} {thing}.",
                "rejected": " " + draw.choice(REFUSALS).format(person=person, thing=thing),
            }
        )
    return rows


def held_out(rows):
    (folder / "val.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return datasets.Dataset.from_list(rows)


def base():
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)


def adapted():
    return peft.PeftModel.from_pretrained(base(), FIXTURES / "hf-lora", is_trainable=True)


def settings(steps, every, **others):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    often = {"eval_strategy": "steps", "eval_steps": every, "save_steps": every, "logging_steps": every}
    return {"output_dir": "out", "max_steps": steps, **quiet, **often, **others}


def dpo(model, arguments, **others):
    return trl.DPOTrainer(
        model,
        args=trl.DPOConfig(**{"per_device_eval_batch_size": 64, "beta": 0.2, **arguments}),
        train_dataset=datasets.Dataset.from_list(pairs(256, 0)),
        eval_dataset=held_out(pairs(40, 1)),
        processing_class=tokenizer,
        **others,
    )


def variants():
    for name, own in VARIANTS.items():
        model = adapted()
        model.save_pretrained(folder / name)
        trainer = dpo(model, settings(1, 1, beta=0.7, **own), ref_model=base())
        torch.save(trainer.args, folder / name / "training_args.bin")
        found = trainer.evaluate()
        figures = {"loss": "eval_loss", "accuracy": "eval_rewards/accuracies", "reward_margin": "eval_rewards/margins"}
        print(json.dumps({"variant": name, **{ours: found[theirs] for ours, theirs in figures.items()}}))


def reward(completions, **_):
    return [float(completion.count("the")) for completion in completions]


if action == "lora":
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    dpo(base(), settings(24, 4, learning_rate=3e-3), peft_config=lora).train()
elif action == "continued":
    dpo(adapted(), settings(8, 4, learning_rate=1e-3)).train()
elif action == "full":
    dpo(base(), settings(24, 4, learning_rate=3e-4), ref_model=base()).train()
elif action == "grpo":
    prompts = [{"prompt": row["prompt"]} for row in pairs(64, 0)]
    sampling = {"num_generations": 4, "max_completion_length": 8, "per_device_train_batch_size": 16}
    trl.GRPOTrainer(
        base(),
        reward,
        args=trl.GRPOConfig(**settings(24, 3, learning_rate=3e-3, per_device_eval_batch_size=16, **sampling)),
        train_dataset=datasets.Dataset.from_list(prompts[4:]),
        eval_dataset=datasets.Dataset.from_list(prompts[:4]),
        processing_class=tokenizer,
    ).train()
else:
    variants()
