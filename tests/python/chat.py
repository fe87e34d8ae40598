"""Writes a model with each style of chat template, and prints the tokens, masks and loss that transformers gives."""

import json
import re
import shutil
import sys
from pathlib import Path

import transformers
from reference import FIXTURES, greedy, token_losses

CONTEXT = 64
SPECIALS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<start_of_turn>",
    "<end_of_turn>",
    "<bos>",
]
CONVERSATIONS = [
    [("user", "Where is the baker?"), ("assistant", "The baker carried the green rope near the harbour.")],
    [
        ("system", "Be brief."),
        ("user", " Et le pêcheur ? "),
        ("assistant", " Le pêcheur répare 🙂\n"),
        ("user", "Yes"),
        ("assistant", "Yes"),
    ],
    [("user", "معلم"), ("assistant", "On Friday, Darius counted 365 boxes at the orchard. " * 9), ("user", "More?")],
]


def main():
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "hf-qwen2").eval()
    conversations = [[{"role": role, "content": content} for role, content in turns] for turns in CONVERSATIONS]
    for path in sorted((FIXTURES / "templates").iterdir()):
        tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "hf-qwen2")
        tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": SPECIALS})
        tokenizer.chat_template = marked = path.read_text()
        rendered = [
            tokenizer.apply_chat_template(one, return_dict=True, return_assistant_tokens_mask=True)
            for one in conversations
        ]
        tokens, masks = ([one[key] for one in rendered] for key in ("input_ids", "assistant_masks"))
        losses = [
            loss
            for ids, mask in zip(tokens, masks, strict=True)
            for loss, counts in zip(token_losses(model, ids, CONTEXT), mask[1:], strict=True)
            if counts
        ]
        prompt = tokenizer.apply_chat_template(conversations[0][:1], add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]
        # Most published templates do not mark the assistant's turns.
        for name, template in [("marked", marked), ("plain", re.sub(r"\{%-? (end)?generation -?%\}", "", marked))]:
            folder = Path(sys.argv[1]) / f"{path.stem}-{name}"
            shutil.copytree(FIXTURES / "hf-qwen2", folder)
            tokenizer.chat_template = template
            assert [
                tokenizer.apply_chat_template(one, return_dict=True)["input_ids"] for one in conversations
            ] == tokens
            tokenizer.save_pretrained(folder)
            case = {"checkpoint": str(folder), "conversations": conversations, "tokens": tokens, "masks": masks}
            print(
                json.dumps(
                    case
                    | {
                        "loss": sum(losses) / len(losses),
                        "scored": len(losses),
                        "greedy": greedy(model, prompt, 8, len(tokenizer)),
                    }
                )
            )


main()
