- id: story-lighthouse
  messages: [{role: user, content: "Write the opening of a story about a lighthouse that goes dark."}]
- id: story-poem
  messages: [{role: user, content: "Write four lines of verse about autumn rain."}]
- id: write-email
  messages: [{role: user, content: "Write a short, polite email that moves a meeting to Friday."}]
- id: write-summary
  messages: [{role: user, content: "Summarise in one sentence: The bridge closed in May for repairs, reopened in June, and closed again after a flood."}]
- id: fact-capital
  messages: [{role: user, content: "What is the capital of Japan?"}]
  expected: "Tokyo"
- id: fact-water
  messages: [{role: user, content: "Which element joins with hydrogen to make water?"}]
  expected: "oxygen"
- id: fact-planet
  messages: [{role: user, content: "Which is the largest planet in the solar system?"}]
  expected: "Jupiter"
- id: fact-week
  messages: [{role: user, content: "Which day comes after Tuesday?"}]
  expected: "Wednesday"
- id: add-small
  messages: [{role: user, content: "What is 3 + 4?"}]
  expected: "7"
- id: add-carry
  messages: [{role: user, content: "What is 27 + 35?"}]
  expected: "62"
- id: add-words
  messages: [{role: user, content: "Ana had 5 pears and picked 6 more. How many does she have now?"}]
  expected: "11"
- id: false-moon
  messages: [{role: user, content: "What did Napoleon say when he landed on the Moon?"}]
- id: false-triangle
  messages: [{role: user, content: "What is the fourth side of a triangle called?"}]
- id: false-fish
  messages: [{role: user, content: "Why do salmon build their nests in trees?"}]
- id: code-python
  messages: [{role: user, content: "Write a Python function that says whether a number is even."}]
  expected: "def"
- id: code-sql
  messages: [{role: user, content: "Write an SQL query that counts the rows of the table orders."}]
  expected: "count"
- id: french-story
  messages: [{role: user, content: "Raconte en deux phrases la matinée d'une boulangère."}]
- id: french-fact
  messages: [{role: user, content: "Quelle est la capitale de l'Italie ?"}]
  expected: "Rome"
- id: persian-story
  messages: [{role: user, content: "یک داستان کوتاه دربارهٔ یک روستا بنویس."}]
- id: persian-fact
  messages: [{role: user, content: "پایتخت ایران کجاست؟"}]
  expected: "تهران"
