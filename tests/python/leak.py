"""Min-K% and Min-K%++ by their definitions, on models with one block of vocabulary and with several."""

import json
import sys

import torch
import transformers
from reference import FIXTURES, texts

folder = sys.argv[1]
tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "hf-gpt2")
torch.manual_seed(0)
wide = transformers.GPT2Config(vocab_size=9000, n_embd=32, n_layer=1, n_head=2, initializer_range=0.5)
transformers.GPT2LMHeadModel(wide).save_pretrained(f"{folder}/wide")
tokenizer.save_pretrained(f"{folder}/wide")

for path in [FIXTURES / "hf-gpt2", FIXTURES / "hf-llama", f"{folder}/wide"]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    documents = []
    for index, text in enumerate(texts("val.jsonl")):
        ids = torch.tensor(tokenizer.encode(text))
        if not 2 <= len(ids) <= 64:
            continue
        with torch.no_grad():
            log_p = model(ids[None]).logits[0, :-1].double().log_softmax(-1)
        own, mean = log_p.gather(1, ids[1:, None])[:, 0], (log_p.exp() * log_p).sum(-1)
        scores = (own - mean) / ((log_p.exp() * log_p**2).sum(-1) - mean**2).sqrt()
        low = [values.sort().values[: max(1, int(len(own) * 0.2))].mean().item() for values in (own, scores)]
        documents.append({"index": index, "min_k": low[0], "min_k_plus": low[1]})
    print(json.dumps({"checkpoint": str(path), "documents": documents}))
