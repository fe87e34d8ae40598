"""What PyTorch says, for the tests to hold stepwatch to."""

import json
from pathlib import Path

import torch
import transformers

REPO = Path(__file__).parents[2]
FIXTURES = REPO / "tests/fixtures"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


def texts(name):
    return [json.loads(line)["text"] for line in (REPO / "examples/overfit" / name).read_text().splitlines()]


@torch.no_grad()
def token_losses(model, tokens, context):
    """The loss of each token but the first, in lm_eval's rolling windows."""
    losses = []
    for start in range(0, len(tokens) - 1, context):
        end = min(start + context, len(tokens) - 1)
        logits = model(input_ids=torch.tensor([tokens[max(0, end - context) : end]])).logits[0, start - end :]
        targets = torch.tensor(tokens[start + 1 : end + 1])
        losses += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none").tolist()
    return losses


@torch.no_grad()
def greedy(model, tokens, count, vocabulary):
    """New tokens, without a cache, up to the first that wins too narrowly to be sure of."""
    new = []
    for _ in range(count):
        top = model(input_ids=torch.tensor([tokens + new])).logits[0, -1, :vocabulary].topk(2)
        if top.values[0] - top.values[1] < 1e-3:
            break
        new.append(int(top.indices[0]))
    return new
