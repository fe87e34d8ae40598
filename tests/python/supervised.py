"""Fine-tunes a tiny chat model with SFTTrainer, once for each way to mask, and prints each run's eval_loss by step."""

import json
import os
import sys

import datasets
import transformers
import trl
from reference import FIXTURES
from row_shapes import shapes

RUNS = {
    "all": ("messages", {"dataset_text_field": "formatted"}),
    "replies": ("messages", {"assistant_only_loss": True}),
    "cut": ("messages", {"assistant_only_loss": True, "max_length": 48}),
    "completions": ("prompt", {}),
    "prompts-too": ("prompt", {"completion_only_loss": False}),
    "plain": ("plain", {}),
    "tokenized": ("input_ids", {"completion_only_loss": True}),
    "mask-ignored": ("input_ids", {}),
    "unprepared": ("labels", {"max_length": 8, "dataset_kwargs": {"skip_prepare_dataset": True}}),
}
SHAPES = ["three exchanges", "earlier reasoning", "thinking off", "call", "two calls", "completion after replies"]


def rows(kind, seeds, tokenizer):
    made = [shapes(seed)[name] for seed in seeds for name in [*SHAPES, "completion", "completion with a call"]]
    if kind in ("messages", "prompt"):
        return [{"tools": [], "chat_template_kwargs": {}} | row for row in made if kind in row]
    pairs = [[turn["content"] for turn in row["messages"][:2]] for row in made if "messages" in row]
    if kind == "plain":
        return [{"prompt": prompt, "completion": f" {completion}"} for prompt, completion in pairs]
    ids = [tokenizer.encode(prompt + completion) for prompt, completion in pairs]
    if kind == "labels":
        return [{"input_ids": one, "labels": [-100] * 5 + one[5:]} for one in ids]
    return [{"input_ids": one, "completion_mask": [int(at >= 5) for at in range(len(one))]} for one in ids]


def main():
    os.chdir(sys.argv[1])
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "hf-qwen2")
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = trl.chat_template_utils.qwen3_chat_template
    for name, (kind, options) in RUNS.items():
        splits = {"train": range(1, 9), "val": [0]}
        for split, seeds in splits.items():
            with open(f"{name}-{split}.jsonl", "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows(kind, seeds, tokenizer))
        train, val = (datasets.Dataset.from_json(f"{name}-{split}.jsonl", cache_dir="cache") for split in splits)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            FIXTURES / "hf-qwen2", dtype="float32", max_position_embeddings=2048
        )
        arguments = trl.SFTConfig(
            name,
            max_steps=8,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=len(val),
            learning_rate=1e-3,
            logging_steps=2,
            eval_strategy="steps",
            save_steps=2,
            save_only_model=True,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        trainer = trl.SFTTrainer(model, arguments, train_dataset=train, eval_dataset=val, processing_class=tokenizer)
        trainer.train()
        losses = [[row["step"], row["eval_loss"]] for row in trainer.state.log_history if "eval_loss" in row]
        print(json.dumps({"run": name, "losses": losses}))


main()
