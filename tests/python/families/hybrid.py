"""Random configs of the families with recurrent or convolutional layers."""

from .attention import qwen_sparsity
from .draw import FULL, LINEAR, PARTIAL_ROPES, SLIDING

OLDER_TYPES = {LINEAR: "mamba", FULL: "attention"}


def delta_rule(d, **rope):
    types = d.each_of(LINEAR, FULL)
    made = d.one({"layer_types": types}, {"layer_types": types}, {"full_attention_interval": 2}, {})
    d.layers = d.layers if made else 4
    made |= d.decoder() | {"head_dim": d.one(8, 16, 24)} | d.flags("attention_bias")
    key_heads = d.randint(1, 3)
    made |= {"linear_num_key_heads": key_heads, "linear_num_value_heads": key_heads * d.randint(1, 3)}
    made |= d.sizes(linear_key_head_dim=d.one(6, 16, 20), linear_value_head_dim=d.one(6, 16, 40))
    made |= d.mostly(linear_conv_kernel_dim=d.one(2, 3, 5))
    # Dynamic rotary divides by zero on a single pair.
    share = max(d.one(0.25, 0.5, 1.0), 4 / made["head_dim"])
    return made | d.rotary(made["head_dim"], PARTIAL_ROPES, share, **rope)


def qwen3_5_text(d):
    made = delta_rule(d, **d.one({}, {"mrope_section": [2, 1, 1], "mrope_interleaved": True}))
    return made | d.mostly(attn_output_gate=True, mlp_only_layers=[], mtp_num_hidden_layers=1)


def qwen3_5_moe_text(d):
    made = qwen3_5_text(d) | d.experts() | d.sizes(shared_expert_intermediate_size=d.one(12, 20))
    del made["intermediate_size"]
    # Its router normalises whatever `norm_topk_prob` says.
    return made | d.flags("norm_topk_prob")


def qwen3_next(d):
    made = delta_rule(d) | qwen_sparsity(d) | d.sizes(shared_expert_intermediate_size=d.one(12, 20))
    return made | d.flags("norm_topk_prob")


def convolutions(d):
    return d.decoder(None, "norm_eps") | d.flags("conv_bias") | d.mostly(conv_L_cache=d.one(2, 4, 5))


def lfm2(d):
    types = d.each_of("conv", FULL)
    full = [index for index, kind in enumerate(types) if kind == FULL]
    made = convolutions(d) | d.one({"layer_types": types}, {"full_attn_idxs": full}) | d.rotary(d.width)
    made |= d.mostly(block_multiple_of=d.one(4, 16), block_ffn_dim_multiplier=d.one(0.7, 1.3))
    made |= d.flags("block_auto_adjust_ff_dim")
    return made | d.one({}, {"block_ff_dim": 50, "tie_embedding": d.flip()})


def lfm2_moe(d):
    made = {"layer_types": d.each_of("conv", FULL)} | convolutions(d) | d.rotary(d.width) | d.experts()
    made |= d.mostly(num_dense_layers=d.one(0, 1)) | d.factors("routed_scaling_factor")
    return made | d.flags("use_expert_bias", "norm_topk_prob")


def lfm3(d):
    types = d.mostly(layer_types=d.each_of("conv", SLIDING, FULL))
    d.layers = d.layers if types else 5
    made = types | convolutions(d) | {"head_dim": d.one(d.width, 12), "sliding_window": d.window()}
    made |= d.flags("use_sandwich_norm", "use_attention_gate", "attention_bias")
    by_type = {FULL: d.rope(made["head_dim"]), SLIDING: d.rope(made["head_dim"], ["default", "linear"])}
    return made | d.mostly(rope_parameters=by_type)


def step_limit(d):
    return d.one([0.0, float("inf")], [0.05, 0.4])


def nemotron_h(d):
    letters = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
    pattern = d.each_of("M", "*", *d.one("-", "E", "E", "-E"))
    types = [letters[letter] for letter in pattern]
    made = d.decoder("mlp_hidden_act", "layer_norm_epsilon") | d.sizes(head_dim=d.one(d.width, 12))
    made |= d.one(
        {"hybrid_override_pattern": "".join(pattern)},
        {"layers_block_type": types},
        {"layers_block_type": [OLDER_TYPES.get(kind, kind) for kind in types]},
    )
    groups = d.randint(1, 3)
    made |= {"mamba_num_heads": groups * d.randint(1, 3), d.one("n_groups", "mamba_n_groups"): groups}
    made |= d.sizes(mamba_head_dim=d.one(6, 16), ssm_state_size=d.one(5, 16))
    for spellings, value in [
        (["conv_kernel", "mamba_d_conv"], d.one(2, 3, 5)),
        (["use_conv_bias", "mamba_conv_bias"], d.flip()),
        (["time_step_limit", "mamba_dt_limit"], step_limit(d)),
    ]:
        made |= d.mostly(**{d.choice(spellings): value})
    made |= {"chunk_size": 32} | d.mostly(mamba_hidden_act=d.one("silu", d.activation()), time_step_min=0.05)
    made |= d.sigmoid_router() | {"moe_shared_expert_intermediate_size": 20} | d.mostly(moe_latent_size=d.one(None, 10))
    # Of these it reads only the first two.
    return made | d.flags("use_bias", "mlp_bias", "attention_bias", "mamba_proj_bias", "residual_in_fp32")


def mamba(d):
    """The keys that Granite and Falcon-H1 share."""
    groups = d.one(1, 2, 4)
    made = {"mamba_n_heads": groups * d.one(1, 2), "mamba_chunk_size": 32}
    made |= {"mamba_n_groups": groups, "mamba_d_state": d.one(5, 16)}
    made |= d.mostly(mamba_expand=d.one(1, 3), mamba_d_conv=d.one(2, 3, 5), time_step_limit=step_limit(d))
    return made | d.mostly(mamba_d_head="auto") | d.flags("mamba_conv_bias", "mamba_proj_bias", "attention_bias")


def granitemoehybrid(d):
    types = d.each_of(*d.one([LINEAR, FULL], [LINEAR, FULL], [LINEAR, FULL], [FULL]))
    made = d.decoder() | mamba(d) | d.rotary(d.width) | {"shared_intermediate_size": 20}
    made["layer_types"] = d.one(types, [OLDER_TYPES[kind] for kind in types])
    experts = d.one(0, 3, 6)
    made |= {"num_local_experts": experts, "num_experts_per_tok": min(experts, d.randint(1, 3))}
    made |= d.mostly(position_embedding_type=d.one("rope", "rope", "nope"))
    return made | d.factors("embedding_multiplier", "logits_scaling", "residual_multiplier", "attention_multiplier")


def falcon_h1(d):
    made = d.decoder() | mamba(d) | d.heads_and_rotary() | {"mamba_d_ssm": d.one(None, 24, 64)}
    made |= d.flags("mamba_rms_norm", "mamba_norm_before_gate", "projectors_bias", "mlp_bias")
    made |= d.factors("lm_head_multiplier", "embedding_multiplier", "key_multiplier", "attention_in_multiplier")
    made |= d.factors("attention_out_multiplier", "ssm_in_multiplier", "ssm_out_multiplier")
    factors = [round(d.uniform(0.4, 1.6), 3) for _ in range(7)]
    return made | d.mostly(mlp_multipliers=factors[:2], ssm_multipliers=factors[2:])
