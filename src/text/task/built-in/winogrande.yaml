kind: multiple_choice
hub: allenai/winogrande/winogrande_xl
data: winogrande/validation
shot_data: winogrande/train
prompt: ['{{ sentence.split("_")[0] ~ option1 }}', '{{ sentence.split("_")[0] ~ option2 }}']
choices: '{{ sentence.split("_")[1:] | join("_") | trim }}'
answer: answer
answer_is: number
normalised: false
