"""`added_tokens.py DIR` saves adapters that train embedding rows in each of PEFT's ways, and prints each one's loss."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from reference import FIXTURES, texts, token_losses

DOCUMENTS = 3
WAYS = {
    "both": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "embedding": {"modules_to_save": ["embed_tokens"]},
    "head": {"modules_to_save": ["lm_head"]},
    "tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "neither": {},
    "rows": {"trainable_token_indices": [220, 13, 262]},
    "rows-apart": {"trainable_token_indices": {"embed_tokens": [220, 13], "lm_head": [262, 13]}},
}

torch.manual_seed(0)
# The first has a tied head. The second has not, and is in bf16.
for base in ["hf-qwen3", "hf-llama"]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / base)
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    documents = [[first, *tokenizer.encode(text, add_special_tokens=False)] for text in texts("val.jsonl")[:DOCUMENTS]]
    for added in [0, 3]:
        for name, settings in WAYS.items():
            model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / base, dtype=torch.float32)
            model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **settings)).eval()
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.data += 0.05 * torch.randn_like(weight)
            folder = Path(sys.argv[1], f"{base}-{name}-{added}")
            model.save_pretrained(folder)
            losses = [loss for ids in documents for loss in token_losses(model, ids, 64)]
            print(json.dumps({"folder": folder.name, "loss": sum(losses) / len(losses)}))
