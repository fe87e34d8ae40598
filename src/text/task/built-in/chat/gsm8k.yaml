kind: exact_match
style: nanochat_chat
chat: true
hub: openai/gsm8k/main
data: gsm8k/test
shot_data: gsm8k/train
prompt: question
answer: answer
max_new_tokens: 512
pattern: "#### (-?[0-9.,]+)"
ignore: [",", "(?s).*#### "]
