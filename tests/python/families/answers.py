"""PyTorch's losses and greedy tokens, as far as no near tie leaves them in doubt."""

from unittest import mock

import torch

# Each sequence's length, the earlier one that it opens like, and for how many tokens. They branch within a chunk
# of 64 and at its edge, from one that is itself a branch, within the reach of a convolution, and not at all.
TREE = [(171, None, 0), (110, 0, 70), (108, 1, 101), (71, 0, 64), (12, 0, 4), (30, 0, 30), (3, None, 0), (20, None, 0)]
LEAST_SURE = 150
ROUTING_MARGIN, GREEDY_MARGIN = 2e-5, 1e-3


@torch.no_grad()
def forward(model, tokens):
    """The logits of the tokens before the first whose experts win too narrowly to be sure of."""
    topk, sure = torch.topk, [len(tokens)]

    def watched(scores, k, dim=-1, **options):
        if scores.ndim == 2 and k < scores.shape[1]:
            best = topk(scores, k + 1).values
            sure.extend((best[:, -2] - best[:, -1] < ROUTING_MARGIN).nonzero().flatten().tolist())
        return topk(scores, k, dim, **options)

    # Dynamic rotary keeps the angles of the longest sequence until it sees a short one.
    if "dynamic" in str(getattr(model.config.get_text_config(), "rope_parameters", "")):
        model(input_ids=torch.tensor([tokens[:1]]), use_cache=False)
    with mock.patch.object(torch, "topk", watched), mock.patch.object(torch.Tensor, "topk", watched):
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, : min(sure)]


def scored(model, tokens):
    logits = forward(model, tokens[:-1])
    targets = torch.tensor(tokens[1 : len(logits) + 1], dtype=torch.long)
    return {"tokens": tokens, "nats": torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist()}


def sequences(d, model, vocabulary):
    for _ in range(20):
        made = [scored(model, d.choices(range(vocabulary), k=TREE[0][0]))]
        if len(made[0]["nats"]) >= LEAST_SURE:
            break
    else:
        raise ValueError("every sequence has an early tie between experts")
    for length, parent, shared in TREE[1:]:
        opening = made[parent]["tokens"][:shared] if shared else []
        made.append(scored(model, opening + d.choices(range(vocabulary), k=length - shared)))
    return made


def continued(model, tokens, count, vocabulary):
    new = []
    for _ in range(count):
        logits = forward(model, tokens + new)
        if len(logits) < len(tokens + new):
            break
        best = logits[-1, :vocabulary].topk(2)
        if best.values[0] - best.values[1] < GREEDY_MARGIN:
            break
        new.append(int(best.indices[0]))
    return {"tokens": tokens, "greedy": new}
