# Which ending belongs to the sentence? docs/tasks.md has the other kinds and keys.
kind: multiple_choice
data: endings.jsonl
