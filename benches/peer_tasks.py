"""The peers for tasks: lm_eval, and nanochat's CORE from a checkout. Prints the seconds taken and each item's outcome."""

import json
import random
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDERS = {"ARC-Easy": "arc_easy", "ARC-Challenge": "arc_challenge", "wikitext-2-raw-v1": "wikitext-2-raw"}


def local_dataset(data: Path, path: str, name: str | None) -> datasets.DatasetDict:
    """Stands in for the hub, with the files that stepwatch reads. A missing split repeats the one that is scored."""
    folder, splits = data / FOLDERS.get(name or "", path.split("/")[1]), {}
    for file in filter(Path.is_file, folder.iterdir()):
        if file.suffix == ".raw":
            first, second, *rest = re.split(r"\n(?= = [^=\n].* = $)", file.read_text(encoding="utf-8"), flags=re.M)
            splits["test"] = datasets.Dataset.from_dict({"page": [f"{first}\n{second}", *rest]})
        else:
            read = datasets.Dataset.from_parquet if file.suffix == ".parquet" else datasets.Dataset.from_json
            rows = read(str(file))
            splits[file.stem] = rows.filter(lambda row: row["subject"] == name) if "subject" in rows.features else rows
    scored = splits.get("test", splits.get("validation"))
    return datasets.DatasetDict(dict.fromkeys(["train", "validation", "test"], scored) | splits)


def harness(job: dict[str, Any]) -> tuple[float, list[Any]]:
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    class Timed(HFLM):  # type: ignore[misc]
        seconds = 0.0

        def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
            start = time.time()
            answers = super().loglikelihood(requests, True)
            self.seconds += time.time() - start
            return answers

    datasets.load_dataset = lambda path, name=None, **_: local_dataset(Path(job["data"]), path, name)
    model = Timed(
        job["folder"], dtype=job["dtype"], device="cpu", batch_size=job["batch"], max_length=job.get("context")
    )
    found = lm_eval.simple_evaluate(
        model, tasks=job["tasks"], num_fewshot=job.get("shots"), limit=job.get("limit"), bootstrap_iters=0
    )
    keys = ["doc_id", "filter", "resps", "acc", "acc_norm", "exact_match", "bits_per_byte", "word_perplexity"]
    rows = ((task, row) for task, rows in found["samples"].items() for row in rows)
    return model.seconds, [{"task": task} | {key: row[key] for key in keys if key in row} for task, row in rows]


def core(job: dict[str, Any]) -> tuple[float, list[Any]]:
    """The rows are chosen as nanochat's base_eval does, and each goes through its own evaluate_example."""
    sys.path.insert(0, job["nanochat"])
    from nanochat.core_eval import evaluate_example

    inner: Any = AutoModelForCausalLM.from_pretrained(job["folder"], dtype=getattr(torch, job["dtype"]))
    encoder = AutoTokenizer.from_pretrained(job["folder"])

    def model(ids: torch.Tensor) -> Any:
        return inner(ids, use_cache=False).logits.float()

    class Tokenizer(SimpleNamespace):
        def __call__(self, texts: list[str], prepend: int) -> list[list[int]]:
            return [[prepend, *ids] for ids in encoder(texts, add_special_tokens=False, verbose=False)["input_ids"]]

    vars(model)["max_seq_len"] = getattr(inner.config, "n_positions", None)
    tokenizer, bundle = Tokenizer(get_bos_token_id=lambda: encoder.bos_token_id), Path(job["data"]) / "eval_bundle"
    listed = {task["label"]: task for task in yaml.safe_load((bundle / "core.yaml").read_text())["icl_tasks"]}
    start, outcomes = time.time(), []
    for task in map(listed.__getitem__, job["tasks"]):
        with (bundle / "eval_data" / task["dataset_uri"]).open(encoding="utf-8") as lines:
            rows = [json.loads(line) | {"row": row} for row, line in enumerate(lines)]
        random.Random(1337).shuffle(rows)
        rows = rows[: job.get("limit")]
        about = {
            "task_type": task["icl_task_type"],
            "num_fewshot": task["num_fewshot"][0],
            "continuation_delimiter": task.get("continuation_delimiter", " "),
        }
        for index, row in enumerate(rows):
            right = evaluate_example(index, model, tokenizer, rows, "cpu", about)
            outcomes.append({"task": task["label"], "doc_id": row["row"], "acc": float(right)})
    return time.time() - start, outcomes


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    datasets.disable_progress_bars()
    torch.set_num_threads(job["threads"])
    with torch.inference_mode():
        seconds, items = (core if job["peer"] == "nanochat" else harness)(job)
    print(json.dumps({"seconds": seconds, "items": items}))
