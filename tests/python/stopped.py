"""`train` fine-tunes distilgpt2 with TRL into `out` until it is stopped. `load DIR` prints a saved model's loss."""

import os
import sys
from pathlib import Path

import datasets
import torch
import transformers
import trl
from reference import texts, token_losses

CONTEXT = 64

if sys.argv[1] == "train":
    Path("trainer.pid").write_text(str(os.getpid()))
    arguments = trl.SFTConfig(
        "out",
        max_steps=400,
        max_length=CONTEXT,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        logging_steps=4,
        save_steps=8,
        save_total_limit=2,
        save_only_model=True,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_dict({"text": texts("train.jsonl")[:16]})
    # One core is left for stepwatch, as it is beside a trainer on a GPU.
    torch.set_num_threads(1)
    trl.SFTTrainer("distilbert/distilgpt2", arguments, train_dataset=rows).train()
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2]).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
    documents = ([tokenizer.bos_token_id, *tokenizer.encode(text)] for text in texts("val.jsonl"))
    losses = [loss for ids in documents for loss in token_losses(model, ids, CONTEXT)]
    print(sum(losses) / len(losses))
