"""A scorer for any model that transformers can load, with or without a PEFT adapter.

Edit `load` for a model of your own. docs/scorer.md has the options and the protocol.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence as pad

LOGIT_ROWS = 512
TOKEN_TABLE = re.compile(r"(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$")


def load(checkpoint: str, base: str | None, options: argparse.Namespace) -> Any:
    config = transformers.AutoConfig.from_pretrained(base or checkpoint)
    is_wrapped = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if base:
        import peft

        # An adapter fits only the class that it was trained on, which may be a wrapper's decoder alone.
        tensors = peft.load_peft_weights(checkpoint, device="cpu")
        is_wrapped = is_wrapped and any("language_model" in name for name in tensors)
    auto = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
    # The default attention leaves out Gemma 2's cap on its scores.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    model = auto.from_pretrained(
        base or checkpoint, dtype=options.dtype, device_map=options.device, attn_implementation=attention
    )
    if base:
        # It may have been trained with added tokens.
        for rows in {len(tensor) for name, tensor in tensors.items() if TOKEN_TABLE.search(name)}:
            model.resize_token_embeddings(rows, mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, checkpoint, torch_device=options.device)
    return model.eval()


def context(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", 2048)


def batches(lengths: list[int], most_tokens: int) -> Iterator[list[int]]:
    """Indices, longest first, in groups that fit `most_tokens` once padded."""
    left = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while left:
        count = max(1, most_tokens // lengths[left[0]])
        yield left[:count]
        left = left[count:]


def logit_blocks(model: Any, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
    """The logits of every token in turn, a few rows at a time: all of them would take gigabytes."""
    head, states = model.get_output_embeddings(), []

    def hold_back(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        states.append(inputs[0].flatten(0, 1))
        return inputs[0][:1, :1]

    with head.register_forward_pre_hook(hold_back):
        model(input_ids=tokens, use_cache=False)
    # Many models scale or cap what their head gives, so each block stands in for one token's state in a whole pass.
    for block in states[0].split(LOGIT_ROWS):
        with head.register_forward_pre_hook(lambda *_, block=block: block[None]):
            yield model(input_ids=tokens[:1, :1], use_cache=False).logits[0].float()


def score(model: Any, windows: list[list[int]]) -> list[list[float]]:
    # Padding on the right needs no mask, since no token sees what follows it.
    tokens = pad([torch.tensor(window) for window in windows], batch_first=True).to(model.device)
    blocks = zip(logit_blocks(model, tokens[:, :-1]), tokens[:, 1:].flatten().split(LOGIT_ROWS), strict=True)
    nats = [torch.nn.functional.cross_entropy(logits, targets, reduction="none") for logits, targets in blocks]
    rows = torch.cat(nats).view(len(windows), -1).tolist()
    return [row[: len(window) - 1] for row, window in zip(rows, windows, strict=True)]


def choose(logits: torch.Tensor, temperature: float, random: torch.Generator) -> int:
    if temperature > 0:
        return int(torch.multinomial((logits / temperature).softmax(0), 1, generator=random))
    return int(logits.argmax())


def generate(model: Any, prompts: list[dict[str, Any]], request: dict[str, Any]) -> list[list[int]]:
    rows = [torch.tensor(prompt["tokens"]) for prompt in prompts]
    tokens = pad(rows, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
    randoms = [torch.Generator().manual_seed(prompt["seed"]) for prompt in prompts]
    written: list[list[int]] = [[] for _ in prompts]
    going, cache = set(range(len(prompts))), None
    for _ in range(request["max_new_tokens"]):
        if tokens.shape[1] > context(model):
            tokens, cache = tokens[:, -context(model) :], None
        mask, fed = (tokens >= 0).long(), slice(None) if cache is None else slice(-1, None)
        inputs = {"input_ids": tokens[:, fed].clamp(min=0), "position_ids": (mask.cumsum(1) - 1)[:, fed].clamp(min=0)}
        output = model(**inputs, attention_mask=mask, past_key_values=cache, use_cache=True, logits_to_keep=1)
        logits, cache = output.logits[:, -1, : request["vocabulary"]].float().cpu(), output.past_key_values
        for index in going:
            written[index].append(choose(logits[index], request["temperature"], randoms[index]))
        going = {index for index in going if written[index][-1] not in prompts[index]["stop"]}
        if not going:
            break
        tokens = torch.cat([tokens, tokens.new_tensor([new[-1:] for new in written])], dim=1)
    return written


def answer(model: Any, request: dict[str, Any], batch_tokens: int) -> dict[str, Any]:
    is_scoring = request["op"] == "score"
    items = request["windows" if is_scoring else "prompts"]
    lengths = [len(item) if is_scoring else len(item["tokens"]) + request["max_new_tokens"] for item in items]
    results: dict[int, Any] = {}
    for batch in batches(lengths, batch_tokens):
        chosen = [items[index] for index in batch]
        found = score(model, chosen) if is_scoring else generate(model, chosen, request)
        results.update(zip(batch, found, strict=True))
    return {"nats" if is_scoring else "tokens": [results[index] for index in range(len(items))]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="such as cuda:1; by default the GPUs are left to the trainer")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--batch-tokens", type=int, default=2048, help="the most in one pass, padding included")
    options = parser.parse_args()
    first = json.loads(sys.stdin.readline())
    model = load(first["checkpoint"], first["base"], options)
    print(json.dumps({"context": context(model)}), flush=True)
    with torch.inference_mode():
        for line in sys.stdin:
            print(json.dumps(answer(model, json.loads(line), options.batch_tokens)), flush=True)


if __name__ == "__main__":
    main()
