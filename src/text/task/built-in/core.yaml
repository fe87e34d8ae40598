# One for each icl_task_type. The bundle gives the data, the shots and the delimiter.
multiple_choice:
  {kind: multiple_choice, style: core, data: "", prompt: query, choices: choices, answer: gold, answer_is: index}
schema:
  {kind: multiple_choice, style: core, data: "", prompt: context_options, choices: continuation, answer: gold, answer_is: index}
language_modeling:
  {kind: completion, style: core, data: "", prompt: "{{ context | trim }}", answer: continuation}
