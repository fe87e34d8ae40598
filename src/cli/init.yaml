# Start with `stepwatch watch --config FILE`; SIGHUP reads this file again.
# Paths start from this file's folder. Commented keys show their defaults, or an example.

# listen: 127.0.0.1:8417  # the page and /metrics
# device: auto            # a GPU only if nothing else computes on it; or cpu, gpu, gpu:N

runs:
  # {found}
  - dir: {dir}{hidden}

    # Text that the model is not trained on. Without it, the verdict rests on the trainer's log.
    # For several sets, of which the first decides: {{task: val.jsonl, french: fr.txt}}
    {val}

    # The text that it is trained on. Without it, the trainer's logged loss stands in.
    {train}

    # sample_bytes: 256KiB  # more text narrows the margins and takes longer
    # prompts: prompts.txt  # your own sheet, one a line, in place of the built-in 20; or none
    # max_new_tokens: 64
    # tasks: [hellaswag, my-test.yaml]  # benchmarks and your own tests, run when nothing else is waiting
    # tokenizer: openai-community/gpt2  # only if the checkpoints have none

    # Stop the job, or tell someone, when the run starts to overfit or diverges.
    # on_verdict: {{command: [touch, stop]}}
