kind: multiple_choice
style: nanochat_chat
chat: true
hub: allenai/ai2_arc/ARC-Easy
data: arc_easy/test
shot_data: arc_easy/train
prompt: |-
  Multiple Choice question: {{ question }}
  {% for text in choices.text %}- {{ text }}={{ choices.label[loop.index0] }}
  {% endfor %}
  Respond only with the letter of the correct answer.
choices: "{{ choices.label }}"
answer: answerKey
answer_is: text
