"""`train STYLE DIR` overfits a tiny GPT-2 and keeps only its last checkpoint. `load STYLE DIR` prints a saved one's loss.

The style is `trainer`, for the Trainer with save_total_limit=1, or `nanogpt`, for one ckpt.pt written over and over.
"""

import pickle
import sys
import time
from pathlib import Path

import torch
import transformers
from reference import FIXTURES, texts, token_losses

action, style, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
CONTEXT, STEPS, SAVE_STEPS = 32, 480, 40
if style == "trainer":
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "hf-gpt2", pad_token="<|endoftext|>")
    size, prefix, encode = len(tokenizer), tokenizer.bos_token_id, tokenizer.encode
else:
    ids = pickle.loads((FIXTURES / "nanogpt-char/data/meta.pkl").read_bytes())["stoi"]
    size, prefix, encode = len(ids), ids["\n"], lambda text: [ids[character] for character in text]
shape = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": size}
torch.manual_seed(0)
dropout = {key: 0.0 for key in ("attn_pdrop", "embd_pdrop", "resid_pdrop")}
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(**shape, **dropout, n_positions=CONTEXT, activation_function="gelu")
)


def turned(state):
    """Between Conv1D's layout and nanoGPT's, either way."""
    return {name: value.T.contiguous() if value.ndim == 2 and ".h." in name else value for name, value in state.items()}


class Save(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step % SAVE_STEPS == 0:
            # A real run has more than milliseconds between saves.
            time.sleep(1)
            if style == "nanogpt":
                arguments = shape | {"block_size": CONTEXT, "bias": True, "dropout": 0.0}
                saved = {"model": turned(model.state_dict()), "model_args": arguments, "iter_num": state.global_step}
                torch.save(saved, folder / "ckpt.pt")


if action == "train":
    stream = [token for text in texts("train.jsonl") for token in [prefix, *encode(text)]][:1200]
    blocks = [stream[start : start + CONTEXT] for start in range(0, len(stream) - CONTEXT, CONTEXT)]
    saving = {"save_steps": SAVE_STEPS, "save_total_limit": 1} if style == "trainer" else {"save_strategy": "no"}
    transformers.Trainer(
        model=model,
        args=transformers.TrainingArguments(
            str(folder), max_steps=STEPS, learning_rate=5e-3, report_to="none", disable_tqdm=True, **saving
        ),
        train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
        processing_class=tokenizer if style == "trainer" else None,
        callbacks=[Save()],
    ).train()
else:
    if style == "trainer":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    else:
        model.load_state_dict(turned(torch.load(folder / "ckpt.pt")["model"]))
    losses = [
        loss for text in texts("val.jsonl") for loss in token_losses(model.eval(), [prefix, *encode(text)], CONTEXT)
    ]
    print(sum(losses) / len(losses))
