kind: multiple_choice
style: nanochat_chat
chat: true
hub: cais/mmlu/all
data: mmlu/test
shot_data: mmlu/dev
shot_choice: first
group: subject
prompt: |-
  Multiple Choice question: {{ question }}
  {% for text in choices %}- {{ text }}={{ "ABCD"[loop.index0] }}
  {% endfor %}
  Respond only with the letter of the correct answer.
choices: [A, B, C, D]
answer: answer
answer_is: index
