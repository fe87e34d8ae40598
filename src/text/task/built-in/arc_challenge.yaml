kind: multiple_choice
hub: allenai/ai2_arc/ARC-Challenge
data: arc_challenge/test
shot_data: arc_challenge/train
shot_choice: random
prompt: "Question: {{ question }}\nAnswer:"
choices: "{{ choices.text }}"
answer: "{% for label in choices.label %}{% if label == answerKey %}{{ loop.index0 }}{% endif %}{% endfor %}"
answer_is: index
