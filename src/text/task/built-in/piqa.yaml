kind: multiple_choice
hub: baber/piqa/default
data: piqa/validation
shot_data: piqa/train
prompt: "Question: {{ goal }}\nAnswer:"
choices: "{{ [sol1, sol2] }}"
answer: label
answer_is: index
