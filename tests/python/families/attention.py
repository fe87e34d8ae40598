"""Random configs of the families that mix tokens by attention alone."""

from .draw import FULL, PARTIAL_ROPES, ROPES, SLIDING


def gpt2(d):
    made = d.tokens() | {"n_layer": d.layers, "n_head": d.heads, "n_embd": d.hidden, "n_positions": 256}
    made |= d.mostly(n_inner=d.one(None, 37), activation_function=d.activation(), layer_norm_epsilon=d.epsilon())
    return made | d.flags("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn")


def gpt_neox(d):
    made = d.decoder(epsilon="layer_norm_eps") | d.flags("use_parallel_residual", "attention_bias")
    del made["num_key_value_heads"]
    older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    rotary = d.rotary(d.width, PARTIAL_ROPES, d.one(0.5, 0.75, 1.0))
    return made | {older.get(key, key): value for key, value in rotary.items()}


def llama(d):
    return d.decoder() | d.heads_and_rotary() | d.flags("attention_bias", "mlp_bias")


def mistral(d):
    return d.decoder() | d.heads_and_rotary() | d.mostly(sliding_window=d.one(None, d.window()))


def mixtral(d):
    made = mistral(d) | d.mostly(num_local_experts=d.one(3, 5), num_experts_per_tok=d.randint(1, 3))
    # transformers cannot scale its rotary without this key.
    return made | {"head_dim": made.get("head_dim") or d.width}


def ministral3(d):
    made = d.decoder() | {"head_dim": d.one(d.width, 12)} | d.mostly(sliding_window=d.one(None, d.window()))
    scaling = {"llama_4_scaling_beta": d.one(0.0, 0.1, 0.4), "original_max_position_embeddings": d.one(8, 64)}
    return made | d.mostly(rope_parameters=d.rope(made["head_dim"], ["yarn", "yarn", "default"]) | scaling)


def qwen_windows(d):
    made = d.mostly(use_sliding_window=d.flip(0.7)) | {"sliding_window": d.window()}
    if made.get("use_sliding_window") and d.flip():
        return made | {"layer_types": d.choices([SLIDING, FULL], k=d.layers)}
    return made | d.mostly(max_window_layers=d.randint(0, 2))


def qwen2(d):
    return d.decoder() | d.heads_and_rotary() | qwen_windows(d)


def qwen3(d):
    return qwen2(d) | d.flags("attention_bias")


def qwen_sparsity(d):
    return d.experts() | d.mostly(decoder_sparse_step=d.one(1, 1, 2), mlp_only_layers=d.one([], [0]))


def qwen3_moe(d):
    made = d.decoder() | d.heads_and_rotary() | qwen_sparsity(d) | {"sliding_window": d.window()}
    return made | d.flags("attention_bias", "use_sliding_window", "norm_topk_prob")


