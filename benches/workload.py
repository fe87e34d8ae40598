"""What every program in the benchmark is given to do."""

import json
from pathlib import Path
from typing import Any

CONTEXT = 1024
PROMPTS = 20
NEW_TOKENS = 64


def write_texts(path: Path, text: str, total_bytes: int, document_bytes: int) -> Path:
    """Documents of about this size, cut at spaces, up to the total."""
    rest, rows = text.encode()[:total_bytes], []
    while len(rest) > 16:
        end = rest.rfind(b" ", 1, document_bytes) if len(rest) >= document_bytes else len(rest)
        rows.append(json.dumps({"text": rest[:end].decode(errors="ignore")}) + "\n")
        rest = rest[end:]
    path.write_text("".join(rows))
    return path


def write_prompts(path: Path, text: str) -> Path:
    words = text.split(maxsplit=9000)
    path.write_text("".join(" ".join(words[400 * row + 9 :][:8]) + "\n" for row in range(PROMPTS)))
    return path


def write_parts(folder: Path, text: str, sample_bytes: int) -> dict[str, Path]:
    """All that a checkpoint gets by default, in long documents."""
    return {
        "val": write_texts(folder / "val.jsonl", text, sample_bytes, 8192),
        "train": write_texts(folder / "train.jsonl", text[-sample_bytes:], sample_bytes // 4, 8192),
        "prompts": write_prompts(folder / "prompts.txt", text),
    }


def read_texts(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def windows(tokenizer: Any, texts: list[str]) -> list[tuple[list[int], int]]:
    """lm_eval's rolling windows: each with its last target, and how many of its last tokens are scored."""
    found = []
    for ids in tokenizer(texts, verbose=False)["input_ids"]:
        tokens = [tokenizer.bos_token_id, *ids]
        for start in range(0, len(ids), CONTEXT):
            end = min(start + CONTEXT, len(ids))
            found.append((tokens[max(0, end - CONTEXT) : end + 1], end - start))
    return found
