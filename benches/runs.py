"""Trains the small real runs that `stages.py` replays. Each gets a folder with `out`, `train.jsonl` and `val.jsonl`."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import peft
import tokenizers
import transformers

CONTEXT = 256


def pieces(path: Path, size: int) -> list[str]:
    """The file's lines, gathered into documents of a third of this many characters to twice as many, shuffled."""
    draw, documents, wanted = random.Random(0), [""], size
    for line in path.read_text().splitlines(keepends=True):
        if len(documents[-1]) >= wanted:
            documents.append("")
            wanted = draw.randrange(size // 3, 2 * size)
        documents[-1] += line
    draw.shuffle(documents)
    return documents


def take(documents: list[str], kib: int) -> list[str]:
    taken: list[str] = []
    while sum(map(len, taken)) < kib << 10:
        taken.append(documents.pop())
    return taken


def train(folder: Path, model: Any, tokenizer: Any, texts: list[list[str]], saves: int, **settings: Any) -> None:
    """The trainer logs no validation loss, so that nothing but stepwatch's own scores can find the best."""
    folder.mkdir(parents=True)
    for name, documents in zip(["train", "val"], texts, strict=True):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    rows = [{"input_ids": [tokenizer.eos_token_id, *tokenizer(text).input_ids][:CONTEXT]} for text in texts[0]]
    arguments = transformers.TrainingArguments(
        folder / "out",
        max_steps=saves * settings["save_steps"],
        logging_steps=settings["save_steps"],
        save_only_model=True,
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    transformers.Trainer(model, arguments, collator, rows, processing_class=tokenizer).train()


def small_tokenizer(texts: list[str]) -> Any:
    learnt = tokenizers.ByteLevelBPETokenizer()
    learnt.train_from_iterator(texts, vocab_size=1024, special_tokens=["<end>", "<pad>"], show_progress=False)
    whole = tokenizers.Tokenizer.from_str(learnt.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, eos_token="<end>", pad_token="<pad>")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plays", type=Path, help="tiny Shakespeare")
    parser.add_argument("articles", type=Path, help="WikiText-2's wiki.test.raw")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    plays, articles = pieces(options.plays, 400), pieces(options.articles, 300)
    transformers.set_seed(0)

    tokenizer = small_tokenizer(plays + articles)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        "llama", **sizes, vocab_size=1024, max_position_embeddings=CONTEXT, bos_token_id=None, eos_token_id=0
    )
    steady = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 20, "per_device_train_batch_size": 4}
    model = transformers.AutoModelForCausalLM.from_config(config)
    texts = [take(plays, 150), take(plays, 256)]
    train(options.folder / "pretraining", model, tokenizer, texts, 22, save_steps=40, learning_rate=2e-3, **steady)

    def pretrained() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(options.folder / "pretraining/out/checkpoint-400")

    # Long documents to score, and batches so small that each checkpoint is a little lucky or unlucky.
    texts = [take(articles, 64), ["".join(take(articles, 7)) for _ in range(34)]]
    small_batches = steady | {"per_device_train_batch_size": 2}
    train(
        options.folder / "noisy", pretrained(), tokenizer, texts, 24, save_steps=25, learning_rate=6e-4, **small_batches
    )
    texts = [take(plays, 400), take(plays, 256)]
    train(
        options.folder / "healthy",
        pretrained(),
        tokenizer,
        texts,
        20,
        save_steps=10,
        learning_rate=1e-3,
        **small_batches,
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    plays = pieces(options.plays, 200)
    texts = [take(plays, 10), take(plays, 48)]
    settings = steady | {"warmup_steps": 5}
    train(options.folder / "lora", model, tokenizer, texts, 14, save_steps=5, learning_rate=1e-3, **settings)


if __name__ == "__main__":
    main()
