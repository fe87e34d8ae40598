kind: multiple_choice
hub: Rowan/hellaswag/default
data: hellaswag/validation
shot_data: hellaswag/train
prompt: '{{ (activity_label ~ ": " ~ ctx_a ~ " " ~ ctx_b[:1] | upper ~ ctx_b[1:] | lower) | trim | clean }}'
choices: '{{ endings | map("trim") | map("clean") | list }}'
answer: label
answer_is: index
clean:
  - [' \[title\]', ". "]
  - ['\[.*?\]', ""]
  - ["  ", " "]
