"""Saves the example's validation text as `datasets` does, as text and as token ids."""

import sys

import datasets
import pyarrow.parquet
import transformers
from reference import FIXTURES, texts

rows = datasets.Dataset.from_dict({"id": [str(number) for number in range(40)], "text": texts("val.jsonl")})
rows.save_to_disk(f"{sys.argv[1]}/arrow", num_shards=3)
pyarrow.parquet.write_table(rows.data.table, f"{sys.argv[1]}/zstd.parquet", compression="zstd", row_group_size=7)
rows.to_csv(f"{sys.argv[1]}/pandas.csv")
tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "hf-llama", pad_token="<|end_of_text|>")
ids = rows.map(lambda batch: tokenizer(batch["text"], padding=True), batched=True, remove_columns=["text"])
ids.save_to_disk(f"{sys.argv[1]}/ids")
ids.to_parquet(f"{sys.argv[1]}/ids.parquet")
