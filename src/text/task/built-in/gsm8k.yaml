kind: exact_match
hub: openai/gsm8k/main
data: gsm8k/test
shot_data: gsm8k/train
shots: 5
shot_choice: random
prompt: "Question: {{ question }}\nAnswer:"
answer: answer
max_new_tokens: 256
until: ["Question:", "</s>", "<|im_end|>"]
pattern: "#### (-?[0-9.,]+)"
flexible_pattern: "(-?[$0-9.,]{2,})|(-?[0-9]+)"
ignore: [",", '\$', "(?s).*#### ", '\.$']
