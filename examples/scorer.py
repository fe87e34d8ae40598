"""A scorer for any model that transformers can load. Edit `load` for your own; docs/scorer.md has the protocol."""

import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM

DEVICE = "cpu"  # The trainer has the GPU.


def load(checkpoint: str) -> torch.nn.Module:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return model.to(DEVICE).eval()


def logits(model: torch.nn.Module, tokens: list[int]) -> torch.Tensor:
    return model(torch.tensor([tokens], device=DEVICE)).logits[0].float()


def score(model: torch.nn.Module, window: list[int]) -> list[float]:
    targets = torch.tensor(window[1:], device=DEVICE)
    return torch.nn.functional.cross_entropy(logits(model, window[:-1]), targets, reduction="none").tolist()


def generate(model: torch.nn.Module, prompt: dict[str, Any], request: dict[str, Any], context: int) -> list[int]:
    random = torch.Generator(DEVICE).manual_seed(prompt["seed"])
    new: list[int] = []
    while len(new) < request["max_new_tokens"] and not (new and new[-1] in prompt["stop"]):
        last = logits(model, (prompt["tokens"] + new)[-context:])[-1, : request["vocabulary"]]
        if request["temperature"] > 0:
            new.append(int(torch.multinomial((last / request["temperature"]).softmax(0), 1, generator=random)))
        else:
            new.append(int(last.argmax()))
    return new


def main() -> None:
    model = load(json.loads(sys.stdin.readline())["checkpoint"])
    context = getattr(model.config, "max_position_embeddings", 2048)
    print(json.dumps({"context": context}), flush=True)
    for request in map(json.loads, sys.stdin):
        if request["op"] == "score":
            print(json.dumps({"nats": [score(model, window) for window in request["windows"]]}), flush=True)
        else:
            written = [generate(model, prompt, request, context) for prompt in request["prompts"]]
            print(json.dumps({"tokens": written}), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
