"""`fsdp.py DIR MODEL [lora]` trains MODEL into `DIR/out` with the Trainer, under FSDP on two CPU processes.

It writes the validation rows to `DIR/rows.jsonl`, and the adapter's config to `out` if there is one.
"""

import json
import os
import socket
import sys
from pathlib import Path

import accelerate
import peft
import torch
import transformers
from reference import texts
from transformers import Trainer

RANKS = 2
LENGTH = 24


def allow_fsdp_on_the_cpu():
    """accelerate turns FSDP on only for accelerators. Nothing else in it, or in the Trainer, needs one."""
    initialise = accelerate.state.AcceleratorState.__init__

    def initialise_with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        initialise(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type = accelerate.DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    accelerate.state.AcceleratorState.__init__ = initialise_with_fsdp


def rows(name, tokenizer, count):
    """All of one length, so that the mean over ranks is the mean over tokens."""
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    whole = ([first, *tokenizer.encode(text, add_special_tokens=False)] for text in texts(name))
    cut = [ids[:LENGTH] for ids in whole if len(ids) >= LENGTH]
    return [{"input_ids": ids, "labels": ids} for ids in cut[:count]]


def train(rank, port, model_path, is_lora):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    allow_fsdp_on_the_cpu()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_path)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    if is_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=16, target_modules=["q_proj", "down_proj"]))
    validation = rows("val.jsonl", tokenizer, 16)
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=6,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=len(validation) // RANKS,
        learning_rate=3e-3,
        logging_steps=2,
        eval_strategy="steps",
        save_steps=2,
        fsdp=True,
        fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"},
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        disable_tqdm=True,
    )
    training = rows("train.jsonl", tokenizer, 12)
    Trainer(model, arguments, train_dataset=training, eval_dataset=validation, processing_class=tokenizer).train()
    if rank == 0:
        lines = (json.dumps({"input_ids": row["input_ids"]}) + "\n" for row in validation)
        Path("rows.jsonl").write_text("".join(lines))
        if is_lora:
            model.peft_config["default"].save_pretrained("out")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    os.chdir(sys.argv[1])
    job = (free_port, sys.argv[2], "lora" in sys.argv[3:])
    torch.multiprocessing.start_processes(train, job, RANKS, start_method="fork")
