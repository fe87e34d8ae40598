"""Fine-tunes distilgpt2 on a few pages of text until it overfits. It knows nothing of stepwatch.

pip install torch transformers accelerate
python examples/finetune.py shakespeare.txt work
stepwatch watch work/out --train work/train.txt --val work/val.txt --context 128
"""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

BLOCK_TOKENS = 128
TRAIN_CHARACTERS = 12_000
VAL_CHARACTERS = 8_000


def main() -> None:
    parser = argparse.ArgumentParser(description="Overfit a small model on a few pages of text.")
    parser.add_argument("text", type=Path, help="a plain text file of at least 20,000 characters")
    parser.add_argument("work", type=Path, help="a folder for train.txt, val.txt and out/")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--save-steps", type=int, default=8)
    parser.add_argument("--save-total-limit", type=int)
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8")
    train, val = text[:TRAIN_CHARACTERS], text[TRAIN_CHARACTERS:][:VAL_CHARACTERS]
    args.work.mkdir(parents=True, exist_ok=True)
    (args.work / "train.txt").write_text(train, encoding="utf-8")
    (args.work / "val.txt").write_text(val, encoding="utf-8")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    ids = tokenizer(train, verbose=False)["input_ids"]
    blocks = [ids[start : start + BLOCK_TOKENS] for start in range(0, len(ids) - BLOCK_TOKENS, BLOCK_TOKENS)]
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(args.model),
        args=TrainingArguments(
            output_dir=str(args.work / "out"),
            max_steps=args.steps,
            per_device_train_batch_size=2,
            learning_rate=1e-4,
            lr_scheduler_type="constant",
            logging_steps=args.save_steps,
            save_steps=args.save_steps,
            save_total_limit=args.save_total_limit,
            save_only_model=True,
            report_to="none",
        ),
        train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
        processing_class=tokenizer,
    )
    trainer.train()


if __name__ == "__main__":
    main()
