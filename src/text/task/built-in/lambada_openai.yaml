kind: completion
hub: EleutherAI/lambada_openai/default
data: lambada_openai/test
shot_choice: random
prompt: '{{ text.split(" ")[:-1] | join(" ") }}'
answer: ' {{ text.split(" ")[-1] }}'