def qwen2_5_vl_text(d):
    sections = [d.width // 4, d.width // 8, d.width // 8]
    older = {"rope_scaling": {"type": "mrope", "mrope_section": sections}} | d.mostly(rope_theta=300.0)
    rotary = d.one(older, d.rotary(d.width, ["default", "yarn"], mrope_section=sections))
    return d.decoder() | qwen_windows(d) | rotary


def qwen3_vl_text(d):
    rotary = d.rotary(None, ["default", "default", "yarn"], mrope_section=[2, 1, 1], mrope_interleaved=True)
    return d.decoder() | d.sizes(head_dim=d.one(d.width, 12)) | d.flags("attention_bias") | rotary


def qwen3_vl_moe_text(d):
    # Its router normalises whatever `norm_topk_prob` says.
    return qwen3_vl_text(d) | qwen_sparsity(d) | d.flags("norm_topk_prob")


def smollm3(d):
    made = llama(d) | d.flags("use_sliding_window") | {"sliding_window": d.window()}
    return made | d.one({"no_rope_layers": d.choices([0, 1], k=d.layers)}, {"no_rope_layer_interval": 2})


def olmo2(d):
    return d.decoder() | d.heads_and_rotary() | d.flags("attention_bias")


def olmo3(d):
    types = d.mostly(layer_types=d.each_of(SLIDING, FULL))
    d.layers = d.layers if types else 4
    made = d.decoder() | types | d.flags("attention_bias") | {"sliding_window": d.window()}
    by_type = {FULL: d.rope(d.width), SLIDING: d.rope(d.width, ["default", "linear"])}
    full = d.rope(d.width)
    older = {"rope_theta": full.pop("rope_theta"), "rope_scaling": d.one(full, full, None)}
    return made | d.one({"rope_parameters": by_type}, older, older, {})


def phi3(d):
    rope = d.rope(d.width, ["default", "longrope"], d.one(0.5, 0.75, 1.0))
    made = d.decoder() | {"original_max_position_embeddings": rope.pop("original_max_position_embeddings", 12)}
    made |= {"max_position_embeddings": 96} | d.mostly(sliding_window=d.one(None, d.window()))
    return made | ({"rope_parameters": rope} if d.flip() else d.as_version_4(rope))


def gemma(d):
    made = d.decoder("hidden_activation") | d.flags("attention_bias") | {"sliding_window": d.window()}
    return made | d.mostly(final_logit_softcapping=d.one(None, 3.0))


def gemma2(d):
    made = d.mostly(layer_types=d.each_of(SLIDING, FULL)) | gemma(d) | d.heads_and_rotary()
    return made | d.mostly(query_pre_attn_scalar=d.one(4, 30), attn_logit_softcapping=d.one(None, 0.7, 2.0))


def gemma3_text(d):
    made = d.one({"layer_types": d.each_of(SLIDING, FULL)}, {"sliding_window_pattern": 2}) | gemma(d)
    made |= d.mostly(query_pre_attn_scalar=d.one(4, 30), attn_logit_softcapping=d.one(None, 2.0))
    made["head_dim"] = d.one(d.width, 12)
    full = d.rope(made["head_dim"])
    if d.flip():
        return made | {"rope_parameters": {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": 300.0}}}
    return made | d.mostly(rope_theta=full.pop("rope_theta"), rope_scaling=full, rope_local_base_freq=300.0)


def gemma4_unified_text(d):
    own = d.each_of(SLIDING, FULL)
    shared = d.one([], [], [FULL], [SLIDING, FULL], [FULL, SLIDING, FULL])
    # The last layer is made a full one, whatever the list says.
    types = own + shared if shared else [SLIDING, *own]
    d.layers = len(types)
    made = {"layer_types": types, "num_kv_shared_layers": len(shared)}
    if d.flip(0.15):
        d.layers, made = d.one(3, 7), {}
    made |= gemma(d) | d.flags("attention_k_eq_v", "use_double_wide_mlp")
    made |= d.mostly(use_bidirectional_attention=d.one(None, "vision"))
    made |= {"head_dim": d.one(8, 12), "global_head_dim": d.one(8, 16, 24)}
    made |= d.mostly(num_global_key_value_heads=d.one(None, 1, 2))
    full = d.rope(None, ["proportional", "proportional", "default", "linear", "yarn"])
    return made | d.mostly(rope_parameters={FULL: full, SLIDING: d.rope(None, ["default", "default", "linear"])})


def gemma4_text(d):
    made = gemma4_unified_text(d) | d.sizes(hidden_size_per_layer_input=d.one(0, 4, 10))
    return made | {"vocab_size_per_layer_input": made["vocab_size"]}


def gemma4_moe_text(d):
    experts = {"num_experts": d.one(4, 7), "top_k_experts": d.randint(1, 3), "moe_intermediate_size": 12}
    return gemma4_text(d) | experts | {"enable_moe_block": True}


def gpt_oss(d):
    made = d.mostly(layer_types=d.each_of(SLIDING, FULL)) | d.decoder(activation=None) | d.heads_and_rotary()
    made |= {d.one("num_local_experts", "num_experts"): d.one(4, 7)} | d.flags("attention_bias")
    made |= d.mostly(num_experts_per_tok=d.randint(1, 3), sliding_window=d.window())
    return made | d.mostly(swiglu_limit=d.one(0.5, 1.5), swiglu_alpha=d.one(1.0, 2.5))


def muse_glimmer_text(d):
    made = d.mostly(layer_types=d.each_of(SLIDING, FULL)) | d.decoder("hidden_activation") | d.heads_and_rotary()
    made |= {"sliding_window": d.window()} | d.flags("attention_bias")
    made |= d.mostly(layer_rope_theta=d.choices([0, 50.0, 1e4], k=d.layers), post_norm_eps=d.epsilon())
    return made | d.mostly(final_logit_softcapping=3.0) | d.factors("qk_scale_factor", "output_multiplier")


def latent_attention(d):
    made = d.decoder() | {"num_key_value_heads": d.heads, "qk_rope_head_dim": d.one(4, 8)}
    made |= d.sizes(kv_lora_rank=d.one(6, 16), q_lora_rank=d.one(None, 10))
    made |= d.sizes(qk_nope_head_dim=d.one(6, 16), v_head_dim=d.one(8, 10, 24))
    made |= d.rotary(made["qk_rope_head_dim"], [*ROPES, "yarn", "yarn", "yarn"])
    return made | d.flags("rope_interleave", "attention_bias")


def deepseek_v3(d):
    made = latent_attention(d) | d.sigmoid_router() | d.sizes(first_k_dense_replace=d.one(0, 1))
    return made | d.mostly(num_nextn_predict_layers=1, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)


def glm4_moe_lite(d):
    made = d.mostly(mlp_layer_types=d.each_of("dense", "sparse")) | latent_attention(d) | d.sigmoid_router()
    # It has no use for `first_k_dense_replace`.
    return made | d.mostly(num_nextn_predict_layers=1, first_k_dense_replace=d.one(1, 2), topk_method="noaux_tc")


def glm4_moe(d):
    made = d.decoder() | d.sigmoid_router() | d.flags("attention_bias", "use_qk_norm")
    made |= d.mostly(head_dim=d.one(8, 24), first_k_dense_replace=d.one(0, 1), num_nextn_predict_layers=1)
    return made | d.rotary(made.get("head_dim", d.width), PARTIAL_ROPES, d.one(0.25, 0.5, 1.0))
