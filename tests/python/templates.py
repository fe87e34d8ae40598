"""Runs every chat template that TRL ships over seeded rows, through SFTTrainer's own preparation of a dataset.

Writes the rows and tokenizers into the given folder, and prints each template with the tokens and labels of each row
that TRL accepts.
"""

import datetime
import json
import re
import sys
from pathlib import Path

import datasets
import jinja2
import transformers
import trl
from reference import FIXTURES
from row_shapes import shapes
from transformers.utils import chat_template_utils

TEMPLATES = sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
TAG = re.compile(r"<[|｜/]?[A-Za-z][\w▁.]*[|｜]?>|\[/?[A-Z_]+\]")
FOLDER = Path(sys.argv[1])

# By how a template's name starts: these families' tokenizers mark spaces as SentencePiece does.
TOKENIZERS = {"mistral": "hf-mistral", "tinyllama": "hf-phi3", "phi3": "hf-phi3", "gemma": "hf-gemma3", "": "hf-qwen2"}


class FixedDate(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2025, 1, 1, tzinfo=tz)


def make_tokenizer(fixture):
    """Real ones have a token for each tag, and for a blank line."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / fixture)
    tags = sorted({tag for path in TEMPLATES for tag in TAG.findall(path.read_text())})
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"})
    tokenizer.add_tokens([*tags, "\n\n"])
    tokenizer.save_pretrained(FOLDER / fixture)
    return tokenizer


def make_datasets(seed):
    """TRL takes one kind of row at a time."""
    made = {}
    for kind in ("messages", "prompt"):
        named = {name: row for name, row in shapes(seed).items() if kind in row}
        rows = [{"tools": [], "chat_template_kwargs": {}} | row | {"shape": name} for name, row in named.items()]
        types = {"shape": datasets.Value("string"), "tools": datasets.Json(), "chat_template_kwargs": datasets.Json()}
        features = datasets.Features({name: types.get(name, datasets.List(datasets.Json())) for name in rows[0]})
        dataset = datasets.Dataset.from_list(rows, features=features)
        dataset.to_parquet(FOLDER / f"{kind}.parquet")
        made[kind] = (list(dataset), dataset.to_iterable_dataset())
    return made


def prepared(trainer, rows, stream):
    """For each row its tokens and labels, or None if TRL fails on it."""
    found = []
    while len(found) < len(rows):
        try:
            rest = stream.skip(len(found))
            for row in trainer._prepare_dataset(rest, trainer.processing_class, trainer.args, False, None, "eval"):
                found.append({"tokens": row["input_ids"], "mask": [int(label != -100) for label in row["labels"]]})
        except Exception:
            found.append(None)
    return found


def main():
    chat_template_utils.datetime = FixedDate
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    tokenizers = {fixture: make_tokenizer(fixture) for fixture in set(TOKENIZERS.values())}
    kinds = make_datasets(int(sys.argv[2]))
    config = transformers.AutoConfig.from_pretrained(FIXTURES / "hf-qwen2")
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.resize_token_embeddings(max(map(len, tokenizers.values())), mean_resizing=False)
    for path in TEMPLATES:
        fixture = next(fixture for start, fixture in TOKENIZERS.items() if path.name.startswith(start))
        tokenizer = tokenizers[fixture]
        tokenizer.chat_template = path.read_text()
        for assistant_only in (True, False):
            arguments = trl.SFTConfig(
                str(FOLDER / "out"),
                assistant_only_loss=assistant_only,
                completion_only_loss=True,
                loss_type="nll",
                max_length=None,
                max_steps=1,
                use_cpu=True,
                bf16=False,
                report_to="none",
            )
            try:
                trainer = trl.SFTTrainer(
                    model, arguments, train_dataset=kinds["messages"][1], processing_class=tokenizer
                )
            except jinja2.TemplateError:
                continue
            except ValueError as error:
                if "not training-compatible" not in str(error):
                    raise
                continue
            for kind, (rows, stream) in kinds.items():
                case = {"template": str(path), "assistant_only": assistant_only, "file": f"{kind}.parquet"}
                shown = {"shapes": [row["shape"] for row in rows], "rows": prepared(trainer, rows, stream)}
                print(json.dumps(case | shown | {"tokenizer": fixture}))


main()
