"""Times tasks in f32 beside lm_eval at its best batch size and beside nanochat's CORE, and checks that the items agree."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from peers import HERE, Machine, measure

# Our name, the peer and its name, shots, and items.
TASKS = [
    ("hellaswag", "lm_eval", "hellaswag", 0, 64),
    ("mmlu/marketing", "lm_eval", "mmlu_marketing", 5, 30),
    ("core/arc_easy", "nanochat", "arc_easy", 10, 12),
    ("core/piqa", "nanochat", "piqa", 10, 12),
    ("core/jeopardy", "nanochat", "jeopardy", 10, 30),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a transformers folder")
    parser.add_argument("data", type=Path, help="as for --task-data")
    parser.add_argument("--nanochat", required=True, help="a checkout of karpathy/nanochat")
    parser.add_argument("--stepwatch", default="stepwatch")
    parser.add_argument("--tasks", nargs="+", default=[task[0] for task in TASKS])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 16])
    options = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    print(
        f"{Machine(threads).name}\n\n| task | shots | items | stepwatch | peer | its time | lead | items that agree |"
    )
    print("|---|--:|--:|--:|---|--:|--:|--:|")
    for name, peer, theirs, shots, limit in (task for task in TASKS if task[0] in options.tasks):
        flags = f"--json --items --device cpu --task {name} --shots {shots} --limit {limit}"
        ours = measure([options.stepwatch, "eval", options.model, "--task-data", options.data, *flags.split()])
        job: dict[str, Any] = {
            "peer": peer,
            "folder": options.model,
            "data": options.data,
            "nanochat": options.nanochat,
        }
        job |= {"tasks": [theirs], "shots": shots, "limit": limit, "threads": threads, "dtype": "float32"}
        runs = {
            batch: measure([sys.executable, HERE / "peer_tasks.py", json.dumps(job | {"batch": batch}, default=str)])
            for batch in (options.batches if peer == "lm_eval" else [1])
        }
        batch, best = min(((batch, run.printed) for batch, run in runs.items()), key=lambda pair: pair[1]["seconds"])
        pairs = zip(ours.printed["items"][name], best["items"], strict=True)
        agreeing = sum(item["right"] == bool(other["acc"]) for item, other in pairs)
        label = f"lm_eval, batch {batch}" if peer == "lm_eval" else peer
        cells = [name, shots, limit, f"{ours.seconds:.1f} s", label, f"{best['seconds']:.1f} s"]
        print("|", " | ".join(map(str, [*cells, f"{best['seconds'] / ours.seconds:.1f}×", agreeing])), "|", flush=True)


if __name__ == "__main__":
    main()
