"""`tokenizer_classes.py DIR` saves tokenizers whose files disagree with their class, and prints AutoTokenizer's ids."""

import itertools
import json
import random
import sys
from pathlib import Path

import tokenizers
import transformers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

SPECIALS = ["<unk>", "<s>", "</s>", "<bos>", "<eos>", "<pad>", "<mask>", "<|endoftext|>", "<|padding|>"]
PIECES = [
    "the",
    "The",
    "camelCase",
    "it's",
    "WE'LL",
    "12345",
    "7",
    "e\u0301",
    "é",
    "नमस्ते",
    "สวัสดี",
    "مُحَمَّد",
    "漢字",
    "🙂",
]
PIECES += [" ", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", ".", "!?", "/", "▁", "ſ"]
LLAMA3_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
MODEL_TYPES = """gpt2 gpt_neox llama mistral mixtral ministral3 mistral3 smollm3 phi3 olmo2 olmo3 qwen2 qwen2_5_vl qwen3
qwen3_moe qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text qwen3_next gemma2 gemma3 gemma3_text
gemma4 gemma4_text gemma4_unified gpt_oss muse_glimmer deepseek_v3 glm4_moe glm4_moe_lite lfm2 lfm3 nemotron_h
granitemoehybrid falcon_h1"""
BYTE_CLASSES = ["GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer", "LlamaTokenizerFast"]
PLAIN_CLASSES = [None, "PreTrainedTokenizerFast", "TokenizersBackend"]
R = random.Random(0)


def strings(count, pieces):
    return ["".join(R.choices(pieces, k=R.randint(1, 12))) for _ in range(count)]


def trained(pre_tokenizer, alphabet, specials):
    """Its merges cross every boundary, so that any change in the split changes the ids."""
    made = tokenizers.Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizer
    options = {"vocab_size": 1200, "initial_alphabet": alphabet, "special_tokens": specials, "show_progress": False}
    made.train_from_iterator(strings(2000, PIECES[:-1]), tokenizers.trainers.BpeTrainer(**options))
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return made


def byte_level():
    unsplit = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made = trained(unsplit, unsplit.alphabet(), SPECIALS)
    made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated"), unsplit])
    made.decoder, made.model.ignore_merges = decoders.ByteLevel(), True
    return json.loads(made.to_str())


def sentence_piece():
    """As Llama 2's was published."""
    made = trained(pre_tokenizers.Metaspace(split=False), [], SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)])
    made.pre_tokenizer, made.model.byte_fallback = None, True
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    made.decoder = decoders.Sequence(steps)
    saved = json.loads(made.to_str())
    return saved | {"added_tokens": saved["added_tokens"][: len(SPECIALS)]}


def report(name, file, settings, config):
    folder = Path(sys.argv[1], name)
    folder.mkdir()
    for path, content in [("tokenizer.json", file), ("tokenizer_config.json", settings), ("config.json", config)]:
        (folder / path).write_text(json.dumps(content))
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    texts = strings(60, [*PIECES, "<s>", "</s>", "<|endoftext|>"])
    ids = loaded(texts, add_special_tokens=False).input_ids
    case = {"folder": name, "settings": settings, "texts": texts, "ids": ids, "decoded": loaded.batch_decode(ids)}
    case |= {"with_specials": loaded(texts[0]).input_ids, "bos": loaded.bos_token_id, "eos": loaded.eos_token_id}
    print(json.dumps(case))


transformers.logging.set_verbosity_error()
BYTES, PIECEWISE = byte_level(), sentence_piece()
for model_type in MODEL_TYPES.split():
    kinds = []
    if not model_type.startswith(("gemma2", "gemma3")):
        kinds += [(BYTES, declared) for declared in PLAIN_CLASSES + BYTE_CLASSES]
    if not model_type.startswith(("gpt", "qwen")):
        kinds += [(PIECEWISE, declared) for declared in [*PLAIN_CLASSES, "LlamaTokenizer", "GemmaTokenizerFast"]]
    for index, (file, declared) in enumerate(kinds):
        settings = {"tokenizer_class": declared} if declared else {}
        settings |= R.choice([{}, {"add_bos_token": False}, {"bos_token": "<pad>", "eos_token": "<mask>"}])
        report(f"{model_type}-{index}", file, settings, {"model_type": model_type})

options = itertools.product(["GPT2Tokenizer", "GPTNeoXTokenizer", "LlamaTokenizer"], [False, True], [False, True])
for index, (declared, adds_space, is_legacy) in enumerate(options):
    settings = {"tokenizer_class": declared, "add_prefix_space": adds_space, "legacy": is_legacy}
    report(f"options-{index}", PIECEWISE if declared == "LlamaTokenizer" else BYTES, settings, {"model_type": "llama"})

# Only a vocabulary of Mistral's size is fixed.
size = len(BYTES["model"]["vocab"])
large = BYTES | {
    "model": BYTES["model"] | {"vocab": BYTES["model"]["vocab"] | {f"x{n}": n for n in range(size, 100_001)}}
}
for version, is_fixed in [("4.50.0", True), ("4.50.0", False), ("5.0.0", True)]:
    config = {"model_type": "mistral", "transformers_version": version}
    report(f"tekken-{version}-{is_fixed}", large, {"fix_mistral_regex": is_fixed}, config)
