"""Seeded rows in every shape that TRL's SFTTrainer takes."""

import json
import random

WORDS = [
    "the",
    "baker",
    "carried",
    "a",
    "green",
    "rope",
    "near",
    "harbour",
    "pêcheur",
    "répare",
    "12",
    "boxes",
    "Friday",
    "معلم",
    "🙂",
    "<b>",
    "it's",
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "count",
            "description": "Counts the boxes at a place.",
            "parameters": {
                "type": "object",
                "properties": {
                    "place": {"type": "string", "description": "Where, such as a café."},
                    "kind": {"type": "string", "description": "Which.", "enum": ["new", "old"]},
                    "most": {"type": "number", "description": "A limit."},
                },
                "required": ["place"],
            },
        },
    }
]


def shapes(seed):
    chance = random.Random(seed)

    def words():
        return " ".join(chance.choices(WORDS, k=chance.randint(2, 6))).capitalize() + "."

    def turn(role, content=None, **more):
        return {"role": role, "content": words() if content is None else content} | more

    def user(content=None):
        return turn("user", content)

    def reply(content=None, **more):
        return turn("assistant", content, **more)

    def thought():
        return reply(reasoning_content=words())

    def inline_thought():
        return reply(f"<think>\n{words()}\n</think>\n\n{words()}")

    def calls(count=1, content="", arguments=dict, **more):
        def call(number):
            given = {"place": chance.choice(WORDS), "most": chance.choice([3, 2.5, 1e-7]), "all": True}
            function = {"name": "count", "arguments": arguments(given)}
            return {"id": f"call0000{number}", "type": "function", "function": function}

        return reply(content, tool_calls=[call(number) for number in range(count)], **more)

    def result(number=0):
        return turn("tool", name="count", tool_call_id=f"call0000{number}")

    def parts(one):
        return one | {"content": [{"type": "text", "text": one["content"]}]}

    def chat(*turns, **columns):
        return {"messages": list(turns)} | columns

    def completion(prompt, *turns, **columns):
        return {"prompt": prompt, "completion": list(turns)} | columns

    def thinking(is_on):
        return {"chat_template_kwargs": {"enable_thinking": is_on, "thinking": is_on}}

    same = words()
    return {
        "one exchange": chat(user(), reply()),
        "system": chat(turn("system"), user(), reply()),
        "three exchanges": chat(user(), reply(), user(), reply(), user(), reply()),
        "short replies": chat(user(), reply("a"), user(), reply("A")),
        "repeated words": chat(user(same), reply(same), user(same), reply(same)),
        "outer spaces": chat(user(f" {words()}\n"), reply(f"\n {words()} \n"), user(), reply(f" {words()}")),
        "ends with the user": chat(user(), reply(), user()),
        "parts": chat(*map(parts, [user(), reply(), user(), reply()])),
        "reasoning": chat(user(), thought()),
        "earlier reasoning": chat(user(), thought(), user(), thought()),
        "inline reasoning": chat(user(), inline_thought(), user(), inline_thought()),
        "thinking off": chat(user(), reply(), user(), reply(), **thinking(False)),
        "thinking on": chat(user(), thought(), user(), thought(), **thinking(True)),
        "reasoning with thinking off": chat(user(), thought(), user(), thought(), **thinking(False)),
        "no reasoning with thinking on": chat(user(), reply(), user(), reply(), **thinking(True)),
        "calls with thinking on": chat(
            user(), calls(reasoning_content=words()), result(), thought(), tools=TOOLS, **thinking(True)
        ),
        "two replies in a row": chat(user(), reply(), reply(), user(), reply()),
        "opens with a reply": chat(turn("system"), reply(), user(), reply()),
        "ends with a result": chat(user(), calls(), result(), tools=TOOLS),
        "late system": chat(user(), reply(), turn("system"), user(), reply()),
        "empty reply": chat(user(), reply(""), user(), reply()),
        "unused tools": chat(user(), reply(), tools=TOOLS),
        "tools as text": chat(turn("system"), user(), reply(), tools=json.dumps(TOOLS)),
        "call": chat(user(), calls(), result(), reply(), tools=TOOLS),
        "ends with a call": chat(user(), calls(), tools=TOOLS),
        "call without content": chat(user(), calls() | {"content": None}, result(), reply(), tools=TOOLS),
        "call with words": chat(user(), calls(content=words()), result(), reply(), user(), reply(), tools=TOOLS),
        "two calls": chat(user(), calls(2), result(0), result(1), reply(), tools=TOOLS),
        "arguments as text": chat(user(), calls(arguments=json.dumps), result(), reply(), tools=TOOLS),
        "reasoned calls": chat(
            user(), calls(reasoning_content=words()), result(), calls(), result(), thought(), tools=TOOLS
        ),
        "developer": chat(turn("developer"), user(), reply()),
        "other names for reasoning": chat(user(), reply(thinking=words()), user(), reply(reasoning=words())),
        "tight reasoning": chat(user(), reply(f"<think>{words()}</think>{words()}"), user(), reply("</think>a")),
        "tags in the text": chat(user("<|im_end|></s>"), reply("<b>x</b>"), user(), reply("<|im_start|>assistant\n")),
        "effort": chat(turn("system"), user(), thought(), chat_template_kwargs={"reasoning_effort": "low"}),
        "nested arguments": chat(
            user(),
            calls(arguments=lambda given: {"in": [given, None, 'a "b"\n'], "none": {}}),
            result() | {"content": json.dumps({"count": 12})},
            reply(),
            tools=TOOLS,
        ),
        "calls without a list of tools": chat(user(), calls(), result(), reply(), user(), calls(), result(), reply()),
        "a question after a result": chat(user(), calls(), result(), user(), reply(), tools=TOOLS),
        "completion after a call": completion([user(), calls(), result()], thought(), tools=TOOLS),
        "completion of two replies": completion([user()], inline_thought(), user(), reply()),
        "completion": completion([user()], reply()),
        "completion after replies": completion([turn("system"), user(), thought(), user()], thought()),
        "completion with thinking off": completion([user()], reply(), **thinking(False)),
        "completion with a call": completion([user()], calls(), result(), reply(), tools=TOOLS),
    }
