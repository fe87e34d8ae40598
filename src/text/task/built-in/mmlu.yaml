kind: multiple_choice
hub: cais/mmlu/all
data: mmlu/test
shot_data: mmlu/dev
shot_choice: first
group: subject
header: "The following are multiple choice questions (with answers) about {{ subject | replace('_', ' ') }}.\n\n"
prompt: "{{ question | trim }}\nA. {{ choices[0] }}\nB. {{ choices[1] }}\nC. {{ choices[2] }}\nD. {{ choices[3] }}\nAnswer:"
choices: [A, B, C, D]
answer: answer
answer_is: index
normalised: false
