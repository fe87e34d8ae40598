"""The two peers that run on PyTorch: a careful transformers script, and lm_eval. Prints the loss and each part's seconds."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GPT2Tokenizer
from workload import CONTEXT, NEW_TOKENS, read_texts, windows

BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 4096


class Script:
    def __init__(self, folder: str, dtype: torch.dtype, device: str) -> None:
        # Every model has GPT-2's tokenizer. AutoTokenizer would rebuild it as the model's family's.
        self.tokenizer = GPT2Tokenizer.from_pretrained(folder, padding_side="left", pad_token="<|endoftext|>")
        self.model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)
        self.device, self.batch_tokens = device, BATCH_TOKENS if device == "cpu" else GPU_BATCH_TOKENS

    def nats(self, texts: list[str]) -> float:
        """Windows of like length share a batch, and positions that are only context get no logits."""
        waiting, total = sorted(windows(self.tokenizer, texts), key=lambda window: (-len(window[0]), -window[1])), 0.0
        while waiting:
            length = len(waiting[0][0])
            count = max(1, self.batch_tokens // (length - 1))
            batch, waiting = waiting[:count], waiting[count:]
            inputs, targets = (
                torch.zeros(len(batch), length - 1, dtype=torch.long),
                torch.full((len(batch), length - 1), -100),
            )
            for row, (tokens, scored) in enumerate(batch):
                inputs[row, : len(tokens) - 1] = torch.tensor(tokens[:-1])
                targets[row, len(tokens) - 1 - scored : len(tokens) - 1] = torch.tensor(tokens[-scored:])
            kept = length - min(len(tokens) - scored for tokens, scored in batch)
            inputs, targets = inputs.to(self.device), targets.to(self.device)
            logits = self.model(inputs, use_cache=False, logits_to_keep=kept).logits.flatten(0, 1).float()
            total += torch.nn.functional.cross_entropy(logits, targets[:, -kept:].flatten(), reduction="sum").item()
        return total

    def generate(self, prompts: list[str]) -> None:
        batch = self.tokenizer(
            [self.tokenizer.bos_token + prompt for prompt in prompts], return_tensors="pt", padding=True
        ).to(self.device)
        self.model.generation_config.eos_token_id = None
        written = self.model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
        assert written.shape[1] == batch["input_ids"].shape[1] + NEW_TOKENS


class Harness:
    def __init__(self, folder: str, dtype: torch.dtype, device: str) -> None:
        self.model = HFLM(
            folder, tokenizer=GPT2Tokenizer.from_pretrained(folder), dtype=dtype, device=device, max_length=CONTEXT
        )

    def nats(self, texts: list[str]) -> float:
        self.model.batch_size_per_gpu = max(1, 4 * BATCH_TOKENS // max(map(len, texts)))
        return float(
            -sum(self.model.loglikelihood_rolling([SimpleNamespace(args=(text,)) for text in texts], disable_tqdm=True))
        )

    def generate(self, prompts: list[str]) -> None:
        self.model.batch_size_per_gpu = len(prompts)
        settings = {"until": ["\0"], "max_gen_toks": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
        self.model.generate_until([SimpleNamespace(args=(prompt, settings)) for prompt in prompts], disable_tqdm=True)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    if job["peer"] == "lm_eval":
        from lm_eval.models.huggingface import HFLM
    torch.set_num_threads(job["threads"])
    report = {"imported_at": time.time()}
    with torch.inference_mode():
        kind = Harness if job["peer"] == "lm_eval" else Script
        peer = kind(job["folder"], getattr(torch, job["dtype"]), job.get("device", "cpu"))
        for part, path in job["parts"].items():
            start = time.time()
            if part == "prompts":
                peer.generate(Path(path).read_text(encoding="utf-8").splitlines())
            else:
                report[f"{part}_nats"] = peer.nats(read_texts(Path(path)))
            report[part] = time.time() - start
    print(json.dumps(report))
