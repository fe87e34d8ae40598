# The example model knows only the little grammar of train.jsonl, so these prompts stay within it.
- {id: baker, prompt: The baker}
- {id: counting, prompt: "On Monday, Mina counted", expected: boxes}
- {id: condition, prompt: If the kettle is, expected: wait}
- {id: distance, prompt: It's 12 steps from the}
- {id: quote, prompt: 'Oscar said, "I don''t think'}
- {id: french, prompt: Le pêcheur répare}
- {id: persian, prompt: معلم امروز}
