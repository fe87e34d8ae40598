"""A whole `config.json` for each family, with the decoder bare or in its wrapper."""

from . import attention, hybrid

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 8, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
GEMMA4_VISION = VISION | {"head_dim": 8, "num_key_value_heads": 1, "position_embedding_size": 4}
UNIFIED_VISION = {"mm_embed_dim": 8, "mm_posemb_size": 4, "output_proj_dims": 8, "patch_size": 2}
WRAPPERS = {
    "gemma3": {"vision_config": VISION | {"image_size": 2}, "mm_tokens_per_image": 1},
    "gemma4": {"vision_config": GEMMA4_VISION},
    "gemma4_unified": {"vision_config": UNIFIED_VISION},
    "lfm2_vl": {"vision_config": VISION | {"num_patches": 4}, "projector_hidden_size": 8},
    "lfm3_vl": {"vision_config": VISION | {"num_key_value_heads": 1}, "projector_hidden_size": 8},
    "mistral3": {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 8}},
    "muse_glimmer": {
        "vision_config": VISION | {"pos_emb_height": 2, "pos_emb_width": 2},
        "out_hidden_size": 32,
        "projector_hidden_size": 8,
    },
    "qwen2_5_vl": {"vision_config": QWEN_VISION},
    "qwen3_5": {"vision_config": QWEN_VISION},
    "qwen3_5_moe": {"vision_config": QWEN_VISION},
    "qwen3_vl": {"vision_config": QWEN_VISION},
    "qwen3_vl_moe": {"vision_config": QWEN_VISION},
}
# transformers has no class that puts a head on these decoders alone.
ALWAYS_WRAPPED = {"lfm2_vl", "lfm3_vl", "mistral3", "muse_glimmer", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
# These wrappers take a decoder of another family.
DECODERS = {"lfm2_vl": ["lfm2", "lfm2_moe"], "lfm3_vl": ["lfm3"], "mistral3": ["ministral3", "mistral"]}


def decoder(d, name):
    return (getattr(hybrid, name, None) or getattr(attention, name))(d)


def config(d, family):
    model_type = "gemma4" if family == "gemma4_moe" else family
    if model_type not in WRAPPERS:
        return {"model_type": family} | decoder(d, family)
    if family in DECODERS:
        inner = d.one(*DECODERS[family])
        text = {"model_type": inner} | decoder(d, inner)
    else:
        text = {"model_type": f"{model_type}_text"} | decoder(d, f"{family}_text")
    if model_type not in ALWAYS_WRAPPED and d.flip(0.4):
        return text

    wrapper = {"model_type": model_type} | WRAPPERS[model_type]
    if family == "qwen2_5_vl" and d.flip():
        return text | wrapper
    if family not in DECODERS and d.flip(0.2):
        del text["model_type"]
    return wrapper | d.flags("tie_word_embeddings") | {"text_config": text}
